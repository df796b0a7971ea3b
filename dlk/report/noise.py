"""Whether the best of several settings leads by more than its replicates explain."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

Losses = Mapping[Hashable, float]
"""A setting's scores by replicate, signed so that smaller is better."""
Finding = Literal["clear", "noise", "tie", "single", "flat"]

# The promise is 5%. The rest is room for scores that are not normally distributed.
LEVEL = 0.04
_ROUNDING = 1e-6  # a few last bits of a float32


class Stat(NamedTuple):
    mean: float
    sd: float | None
    """The sample standard deviation; None for one value."""
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Stat:
        n = len(values)
        if min(values) == max(values):
            return cls(values[0], 0.0 if n > 1 else None, n)
        mean = math.fsum(value / n for value in values)
        return cls(mean, math.hypot(*(value - mean for value in values)) / math.sqrt(n - 1), n)


class Lead(NamedTuple):
    """The best setting against one other."""

    size: float
    """Over the replicates that were compared, where it can be negative."""
    pairs: int
    """How many replicates were compared one to one; 0 if the two share too few."""
    finding: Finding
    """No test is possible if a side has a "single" score, or if both are "flat", never varying."""
    p: float = 1.0

    @property
    def is_close(self) -> bool:
        return self.finding in ("noise", "tie")

    @property
    def is_very_close(self) -> bool:
        """Within noise even if these two had been the only settings."""
        return self.is_close and self.p > LEVEL


def weigh(best: Losses, others: Sequence[Losses]) -> list[Lead]:
    """The lead over each other setting. Holm's correction allows for having picked the best."""
    leads = [_test(best, other) for other in others]
    for passed, index in enumerate(sorted(range(len(leads)), key=lambda i: leads[i].p)):
        if leads[index].p > LEVEL / (len(leads) - passed):
            break
        leads[index] = leads[index]._replace(finding="clear")
    return leads


def two_sided_p(t: float, freedom: int) -> float:
    """The two-sided p-value of Student's t, with this many degrees of freedom."""
    from scipy.special import stdtr  # slow to import, and most commands test nothing

    return float(2 * stdtr(freedom, -abs(t)))


def _test(best: Losses, other: Losses) -> Lead:
    shared = [replicate for replicate in best if replicate in other]
    pairs = len(shared) if shared[1:] else 0
    sides = [[side[r] for r in (shared if pairs else side)] for side in (best, other)]
    scale = max(map(abs, itertools.chain(*sides))) or 1
    ours, theirs = ([value / scale for value in side] for side in sides)
    a, b = Stat.of(ours), Stat.of(theirs)
    gap = b.mean - a.mean
    if abs(gap) <= _ROUNDING:
        return Lead(gap * scale, pairs, "tie")
    if a.sd is None or b.sd is None:
        return Lead(gap * scale, pairs, "single")
    if max(a.sd, b.sd) <= _ROUNDING:
        return Lead(gap * scale, pairs, "flat")
    if pairs:
        error = _sd_of_differences(ours, theirs) / math.sqrt(pairs)
    else:
        error = math.hypot(a.sd / math.sqrt(a.n), b.sd / math.sqrt(b.n))
    p = two_sided_p(gap / error, min(a.n, b.n) - 1) if gap > 0 else 1.0
    return Lead(gap * scale, pairs, "noise", p)


def _sd_of_differences(ours: list[float], theirs: list[float]) -> float:
    sd = Stat.of([b - a for a, b in zip(ours, theirs, strict=True)]).sd
    if sd and sd > _ROUNDING:
        return sd
    # Scores that move in steps, as an accuracy does, often differ by the same amount on each
    # replicate. Each is then known only to within the smallest step that can be seen.
    steps = (b - a for a, b in itertools.pairwise(sorted(ours + theirs)))
    return min((step for step in steps if step > _ROUNDING), default=_ROUNDING) / math.sqrt(6)
