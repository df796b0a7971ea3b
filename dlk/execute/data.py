"""Loading what `data_path` names, in the way that a run's datamodule needs it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from dlk.credentials import fill_secrets, hide, secrets_in
from dlk.data.splits import Splits
from dlk.errors import ConfigError
from dlk.hashing import hash_text
from dlk.registry.resolved import ResolvedConfig
from dlk.usercode.inputs import Inputs


def data_key(resolved: ResolvedConfig) -> str:
    """Equal for the runs that can share loaded data."""
    key = [resolved.settings.data_path, _reader(resolved), _reads_tables(resolved)]
    return json.dumps([key, own_input(resolved) and resolved.save_dir], default=str)


def load_data(resolved: ResolvedConfig, inputs: Inputs | None = None) -> Splits:
    data_path = resolved.settings.data_path
    if data_path is None:
        return Splits()
    if secrets_in(data_path) and not _reads_tables(resolved):  # the user's code gets it by a link
        return Splits(digest=hash_text([hide(data_path, references=True)]))
    data_path = fill_secrets(data_path)
    if own_input(resolved):
        return Splits(digest=(inputs or Inputs(resolved.save_dir)).digest(data_path))
    if not _reads_tables(resolved):
        if ":" not in data_path:
            raise ConfigError(f'data_path: there is no file or folder "{data_path}".')
        return Splits(digest=hash_text([hide(data_path)]))
    if (reader := _reader(resolved)) and (read := resolved.hooks("datamodule").read):
        return read(data_path, reader[1])
    from dlk.data.tables import read_tables

    return read_tables(data_path)


def own_input(resolved: ResolvedConfig) -> str | None:
    """The `data_path`, if the user's code reads it, and dlk only notes its content."""
    path = resolved.settings.data_path
    return (
        path if path and not _reads_tables(resolved) and Path(path).expanduser().exists() else None
    )


def _reads_tables(resolved: ResolvedConfig) -> bool:
    datamodule = resolved.parts.get("datamodule")
    if (datamodule and "data" in datamodule.supplied) or "datamodule" in resolved.replaced:
        return True
    # An imodel still gets the original splits, where the data is of a kind that has them.
    data_path = (resolved.settings.data_path or "").lower()
    has_splits = data_path.startswith("sklearn:") or data_path.endswith((".pkl", ".pickle"))
    return has_splits and "imodel" in resolved.parts


def _reader(resolved: ResolvedConfig) -> tuple[str, dict[str, Any]] | None:
    """The name and the settings of a datamodule that has its own way to read."""
    if (names := resolved.hooks("datamodule").read_settings) is None:
        return None
    datamodule = resolved.parts["datamodule"]
    return datamodule.name, {name: datamodule.value(name) for name in names}
