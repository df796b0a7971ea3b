"""All the statistics: means, whether a lead is more than noise, and who stays in a race."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Literal, NamedTuple

Losses = Mapping[Hashable, float]
"""A setting's scores by replicate, signed so that smaller is better."""
Finding = Literal["clear", "noise", "tie", "single", "flat"]

# The promise is 5%. The rest is room for scores that are not normally distributed.
LEVEL = 0.04
LEVEL_TEXT = f"{LEVEL:.0%}"
SEQUENTIAL_TEST = "sequential t-test"
_DROP_LEVEL = 0.01
_ROUNDING = 1e-6  # a few last bits of a float32


def mean(values: Collection[float]) -> float:
    """The mean, also of values whose sum is beyond the largest float."""
    scale = max(map(abs, values))
    if scale < 1e300 or math.isinf(scale):
        return math.fsum(value / len(values) for value in values)
    return math.fsum(value / scale for value in values) / len(values) * scale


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
        center = mean(values)
        return cls(center, math.hypot(*(value - center for value in values)) / math.sqrt(n - 1), n)


class Lead(NamedTuple):
    """The best setting against one other."""

    size: float
    """Over the replicates that were compared, where it can be negative."""
    pairs: int
    """How many replicates were compared one to one; 0 if the two share too few."""
    finding: Finding
    """No test is possible if a side has a "single" score, or if both are "flat", never varying."""
    p: float = 1.0
    looks: int = 1
    """How many times a race may test, which share the level between them."""

    @property
    def test(self) -> str:
        """The test and the level that were used, in words."""
        shared = f", shared by {self.looks} looks" if self.looks > 1 else ""
        return f"{'paired ' if self.pairs else ''}t-test at the {LEVEL_TEXT} level{shared}"

    @property
    def is_close(self) -> bool:
        return self.finding in ("noise", "tie")


def weigh(best: Losses, others: Sequence[Losses], looks: int = 1) -> list[Lead]:
    """The lead over each other setting. Holm's correction allows for having picked the best."""
    leads = [_test(best, other)._replace(looks=looks) for other in others]
    for passed, index in enumerate(sorted(range(len(leads)), key=lambda i: leads[i].p)):
        if leads[index].p > LEVEL / looks / (len(leads) - passed):
            break
        leads[index] = leads[index]._replace(finding="clear")
    return leads


def is_settled(best: Losses, others: Sequence[Losses], looks: int, margin: float) -> bool:
    """Whether a race can end: each other setting is beaten, or cannot be better by `margin`."""
    for other, lead in zip(others, weigh(best, others, looks), strict=True):
        if lead.finding == "clear":
            continue
        if not lead.pairs:
            return False
        ours, theirs = ([side[r] for r in best if r in other] for side in (best, other))
        if lead.pairs > 2 and len({*ours}) == len({*theirs}) == 1:
            continue  # no replicate changes either score, so more would tell nothing
        error = _sd_of_differences(ours, theirs) / math.sqrt(lead.pairs)
        if not margin or t_quantile(LEVEL / looks, lead.pairs - 1) * error - lead.size > margin:
            return False
    return True


def reach(settings: Sequence[Losses]) -> float:
    """How far a mean may trail the best by luck, by the noise that all these settings show.

    What a replicate does to all of them alike, as a hard fold does, is no noise.
    """
    shared = [replicate for replicate in settings[0] if all(replicate in s for s in settings)]
    freedom = (len(settings) - 1) * (len(shared) - 1)
    if freedom < 1:
        return math.inf
    rows = [[losses[replicate] for replicate in shared] for losses in settings]
    rows = [
        [value - center for value in row] for row, center in zip(rows, map(mean, rows), strict=True)
    ]
    effects = [mean(column) for column in zip(*rows, strict=True)]
    residuals = (value - effect for row in rows for value, effect in zip(row, effects, strict=True))
    error = math.hypot(*residuals) * math.sqrt(2 / len(shared) / freedom)
    # Scores that move in steps can show no noise at all on a few replicates.
    return t_quantile(2 * _DROP_LEVEL, freedom) * error if error else math.inf


def t_quantile(level: float, freedom: float) -> float:
    """The value of Student's t whose two-sided p-value is `level`."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - level / 2))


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


class Verdict(NamedTuple):
    """B against A, on the replicates that both have."""

    word: Literal["better", "worse", "same", "undecided"]
    difference: float | None
    """B's mean minus A's."""
    interval: tuple[float, float] | None
    """Holds the true difference at all the looks at once, 95 times in 100. None without a test."""
    n: int


def _radius(a: list[float], b: list[float]) -> float:
    """Half the width of the interval for B minus A, after this many pairs.

    Over all the looks that anyone could take, the levels give under 5% of false verdicts. Most of
    that is spent from 5 to 12 pairs, where the usual verdicts fall. The tests simulate both.

    Where a seed does much the same to both sides, the paired test decides alone. Where an edit
    reshuffles the noise, Welch's has up to twice its degrees of freedom, and the paired one need
    only agree at a laxer level.
    """
    n = len(a)
    level = 0.02 * min((n / 10) ** 2, (10 / n) ** 4)
    x, y = ((Stat.of(side).sd or 0) ** 2 for side in (a, b))
    welch = t_quantile(level, (n - 1) * (x + y) ** 2 / (x * x + y * y)) * math.sqrt(x + y)
    sd = _sd_of_differences(a, b)
    strict, lax = (t_quantile(each, n - 1) * sd for each in (level / 3, level * 3))
    return min(strict, max(welch, lax)) / math.sqrt(n)


def paired_verdict(
    a: Sequence[float], b: Sequence[float], mode: str, margin: float | None = None
) -> Verdict:
    """Whether B's scores are better than A's. It may be asked again after each further pair."""
    n, scale = len(a), max(map(abs, [*a, *b]), default=0) or 1
    old, new = ([value / scale for value in side] for side in (a, b))
    difference = mean(b) - mean(a) if n else None
    if difference is None or max(Stat.of(side).sd or 0 for side in (old, new)) <= _ROUNDING:
        return Verdict("undecided", difference, None, n)  # nothing shows how large the noise is
    # Scores that vary with the seed, and yet agree to the last bit, come from one computation.
    radius = 0 if n > 2 and old == new else _radius(old, new) * scale
    interval = low, high = difference - radius, difference + radius
    if margin is not None and -margin <= low and high <= margin:
        return Verdict("same", difference, interval, n)
    if low <= 0 <= high or abs(difference) <= _ROUNDING * scale:
        return Verdict("undecided", difference, interval, n)
    return Verdict("better" if (low > 0) == (mode == "max") else "worse", difference, interval, n)
