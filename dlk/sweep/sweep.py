"""A sweep from start to end: check everything, match the folders, then train what is missing."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dlk.config import Plan, PlannedRun, Section
from dlk.errors import ConfigError, Diagnostic, SweepFailed
from dlk.prepare.checker import Checker
from dlk.prepare.origins import Origins
from dlk.prepare.project import Project
from dlk.process.isolation import isolated
from dlk.registry.resolver import BlockResolver
from dlk.runs import recorder
from dlk.runs.folder import RunFolder
from dlk.runs.grouping import token
from dlk.runs.matching import Matcher
from dlk.runs.plan import write_grid
from dlk.runs.spec import Job, RunResult
from dlk.share.families import Family, families, savings
from dlk.sweep.branches import Branches
from dlk.sweep.launchers.base import Launcher, Work
from dlk.sweep.launchers.local import Inline, Local
from dlk.sweep.loop import Loop
from dlk.sweep.pruners import Median
from dlk.sweep.pruning import Pruning, shuffled
from dlk.sweep.queue import JobQueue
from dlk.sweep.sampling import Sampling
from dlk.sweep.selection import select
from dlk.sweep.space import Space
from dlk.sweep.trials import Trials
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
    restart_stale: bool = False
    stage: str | None = None
    share: bool = True

    def is_inline(self, plan: Plan) -> bool:
        return self.debug or (self.in_process and plan.launcher is None)


class Candidates(NamedTuple):
    """One group's runs."""

    group: dict[str, Any]
    planned: dict[Job, PlannedRun]
    pending: Collection[Job]
    """Those that the command is about to train, or to give other roles."""
    is_complete: bool = True
    """False while its sampler has trials to propose."""


