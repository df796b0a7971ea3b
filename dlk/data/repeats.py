"""Leaks: rows that are scored although their like was trained on, and copies of the label."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd

from dlk.data.arrays import holds_arrays
from dlk.data.copies import must_recur, row_keys
from dlk.data.forms import joined
from dlk.data.numbers import SAMPLE
from dlk.data.splitting import RunRows
from dlk.data.table import Table, quote

_FEWEST_ROWS = 30


def note_repeated_rows(
    parts: RunRows, inputs: Sequence[str], *, are_texts: bool = False
) -> list[str]:
    """The same lines for every fold. Call it once the columns are known to be sound."""
    keys = {split: row_keys(table, inputs) for split, table in parts.given.items()}
    pooled = [split for split in keys if split != "test"] if parts.folds is not None else ["train"]
    trained = np.concatenate([keys.pop(split) for split in pooled])
    found = [
        (split, [parts.given[split]], np.isin(rows, trained), "a training row")
        for split, rows in keys.items()
    ]
    if parts.folds is not None:
        first = pd.Series(parts.folds).groupby(trained).transform("min").to_numpy()
        tables = [parts.given[split] for split in pooled]
        found.insert(0, ("train and valid", tables, parts.folds != first, "a row of another fold"))
    found = [each for each in found if each[2].any()]
    if found and not are_texts and must_recur(parts.given["train"], inputs):
        return []
    notes = []
    for split, tables, repeated, other in found:
        origin = joined([table.only(inputs[0]) for table in tables]).origin
        notes.append(str(origin.fault(int(repeated.argmax()), _say(split, repeated, other))))
    return notes


def note_repeated_texts(texts: Mapping[str, Iterable[object]]) -> list[str]:
    """For splits that are no tables."""
    keys = {split: np.fromiter(map(hash, rows), "int64") for split, rows in texts.items()}
    trained = keys.pop("train")
    found = {split: np.isin(rows, trained) for split, rows in keys.items()}
    return [_say(split, rows, "a training row") for split, rows in found.items() if rows.any()]


def note_label_copies(train: Table, label: str, inputs: Sequence[str]) -> list[str]:
    """Inputs that only spell the label another way, as `label_name` or pandas' `label.1` do."""
    head = train.select(np.arange(len(train)) < SAMPLE)
    labels = row_keys(head, [label])
    classes = pd.factorize(labels)[0]
    if len(head) < _FEWEST_ROWS or not classes.any():
        return []

    def is_copy(name: str) -> bool:
        keys = row_keys(head, [name])
        if 2 * classes.max() > len(head):  # any two columns of distinct values would pair up
            return np.array_equal(keys, labels)
        return np.array_equal(pd.factorize(keys)[0], classes)

    return [
        f"{quote(name)} gives the label away; if new rows will lack it, the scores are too good: "
        f'give the datamodule columns: {{{quote(name)}: "ignore"}}'
        for name in inputs
        if not holds_arrays(head.column(name)) and is_copy(name)
    ]


def _say(split: str, repeated: np.ndarray, other: str) -> str:
    count = f"{repeated.sum():,} of {len(repeated):,} {split} rows"
    return f"{count} repeat the input of {other}; if they are copies, the scores are too good"
