"""Following Slurm jobs, whichever command submitted them, from their files and from `squeue`."""

from __future__ import annotations

import os
import sys
import time
from collections import defaultdict
from collections.abc import Sequence

from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Ended, Task
from dlk.sweep.launchers.slurm_jobs import Array
from dlk.sweep.launchers.slurm_queue import Queue, SlurmError, read_queue

Slot = tuple[Array, int]
"""A Slurm job: its array, and its index there."""

_QUICKEST_SECONDS, _SLOWEST_SECONDS = 0.5, 30


class JobWatcher:
    def __init__(self) -> None:
        self._tasks: dict[Job, Task] = {}
        self._causes: dict[Job, str] = {}
        self._runs: dict[Slot, list[Job]] = defaultdict(list)
        self._ids: dict[Slot, str] = {}
        self._started: list[Slot] = []
        self._ended: list[Ended] = []
        self._unstarted: list[Task] = []
        self._is_halted, self._is_answering = False, True
        self._acted = self._asked = time.monotonic()

    def expect(self, task: Task) -> None:
        self._tasks |= dict.fromkeys(task, task)
        self._acted = time.monotonic()

    def assign(self, job: Job, slot: Slot, job_id: str) -> None:
        self._runs[slot].append(job)
        self._ids[slot] = job_id

    def fail_unassigned(self, tasks: Sequence[Task], cause: str) -> None:
        assigned = {job for jobs in self._runs.values() for job in jobs}
        for job in [job for task in tasks for job in task if job not in assigned]:
            self._end(job, cause)

    @property
    def size(self) -> int:
        """How many Slurm jobs are being followed."""
        return len(self._runs)

    def under_way(self) -> list[Task]:
        """The current task of each started job, which trains its tasks in turn."""
        return [self._tasks[jobs[0]] for slot in self._started if (jobs := self._runs.get(slot))]

    def halt(self) -> set[Array]:
        """Expect the jobs to end early. Returns their arrays."""
        self._is_halted, self._acted = True, time.monotonic()
        return {array for array, _ in self._runs}

    def take_unstarted(self) -> list[Task]:
        tasks, self._unstarted = self._unstarted, []
        return tasks

    def leave(self) -> list[Task]:
        return [*self._tasks.values(), *self.take_unstarted()]

    def collect(self, timeout: float) -> list[Ended]:
        if not self._ended:
            time.sleep(timeout)
        # The controller is everybody's, so it is asked ever less often as a sweep goes on.
        pause = min(max((time.monotonic() - self._acted) / 10, _QUICKEST_SECONDS), _SLOWEST_SECONDS)
        if time.monotonic() - self._asked >= pause:
            try:
                self._follow(read_queue({array for array, _ in self._runs}))
                self._is_answering = True
            except SlurmError as error:  # jobs outlive a controller that is restarting
                if self._is_answering:
                    print(f"warning: waiting for squeue to answer: {error}", file=sys.stderr)
                self._is_answering = False
            self._asked = time.monotonic()
        for slot in self._started:
            self._read(slot)
        ended, self._ended = self._ended, []
        return ended

    def _follow(self, queue: Queue) -> None:
        self._started = [slot for slot, queued in queue.items() if queued.state != "PENDING"]
        for slot in [slot for slot in self._runs if slot not in queue]:
            self._read(slot)
            for job in self._runs.pop(slot, []):
                self._end(job, "" if self._is_halted else self._why_gone(slot))

    def _read(self, slot: Slot) -> None:
        if slot in self._runs and (causes := slot[0].ended(slot[1])):
            for job in self._runs.pop(slot):
                if job.name in causes:
                    self._end(job, causes[job.name], has_run=True)
                else:
                    self._runs[slot].append(job)

    def _why_gone(self, slot: Slot) -> str:
        job_id = self._ids[slot]
        if (log := slot[0].log(job_id)).exists():
            why = f"was cancelled, or ended early (see {os.path.relpath(log)})"
        else:
            why = "left no log: it was cancelled in the queue, or its node cannot see save_dir"
        return f"its Slurm job {job_id} {why}; the same command submits it again"

    def _end(self, job: Job, cause: str, *, has_run: bool = False) -> None:
        task = self._tasks[job]
        self._causes[job] = cause
        if any(each not in self._causes for each in task):
            return
        causes = dict.fromkeys(self._causes.pop(each) for each in task)
        for each in task:
            del self._tasks[each]
        if has_run or any(causes) or any(each.folder.is_run() for each in task):
            self._ended.append(Ended(task, "; ".join(filter(None, causes))))
        else:
            self._unstarted.append(task)
