"""Which rows go to which split or fold. Stored runs depend on it: it must never change."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dlk.data.values import coded

SHARES = (70, 15, 15)


def partition(size: int, labels: pd.Series | None = None) -> np.ndarray:
    """Each row's split: 0, 1 or 2. Labels that look like classes keep their shares."""
    order = _shuffled(size)
    classes = _classes(labels)
    if classes is not None:
        shuffled = classes[order]
        rank = pd.Series(shuffled).groupby(shuffled).cumcount().to_numpy()
        # A class's first row sorts to the very front, so even the rarest class is in train.
        order = order[np.argsort(rank / np.bincount(shuffled)[shuffled], kind="stable")]
    held_out = (size * 15 + 50) // 100
    return np.searchsorted([size - 2 * held_out, size - held_out], np.argsort(order), side="right")


def deal(size: int, labels: pd.Series | None, parts: int) -> np.ndarray:
    """Each row's part. Dealt in the order of the labels, parts share out classes and amounts."""
    order = _shuffled(size)
    if labels is not None:
        keys = labels.to_numpy("float64") if labels.dtype.kind in "iuf" else coded(labels)[0]
        order = order[np.argsort(keys[order], kind="stable")]
    return np.argsort(order) % parts


def by_group(groups: np.ndarray, labels: pd.Series | None, shares: Sequence[int]) -> np.ndarray:
    """Each row's part. Largest first, a group goes where its classes are most lacking.

    `groups` are numbered from 0, and there must be at least one for each part.
    """
    classes = _classes(labels)
    classes = np.zeros_like(groups) if classes is None else classes
    totals, sizes = np.bincount(classes).tolist(), np.bincount(groups)
    contents: list[list[tuple[int, int]]] = [[] for _ in sizes]
    pairs, counts = np.unique(groups * len(totals) + classes, return_counts=True)
    for pair, count in zip(pairs.tolist(), counts.tolist(), strict=True):
        contents[pair // len(totals)].append((pair % len(totals), count))
    held, rows = [[0] * len(totals) for _ in shares], [0] * len(shares)

    def excess(part: int, group: int) -> tuple[int, int]:
        """What the group adds to the part's chi-square, in whole numbers, so nothing rounds."""
        added = sum(
            (count * (2 * held[part][kind] + count) << 32) // (shares[part] * totals[kind])
            for kind, count in contents[group]
        )
        return added, rows[part]

    order, chosen = _shuffled(len(sizes)), np.empty_like(sizes)
    for done, group in enumerate(order[np.argsort(-sizes[order], kind="stable")].tolist()):
        must_fill = rows.count(0) == len(sizes) - done
        options = [part for part, count in enumerate(rows) if not (must_fill and count)]
        chosen[group] = part = min(options, key=lambda part: excess(part, group))
        for kind, count in contents[group]:
            held[part][kind] += count
            rows[part] += count
    return chosen[groups]


def breaks_in(times: np.ndarray, groups: np.ndarray | None) -> np.ndarray:
    """The times at which a part may start: no equal times, and no group, lie on both sides."""
    if groups is None:
        return np.unique(times)[1:]
    spans = pd.Series(times).groupby(groups).agg(["min", "max"]).sort_values("min")
    starts: np.ndarray = spans["min"].to_numpy()[1:]
    return starts[starts > spans["max"].cummax().to_numpy()[:-1]]


def by_time(times: np.ndarray, breaks: np.ndarray, shares: Sequence[int]) -> np.ndarray:
    """Each row's part, earliest first. There must be a break between each two parts."""
    earlier = np.searchsorted(np.sort(times), breaks) * sum(shares)
    chosen = [-1]
    for wanted in np.cumsum(shares)[:-1] * len(times):
        first, spared = chosen[-1] + 1, len(shares) - 1 - len(chosen)
        chosen.append(first + int(abs(earlier[first : len(breaks) - spared] - wanted).argmin()))
    return np.searchsorted(breaks[chosen[1:]], times, side="right")


def _classes(labels: pd.Series | None) -> np.ndarray | None:
    if labels is None:
        return None
    most = max(len(labels) // 5, min(len(labels) // 2, 20))
    return coded(labels)[0] if len(labels.unique()) <= most else None


def _shuffled(size: int) -> np.ndarray:
    """By SplitMix64, spelled out because NumPy's generators may change between releases."""
    mixed = np.arange(1, size + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(mixed ^ (mixed >> np.uint64(31)), kind="stable")
