"""The values that make a run what it is. Where it is saved, and how it is logged, are left out."""

from __future__ import annotations

import dataclasses
import enum
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pydantic

from dlk.config import INCIDENTAL_KEYS, MODULE_KINDS
from dlk.credentials import hide
from dlk.registry import catalog
from dlk.registry.component import FACTORY_KINDS, Component
from dlk.registry.schema import Parameter, schema_of
from dlk.usercode.inputs import Inputs

_OPAQUE = object()
_LIBRARIES = ("dlk.", "torch.", "pytorch_lightning.", "lightning.")


@dataclass
class Values:
    """Plain values by dotted path under `root`."""

    values: dict[str, Any] = field(default_factory=dict)
    defaults: set[str] = field(default_factory=set)
    """The paths at which the config leaves the default."""
    inputs: set[str] = field(default_factory=set)
    """Files and folders that the user's code is given, or may make."""

    def add(self, other: Values) -> None:
        self.values |= other.values
        self.defaults |= other.defaults
        self.inputs |= other.inputs


def values_of(component: Component, inputs: Inputs, checked: Mapping[str, Any]) -> Values:
    """`checked` is what the class's own `check_arguments` adds or corrects."""
    found, prefix = Values(), ".".join((*component.path, "config"))
    if component.kind:
        found.values[".".join((*component.path, "_name"))] = component.name
    if component.partial != (component.kind in FACTORY_KINDS):
        found.values[".".join((*component.path, "_partial"))] = component.partial
    parameters = schema_of(component.target).parameters
    # With the seed filled in, each replicate would look like a setting of its own.
    given = {
        name: written if "{seed}" in repr(written := component.written.get(name)) else value
        for name, value in component.arguments.items()
    }
    for name, value in (component.defaults | given | dict(checked)).items():
        parameter = parameters.get(name)
        if _is_incidental(component, name, parameter):
            continue
        is_default = parameter and repr(value) == repr(parameter.default)
        # Lightning's own defaults are left out, as its releases add and drop them.
        if parameter and is_default and parameter.forwarded:
            continue
        content = _Content(inputs, component, name in checked)
        plain = _plain(_mapped(content.swap, value))
        if plain is _OPAQUE:
            plain = component.written.get(name, _OPAQUE)
        found.values |= (leaves := dict(flatten(f"{prefix}.{name}", plain)))
        found.defaults.update(leaves if is_default else ())
        found.inputs |= content.watched
    return found


def flatten(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key in sorted(value):
            yield from flatten(f"{path}.{key}", value[key])
    elif value is not _OPAQUE:
        yield path, hide(value, path, references=True)


def _is_incidental(component: Component, name: str, parameter: Parameter | None) -> bool:
    """Only a library's parameter is known to leave the result alone. The user's always counts."""
    if name not in INCIDENTAL_KEYS:
        return name == "data_path" and not component.kind
    target = component.target
    declaring = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    is_libraries = (getattr(declaring, "__module__", None) or "").startswith(_LIBRARIES)
    return is_libraries or bool(parameter and parameter.forwarded)


class _Content:
    """Swaps one parameter's files and folders for their hashes."""

    def __init__(self, inputs: Inputs, component: Component, is_checked: bool) -> None:
        self.inputs, self.is_checked = inputs, is_checked
        is_within = component.path[:2] == ("task", "datamodule")
        self.reads = component.kind == "datamodule" or (
            is_within and component.kind not in MODULE_KINDS
        )
        self.is_own_data = self.reads and not catalog.is_builtin(component.kind, component.name)
        self.watched: set[str] = set()

    def swap(self, value: Any) -> Any:
        if not (isinstance(value, Path) or (self.reads and isinstance(value, str))):
            return value
        written, inputs = str(value), self.inputs
        path = os.path.expanduser(written)
        if self.is_own_data:
            is_output = Path(os.path.abspath(path)).is_relative_to(inputs.save_dir)
            if (is_output and not os.path.isfile(path)) or inputs.holds_save_dir(written):
                return value
            self.watched.add(written)
            return f"sha256:{inputs.digest(written)}" if inputs.counted(written) else value
        # Any other folder may be one that the run fills.
        is_input = os.path.isfile(path) or (self.is_checked and os.path.isdir(path))
        if is_input and (self.is_checked or inputs.counted(written)):
            self.watched.add(written)
            return f"sha256:{inputs.digest(written)}"
        return value


def _mapped(swap: Any, value: Any) -> Any:
    if type(value) is dict:
        return {key: _mapped(swap, item) for key, item in value.items()}
    return [_mapped(swap, item) for item in value] if type(value) in (list, tuple) else swap(value)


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
