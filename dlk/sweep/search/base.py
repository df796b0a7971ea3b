"""The interface between a sweep and whatever chooses its runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

from dlk.config import PlannedRun
from dlk.errors import ConfigError
from dlk.report.ranking import Setting
from dlk.runs.grouping import Comparison, stratum
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import StoredRun, read_run
from dlk.sweep.queue import JobQueue

Schedule = Callable[[Sequence[Job]], JobQueue]
"""Makes a queue of jobs that are all known in advance: ordered, and fused or shared if possible."""
Say = Callable[[str], None]


class Candidates(NamedTuple):
    """The runs of one group, among which a stage looks for its winner."""

    group: dict[str, Any]
    planned: dict[Job, PlannedRun]
    is_complete: bool = True
    """False while the search may add runs."""
    pending: Collection[Job] = ()
    """The jobs that the command is about to train, or to give other roles."""
    every_run: Sequence[PlannedRun] = ()
    """In a race, the group's runs with those that it has spared, which a later stage still gets."""


class Strategy(ABC):
    """Chooses a sweep's runs. Its constructor checks the config, and only `queue` may write."""

    jobs: list[Job]
    """The runs known so far that `--only` names, finished ones too."""
    every_job: list[Job]
    """The runs known so far, whatever `--only` names."""
    examples: list[Job]
    """Stand-ins for all that it may train, which tell what data and devices are needed."""
    is_sequential = False
    """Whether each result bears on the very next run, so that none should wait in a queue."""
    spared: Collection[Job] = ()
    """The runs that no pruner may stop."""

    @abstractmethod
    def open(self, only: str | None) -> None:
        """Match the runs with their folders, and refuse what those contradict."""

    @abstractmethod
    def to_debug(self, only: str | None) -> Sequence[RunSpec]:
        """The runs of which `--debug` tries the first. It is called in place of `open`."""

    @abstractmethod
    def candidates(self) -> list[Candidates]:
        """The runs known so far, group by group."""

    @abstractmethod
    def queue(self, schedule: Schedule, say: Say) -> JobQueue:
        """The runs to train. The queue writes nothing before its first `take`."""

    @abstractmethod
    def write_plan(self) -> None:
        """Tell the reports what is to come."""


def stored_run(job: Job) -> StoredRun | None:
    """The run in a job's folder; None if there is none, or if it is damaged."""
    try:
        return read_run(job.folder)
    except ConfigError:
        return None


def as_setting(runs: Mapping[Job, StoredRun | None]) -> Setting | None:
    """Some replicates as the leaderboard would pool them; None if one has left no record."""
    replicates = {run: (job.spec.seed, stratum(job.spec)) for job, run in runs.items() if run}
    comparison = Comparison(*next(iter(runs)).spec.objective, data="")
    return Setting(replicates, comparison) if len(replicates) == len(runs) else None
