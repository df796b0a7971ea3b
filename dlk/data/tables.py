"""From `data_path` to splits: a pickle, a folder of tables, one table or a sample set."""

from __future__ import annotations

import hashlib
import pickle
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlk.data.files import FORMATS, format_of, read_table
from dlk.data.forms import as_table
from dlk.data.opening import digest_of, existing, files_in, note_unread, opened
from dlk.data.splits import SPLIT_NAMES, SPLITS, Splits
from dlk.data.splitting import Splitting
from dlk.data.table import TEXT, Origin, Table, file_error, listing
from dlk.errors import ConfigError, Diagnostic, did_you_mean

PICKLES = (".pkl", ".pickle")
_SAMPLES = ("breast_cancer", "diabetes", "digits", "iris", "wine")


def read_tables(
    data_path: str,
    splitting: Splitting | None = None,
    text: Collection[str] = (),
    target: str | None = None,
) -> Splits:
    """A pickle's splits come as they were stored, and all others as DataFrames.

    `splitting` says how a single table is split. In a CSV or TSV, columns of numbers become
    numbers, except those named in `text`, which stay as typed.
    """
    splitting = splitting or Splitting()
    label = splitting.label or ""
    text = [*text, label] if splitting.label_separator or target == "text" else text
    if data_path.startswith("sklearn:"):
        frame = _read_sample(data_path.removeprefix("sklearn:"))
        digest = hashlib.sha256(frame.to_numpy("<f8").tobytes()).hexdigest()
        return _split(as_table(frame, Origin(data_path)), splitting, digest)
    path = existing(data_path)
    if path.is_dir():
        return _read_folder(path, splitting, text)
    if format_of(path) in FORMATS:
        table = read_table(path, text=text, expect=text, label=label)
        return _split(table, splitting, digest_of({"all": path}))
    return _read_pickle(path)


def _find_splits(folder: Path) -> dict[str, Path]:
    """The folder's `train` file, and `valid` and `test` where it has them, in that order."""
    found: dict[str, Path] = {}
    files = files_in(folder)
    for path in files:
        kind = format_of(path)
        split = SPLIT_NAMES.get(path.name.lower().removesuffix(".gz").removesuffix(kind))
        if split and kind in FORMATS and found.setdefault(split, path) != path:
            message = f"both {found[split].name} and {path.name} could be the {split} split."
            raise file_error(folder, message, "Move one of them away.")
    if "train" not in found:
        message = f"this folder has no file named train with one of {', '.join(FORMATS)}."
        hint = f"It has: {listing(path.name for path in files) or 'no files'}."
        raise file_error(folder, message, hint)
    return {split: found[split] for split in SPLITS if split in found}


def _read_folder(folder: Path, splitting: Splitting, text: Collection[str]) -> Splits:
    paths = _find_splits(folder)
    splits = Splits(digest=digest_of(paths))
    splits.notes = note_unread(folder, paths.values())
    expect = text
    for split, path in paths.items():
        table = read_table(path, text=text, expect=expect, label=splitting.label or "")
        splits[split], splits.origins[split] = table.frame(), table.origin
        if split == "train":
            if len(table) and "valid" not in paths:
                splits.notes += splitting.note_unused_marks(table, is_train=True)
            # A code such as 007 must stay text in a split that happens to hold only digits.
            text = [*text, *(name for name, cells in table.columns.items() if cells.dtype == TEXT)]
    return splits


def _split(table: Table, splitting: Splitting, digest: str) -> Splits:
    notes: list[str] = []
    parts = splitting.cut(table, notes)
    notes += splitting.note_unused_marks(table)
    pieces: dict[str, dict[str, Any]] = {split: {} for split in parts}
    # Masks, as taking by index makes Arrow first join a column's chunks into a copy.
    masks = {split: np.isin(np.arange(len(table)), rows) for split, rows in parts.items()}
    # Column by column, so that the table is never held twice.
    for name in list(table.columns):
        cells = table.columns.pop(name)
        for split, mask in masks.items():
            pieces[split][name] = cells.array[mask]
    splits = Splits({split: pd.DataFrame(pieces[split], copy=False) for split in parts}, digest)
    splits.origins = {split: table.origin.select(rows) for split, rows in parts.items()}
    splits.notes, splits.is_cut = notes, not splitting.split_column
    return splits


def _read_pickle(path: Path) -> Splits:
    layout = 'It must hold {"data": {"train": ..., "valid": ..., "test": ...}}.'
    with opened(path) as file:
        # Under another name, only a file that starts as a pickle does is unpickled.
        if format_of(path) not in PICKLES and file.read(1) != pickle.PROTO:
            hint = f"Save it as one of {', '.join(FORMATS + PICKLES)}."
            raise file_error(path, "dlk does not read this kind of file.", hint)
        file.seek(0)
        try:
            content: Any = pickle.load(file)
        except Exception as error:  # unpickling runs code, which can raise anything
            message = f"this pickle cannot be loaded: {type(error).__name__}: {error}"
            hint = "It must be whole, and the classes in it importable: see `_plugins`."
            raise file_error(path, message, hint) from None
    stored = content.get("data", content) if isinstance(content, Mapping) else content
    if not isinstance(stored, Mapping):
        raise file_error(path, f"this pickle holds a {type(stored).__name__}.", layout)
    splits = Splits(digest=digest_of({"pickle": path}))
    for name, split in stored.items():
        if split is not None:
            taken = "valid" in stored or "valid" in splits
            name = str(name if taken else SPLIT_NAMES.get(name, name))
            splits[name], splits.origins[name] = split, Origin(str(path), name)
    if "train" not in splits:
        message = f"this pickle has no train split, only {listing(stored) or 'an empty dict'}."
        raise file_error(path, message, layout)
    if others := [name for name in splits if name not in SPLITS]:
        splits.notes.append(f"{path}: only train, valid and test are used, not {listing(others)}")
    return splits


def _read_sample(name: str) -> pd.DataFrame:
    if name not in _SAMPLES:
        hint = f"{did_you_mean(name, _SAMPLES)}There are: {', '.join(_SAMPLES)}."
        raise ConfigError(Diagnostic(f'there is no sample set "sklearn:{name}".', hint=hint))
    # Imported here so that other data never waits for it.
    from sklearn import datasets

    bunch = getattr(datasets, f"load_{name}")()
    frame = pd.DataFrame(bunch.data, columns=[str(name) for name in bunch.feature_names])
    return frame.assign(label=bunch.target)
