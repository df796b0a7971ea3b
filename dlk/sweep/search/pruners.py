"""When a run is judged, and when its setting is losing. A lower loss is better."""

from __future__ import annotations

import math
import statistics
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt


class Rival(NamedTuple):
    """Another setting, at the rung in question."""

    loss: float
    is_done: bool


class Rung(NamedTuple):
    """A point at which a run is judged."""

    validations: int
    share: Fraction | None = None
    """The share of its own budget at which each run meets this rung, unless there is a `grace`."""


class Pruner(ABC):
    """A rule for stopping. Its constructor's typed parameters are the `config` of `_pruner`."""

    seed: int = 0
    """Seeds the order in which a grid is visited."""
    grace: int | None = None
    shares: Sequence[Fraction] = ()
    """Where the rungs lie in a run's budget, unless `grace` places them by validations."""

    def rung(self, validations: int, before: float, spent: float) -> Rung | None:
        """The rung of a validation that took the spent share of the budget on from `before`."""
        if self.grace:
            return Rung(validations) if self.is_counted_rung(validations, self.grace) else None
        passed = [share for share in self.shares if before + 1e-9 < share <= spent + 1e-9]
        return Rung(validations, passed[-1]) if passed else None

    @abstractmethod
    def is_counted_rung(self, validations: int, grace: int) -> bool:
        """Whether a run is judged after this many validations, in a study that gives `grace`."""

    @abstractmethod
    def loses(self, loss: float, rivals: Sequence[Rival], rung: Rung) -> bool:
        """Whether a setting with this loss at a rung should stop."""


class ASHA(Pruner):
    """Keeps the best third after a ninth of each run's budget, and again after a third of it.

    With `grace` it judges after that many validations, and at each `factor` times more.
    """

    def __init__(
        self,
        grace: PositiveInt | None = None,
        factor: Annotated[int, Field(ge=2)] = 3,
        seed: NonNegativeInt = 0,
    ) -> None:
        self.grace, self.factor, self.seed = grace, factor, seed
        self.shares = [Fraction(1, factor**2), Fraction(1, factor)]

    def is_counted_rung(self, validations: int, grace: int) -> bool:
        rung = grace
        while rung < validations:
            rung *= self.factor
        return rung == validations

    def loses(self, loss: float, rivals: Sequence[Rival], rung: Rung) -> bool:
        # Slow starters are lost at the first rung, so there the number of places is rounded up.
        rounded = math.ceil if rung.share == self.shares[0] else math.floor
        places = max(rounded((len(rivals) + 1) / self.factor), 1)
        return sum(rival.loss < loss for rival in rivals) >= places


class Median(Pruner):
    """Stops what is behind the median of the finished settings, once there are `startup` of them.

    It judges after each ninth of a run's budget; with `grace`, after each validation from then on.
    """

    shares = tuple(Fraction(ninths, 9) for ninths in range(1, 9))

    def __init__(
        self, grace: PositiveInt | None = None, startup: PositiveInt = 3, seed: NonNegativeInt = 0
    ) -> None:
        self.grace, self.startup, self.seed = grace, startup, seed

    def is_counted_rung(self, validations: int, grace: int) -> bool:
        # Every one up to 100, every tenth up to 1,000 and so on: a rung reads the rivals' files.
        stride: int = 10 ** max(len(str(validations)) - 2, 0)
        return validations >= grace and validations % stride == 0

    def loses(self, loss: float, rivals: Sequence[Rival], rung: Rung) -> bool:
        finished = [rival.loss for rival in rivals if rival.is_done]
        return len(finished) >= self.startup and loss > statistics.median(finished)


def likely_budget(
    params: Mapping[str, Any], done: Sequence[tuple[Mapping[str, Any], int]]
) -> float:
    """How many validations a script will report, given the params and the count of each done run.

    A searched value such as `epochs` tells it, if all those counts equal it, or vary in proportion
    to it. Otherwise the longest run does. It is 0 while no run is done.
    """
    counts = {count for _, count in done}
    for key, value in params.items():
        values = [value, *(theirs.get(key) for theirs, _ in done)]
        if all(type(each) is int and each > 0 for each in values):
            ratios = {Fraction(count, theirs[key]) for theirs, count in done}
            if ratios == {1} or (len(ratios) == 1 and len(counts) > 1):
                return float(value * ratios.pop())
    return max(counts, default=0)
