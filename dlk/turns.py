"""Which run the driver's steps are working on.

In a sweep, that is the job that a worker was given. The steps can also be called by hand, or by a
subclass under another name, and then check, lock and record a run of their own.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from dlk.errors import ConfigError
from dlk.facts import Facts
from dlk.runs import recorder
from dlk.runs.context import RunContext
from dlk.runs.folder import Locked
from dlk.runs.matching import Reconciler
from dlk.runs.spec import Job

Config = dict[str, Any]


@dataclass
class Turn:
    job: Job
    context: RunContext
    is_used: bool = False
    datamodule: Any = None

    def note_datamodule(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        facts = getattr(datamodule, "facts", None)
        self.context.portable = self.job.portable(facts if isinstance(facts, Facts) else None)


class Turns:
    def __init__(self, check: Callable[[Config, str], Job]) -> None:
        self._check = check
        self.current: Turn | None = None

    @contextlib.contextmanager
    def taking(self, job: Job, context: RunContext) -> Iterator[Turn]:
        outer, self.current = self.current, Turn(job, context)
        try:
            yield self.current
        finally:
            self.current = outer

    @contextlib.contextmanager
    def training(self, config: Config, name: str) -> Iterator[Turn]:
        """The turn in which `run_oneturn` trains this run."""
        if (turn := self.current) and turn.job.name == name:
            if turn.is_used:
                raise ConfigError(f"run_oneturn was called twice for {name}: give each its name.")
            turn.is_used = True
            yield turn
            return
        job = self._job(config, name)
        with (
            job.folder.locked(),
            recorder.recording(job) as context,
            self.taking(job, context) as turn,
        ):
            yield turn

    def of(self, config: Config, name: str) -> Turn:
        """The current turn, or one that leaves a run which `Train.run` can take up and finish."""
        if self.current:
            return self.current
        job = self._job(config, name)
        record = dataclasses.replace(job.record, state="interrupted")
        with contextlib.suppress(Locked), job.folder.locked():
            if not job.folder.is_run():
                job.folder.write_record(record)
        return Turn(job, RunContext(job.folder, record, job.seed))

    def _job(self, config: Config, name: str) -> Job:
        job = self._check(config, name)
        Reconciler().match([job])
        return job
