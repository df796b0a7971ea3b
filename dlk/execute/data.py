"""Loading what `data_path` names, in the way that a run's datamodule needs it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from dlk.data.splits import Splits
from dlk.errors import ConfigError
from dlk.hashing import hash_text
from dlk.registry.blueprint import Blueprint
from dlk.runs.inputs import Inputs


def data_key(blueprint: Blueprint) -> str:
    """Equal for the runs that can share loaded data."""
    key = [blueprint.settings.data_path, _reader(blueprint), _reads_tables(blueprint)]
    return json.dumps([key, own_input(blueprint) and blueprint.save_dir], default=str)


def load_data(blueprint: Blueprint, inputs: Inputs | None = None) -> Splits:
    data_path = blueprint.settings.data_path
    if data_path is None:
        return Splits()
    if own_input(blueprint):
        return Splits(digest=(inputs or Inputs(blueprint.save_dir)).digest(data_path))
    if not _reads_tables(blueprint):
        if ":" not in data_path:
            raise ConfigError(f'data_path: there is no file or folder "{data_path}".')
        return Splits(digest=hash_text([data_path]))
    if (reader := _reader(blueprint)) and (read := blueprint.hooks("datamodule").read):
        return read(data_path, reader[1])
    from dlk.data.tables import read_tables

    return read_tables(data_path)


def own_input(blueprint: Blueprint) -> str | None:
    """The `data_path`, if the user's code reads it, and dlk only notes its content."""
    path = blueprint.settings.data_path
    return (
        path if path and not _reads_tables(blueprint) and Path(path).expanduser().exists() else None
    )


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
