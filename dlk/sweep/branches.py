"""Runs that begin alike: each is held back until its trunk has passed their parting."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence

from dlk.runs.spec import Job, RunResult
from dlk.share.families import BranchFamily, has_begun
from dlk.share.points import read_status
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue


class Branches(JobQueue):
    def __init__(
        self, jobs: Sequence[Job], order: Sequence[Job], families: Sequence[BranchFamily]
    ) -> None:
        from dlk.share.branching import Branching

        self._families = {job: family for family in families for job in family.jobs}
        alone = [job for job in order if not job.is_finished and job not in self._families]
        super().__init__(jobs, [(job,) for job in alone])
        self._held = [
            dataclasses.replace(job, hooks=(Branching(job.name, family),))
            for family in families
            for job in family.jobs
        ]
        # A long trunk that began last would leave the other workers idle.
        self._held.sort(key=lambda job: job != self._families[job].jobs[0])
        self._unended = set(self._held)
        self._started: set[Job] = set()

    @property
    def waiting(self) -> int:
        return super().waiting + len(self._held)

    def take(self) -> Task | None:
        statuses = {job: read_status(job.folder) for job in self._started & self._unended}
        for job in self._held:
            family = self._families[job]
            is_unborn = job != family.jobs[0] and family.jobs[0] not in self._started
            trunk = None if is_unborn else family.trunk_of(job)
            status = statuses.get(trunk) if trunk else None
            is_passed = status and (status.passed is None or job.name in status.passed)
            if has_begun(job) or (not is_unborn and (trunk not in self._unended or is_passed)):
                self._held.remove(job)
                self._started.add(job)
                if not job.folder.is_live():  # an earlier attempt's status says nothing of this one
                    with contextlib.suppress(OSError):
                        (job.folder.branches_dir / "status.json").unlink()
                return (job,)
        return super().take()

    def tell(self, job: Job, result: RunResult) -> None:
        self._unended.discard(job)
        super().tell(job, result)
