"""Learning-rate schedules. Each is a factor on the optimizer's own rates."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

Warmup = NonNegativeInt | Annotated[float, Field(gt=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]

_REMAINING: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


class _Schedule(LRScheduler):
    """Rises linearly through `warmup` steps, then follows `after_warmup`."""

    interval = "step"

    def __init__(self, optimizer: Optimizer, warmup: int) -> None:
        self.warmup = warmup
        super().__init__(optimizer)

    def after_warmup(self, steps: int) -> float:
        return 1.0

    def factor_at(self, step: int) -> float:
        warming = step < self.warmup
        return (step + 1) / self.warmup if warming else self.after_warmup(step - self.warmup)

    def get_lr(self) -> list[float]:  # type: ignore[override]
        factor = self.factor_at(self.last_epoch)
        return [float(rate) * factor for rate in self.base_lrs]


def _known(total_steps: int) -> int:
    if not 0 <= total_steps < math.inf:
        raise ValueError("the run has no known length: give the scheduler `total_steps`")
    return total_steps


class Constant(_Schedule):
    """The optimizer's rate, after `warmup` steps."""

    def __init__(self, optimizer: Optimizer, warmup: NonNegativeInt = 0) -> None:
        super().__init__(optimizer, warmup)


class Linear(_Schedule):
    """Falls in a line to `final` times the rate. A `warmup` below 1 is a share of all steps."""

    shape = "linear"

    def __init__(
        self, optimizer: Optimizer, total_steps: PositiveInt, warmup: Warmup = 0, final: Share = 0.0
    ) -> None:
        self.total_steps = _known(total_steps)
        self.final = final
        super().__init__(optimizer, round(warmup * total_steps if warmup < 1 else warmup))

    def after_warmup(self, steps: int) -> float:
        progress = min(steps / max(self.total_steps - self.warmup, 1), 1.0)
        return self.final + (1 - self.final) * _REMAINING[self.shape](progress)


class Cosine(Linear):
    """Falls along half a cosine to `final` times the rate. `warmup` is as for `linear`."""

    shape = "cosine"


class Cooldown(_Schedule):
    """Stays at the rate, then falls to 0 over the last `share` of the run, by `shape`.

    `warmup` is as for `linear`. "sqrt" is 1 - sqrt(progress), from Hägele et al. (2024).
    """

    def __init__(
        self,
        optimizer: Optimizer,
        total_steps: PositiveInt,
        warmup: Warmup = 0,
        share: Share = 0.2,
        shape: Literal["linear", "cosine", "sqrt"] = "linear",
    ) -> None:
        self.total_steps = _known(total_steps)
        self.shape = shape
        warmup = round(warmup * total_steps if warmup < 1 else warmup)
        self.start = max(total_steps - round(share * total_steps), warmup)
        """The last step at the full rate, counted from 0."""
        super().__init__(optimizer, warmup)

    def after_warmup(self, steps: int) -> float:
        falling = max(steps + self.warmup - self.start, 0)
        return _REMAINING[self.shape](min(falling / max(self.total_steps - self.start, 1), 1.0))


class Milestones(_Schedule):
    """Multiplies the rate by `factor` once each number of steps in `at` has been taken."""

    def __init__(
        self,
        optimizer: Optimizer,
        at: list[NonNegativeInt],
        factor: NonNegativeFloat = 0.1,
        warmup: NonNegativeInt = 0,
    ) -> None:
        self.at = at
        self.factor = factor
        super().__init__(optimizer, warmup)

    def after_warmup(self, steps: int) -> float:
        return self.factor ** sum(step <= steps + self.warmup for step in self.at)


class WarmupDecay(_Schedule):
    """After warm-up, decay^(steps/decay_steps), or 1/(1 + decay * iterations of `itersize`)."""

    def __init__(
        self,
        optimizer: Optimizer,
        steps_per_iteration: PositiveFloat,
        warmup: NonNegativeInt = 0,
        decay: NonNegativeFloat = 1.0,
        decay_type: Literal["exponential", "linear"] = "exponential",
        decay_steps: PositiveInt = 1000,
    ) -> None:
        self.steps_per_iteration = steps_per_iteration
        self.decay = decay
        self.decay_type = decay_type
        self.decay_steps = decay_steps
        super().__init__(optimizer, warmup)

    def after_warmup(self, steps: int) -> float:
        if self.decay_type == "exponential":
            return float(self.decay ** (steps / self.decay_steps))
        return 1 / (1 + self.decay * steps / self.steps_per_iteration)


class Plateau(ReduceLROnPlateau):
    """Multiplies the rate by `factor` after `patience` epochs in which `monitor` got no better."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: Annotated[float, Field(gt=0, lt=1)] = 0.5,
        patience: NonNegativeInt = 2,
        min_lr: NonNegativeFloat = 0.0,
        monitor: str = "val_loss",
        mode: Literal["min", "max"] = "min",
    ) -> None:
        super().__init__(optimizer, mode=mode, factor=factor, patience=patience, min_lr=min_lr)
        self.monitor = monitor
