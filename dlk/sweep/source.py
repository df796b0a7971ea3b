"""What to run next."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from typing import Protocol

from dlk.runs.spec import Job, RunResult
from dlk.sweep.launchers.base import Task


class Source(Protocol):
    jobs: list[Job]
    """Every run known so far, finished ones too, in the order of the plan."""

    @property
    def waiting(self) -> int:
        """How many runs it has yet to hand out."""

    def take(self) -> Task | None:
        """The next task, or None if there is none just now."""

    def tell(self, job: Job, result: RunResult) -> None:
        """Hear how a run that it handed out has ended."""


class Grid:
    """Tasks that are all known at the start."""

    def __init__(self, jobs: Sequence[Job], tasks: Iterable[Task]) -> None:
        self.jobs = list(jobs)
        self._tasks = deque(tasks)
        self.waiting = sum(map(len, self._tasks))
        self._retried: set[Job] = set()

    def take(self) -> Task | None:
        if not self._tasks:
            return None
        self.waiting -= len(self._tasks[0])
        return self._tasks.popleft()

    def tell(self, job: Job, result: RunResult) -> None:
        # Another command had it. By the time all else is done, that may have finished, or died.
        if result.state == "running" and job not in self._retried:
            self._retried.add(job)
            self._tasks.append((job,))
            self.waiting += 1
