"""From a sweep's runs to its tasks: a group for each share of a family, and the rest alone."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dlk.errors import ConfigError
from dlk.execute.runner import Runner
from dlk.fuse import trial
from dlk.fuse.rules import Unfusable, brief, compatibility_key
from dlk.process import devices
from dlk.runs.spec import Job
from dlk.runs.store import record_of
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.sweep import Sweep

MOST_MEMBERS = 64
"""Larger groups are no faster. Each run keeps two files open, of the 256 that macOS allows."""
MOST_BYTES = 2**30


@dataclass
class FusionFamily:
    """Unfinished runs that can share their steps, to be cut into `shares` groups."""

    jobs: list[Job]
    bytes_each: int
    shares: int = 0

    def __post_init__(self) -> None:
        most = min(MOST_MEMBERS, MOST_BYTES // self.bytes_each)
        self.shares = math.ceil(len(self.jobs) / most)

    @property
    def weight(self) -> float:
        """The bytes that each of the family's groups takes."""
        return self.bytes_each * len(self.jobs) / self.shares

    def groups(self) -> list[Task]:
        # Runs with one seed share their dropout masks, which cost as much as the rest of a step.
        jobs = [replace(job, fused=True) for job in sorted(self.jobs, key=lambda j: j.spec.seed)]
        cuts = [len(jobs) * share // self.shares for share in range(self.shares + 1)]
        return [tuple(jobs[start:end]) for start, end in itertools.pairwise(cuts)]


class FusionPlan:
    """A sweep's families. Finished runs count, so that its last run resumes fused, as it began."""

    def __init__(
        self, runner: Runner, jobs: Sequence[Job], refusal: str, isolate: Callable[..., Any]
    ) -> None:
        self._runner, self._isolate = runner, isolate
        self.families: list[FusionFamily] = []
        self.refused: dict[str, list[Job]] = defaultdict(list)
        """The unfinished runs that train alone, by reason."""
        if refusal:
            self._refuse(jobs, refusal)
        elif not all(job.is_finished for job in jobs):
            with devices.one_thread():
                for compatible in self._split(jobs):
                    self._consider(compatible)

    def _split(self, jobs: Sequence[Job]) -> list[list[Job]]:
        found, resolver = defaultdict(list), self._runner.builder.resolver
        for job in jobs:
            try:
                found[compatibility_key(job, resolver.resolve(job.spec.root))].append(job)
            except Unfusable as reason:
                self._refuse([job], str(reason))
        return [some for some in found.values() if not all(job.is_finished for job in some)]

    def _consider(self, jobs: list[Job]) -> None:
        if len(jobs) == 1:
            self._refuse(jobs, "no other run is like it")
            return
        try:
            families = self._isolate(lambda: trial.families(self._runner, jobs))
        except (Exception, SystemExit) as error:  # alone, each run records it in its folder
            self._refuse(jobs, f"building the model raised {brief(error)}")
            return
        for rows, outcome in families:
            some = [jobs[row] for row in rows if not jobs[row].is_finished]
            if outcome.refusal:
                self._refuse(some, outcome.refusal)
            elif 2 * outcome.bytes_each > MOST_BYTES:
                self._refuse(some, f"two of them would take more than {MOST_BYTES >> 30} GiB")
            else:
                self.families.append(FusionFamily(some, outcome.bytes_each))

    def _refuse(self, jobs: Sequence[Job], reason: str) -> None:
        if unfinished := [job for job in jobs if not job.is_finished]:
            self.refused[reason] += unfinished


class FusionQueue(JobQueue):
    """Hands out groups. It cuts them when first asked, as only then are the workers counted."""

    def __init__(self, sweep: Sweep, families: list[FusionFamily], alone: list[Job]) -> None:
        super().__init__(sweep.jobs, [(job,) for job in alone])
        self._sweep, self._families = sweep, families

    @property
    def waiting(self) -> int:
        return super().waiting + sum(len(family.jobs) for family in self._families)

    def take(self) -> Task | None:
        if self._families:
            families, self._families = self._families, []
            _share_out(families, self._sweep.launcher.side_by_side)
            for family in sorted(families, key=lambda family: family.weight):
                self._tasks.extendleft(reversed(family.groups()))
        return super().take()

    def takes_back(self, job: Job) -> bool:
        with contextlib.suppress(ConfigError):
            if job.fused and (record := record_of(job)) and record.left_group:
                text = f"--fuse: some runs go on unfused, because {record.left_group}."
                self._sweep.view.say_once([text])
                self._sweep.view.withdraw(job)
                self._tasks.append((replace(job, fused=False),))
                return True
        return False


def _share_out(families: list[FusionFamily], slots: int) -> None:
    """Cut the largest groups until each worker gets as many."""
    while sum(family.shares for family in families) % slots:
        divisible = [family for family in families if family.shares < len(family.jobs)]
        if not divisible:
            return
        max(divisible, key=lambda family: family.weight).shares += 1
