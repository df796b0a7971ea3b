"""A sweep from start to end: check everything, match the folders, then train what is missing."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlk.checks.preflight import Preflight
from dlk.config import PlannedRun
from dlk.errors import Fault
from dlk.runs.folder import RunFolder
from dlk.runs.job import RunResult
from dlk.runs.reconcile import Reconciler
from dlk.sweep.engine import Engine
from dlk.sweep.launchers.base import Launcher, Work
from dlk.sweep.launchers.inline import Inline
from dlk.sweep.sections import build_section
from dlk.sweep.selection import select
from dlk.sweep.source import Grid, Source
from dlk.sweep.view import View


@dataclass(frozen=True)
class Options:
    workers: int | None = None
    in_process: bool = False
    """Unless the config names a launcher."""
    only: str | None = None
    restart: bool = False
    debug: bool = False
    fail_fast: bool = False
    fuse: bool = False


class Sweep:
    """Making one checks everything and writes nothing; `run` trains."""

    def __init__(
        self, preflight: Preflight, runs: Sequence[PlannedRun], work: Work, options: Options
    ) -> None:
        self.preflight, self.work, self.options = preflight, work, options
        faults: list[Fault] = []
        self.launcher = self._launcher(faults)
        every_job = preflight.jobs(runs, faults)
        self.jobs = select(every_job, options.only)
        self.reconciler = Reconciler(restart=options.restart)
        if not options.debug:
            self.reconciler.match(every_job, self.jobs)

    @property
    def messages(self) -> list[str]:
        """Warnings, and what was done to the data."""
        warnings = [*self.preflight.warnings, *self.reconciler.warnings]
        return [*(str(warning.as_warning()) for warning in warnings), *self.preflight.notes]

    def run(self) -> list[RunResult]:
        if not self.options.debug:
            return self._train(self._source())
        with tempfile.TemporaryDirectory(prefix="dlk-debug-") as scratch:
            job = self.jobs[0]
            job.folder, job.debug = RunFolder(Path(scratch, job.name)), True
            return self._train(Grid([job], [(job,)]))

    def _launcher(self, faults: list[Fault]) -> Launcher:
        section = self.preflight.plan.launcher
        if self.options.debug or (self.options.in_process and section is None):
            return Inline()
        launcher: Launcher = build_section("launcher", section, "local", faults)
        return launcher

    def _source(self) -> Source:
        return Grid(self.jobs, [(job,) for job in self.jobs if not job.is_finished])

    def _train(self, source: Source) -> list[RunResult]:
        view = View(may_animate=not self.launcher.in_process)
        view.say_once(self.messages)
        if not source.waiting:
            self.launcher = Inline()  # a finished sweep needs no cluster
        self.launcher.open(self.work, self.jobs, self.options.workers)
        self.reconciler.apply()
        return Engine(source, self.launcher, view, fail_fast=self.options.fail_fast).run()
