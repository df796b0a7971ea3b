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


class Timeline(NamedTuple):
    max_epochs: float = math.inf
    max_steps: float = math.inf
    patience: float = math.inf
    scheduler: str = ""
    arguments: str = "{}"
    """The scheduler's, as JSON."""

    def steps(self, per_epoch: int) -> float:
        return min(self.max_epochs * per_epoch, self.max_steps)

    def schedule(self, per_epoch: int) -> Any:
        """The run's scheduler as it would be built; None if it has none, or cannot have it."""
        return _schedule(self, per_epoch) if self.scheduler else None


def is_stopper(name: str) -> bool:
    """dlk's, or the one of Lightning's on which it is built."""
    lightnings = r"(pytorch_lightning|lightning\.pytorch)\.[\w.:]+[.:]EarlyStopping"
    return name == "early_stopping" or bool(re.fullmatch(lightnings, name))


def split(run: Run) -> tuple[str, Timeline]:
    """A hash of all that the runs of one family share, and this run's timeline."""
    values = {k: v for k, v in run.values.items() if k not in identity.BUDGET_PATHS}
    max_epochs, max_steps = map(identity.limit, identity.budget(run))
    timeline = Timeline(max_epochs, max_steps)
    blocks = {k.removesuffix("._name"): v for k, v in values.items() if k.endswith("._name")}
    stoppers = [path for path, name in blocks.items() if is_stopper(name)]
    if len(stoppers) == 1:
        timeline = timeline._replace(patience=values.pop(f"{stoppers[0]}.config.patience"))
    schedulers = [path for path in blocks if "scheduler" in path.rpartition(".")[2]]
    if len(schedulers) == 1 and blocks[path := schedulers[0]] in SCHEDULES:
        inside = [key for key in values if key.startswith(f"{path}.config.")]
        arguments = {key.rpartition(".")[2]: values.pop(key) for key in sorted(inside)}
        timeline = timeline._replace(scheduler=blocks[path], arguments=json.dumps(arguments))
        values[f"{path}._name"] = None
    inputs = [run.hashes.get("data"), run.hashes.get("weights")]
    return hash_text([json.dumps([values, inputs], sort_keys=True)]), timeline


def in_order(timeline: Timeline) -> tuple[float, float, float]:
    """The longest first: it is the trunk of the others."""
    return -timeline.max_steps, -timeline.max_epochs, -timeline.patience


def parting(first: Timeline, second: Timeline, per_epoch: int) -> float:
    """The most steps after which both are in one state, and have one rate for the next.

    A run takes its last step itself, so that it ends in its own way. Patience is left aside.
    """
    both = min(first.steps(per_epoch), second.steps(per_epoch)) - 1
    one, other = first.schedule(per_epoch), second.schedule(per_epoch)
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
    timelines: Sequence[Timeline], stored: Sequence[int], per_epoch: int
) -> list[tuple[int | None, float]]:
    """For each of these, in order: the earlier one that it stays with longest, and how long.

    One that starts from a `stored` step is no trunk for those that part before it.
    """
    found: list[tuple[int | None, float]] = []
    for index, timeline in enumerate(timelines):
        earlier = [
            (step, other.patience >= timeline.patience, -place)
            for place, other in enumerate(timelines[:index])
            if (step := parting(timeline, other, per_epoch)) >= stored[place]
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
def _schedule(timeline: Timeline, per_epoch: int) -> Any:
    import torch

    from dlk.optim.optimizers import SGD

    target, arguments = (
        catalog.lookup("scheduler", timeline.scheduler),
        json.loads(timeline.arguments),
    )
    if "total_steps" in schema_of(target).parameters and "total_steps" not in arguments:
        if timeline.steps(per_epoch) == math.inf:
            return None
        arguments["total_steps"] = int(timeline.steps(per_epoch))
    return target(SGD([torch.zeros(1)], lr=1.0), **arguments)


def _factors(timeline: Timeline, per_epoch: int, length: int) -> Any:
    steps = timeline.steps(per_epoch)
    return _all_factors(timeline, per_epoch, length if steps == math.inf else int(steps))[:length]


@functools.lru_cache(maxsize=128)
def _all_factors(timeline: Timeline, per_epoch: int, length: int) -> Any:
    import numpy as np

    return np.fromiter(map(timeline.schedule(per_epoch).factor_at, range(length)), float, length)
