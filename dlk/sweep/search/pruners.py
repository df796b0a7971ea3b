"""When a setting is losing. Progress is counted in validations, and a lower loss is better."""

from __future__ import annotations

import statistics
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, NamedTuple

from pydantic import Field, NonNegativeInt, PositiveInt


class Rival(NamedTuple):
    """Another setting, at the rung in question."""

    loss: float
    is_done: bool


class Pruner(ABC):
    """A rule for stopping. Its constructor's typed parameters are the `config` of `_pruner`."""

    seed: int = 0
    """Seeds the order in which a grid is visited."""

    @abstractmethod
    def is_rung(self, validations: int) -> bool:
        """Whether a run is judged after this many validations."""

    @abstractmethod
    def loses(self, loss: float, rivals: Sequence[Rival]) -> bool:
        """Whether a setting with this loss at a rung should stop."""


class ASHA(Pruner):
    """Keeps the best 1 in `factor` after `grace` validations, and at each `factor` times more."""

    def __init__(
        self,
        grace: PositiveInt = 2,
        factor: Annotated[int, Field(ge=2)] = 3,
        seed: NonNegativeInt = 0,
    ) -> None:
        self.grace, self.factor, self.seed = grace, factor, seed

    def is_rung(self, validations: int) -> bool:
        rung = self.grace
        while rung < validations:
            rung *= self.factor
        return rung == validations

    def loses(self, loss: float, rivals: Sequence[Rival]) -> bool:
        places = max((len(rivals) + 1) // self.factor, 1)
        return sum(rival.loss < loss for rival in rivals) >= places


class Median(Pruner):
    """Stops what is behind the median of the finished settings, once there are `startup` of them.

    It begins after `grace` validations.
    """

    def __init__(
        self, grace: PositiveInt = 2, startup: PositiveInt = 5, seed: NonNegativeInt = 0
    ) -> None:
        self.grace, self.startup, self.seed = grace, startup, seed

    def is_rung(self, validations: int) -> bool:
        # Every one up to 100, every tenth up to 1,000 and so on: a rung reads the rivals' files.
        stride: int = 10 ** max(len(str(validations)) - 2, 0)
        return validations >= self.grace and validations % stride == 0

    def loses(self, loss: float, rivals: Sequence[Rival]) -> bool:
        finished = [rival.loss for rival in rivals if rival.is_done]
        return len(finished) >= self.startup and loss > statistics.median(finished)
