"""Checkpoints are written whole or not at all, and are loaded without running code."""

from __future__ import annotations

import argparse
import collections
import pathlib
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from lightning_fabric.utilities.data import AttributeDict

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import replacing

Checkpoint = dict[str, Any]

OWN_HINT = "Restore it, or train the run anew with --restart."

_NUMPY_MAKERS: list[Any] = [np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]
# Inert containers that turn up in the hyperparameters and the state of plain LightningModules.
_HARMLESS: list[Any] = [
    argparse.Namespace,
    AttributeDict,
    (AttributeDict, "lightning.fabric.utilities.data.AttributeDict"),
    collections.defaultdict,
    collections.deque,
    np.ndarray,
    np.dtype,
    # torch goes by the name in the file, which differs between versions of NumPy and of Python.
    *[
        (maker, f"numpy.{home}.multiarray.{maker.__name__}")
        for maker in _NUMPY_MAKERS
        for home in ("core", "_core")
    ],
    *[
        (kind, f"{home}.{kind.__name__}")
        for kind in (pathlib.PosixPath, pathlib.WindowsPath)
        for home in ("pathlib", "pathlib._local")
    ],
    *{type(np.dtype(code)) for code in "?bhilBHILefd"},
    *(dict, list, int, float, range, frozenset),
]


def save(checkpoint: Checkpoint, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        writer = _Writer(file)
        try:
            torch.save(checkpoint, writer)  # type: ignore[arg-type]
        except RuntimeError:
            if writer.error:
                raise writer.error from None
            raise


class _Writer:
    """Remembers why a write failed: torch reports a full disk as "unexpected pos"."""

    def __init__(self, file: BinaryIO) -> None:
        self.file = file
        self.flush = file.flush
        self.error: OSError | None = None

    def write(self, data: bytes) -> int:
        try:
            return self.file.write(data)
        except OSError as error:
            self.error = error
            raise


def load(path: Path, hint: str = "") -> Checkpoint:
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:  # torch itself does not verify the checksums
                if "progress.json" in archive.namelist():
                    raise ValueError("it belongs to the manager `steps`, and holds no weights")
                if damaged := archive.testzip():
                    raise ValueError(f"its part {damaged} fails its checksum")
        with torch.serialization.safe_globals(_HARMLESS):
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if not isinstance(checkpoint, dict):
            raise ValueError("it holds no mapping")
    except Exception as error:  # a damaged archive can make the unpickler raise anything
        raise ConfigError(Diagnostic(_explain(error), Place(str(path)), hint)) from None
    return checkpoint


def load_own(path: Path) -> Checkpoint | None:
    """A checkpoint that this run wrote earlier, if there is one."""
    if not path.exists():
        return None
    checkpoint = load(path, OWN_HINT)
    if "dlk" not in checkpoint:
        raise ConfigError(
            Diagnostic("dlk did not write this checkpoint.", Place(str(path)), OWN_HINT)
        )
    return checkpoint


def _explain(error: Exception) -> str:
    _, refused, rest = str(error).partition("Unsupported global: GLOBAL ")
    if refused:
        return f"this checkpoint holds a {rest.split()[0]}, and loading that could run code."
    if isinstance(error, OSError) and error.filename:
        return f"this checkpoint cannot be read: {error.strerror}."
    return f"this checkpoint is damaged, or is none: {str(error).partition('. ')[0][:200]}."


def unloadable(path: Path) -> list[str]:
    """The classes in a checkpoint that `load` would refuse."""
    with torch.serialization.safe_globals(_HARMLESS):
        return sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))


def is_plain(value: Any) -> bool:
    """Whether torch's safe loader takes this value as it is."""
    if type(value) in (dict, collections.OrderedDict):
        return all(map(is_plain, value)) and all(map(is_plain, value.values()))
    if type(value) in (list, tuple, set):
        return all(map(is_plain, value))
    return type(value) in (type(None), bool, int, float, str, bytes, torch.Tensor)
