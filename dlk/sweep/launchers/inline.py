"""Runs one after another, in the calling process."""

from __future__ import annotations

import gc
from collections.abc import Sequence

from dlk.process import startup
from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Ended, Launcher, Task, Work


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