class Sweep:
    """Making one checks everything and writes nothing; `run` trains."""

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
        self._has_run = self._has_proposed_all = False
        self.sampler = _build_section("sampler", plan.sampler, None, faults)
        self.pruner = _build_section("pruner", plan.pruner, None, faults)
        self.checker = Checker(
            project, get_data, self.isolate, restart=options.restart, origins=origins
        )
        self.matcher = Matcher(
            restart=options.restart,
            restart_stale=options.restart_stale,
            supersedes=origins.supersedes,
        )
        self.trials = Trials(self.checker, self.matcher, faults) if plan.sampler else None
        if self.trials is None:
            specs = self.checker.specs(runs, faults)
            chosen = select(specs, options.only, may_miss=bool(plan.stage) and not options.debug)
            jobs = {} if options.debug else self.matcher.match(specs, chosen)
            self.jobs = [jobs.get(spec) or Job.new(spec) for spec in chosen]
            self._every_job = list(jobs.values())
            self.matcher.share_roles([] if options.debug else specs)
        elif options.debug:
            self.jobs = [*map(Job.new, self.trials.to_debug(self.sampler, options.only))]
        else:
            self.jobs = self.trials.open(options.only)
            self.matcher.share_roles(self.trials.probes)

    @property
    def messages(self) -> list[str]:
        """Warnings, and what was done to the data."""
        warnings = [*self.checker.warnings, *self.matcher.warnings]
        return [*(str(warning.as_warning()) for warning in warnings), *self.checker.notes]

    @property
    def every_job(self) -> list[Job]:
        """Also those that `--only` leaves out."""
        return self.trials.jobs if self.trials else self._every_job

    @property
    def is_finished(self) -> bool:
        """Whether `run` would change nothing."""
        proposes = self.options.only is None and not all(e.is_complete for e in self.candidates())
        is_idle = all(job.is_finished for job in self.jobs) and not self.matcher.superseded
        return is_idle and not proposes and not self.matcher.changes_roles

    def candidates(self) -> list[Candidates]:
        pending = set() if self._has_run else {job for job in self.jobs if not job.is_finished}
        if self.matcher.changes_roles:
            pending = set(self.every_job)
        if self.trials is None:
            runs = {run.name: run for run in self.plan.runs}
            groups: dict[Hashable, Candidates] = {}
            for job in self._every_job:
                run = runs[job.spec.name]
                candidates = groups.setdefault(token(run.group), Candidates(run.group, {}, pending))
                candidates.planned[job] = run
            return list(groups.values())
        found = []
        for space in self.trials.spaces:
            trials = self.trials.of(space)
            planned = {
                job: run
                for t in trials
                for job, run in zip(t.jobs, space.runs(t.point), strict=True)
            }
            is_complete = self._has_proposed_all or len(trials) >= min(
                self.sampler.trials, space.size
            )
            found.append(Candidates(space.group, planned, pending, is_complete))
        return found

    @functools.cached_property
    def view(self) -> View:
        return View(may_animate=not self.launcher.in_process)

    def run(self) -> list[RunResult]:
        """Raises `SweepFailed` at the end, if any run failed."""
        serving = self.project.snapshot.serving()
        if self.options.debug:
            with serving, tempfile.TemporaryDirectory(prefix="dlk-debug-") as scratch:
                job = Job(
                    self.jobs[0].spec, RunFolder(Path(scratch, self.jobs[0].name)), debug=True
                )
                results = self._train(JobQueue([job], [(job,)]))
        else:
            with serving, self._watching_inputs():
                self._precompute()
                source = self.source()
                results = self._train(source)
            self._has_run = True
            self._has_proposed_all = self.options.only is None and not source.waiting
        if any(result.state == "failed" for result in results):
            raise SweepFailed.of(results)
        return results

    def source(self) -> JobQueue:
        if self.trials and self.options.only is None:
            if self.options.fuse:
                self.view.say("--fuse is not used: a _sampler proposes its trials one at a time.")
            source: JobQueue = Sampling(
                self.trials, self.sampler, lambda t: self.view.say_once([t])
            )
        else:
            order = shuffled(self.jobs, self.pruner.seed) if self.pruner else self.jobs
            alone = [(job,) for job in order if not job.is_finished]
            if self._group:
                source = self._group(self, order)
            elif kin := self._families():
                source = Branches(self.jobs, order, kin)
            else:
                source = JobQueue(self.jobs, alone)
        if self.pruner is None:
            return source
        if self.options.fuse and isinstance(self.pruner, Median) and not self.trials:
            self.view.say("--fuse: median needs finished runs; asha also prunes within a group.")
        chosen = set(self.jobs)
        left_out = [job for job in self.every_job if job not in chosen and job.seen_attempts]
        return Pruning(source, self.pruner, left_out)

    def savings(self) -> str:
        """What shared beginnings will save, in a sentence; or nothing."""
        with self.project.snapshot.serving():
            return savings(self._families(), self.project.builder)

    def _families(self) -> list[Family]:
        """A pruner would miss the shared steps, and on Slurm no run can wait for another."""
        options, builder = self.options, self.project.builder
        is_steered = self.trials or self.pruner or builder.resolver.replaced
        if not options.share or options.fuse or options.debug or is_steered or self.launcher.queues:
            return []
        return families(self.jobs, builder, self.matcher)

    @property
    def _examples(self) -> list[Job]:
        return [*map(Job.new, self.trials.probes)] if self.trials else self.jobs

    @contextlib.contextmanager
    def _watching_inputs(self) -> Iterator[None]:
        watched: dict[Path, set[str]] = {}
        for job in self._examples:
            watched.setdefault(job.spec.save_dir, set()).update(job.spec.inputs)

        def warn(fault: Diagnostic) -> None:
            self.view.say(str(fault.as_warning()))

        def spoil(since: int) -> None:
            for job in (job for job in self.every_job if not job.is_finished):
                recorder.spoil(job.folder, since)

        with contextlib.ExitStack() as stack:
            for save_dir, paths in watched.items():
                inputs = self.project.builder.inputs(save_dir)
                stack.enter_context(inputs.watching(paths, warn, spoil))
            yield

    def _precompute(self) -> None:
        """Elsewhere than on this machine, or in the caller's process, the first run does it."""
        self.view.say_once(self.messages)
        if isinstance(self.launcher, Local):
            specs = [job.spec for job in self.jobs if not job.is_finished]
            self.project.builder.precompute(self.trials.probes if self.trials else specs)

    def _train(self, source: JobQueue) -> list[RunResult]:
        self.view.say_once(self.messages)
        if not source.waiting:
            self.launcher = Inline()  # a finished sweep needs no cluster
        elif any(code.sources() for code in {job.spec.code for job in self._examples}):
            self.project.snapshot.read_ahead()
        self.launcher.open(self.work, self._examples, self.options.workers)
        if self.trials and self.options.only is None:
            self.launcher.pace()
        self.matcher.commit()
        if not self.trials:
            write_grid(self._every_job, self.matcher.store)
        return Loop(source, self.launcher, self.view, fail_fast=self.options.fail_fast).run()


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
    """`_launcher`, `_sampler` and `_pruner` are components too. None, if `faults` grew."""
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
