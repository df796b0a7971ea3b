"""A sweep from start to end: check everything, match the folders, then train what is missing."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlk.config import Plan, PlannedRun, Section
from dlk.errors import ConfigError, Diagnostic, SweepFailed
from dlk.prepare.checker import Checker
from dlk.prepare.origins import Origins
from dlk.prepare.programs import ask_programs, raise_refusals
from dlk.prepare.project import Project
from dlk.process.isolation import isolated
from dlk.registry.resolver import BlockResolver
from dlk.runs.folder import RunFolder
from dlk.runs.matching import Matcher
from dlk.runs.spec import Job, RunResult
from dlk.share.families import BranchFamily, families, savings
from dlk.sweep.branches import Branches
from dlk.sweep.launchers.base import Launcher, Work
from dlk.sweep.launchers.local import Inline, Local
from dlk.sweep.loop import Loop
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.base import Candidates, Strategy
from dlk.sweep.search.grid import GridSearch
from dlk.sweep.search.pruners import Median
from dlk.sweep.search.pruning import Pruning, shuffled
from dlk.sweep.search.race import Race
from dlk.sweep.search.sampled import SampledSearch
from dlk.sweep.search.space import Space
from dlk.sweep.view import View


@dataclass(frozen=True)
class Options:
    workers: int | None = None
    in_process: bool = False
    """Whether to train in the caller's process, unless the config names a launcher."""
    only: str | None = None
    restart: bool = False
    debug: bool = False
    fail_fast: bool = False
    fuse: bool = False
    restart_stale: bool = False
    stage: str | None = None
    share: bool = True
    accept_stale: bool = False

    def is_inline(self, plan: Plan) -> bool:
        return self.debug or (self.in_process and plan.launcher is None)


class Sweep:
    """The runs of one plan. The constructor checks them and writes nothing; `run` trains."""

    def __init__(
        self,
        project: Project,
        runs: Sequence[PlannedRun],
        get_data: Callable[[dict[str, Any]], Any],
        work: Work,
        options: Options,
        group: Callable[[Sweep, Sequence[Job]], JobQueue] | None = None,
        origins: Origins | None = None,
    ) -> None:
        """`group` makes tasks of several runs each, from the jobs in the order to train them."""
        self.work, self.options, self._group = work, options, group
        origins = origins or Origins(project, project.plan)
        self.project, self.plan = project, origins.plan
        plan = self.plan
        faults: list[Diagnostic] = []
        self.launcher: Launcher = (
            Inline()
            if options.is_inline(plan)
            else _build_section("launcher", plan.launcher, "local", faults)
        )
        self.isolate = _isolation(plan, options)
        """How this process calls a user's code: it must stay fit to fork the runs."""
        self._has_run = False
        self.sampler = _build_section("sampler", plan.sampler, None, faults)
        self.pruner = _build_section("pruner", plan.pruner, None, faults)
        self.checker = Checker(
            project, get_data, self.isolate, restart=options.restart, origins=origins
        )
        self.matcher = Matcher(
            restart=options.restart,
            restart_stale=options.restart_stale,
            accept_stale=options.accept_stale,
            supersedes=origins.supersedes,
        )
        self.search: Strategy = (
            SampledSearch(self.checker, self.matcher, self.sampler, faults)
            if plan.sampler
            else GridSearch(self.checker, self.matcher, runs, faults)
        )
        if plan.race_margin is not None:
            self.search = Race(self.search, plan, self.matcher)
        if options.debug:
            self.search.jobs = [*map(Job.new, self.search.to_debug(options.only))]
            self.search.examples = self.search.jobs
        else:
            self.search.open(options.only)

    @property
    def jobs(self) -> list[Job]:
        return self.search.jobs

    @property
    def messages(self) -> list[str]:
        """Warnings, and what was done to the data."""
        warnings = [*self.checker.warnings, *self.matcher.warnings]
        notes = [*self.checker.notes, *self.matcher.notes]
        return [*(str(warning.as_warning()) for warning in warnings), *notes]

    @property
    def is_finished(self) -> bool:
        """Whether `run` would change nothing."""
        groups = self.search.candidates() if self.options.only is None else ()
        is_idle = all(job.is_finished for job in self.jobs) and not self.matcher.superseded
        return (
            is_idle and all(each.is_complete for each in groups) and not self.matcher.changes_roles
        )

    def candidates(self) -> list[Candidates]:
        pending = set() if self._has_run else {job for job in self.jobs if not job.is_finished}
        if self.matcher.changes_roles:
            pending = set(self.search.every_job)
        return [each._replace(pending=pending) for each in self.search.candidates()]

    @functools.cached_property
    def view(self) -> View:
        return View(may_animate=not self.launcher.in_process)

    def run(self, queue: JobQueue | None = None) -> list[RunResult]:
        """Train what is missing, or `queue`. Raises `SweepFailed` at the end, if any run failed."""
        serving = self.project.snapshot.serving()
        if self.options.debug:
            with serving, tempfile.TemporaryDirectory(prefix="dlk-debug-") as scratch:
                job = Job(
                    self.jobs[0].spec, RunFolder(Path(scratch, self.jobs[0].name)), debug=True
                )
                results = self._train(JobQueue([job], [(job,)]))
        else:
            self._ask_programs()
            with serving:
                self._precompute()
                results = self._train(queue or self.queue())
            self.matcher.close_writes()
            self._has_run = True
            order = {job.folder.path: index for index, job in enumerate(self.search.every_job)}
            results.sort(key=lambda result: order.get(result.path, 0))
        if any(result.state == "failed" for result in results):
            trained = {result.path for result in results if result.trained}
            raise_refusals([job for job in self.search.every_job if job.folder.path in trained])
            raise SweepFailed.of(results)
        return results

    def queue(self) -> JobQueue:
        """The runs to train, each with its pruner if there is one."""
        search = self.search
        if self.options.fuse and search.is_sequential:
            self.view.say("--fuse is not used: a _sampler proposes its trials one at a time.")
        elif self.options.fuse and isinstance(self.pruner, Median):
            self.view.say("--fuse: median needs finished runs; asha also prunes within a group.")
        queue = search.queue(self._schedule, lambda text: self.view.say_once([text]))
        if self.pruner is None:
            return queue
        return Pruning(queue, self.pruner, search, self.plan.requirement)

    def _schedule(self, jobs: Sequence[Job]) -> JobQueue:
        order = shuffled(jobs, self.pruner.seed) if self.pruner else jobs
        if self._group:
            return self._group(self, order)
        if sharing := self._families(jobs):
            return Branches(jobs, order, sharing)
        return JobQueue(jobs, [(job,) for job in order if not job.is_finished])

    def savings(self) -> str:
        """What shared beginnings will save, in a sentence; or nothing."""
        with self.project.snapshot.serving():
            return savings(self._families(self.jobs), self.project.builder)

    def _families(self, jobs: Sequence[Job]) -> list[BranchFamily]:
        """The sets of runs that share a beginning.

        A pruner would miss the shared steps, and on Slurm no run can wait for another.
        """
        options, builder = self.options, self.project.builder
        is_steered = self.sampler or self.pruner or builder.resolver.replaced
        if not options.share or options.fuse or options.debug or is_steered or self.launcher.queues:
            return []
        return families(jobs, builder, self.matcher)

    def _ask_programs(self) -> None:
        """Let a script's own parser refuse the runs' values, if there is anything to train."""
        if any(not job.is_finished for job in self.search.examples) and not self.is_finished:
            ask_programs(self.project, [(j.spec.root, j.spec.locate) for j in self.search.examples])

    def _precompute(self) -> None:
        """Fill the caches that local workers share. Under other launchers the first run does."""
        self.view.say_once(self.messages)
        if isinstance(self.launcher, Local):
            specs = [job.spec for job in self.search.examples if not job.is_finished]
            self.project.builder.precompute(specs)

    def _train(self, queue: JobQueue) -> list[RunResult]:
        self.view.say_once(self.messages)
        if not queue.waiting and (self.plan.race_margin is None or self.is_finished):
            self.launcher = Inline()  # a finished sweep needs no cluster
        elif any(code.sources() for code in {job.spec.code for job in self.search.examples}):
            self.project.snapshot.read_ahead()
        self.launcher.open(self.work, self.search.examples, self.options.workers)
        if self.search.is_sequential:
            self.launcher.pace()
        self.matcher.commit()
        if not self.options.debug:
            self.search.write_plan()
        return Loop(queue, self.launcher, self.view, fail_fast=self.options.fail_fast).run()


