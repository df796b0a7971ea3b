"""What to run next."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence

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

    def takes_back(self, job: Job) -> bool:
        """Whether a run whose task has ended is to be handed out again, and so has no result."""
        return False

    def tell(self, job: Job, result: RunResult) -> None:
        """Hear how a run that it handed out has ended."""
        if result.state == "running" and job not in self._retried:
            self._put_off[job] = None


class Rounds(JobQueue):
    """Hands out one queue after another, each chosen from the results of those before.

    `next_round` is given the jobs that have ended, once none is in progress here or in another
    command. It returns a queue of the others and of new ones, which it adds to `jobs`; or None.
    """

    def __init__(
        self,
        jobs: list[Job],
        first: JobQueue,
        next_round: Callable[[Collection[Job]], JobQueue | None],
    ) -> None:
        self.jobs, self._next_round = jobs, next_round
        self._round: JobQueue | None = first
        self._in_hand: set[Job] = set()
        self._ended: set[Job] = set()
        self._elsewhere = 0
        self._is_stopped = False

    @property
    def waiting(self) -> int:
        return self._round.waiting + self._elsewhere if self._round else 0

    def take(self) -> Task | None:
        while self._round:
            if task := self._round.take():
                self._in_hand.update(task)
                return task
            if self._in_hand or self._round.waiting or self._is_stopped:
                break
            others = [job for job in self.jobs if not job.is_finished and job not in self._ended]
            self._elsewhere = sum(job.folder.is_live() for job in others)
            if self._elsewhere:
                break
            self._ended.update(job for job in others if state_of(job) in FINISHED)
            self._round = self._next_round(self._ended)
        return None

    def takes_back(self, job: Job) -> bool:
        return bool(self._round and self._round.takes_back(job))

    def tell(self, job: Job, result: RunResult) -> None:
        assert self._round
        self._round.tell(job, result)
        self._in_hand.discard(job)
        self._is_stopped |= result.state in ("interrupted", "waiting")
        if result.state in (*FINISHED, "failed"):
            self._ended.add(job)
