"""What stands behind a `Train` object: its project, and the run that its steps are working on.

In a sweep, that is the job that a worker was given. Called by hand, or by a subclass under another
name, the steps check, lock and record a run of their own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Sequence
from typing import Any

from dlk.config import PlannedRun
from dlk.credentials import fill_secrets, with_references
from dlk.errors import ConfigError
from dlk.execute.build import Start
from dlk.execute.runner import Runner
from dlk.hashing import hash_text
from dlk.prepare.checker import Checker
from dlk.prepare.origins import Origins
from dlk.prepare.project import Project
from dlk.registry.hooks import declared_facts
from dlk.runs import recorder
from dlk.runs.context import RunContext
from dlk.runs.matching import Matcher
from dlk.runs.spec import Job
from dlk.sweep.search.space import known_runs
from dlk.sweep.selection import needed
from dlk.sweep.stages import Stages
from dlk.sweep.sweep import Options, Sweep

Config = dict[str, Any]

_STEPS = ("run_oneturn", "dump_config", "get_data", "get_datamodule", "get_manager", "get_imodel")


@dataclasses.dataclass(eq=False)
class CurrentRun:
    job: Job
    context: RunContext
    own_steps: Sequence[str] = ()
    is_used: bool = False
    datamodule: Any = None

    def note_datamodule(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        self.context.portable |= self.job.portable(declared_facts(datamodule))
        if steps := [s for s in self.own_steps if s != "dump_config"]:
            self.context.portable["steps"] = steps  # which `dlk eval` cannot repeat


class Driver:
    def __init__(self, train: Any, base: type, project: Project, options: Options) -> None:
        """`train` is the `Train` object, and `base` has the steps that are not overridden."""
        self.train, self._base, self.project, self.options = train, base, project, options
        self.builder = project.builder
        self._working: list[CurrentRun] = []
        """The runs in progress. Those of a fused group end in any order."""
        project.replace(self._own_steps())

    @property
    def current(self) -> CurrentRun | None:
        return self._working[-1] if self._working else None

    def sweep(self, **changes: Any) -> Sweep | Stages:
        """The runs as they stand now, checked and matched. `changes` are to the `Options`."""
        train, project, own_steps = self.train, self.project, self._own_steps()
        plan, options = project.plan, dataclasses.replace(self.options, **changes)
        if self._fixed and self._fixed != self._digest():
            chooser = "A _sampler chooses" if plan.sampler else "_stages choose"
            raise ConfigError(f"{chooser} the runs: change the config, not Train.configs.")
        if len(train.configs) != len(train.config_names):
            raise ConfigError("Train.configs and Train.config_names differ in length.")
        project.begin(os.fspath(train.ckpt or ""), own_steps)

        def make(runs: Sequence[PlannedRun], options: Options, origins: Origins) -> Sweep:
            runner = Runner(self._train_job, project.builder)
            if not options.fuse:
                return Sweep(project, runs, train.get_data, runner, options, None, origins)
            from dlk.fuse.fuser import Fuser

            fuser = Fuser(runner, list(own_steps))
            return Sweep(project, runs, train.get_data, fuser, options, fuser.source, origins)

        if not needed(plan, options.stage):
            roots = [config["root"] for config in train.configs]
            runs = project.planned(roots, train.config_names, known_runs(plan))
            return make(runs, options, Origins(project, plan))
        if options.debug:  # a later stage is tried as it stands before any winner, from scratch
            plan = plan.previews.get(options.stage or "", plan)
            return make(plan.runs, options, Origins(project, plan))
        return Stages(project, train.get_data, make, options)

    def _train_job(self, job: Job, context: RunContext) -> None:
        with self._working_on(job, context):
            root = json.loads(json.dumps(job.spec.root))
            root = fill_secrets(root) if self._own_steps() else root
            self.train.run_oneturn({"root": root}, job.name)

    @contextlib.contextmanager
    def _working_on(self, job: Job, context: RunContext) -> Iterator[CurrentRun]:
        self._working.append(run := CurrentRun(job, context, list(self._own_steps())))
        try:
            yield run
        finally:
            self._working.remove(run)

    @contextlib.contextmanager
    def training(self, config: Config, name: str) -> Iterator[CurrentRun]:
        if (run := self.current) and run.job.name == name:
            if run.is_used:
                raise ConfigError(f"run_oneturn was called twice for {name}: give each its name.")
            run.is_used = True
            yield run
            return
        job = self._job(config, name)
        job.folder.forget_stop()
        with (
            self.project.snapshot.serving(),
            job.folder.locked(),
            recorder.recording(job) as context,
            self._working_on(job, context) as run,
        ):
            yield run

    def run_of(self, config: Config, name: str) -> CurrentRun:
        """The current one; or else a run that `Train.run` can take up and finish."""
        if self.current:
            return self.current
        job = self._job(config, name)
        recorder.reserve(job, "interrupted")
        return CurrentRun(job, RunContext(job.folder, job.new_record(), job.spec.seed))

    def _job(self, config: Config, name: str) -> Job:
        runs = self.project.planned(
            [with_references(config)], [name], known_runs(self.project.plan)
        )
        (spec,) = Checker(self.project, self.train.get_data).specs(runs)
        return Matcher().match([spec])[spec]

    def start(self) -> Start | None:
        current = self.current
        return self.builder.start_of(current.job.spec) if current else self.project.start

    def list_runs(self) -> None:
        """Of the first stage. With a sampler, these are the trials known so far."""
        runs = known_runs(self.project.plan)
        self.train.configs = [json.loads(json.dumps({"root": r.root})) for r in runs]
        self.train.config_names = [run.name for run in runs]
        plan = self.project.plan
        self._fixed = self._digest() if plan.sampler or plan.stage else None

    def _digest(self) -> str:
        return hash_text([repr(self.train.configs), *self.train.config_names])

    def _own_steps(self) -> dict[str, Any]:
        train = self.train
        steps = {name: vars(train).get(name, getattr(type(train), name)) for name in _STEPS}
        return {name: step for name, step in steps.items() if step != getattr(self._base, name)}
