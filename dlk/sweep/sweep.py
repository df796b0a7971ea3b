"""A sweep from start to end: check everything, match the folders, then train what is missing."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlk.config import PlannedRun
from dlk.errors import Fault
from dlk.execute.runner import Worker
from dlk.prepare.checker import Preflight
from dlk.runs.folder import RunFolder
from dlk.runs.matching import Reconciler
from dlk.runs.spec import RunResult
from dlk.sweep.launchers.base import Launcher
from dlk.sweep.launchers.inline import Inline
from dlk.sweep.loop import Engine
from dlk.sweep.pruners import Median
from dlk.sweep.pruning import Judged, shuffled
from dlk.sweep.sampling import Trials
from dlk.sweep.sections import build_section
from dlk.sweep.selection import select
from dlk.sweep.source import Grid, Source
from dlk.sweep.trials import Ledger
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
        self, preflight: Preflight, runs: Sequence[PlannedRun], work: Worker, options: Options
    ) -> None:
        self.preflight, self.work, self.options = preflight, work, options
        faults: list[Fault] = []
        self.launcher = self._launcher(faults)
        self.sampler = build_section("sampler", preflight.plan.sampler, None, faults)
        self.pruner = build_section("pruner", preflight.plan.pruner, None, faults)
        self.reconciler = Reconciler(restart=options.restart)
        self.ledger = Ledger(preflight, self.reconciler, faults) if preflight.plan.sampler else None
        if self.ledger is None:
            self._every_job = preflight.jobs(runs, faults)
            self.jobs = select(self._every_job, options.only)
            if not options.debug:
                self.reconciler.match(self._every_job, self.jobs)
        elif options.debug:
            self.jobs = self._every_job = self.ledger.to_debug(self.sampler, options.only)
        else:
            self.jobs, self._every_job = self.ledger.open(options.only), self.ledger.jobs

    @property
    def messages(self) -> list[str]:
        """Warnings, and what was done to the data."""
        warnings = [*self.preflight.warnings, *self.reconciler.warnings]
        return [*(str(warning.as_warning()) for warning in warnings), *self.preflight.notes]

    def run(self) -> list[RunResult]:
        if not self.options.debug:
            return self._train(self._judged(self._source()))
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
        if self.ledger and self.options.only is None:
            if self.options.fuse:
                self._view.say("--fuse is not used: a _sampler proposes its trials one at a time.")
            return Trials(self.ledger, self.sampler, lambda text: self._view.say_once([text]))
        jobs = shuffled(self.jobs, self.pruner.seed) if self.pruner else self.jobs
        return self.work.source(self.jobs, jobs, lambda: self.launcher.side_by_side, self._view.say)

    def _judged(self, source: Source) -> Source:
        if self.pruner is None:
            return source
        if self.options.fuse and isinstance(self.pruner, Median) and not self.ledger:
            self._view.say("--fuse: median needs finished runs; asha also prunes within a group.")
        chosen = set(self.jobs)
        left_out = [job for job in self._every_job if job not in chosen and job.seen_attempts]
        return Judged(source, self.pruner, left_out)

    @functools.cached_property
    def _view(self) -> View:
        return View(may_animate=not self.launcher.in_process)

    def _train(self, source: Source) -> list[RunResult]:
        view = self._view
        view.say_once(self.messages)
        if not source.waiting:
            self.launcher = Inline()  # a finished sweep needs no cluster
        examples = self.ledger.probes if self.ledger else self.jobs
        self.launcher.open(self.work, examples, self.options.workers)
        if self.ledger and self.options.only is None:
            self.launcher.pace()
        self.reconciler.apply()
        return Engine(source, self.launcher, view, fail_fast=self.options.fail_fast).run()
