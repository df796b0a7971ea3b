"""Which rows are copies of one another, so that no split of dlk's parts them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, TypeVar

import numpy as np
import pandas as pd

from dlk.data import partition
from dlk.data.arrays import each_array, holds_arrays
from dlk.data.splits import SPLITS
from dlk.data.table import Table

Repeats = Literal["together", "allow"]
T = TypeVar("T")

_FEW_VALUES = 20
_FEWEST_DISTINCT = 30
"""With fewer distinct inputs, a split that had none of train's would leave little to learn from."""


def together(
    parts: np.ndarray,
    keys: np.ndarray,
    labels: pd.Series | None,
    shares: Sequence[int],
    notes: list[str],
) -> np.ndarray:
    """Each row's part: as in `parts`, unless that has rows with equal `keys` in two of them."""
    groups, distinct = pd.factorize(keys)
    is_parted = len(np.unique(groups * len(shares) + parts)) > len(distinct)
    if not is_parted or len(distinct) < max(_FEWEST_DISTINCT, len(shares)):
        return parts
    count = f"{len(keys) - len(distinct):,} of {len(keys):,} rows"
    notes.append(f"{count} repeat the input of another; copies stay in one split and one fold")
    return partition.by_group(groups, labels, shares)


def split_texts(
    rows: Sequence[T], texts: Iterable[object], repeats: Repeats, notes: list[str]
) -> dict[str, list[T]]:
    """The rows of one file as train, valid and test. `texts` holds the input of each."""
    parts, keys = partition.partition(len(rows)), np.fromiter(map(hash, texts), "int64")
    if repeats == "together":
        parts = together(parts, keys, None, partition.SHARES, notes)
    return {name: list(itertools.compress(rows, parts == n)) for n, name in enumerate(SPLITS)}


def must_recur(train: Table, inputs: Sequence[str]) -> bool:
    """Whether the columns have so few values that most of their combinations occur."""
    counts = [len(np.unique(row_keys(train, [name]))) for name in inputs]
    combinations = len(np.unique(row_keys(train, inputs)))
    return max(counts) <= _FEW_VALUES and math.prod(counts) <= 2 * combinations


def row_keys(table: Table, names: Sequence[str]) -> np.ndarray:
    """A number for each row, equal for those that agree in these columns."""
    keys = np.zeros(len(table), "uint64")
    for name in names:
        cells = table.column(name)
        if cells.ndim == 1 and cells.dtype.kind in "biuf":
            own = pd.util.hash_array(cells.to_numpy("float64", na_value=np.nan))
        elif holds_arrays(cells):
            arrays = cells if isinstance(cells, np.ndarray) else each_array(table, name)
            own = np.fromiter((hash(each.tobytes()) for each in arrays), "int64", len(cells))
        else:
            texts = (text.strip().casefold() for text in table.texts(name))
            own = np.fromiter(map(hash, texts), "int64", len(cells))
        keys = keys * np.uint64(0x100000001B3) + own.view("uint64")
    return keys
