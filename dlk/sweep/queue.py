"""What to run next."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence

from dlk.runs.record import FINISHED
from dlk.runs.spec import Job, RunResult
from dlk.runs.store import state_of
from dlk.sweep.launchers.base import Task


class JobQueue:
    """Tasks in order, and after them the runs that another command had when their turn came."""

    def __init__(self, jobs: Sequence[Job], tasks: Iterable[Task]) -> None:
        self.jobs = list(jobs)
        """Every run known so far, finished ones too, in the order of the plan."""
        self._tasks = deque(tasks)
        self._put_off: dict[Job, None] = {}
        self._retried: set[Job] = set()

    @property
    def waiting(self) -> int:
        """How many runs it has yet to hand out."""
        return sum(map(len, self._tasks)) + len(self._put_off)

    def take(self) -> Task | None:
        """The next task, or None if there is none just now."""
        if self._tasks:
            return self._tasks.popleft()
        for job in list(self._put_off):  # by now that command may have finished it, or died
            del self._put_off[job]
            self._retried.add(job)
            if state_of(job) not in FINISHED:
                return (job,)
        return None

    def tell(self, job: Job, result: RunResult) -> None:
        """Hear how a run that it handed out has ended."""
        if result.state == "running" and job not in self._retried:
            self._put_off[job] = None
