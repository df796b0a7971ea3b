"""Runs on this machine: side by side in clean processes that start warm, or in the caller's."""

from __future__ import annotations

import contextlib
import gc
import os
from collections import Counter
from collections.abc import Sequence

from dlk.process import devices, startup, trees
from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Ended, Launcher, Task, Work
from dlk.sweep.launchers.child import Children


class Local(Launcher):
    """This machine: `--workers` runs at a time, by default one per GPU or per core."""

    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        self._mark = os.urandom(16).hex()
        self._children = Children(work, {trees.MARK: self._mark}, reuses=True)
        wanted = {job.spec.gpus for job in jobs}
        self._gpus = devices.gpus() if any(wanted) else []
        gpus_each = len(self._gpus) if devices.ALL_GPUS in wanted else max(wanted)
        threads_each = max(job.spec.threads for job in jobs)
        usual = len(self._gpus) // gpus_each if self._gpus else devices.cores() // threads_each
        self.slots = workers or (1 if any(wanted) and devices.has_apple_gpu() else max(usual, 1))
        if len(jobs) > 2:
            work.warm((jobs[0],))
        startup.freeze_heap()  # or each child's first collection would copy the whole heap
        self._reaper = contextlib.ExitStack()
        """Ends the programs that the runs have started, if this command is killed."""
        self._reaper.enter_context(trees.ending_started(self._mark))

    def submit(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._children.start(task, self._least_busy(task[0].spec.gpus) or None)

    def _least_busy(self, wanted: int) -> list[str]:
        if wanted == devices.ALL_GPUS:
            return self._gpus
        load = Counter(gpu for gpus in self._children.gpus.values() for gpu in gpus)
        idlest = sorted(self._gpus, key=load.__getitem__)
        if 0 < wanted < len(idlest) and load[idlest[wanted - 1]] == load[idlest[wanted]]:
            idlest = sorted(devices.emptiest_first(idlest), key=load.__getitem__)
        return idlest[:wanted]

    def collect(self, timeout: float) -> list[Ended]:
        return self._children.collect(timeout)

    def interrupt(self, signum: int) -> None:
        self._children.stop(signum)

    def close(self) -> None:
        self._children.kill()
        if self._children.has_lost_any and os.name == "posix":
            trees.Tree(-1, self._mark).kill()
        self._reaper.close()
        gc.unfreeze()


class Inline(Launcher):
    in_process = True

    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        self._work = work
        self._queue: list[Task] = []
        startup.freeze_heap()

    def submit(self, tasks: Sequence[Task]) -> None:
        self._queue += tasks

    def collect(self, timeout: float) -> list[Ended]:
        task = self._queue.pop(0)
        cause = self._work(task)
        gc.collect()  # a trainer and its model refer to each other
        return [Ended(task, cause)]

    def interrupt(self, signum: int) -> None:
        """The run shares this process, and so has seen the signal."""

    def close(self) -> None:
        gc.unfreeze()