def check(
    origins: Origins,
    runs: Sequence[PlannedRun],
    get_data: Callable[[dict[str, Any]], Any],
    options: Options,
) -> list[Diagnostic]:
    """Raise what a sweep of this plan would, leaving its folders aside. Returns the warnings."""
    plan = origins.plan
    faults: list[Diagnostic] = []
    _build_section("sampler", plan.sampler, None, faults)
    _build_section("pruner", plan.pruner, None, faults)
    for space in map(Space, plan.by_group() if plan.sampler else ()):
        faults += space.faults()
        runs = [*runs, *space.probes]
    # As on a restart, no run's old folder has a say.
    isolate = _isolation(plan, options)
    checker = Checker(origins.project, get_data, isolate, restart=True, origins=origins)
    checker.specs(runs, faults)
    return list(checker.warnings)


def _isolation(plan: Plan, options: Options) -> Callable[[Callable[[], Any]], Any]:
    return (lambda function: function()) if options.is_inline(plan) else isolated


def _build_section(
    kind: str, section: Section | None, default: str | None, faults: list[Diagnostic]
) -> Any:
    """Build the `_launcher`, `_sampler` or `_pruner`; or add to `faults` and return None."""
    if section is None and default is None:
        return None
    block = {"_name": section.name, "config": section.config} if section else {"_name": default}
    resolver = BlockResolver(variables=())
    component = resolver.resolve((kind,), block)
    for fault in resolver.faults:
        faults.append(fault._replace(place=section.place(fault.path[-1]) if section else None))
    if component is None or resolver.faults:
        return None
    try:
        return component.build({})
    except ValueError as error:
        found = (
            error.faults if isinstance(error, ConfigError) else [Diagnostic(f"_{kind}: {error}")]
        )
        faults += [
            f._replace(place=f.place or (section.place() if section else None)) for f in found
        ]
        return None
