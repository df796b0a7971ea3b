"""From a sweep's runs to its tasks: a group for each share of a family, and the rest alone."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from dlk.execute.runner import Runner
from dlk.fuse import rules
from dlk.fuse.feed import can_stack
from dlk.fuse.own import trial
from dlk.fuse.parts import build, check_device
from dlk.fuse.rules import Unfusable
from dlk.fuse.trial_step import brief, take_trial_step, weight_bytes
from dlk.process import devices
from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue

MOST_MEMBERS = 64
"""Each holds a lock, which is an open file."""
MOST_BYTES = 2**30

_CPU = torch.device("cpu")


@dataclass
class FusionFamily:
    jobs: list[Job]
    """Its unfinished runs."""
    bytes_each: int
    shares: int = 0

    def __post_init__(self) -> None:
        most = min(MOST_MEMBERS, MOST_BYTES // self.bytes_each)
        self.shares = math.ceil(len(self.jobs) / most)

    @property
    def weight(self) -> float:
        """How large each of its groups is."""
        return self.bytes_each * len(self.jobs) / self.shares

    def groups(self) -> list[Task]:
        # Runs with one seed share their dropout masks, which cost as much as the rest of a step.
        jobs = [replace(job, fused=True) for job in sorted(self.jobs, key=lambda j: j.spec.seed)]
        cuts = [len(jobs) * share // self.shares for share in range(self.shares + 1)]
        return [tuple(jobs[start:end]) for start, end in itertools.pairwise(cuts)]


class Sorting:
    """Finished runs count as family, so a sweep's last run resumes fused, as it began."""

    def __init__(
        self, runner: Runner, jobs: Sequence[Job], refusal: str, isolate: Callable[..., Any]
    ) -> None:
        self.runner, self.builder, self.isolate = runner, runner.builder, isolate
        self.families: list[FusionFamily] = []
        self.refused: dict[str, list[Job]] = defaultdict(list)
        """The unfinished runs that train alone, by reason."""
        if refusal:
            self._refuse(jobs, refusal)
        elif not all(job.is_finished for job in jobs):
            with devices.one_thread():
                for compatible in self._split(jobs, self._key):
                    self._consider(compatible)

    def _key(self, job: Job) -> str:
        resolved = self.builder.resolver.resolve(job.spec.root)
        return (rules.builtin_key if rules.is_plain(resolved) else rules.compatibility_key)(
            job, resolved
        )

    def _split(self, jobs: Sequence[Job], key: Callable[[Job], Any]) -> list[list[Job]]:
        found = defaultdict(list)
        for job in jobs:
            try:
                found[key(job)].append(job)
            except Unfusable as reason:
                self._refuse([job], str(reason))
        return list(found.values())

    def _consider(self, compatible: list[Job]) -> None:
        if all(job.is_finished for job in compatible):
            return
        try:
            self._adopt(compatible)
        except Unfusable as reason:
            self._refuse(compatible, str(reason))
        except (Exception, SystemExit) as error:  # alone, each run records it in its folder
            self._refuse(compatible, f"building the model raised {brief(error)}")

    def _adopt(self, compatible: list[Job]) -> None:
        if len(compatible) == 1:
            raise Unfusable("no other run differs only in its seed, optimizer or budget")
        if not rules.is_plain(resolved := self.builder.resolver.resolve(compatible[0].spec.root)):
            check_device(resolved)
            self._adopt_own(compatible)
            return
        by_seed = self._split(compatible, lambda job: job.spec.seed)
        mixes_seeds, bytes_each = self.isolate(lambda: self._try(by_seed))
        kinds = [compatible] if mixes_seeds else by_seed
        for some in kinds:
            if len(some) == 1:
                self._refuse(some, "padded batches differ by seed, and no other run has this one")
            elif unfinished := [job for job in some if not job.is_finished]:
                self.families.append(FusionFamily(unfinished, bytes_each))

    def _adopt_own(self, compatible: list[Job]) -> None:
        for rows, outcome in self.isolate(lambda: trial.families(self.runner, compatible)):
            some = [compatible[row] for row in rows]
            if outcome.refusal or 2 * outcome.bytes_each > MOST_BYTES:
                self._refuse(some, outcome.refusal or _TOO_LARGE)
            elif unfinished := [job for job in some if not job.is_finished]:
                self.families.append(FusionFamily(unfinished, outcome.bytes_each))

    def _try(self, by_seed: list[list[Job]]) -> tuple[bool, int]:
        """Whether runs of different seeds can share a group, and the memory that each takes."""
        first = build(self.builder, by_seed[0][0], _CPU)
        if 2 * weight_bytes(first.imodel) > MOST_BYTES:
            raise Unfusable(_TOO_LARGE)
        mixes_seeds = can_stack(first.datamodule.train_dataloader())
        other = by_seed[-1 if mixes_seeds else 0][-1]
        bytes_each = take_trial_step([first, build(self.builder, other, _CPU)]).bytes_each
        if 2 * bytes_each > MOST_BYTES:
            raise Unfusable(_TOO_LARGE)
        return mixes_seeds, bytes_each

    def _refuse(self, jobs: Sequence[Job], reason: str) -> None:
        if unfinished := [job for job in jobs if not job.is_finished]:
            self.refused[reason] += unfinished


_TOO_LARGE = f"two of them would take more than {MOST_BYTES >> 30} GiB"


class Groups(JobQueue):
    """It cuts the families when first asked for a task, as only then are the workers counted."""

    def __init__(
        self,
        jobs: Sequence[Job],
        families: list[FusionFamily],
        alone: list[Job],
        slots: Callable[[], int],
    ) -> None:
        super().__init__(jobs, [(job,) for job in alone])
        self._families, self._slots = families, slots

    @property
    def waiting(self) -> int:
        return super().waiting + sum(len(family.jobs) for family in self._families)

    def take(self) -> Task | None:
        if self._families:
            families, self._families = self._families, []
            _share_out(families, self._slots())
            for family in sorted(families, key=lambda family: family.weight):
                self._tasks.extendleft(reversed(family.groups()))
        return super().take()


def _share_out(families: list[FusionFamily], slots: int) -> None:
    """Cut the largest groups until each worker gets as many."""
    while sum(family.shares for family in families) % slots:
        divisible = [family for family in families if family.shares < len(family.jobs)]
        if not divisible:
            return
        max(divisible, key=lambda family: family.weight).shares += 1
