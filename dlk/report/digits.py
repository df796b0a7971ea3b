"""How many digits a metric is shown with."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from dlk.report.noise import Stat
from dlk.runs.store import COSTS

COUNTERS = ("step", "global_step", "epoch")
"""Metrics that say how far a run got, and are no scores."""
_MOST_EXTRA = 4


class Digits(NamedTuple):
    """The format of one metric's numbers."""

    decimals: int | None = None
    """Without it, a number's size decides, and a tiny or huge one gets an exponent."""
    extra: int = 0
    """How many more digits than that."""
    scale: int = 1
    is_chosen: bool = False
    """Whether the user gave `decimals`, which then also holds for a deviation too small for it."""

    @classmethod
    def of(
        cls,
        metric: str,
        stats: Iterable[Stat | None],
        decimals: int | None = None,
        percent: bool = False,
    ) -> Digits:
        """Enough digits to tell these means apart and to show their deviations."""
        known = [stat for stat in stats if stat]
        # A user's own "parameters" may be in millions.
        is_count = all(stat.mean % 1 == 0 or stat.mean > 1000 for stat in known)
        if metric in COUNTERS or (metric == "parameters" and is_count):
            return cls(0)
        scale = 100 if percent and metric not in COSTS else 1
        if decimals is not None:
            return cls(decimals, scale=scale, is_chosen=True)
        usual = 1 if metric == "seconds" else 2 if scale == 100 else None
        # Beyond six digits, scores differ by a float32's rounding.
        different = len({f"{stat.mean:.6g}" for stat in known})
        spreads = [stat for stat in known if (stat.sd or 0) > 1e-6 * abs(stat.mean)]
        for digits in (cls(usual, extra, scale) for extra in range(_MOST_EXTRA + 1)):
            tells_apart = len({float(digits.number(stat.mean)) for stat in known}) >= different
            if tells_apart and all(float(digits._deviation(stat)) for stat in spreads):
                break
        return digits

    def number(self, value: float) -> str:
        value *= self.scale
        if self.decimals is not None:
            return f"{value:.{self.decimals + self.extra}f}"
        if type(value) is int and abs(value) < 10**9:
            return str(value)
        if value and not 0.001 <= abs(value) < 1e6:
            return f"{value:.{2 + self.extra}e}"
        return f"{value:.{(4 if abs(value) < 100 else 2) + self.extra}f}"

    def stat(self, stat: Stat | None) -> str:
        """A mean, with its standard deviation if it has one and is no whole number."""
        if stat is None:
            return "-"
        if stat.sd is None or (self.decimals == 0 and not self.is_chosen):
            return self.number(stat.mean)
        sd = self._deviation(stat)
        if stat.sd and not float(sd) and not self.is_chosen:
            sd = f"{stat.sd * self.scale:.0e}"
        return f"{self.number(stat.mean)} ± {sd}"

    def _deviation(self, stat: Stat) -> str:
        mean, sd = self.number(stat.mean), stat.sd or 0
        if "e" in mean or "." not in mean:
            return self.number(sd) if sd else "0"
        return f"{sd * self.scale:.{len(mean.partition('.')[2])}f}"
