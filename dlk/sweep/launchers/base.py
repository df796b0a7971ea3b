"""What every launcher does. It moves tasks to where they run, and knows nothing of training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

from dlk.runs.job import Job

Task = tuple[Job, ...]
"""The jobs that one process trains: one, or a group to be fused."""

Work = Callable[[Task], str]
"""Trains a task and writes its folders. Returns "", or a cause that they could not be told."""


class Ended(NamedTuple):
    task: Task
    cause: str = ""
    """What `Work` returned, or how its process was lost."""


class Launcher(ABC):
    """Its constructor's typed parameters are the `config` of `_launcher`."""

    in_process: ClassVar[bool] = False
    slots: int = 1
    """How many tasks it takes at a time; known after `open`."""

    @abstractmethod
    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        """Get ready for jobs like these, or raise ConfigError. Nothing has been written yet."""

    @abstractmethod
    def submit(self, tasks: Sequence[Task]) -> None:
        """Start these tasks."""

    @abstractmethod
    def collect(self, timeout: float) -> list[Ended]:
        """Wait up to `timeout` seconds for tasks to end. Each task is returned exactly once."""

    @abstractmethod
    def interrupt(self, signum: int) -> None:
        """Ask every task to save and stop. They still come back through `collect`."""

    @abstractmethod
    def close(self) -> None:
        """End at once whatever still runs."""
