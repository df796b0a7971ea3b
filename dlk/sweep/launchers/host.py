"""A cluster machine's share of a sweep: it loads code and data once, and forks runs from there."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Sequence

from dlk.process import startup
from dlk.sweep.launchers.base import Task
from dlk.sweep.launchers.bundle import Bundle
from dlk.sweep.launchers.child import Children

FORKABLE = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""With these set before torch is imported, a fork can still use several threads, and CUDA."""


class Host:
    def __init__(self, bundle: Bundle) -> None:
        os.environ.update(FORKABLE)
        self._bundle = bundle
        self._children = Children(bundle)
        self._numbers: dict[Task, int] = {}

    def start(self, number: int, task: Task, gpus: Sequence[str] | None = None) -> None:
        with contextlib.suppress(Exception):  # the child meets it again, and fails with it
            self._bundle.warm(task)
        startup.freeze_heap()  # or each child's first collection would copy the whole heap
        self._children.start(task, gpus)
        self._numbers[task] = number

    def collect(self, timeout: float, *, stop: bool) -> dict[int, str]:
        """The causes of the tasks that have ended, by number. With `stop`, runs save and end."""
        if stop:
            self._children.stop(signal.SIGTERM)
        return {self._numbers.pop(task): cause for task, cause in self._children.collect(timeout)}
