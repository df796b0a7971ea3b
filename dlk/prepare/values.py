"""The values that make a run what it is. Paths, workers and logging are left out."""

from __future__ import annotations

import dataclasses
import enum
import functools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from dlk.config import INCIDENTAL_KEYS
from dlk.hashing import hash_tree
from dlk.registry.component import Component
from dlk.registry.schema import schema_of

_OPAQUE = object()


class Values:
    """Flattens components to {dotted path: plain value}, hashing each file that they read once."""

    def __init__(self) -> None:
        self._hash_tree = functools.cache(hash_tree)

    def of(
        self, component: Component, save_dir: str, checked: Mapping[str, Any]
    ) -> tuple[dict[str, Any], set[str]]:
        """Its effective values, and the paths of the defaults among them.

        `checked` is what the class's own `check_arguments` adds or corrects.
        """
        prefix = ".".join((*component.path, "config"))
        values = {".".join((*component.path, "_name")): component.name} if component.kind else {}
        defaults = set()
        parameters = schema_of(component.target).parameters
        for name, value in (component.defaults | component.arguments | dict(checked)).items():
            if name in INCIDENTAL_KEYS or (name == "data_path" and not component.kind):
                continue
            is_default = name in parameters and repr(value) == repr(parameters[name].default)
            # Lightning's own defaults are left out, as its releases add and drop them.
            if is_default and parameters[name].forwarded:
                continue
            plain = _plain(self._by_content(value, component.kind, name in checked, save_dir))
            if plain is _OPAQUE:
                plain = component.written.get(name, _OPAQUE)
            for path, leaf in flatten(f"{prefix}.{name}", plain, save_dir):
                values[path] = leaf
                if is_default:
                    defaults.add(path)
        return values, defaults

    def _by_content(self, value: Any, kind: str, with_folders: bool, save_dir: str) -> Any:
        """Swap input files for their hashes. Any other folder may be one that the run fills."""
        if type(value) in (dict, list, tuple):
            inner = functools.partial(
                self._by_content, kind=kind, with_folders=with_folders, save_dir=save_dir
            )
            is_dict = isinstance(value, dict)
            return {k: inner(v) for k, v in value.items()} if is_dict else list(map(inner, value))
        is_path = isinstance(value, Path) or (kind == "datamodule" and isinstance(value, str))
        if is_path and (os.path.isfile(value) or (with_folders and os.path.isdir(value))):
            return f"sha256:{self._hash_tree(Path(value), Path(save_dir).expanduser())}"
        return value


def flatten(path: str, value: Any, save_dir: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a plain value, but for those that a link has copied from `save_dir`."""
    if isinstance(value, dict) and value:
        for key in sorted(value):
            yield from flatten(f"{path}.{key}", value[key], save_dir)
    elif value is not _OPAQUE and value != save_dir:
        yield path, value


def _plain(value: Any) -> Any:
    """The value as JSON holds it, or `_OPAQUE` if any part of it would print as an address."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, pydantic.BaseModel):
        return _plain(dict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, Mapping):
        items = {str(key): _plain(value[key]) for key in sorted(value, key=str)}
        return _OPAQUE if _OPAQUE in items.values() else items
    if isinstance(value, list | tuple | set | frozenset):
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        listed = list(map(_plain, ordered))
        return _OPAQUE if _OPAQUE in listed else listed
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    is_readable = type(value).__module__ in ("datetime", "decimal") or isinstance(value, Path)
    return str(value) if is_readable else _OPAQUE
