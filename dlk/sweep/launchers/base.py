"""What every launcher does. It moves tasks to where they run, and knows nothing of training."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import ClassVar, NamedTuple, Protocol

from dlk.runs.spec import Job

Task = tuple[Job, ...]
"""The jobs that one process trains: one, or a group to be fused."""


class Work(Protocol):
    def __call__(self, task: Task) -> str:
        """Train a task and write its folders. Return "", or a cause that they could not be told."""

    def warm(self, task: Task) -> None:
        """In a new process: import and load what the task needs, once for all its forks."""


class Ended(NamedTuple):
    task: Task
    cause: str = ""
    """What `Work` returned, or how its process was lost."""


class Launcher(ABC):
    """A place for tasks to run. Its constructor's parameters are the `config` of `_launcher`."""

    in_process: ClassVar[bool] = False
    queues: ClassVar[bool] = False
    """Whether the launcher takes all the tasks at once, so that the command can be left."""
    slots: int = 1
    """How many tasks the launcher takes at a time; known after `open`."""

    @property
    def side_by_side(self) -> int:
        """How many tasks can run at once."""
        return self.slots

    @abstractmethod
    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        """Get ready for jobs like these, or raise ConfigError. Nothing has been written yet."""

    def pace(self) -> None:  # noqa: B027
        """Take no more tasks than can run at once: the later ones depend on how these end."""

    @abstractmethod
    def submit(self, tasks: Sequence[Task]) -> None:
        """Start these tasks."""

    @abstractmethod
    def collect(self, timeout: float) -> list[Ended]:
        """Wait up to `timeout` seconds for tasks to end. Each task is returned exactly once."""

    @abstractmethod
    def interrupt(self, signum: int) -> None:
        """Ask every task to save and stop. They still come back through `collect`."""

    def under_way(self) -> Iterable[Task] | None:
        """The tasks that have left its queue, or None if it starts each at once."""
        return None

    def withdraw(self) -> list[Task]:
        """Start nothing more, and give back the tasks that `collect` will therefore not return."""
        return []

    @abstractmethod
    def close(self) -> None:
        """End at once whatever still runs."""
