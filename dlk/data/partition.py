"""The 70/15/15 split of a single table. Stored runs depend on it: it must never change."""

from __future__ import annotations

import numpy as np
import pandas as pd

from dlk.data.values import coded


def partition(size: int, labels: pd.Series | None = None) -> dict[str, np.ndarray]:
    """Each split's rows, in file order. Labels that look like classes keep their shares."""
    order = np.argsort(_scramble(np.arange(size, dtype=np.uint64)), kind="stable")
    classes = None if labels is None else _classes(labels)
    if classes is not None:
        shuffled = classes[order]
        rank = pd.Series(shuffled).groupby(shuffled).cumcount().to_numpy()
        # A class's first row sorts to the very front, so even the rarest class is in train.
        order = order[np.argsort(rank / np.bincount(shuffled)[shuffled], kind="stable")]
    held_out = (size * 15 + 50) // 100
    parts = np.split(order, [size - 2 * held_out, size - held_out])
    return dict(zip(("train", "valid", "test"), map(np.sort, parts), strict=True))


def _classes(labels: pd.Series) -> np.ndarray | None:
    try:
        distinct = labels.unique()
    except TypeError:  # each label is a list
        return None
    most = max(len(labels) // 5, min(len(labels) // 2, 20))
    return coded(labels)[0] if len(distinct) <= most else None


def _scramble(numbers: np.ndarray) -> np.ndarray:
    """SplitMix64, spelled out because NumPy's generators may change between releases."""
    mixed = (numbers + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return mixed ^ (mixed >> np.uint64(31))
