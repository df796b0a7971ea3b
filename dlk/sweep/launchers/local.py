"""Runs side by side on this machine, each in a clean process that starts warm."""

from __future__ import annotations

import gc
import multiprocessing
import multiprocessing.connection
import sys
from collections import Counter
from collections.abc import Sequence

from dlk import machine
from dlk.runs.job import Job
from dlk.sweep.launchers.base import Ended, Launcher, Task, Work
from dlk.sweep.launchers.child import Child


class Local(Launcher):
    """This machine: `--workers` runs at a time, by default one per GPU or per core."""

    def __init__(self) -> None:
        self._children: dict[Child, list[str]] = {}

    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        self._work = work
        gpus_each = max(job.gpus for job in jobs)
        self._gpus = machine.gpus() if gpus_each else []
        threads_each = max(job.record.threads for job in jobs)
        usual = len(self._gpus) // gpus_each if self._gpus else machine.cores() // threads_each
        self.slots = workers or max(usual, 1)
        gc.freeze()  # or each child's first collection would copy the whole heap

    def submit(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            load = Counter(gpu for gpus in self._children.values() for gpu in gpus)
            gpus = sorted(self._gpus, key=load.__getitem__)[: task[0].gpus]
            environment = {"OMP_NUM_THREADS": str(task[0].record.threads)}
            if gpus:
                environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            self._children[Child(self._work, task, environment, fork=_can_fork(task))] = gpus

    def collect(self, timeout: float) -> list[Ended]:
        multiprocessing.connection.wait([c.process.sentinel for c in self._children], timeout)
        ended = [child for child in self._children if not child.process.is_alive()]
        for child in ended:
            del self._children[child]
        return [Ended(child.task, child.finish()) for child in ended]

    def interrupt(self, signum: int) -> None:
        for child in self._children:
            child.signal(signum)

    def close(self) -> None:
        for child in self._children:
            child.process.kill()
        while self._children:
            self._children.popitem()[0].finish()
        gc.unfreeze()


def _can_fork(task: Task) -> bool:
    """A fork cannot use CUDA, or several threads, once its parent has."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return False
    if torch and task[0].record.threads > 1 and torch.get_num_threads() > 1:
        return False
    return sys.platform == "linux"
