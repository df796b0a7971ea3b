"""Loading what `data_path` names, in the way that a run's datamodule needs it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from dlk.data.splits import Splits
from dlk.errors import ConfigError
from dlk.hashing import hash_text, hash_tree
from dlk.registry.blueprint import Blueprint


def data_key(blueprint: Blueprint) -> str:
    """Equal for the runs that can share loaded data."""
    key = [blueprint.settings.data_path, _reader(blueprint), _reads_tables(blueprint)]
    return json.dumps(key, default=str)


def load_data(blueprint: Blueprint) -> Splits:
    data_path = blueprint.settings.data_path
    if data_path is None:
        return Splits()
    if not _reads_tables(blueprint):  # the user's code reads it, and dlk only notes its content
        path = Path(data_path).expanduser()
        if not path.exists() and ":" not in data_path:
            raise ConfigError(f'data_path: there is no file or folder "{data_path}".')
        digest = hash_tree(path, blueprint.save_dir) if path.exists() else hash_text([data_path])
        return Splits(digest=digest)
    if (reader := _reader(blueprint)) and (read := blueprint.hooks("datamodule").read):
        return read(data_path, reader[1])
    from dlk.data.tables import read_tables

    return read_tables(data_path)


def _reads_tables(blueprint: Blueprint) -> bool:
    datamodule = blueprint.parts.get("datamodule")
    if (datamodule and "data" in datamodule.supplied) or "datamodule" in blueprint.replaced:
        return True
    # An imodel still gets the original splits, where the data is of a kind that has them.
    data_path = (blueprint.settings.data_path or "").lower()
    has_splits = data_path.startswith("sklearn:") or data_path.endswith((".pkl", ".pickle"))
    return has_splits and "imodel" in blueprint.parts


def _reader(blueprint: Blueprint) -> tuple[str, dict[str, Any]] | None:
    """The name and the settings of a datamodule that has its own way to read."""
    if (names := blueprint.hooks("datamodule").read_settings) is None:
        return None
    datamodule = blueprint.parts["datamodule"]
    return datamodule.name, {name: datamodule.value(name) for name in names}
