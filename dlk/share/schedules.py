"""The differences between runs that dlk can place in time: budget, patience and schedule."""

from __future__ import annotations

import functools
import json
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from dlk.hashing import hash_text
from dlk.registry import catalog
from dlk.registry.schema import schema_of
from dlk.runs import identity
from dlk.runs.grouping import Run

SCHEDULES = ("constant", "cooldown", "milestones", "linear", "cosine")
"""Each is a factor that follows from the step alone."""


class Schedule(NamedTuple):
    max_epochs: float = math.inf
    max_steps: float = math.inf
    patience: float = math.inf
    scheduler: str = ""
    arguments: str = "{}"
    """The scheduler's, as JSON."""

    def steps(self, per_epoch: int) -> float:
        return min(self.max_epochs * per_epoch, self.max_steps)

    def lr_scheduler(self, per_epoch: int) -> Any:
        """The run's scheduler as it would be built; None if it has none, or cannot have it."""
        return _lr_scheduler(self, per_epoch) if self.scheduler else None


def is_stopper(name: str) -> bool:
    """Whether a callback is dlk's early stopping, or Lightning's on which that is built."""
    lightnings = r"(pytorch_lightning|lightning\.pytorch)\.[\w.:]+[.:]EarlyStopping"
    return name == "early_stopping" or bool(re.fullmatch(lightnings, name))


def split(run: Run) -> tuple[str, Schedule]:
    """A hash of all that the runs of one family share, and this run's schedule."""
    values = {k: v for k, v in run.values.items() if k not in identity.BUDGET_PATHS}
    max_epochs, max_steps = map(identity.limit, identity.budget(run))
    schedule = Schedule(max_epochs, max_steps)
    blocks = {k.removesuffix("._name"): v for k, v in values.items() if k.endswith("._name")}
    stoppers = [path for path, name in blocks.items() if is_stopper(name)]
    if len(stoppers) == 1:
        schedule = schedule._replace(patience=values.pop(f"{stoppers[0]}.config.patience"))
    schedulers = [path for path in blocks if "scheduler" in path.rpartition(".")[2]]
    if len(schedulers) == 1 and blocks[path := schedulers[0]] in SCHEDULES:
        inside = [key for key in values if key.startswith(f"{path}.config.")]
        arguments = {key.rpartition(".")[2]: values.pop(key) for key in sorted(inside)}
        schedule = schedule._replace(scheduler=blocks[path], arguments=json.dumps(arguments))
        values[f"{path}._name"] = None
    inputs = [run.hashes.get("data"), run.hashes.get("weights")]
    return hash_text([json.dumps([values, inputs], sort_keys=True)]), schedule


def in_order(schedule: Schedule) -> tuple[float, float, float]:
    """A sort key that puts the longest run first: it is the trunk of the others."""
    return -schedule.max_steps, -schedule.max_epochs, -schedule.patience


def branch_step(first: Schedule, second: Schedule, per_epoch: int) -> float:
    """The most steps after which both are in one state, and have one rate for the next.

    A run takes its last step itself, so that it ends in its own way. Patience is left aside.
    """
    both = min(first.steps(per_epoch), second.steps(per_epoch)) - 1
    one, other = first.lr_scheduler(per_epoch), second.lr_scheduler(per_epoch)
    if first.scheduler and not (one and other):
        return 0
    if one is None or settings_of(one) == settings_of(other):
        return max(both, 0)
    if both == math.inf:
        return 0
    length = int(both) + 1
    differs = _factors(first, per_epoch, length) != _factors(second, per_epoch, length)
    return max(int(differs.argmax()) - 1 if differs.any() else both, 0)


def trunks(
    schedules: Sequence[Schedule], stored: Sequence[int], per_epoch: int
) -> list[tuple[int | None, float]]:
    """For each of these, in order: the earlier one that it stays with longest, and how long.

    One that starts from a `stored` step is no trunk for those that part before it.
    """
    found: list[tuple[int | None, float]] = []
    for index, schedule in enumerate(schedules):
        earlier = [
            (step, other.patience >= schedule.patience, -place)
            for place, other in enumerate(schedules[:index])
            if (step := branch_step(schedule, other, per_epoch)) >= stored[place]
        ]
        steps, _, place = max(earlier, default=(0, False, 0))
        found.append((-place if steps else None, steps))
    return found


def settings_of(schedule: Any) -> dict[str, Any]:
    """What a schedule was told, as opposed to how far it has come."""
    progress = ("optimizer", "base_lrs", "last_epoch", "verbose")
    told = {k: v for k, v in vars(schedule).items() if k not in progress and k[0] != "_"}
    return told | {"": type(schedule).__name__}


@functools.lru_cache(maxsize=1024)
def _lr_scheduler(schedule: Schedule, per_epoch: int) -> Any:
    import torch

    from dlk.optim.optimizers import SGD

    target, arguments = (
        catalog.lookup("scheduler", schedule.scheduler),
        json.loads(schedule.arguments),
    )
    if "total_steps" in schema_of(target).parameters and "total_steps" not in arguments:
        if schedule.steps(per_epoch) == math.inf:
            return None
        arguments["total_steps"] = int(schedule.steps(per_epoch))
    return target(SGD([torch.zeros(1)], lr=1.0), **arguments)


def _factors(schedule: Schedule, per_epoch: int, length: int) -> Any:
    steps = schedule.steps(per_epoch)
    return _all_factors(schedule, per_epoch, length if steps == math.inf else int(steps))[:length]


@functools.lru_cache(maxsize=128)
def _all_factors(schedule: Schedule, per_epoch: int, length: int) -> Any:
    import numpy as np

    return np.fromiter(
        map(schedule.lr_scheduler(per_epoch).factor_at, range(length)), float, length
    )
