"""The values and hashes that make a run what it is. Paths, workers and logging are left out."""

from __future__ import annotations

import copyreg
import dataclasses
import enum
import hashlib
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

from dlk.config import INCIDENTAL_KEYS
from dlk.registry.component import Component
from dlk.registry.schema import schema_of

_OPAQUE = object()


class Values:
    """Flattens components to {dotted path: plain value}, hashing each file that they read once."""

    def __init__(self) -> None:
        self._file_hashes: dict[str, str] = {}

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
            plain = self._plain(value, reads_files=component.kind == "datamodule")
            is_default = name in parameters and repr(value) == repr(parameters[name].default)
            # Lightning's own defaults are left out, as its releases add and drop them.
            if plain is _OPAQUE or (is_default and parameters[name].forwarded):
                continue
            for path, leaf in _flatten(f"{prefix}.{name}", plain):
                if not (isinstance(leaf, str) and leaf == save_dir):
                    values[path] = leaf
                    if is_default:
                        defaults.add(path)
        return values, defaults

    def _plain(self, value: Any, *, reads_files: bool) -> Any:
        if isinstance(value, enum.Enum):
            value = value.value
        elif isinstance(value, pydantic.BaseModel):
            value = dict(value)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            value = dataclasses.asdict(value)
        if isinstance(value, Path) or (reads_files and isinstance(value, str)):
            return f"sha256:{self.hash_file(value)}" if os.path.isfile(value) else str(value)
        if isinstance(value, Mapping):
            items = {str(k): self._plain(v, reads_files=reads_files) for k, v in value.items()}
            return {key: items[key] for key in sorted(items) if items[key] is not _OPAQUE}
        if isinstance(value, list | tuple | set | frozenset):
            ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
            listed = [self._plain(item, reads_files=reads_files) for item in ordered]
            return [item for item in listed if item is not _OPAQUE]
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if value is None or isinstance(value, int | str):
            return value
        # Dates and the like print as what they are; most objects print their address.
        is_readable = type(value).__module__ in ("datetime", "decimal", "builtins", "torch")
        return (
            str(value)
            if is_readable and not callable(value) and " at 0x" not in str(value)
            else _OPAQUE
        )

    def hash_file(self, path: str | Path) -> str:
        key = os.path.abspath(path)
        if key not in self._file_hashes:
            with open(key, "rb") as file:
                self._file_hashes[key] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._file_hashes[key]

    def hash_tree(self, path: Path) -> str:
        """A file, or all that a folder holds, wherever it lies."""
        if path.is_file():
            return self.hash_file(path)
        files = sorted(file for file in path.rglob("*") if file.is_file())
        return hash_text(f"{f.relative_to(path).as_posix()} {self.hash_file(f)}" for f in files)


def _flatten(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten(f"{path}.{key}", item)
    else:
        yield path, value


def hash_text(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="surrogatepass")).hexdigest()


def hash_object(data: Any) -> str:
    """Data that came from a user's `get_data`, and so from no file that dlk knows."""
    from joblib.hashing import NumpyHasher

    hasher = NumpyHasher("sha1")
    if torch := sys.modules.get("torch"):  # a pickled tensor holds its address

        def reduce(tensor: Any) -> Any:
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            return list, ([str(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy()],)

        hasher.dispatch_table = copyreg.dispatch_table | {torch.Tensor: reduce}
    return str(hasher.hash(dict(data) if isinstance(data, Mapping) else data))
