"""The driver: the six steps of a run, which a subclass may override."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.config import PlannedRun
from dlk.errors import ConfigError
from dlk.execute.build import Start
from dlk.execute.runner import Runner
from dlk.facts import Facts
from dlk.hashing import hash_text
from dlk.prepare.checker import Checker
from dlk.prepare.origins import Origins
from dlk.prepare.project import Project
from dlk.runs import recorder
from dlk.runs.context import RunContext
from dlk.runs.matching import Matcher
from dlk.runs.spec import Job, RunResult
from dlk.sweep.source import needed
from dlk.sweep.space import known_runs
from dlk.sweep.stages import Stages
from dlk.sweep.sweep import Options, Sweep

Config = dict[str, Any]

_STEPS = ("run_oneturn", "dump_config", "get_data", "get_datamodule", "get_manager", "get_imodel")


class Train:
    """Train every run of a config: a path (a file, a run folder, a sweep folder) or a dict.

    Runs train in this process, unless `workers` is above 1, or None for one per core or GPU.
    The other keywords are the flags of `dlk-train`. A subclass may override any step.
    """

    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        ckpt: str | os.PathLike[str] = "",
        workers: int | None = 1,
        *,
        overrides: Sequence[str] = (),
        search: Sequence[str] = (),
        presets: Sequence[str | os.PathLike[str]] = (),
        only: str | None = None,
        restart: bool = False,
        debug: bool = False,
        fail_fast: bool = False,
        fuse: bool = False,
        restart_stale: bool = False,
        stage: str | None = None,
    ) -> None:
        if workers is not None and workers < 1:
            raise ConfigError(f"workers must be 1 or more, not {workers}.")
        self._options = Options(
            workers, workers == 1, only, restart, debug, fail_fast, fuse, restart_stale, stage
        )
        folders = [*map(Path, presets)]
        self._project = Project(config, os.fspath(ckpt or ""), overrides, search, folders)
        self._project.replace(self._own_steps())
        self._builder = self._project.builder
        self._current: _CurrentRun | None = None
        self._list_runs()
        self.focus = self._project.plan.focus
        self.ckpt = self._project.ckpt

    def run(self) -> list[RunResult]:
        """Check everything, train what is missing, and raise `SweepFailed` if any run failed."""
        sweep = make_sweep(self)
        try:
            return sweep.run()
        finally:
            if self._project.plan.sampler:
                self._list_runs()

    def run_oneturn(self, config: Config, name: str) -> None:
        """Train and test one run. `config` is {"root": ...}; the steps take what is under root."""
        config = config["root"]
        with self._training(config, name) as run:
            self.dump_config(config, name)
            data = self.get_data(config)
            datamodule = self.get_datamodule(config, data)
            run.note_datamodule(datamodule)
            manager = self.get_manager(config, name)
            imodel = self.get_imodel(config, data)
            self._builder.initialise(imodel, config, data, self._start())  # if it is overridden
            manager.fit(model=imodel, datamodule=datamodule)
            run.context.begin_testing()
            run.context.keep_metrics(manager.test(model=imodel, datamodule=datamodule))

    def dump_config(self, config: Config, name: str) -> None:
        run = self._current or self._reserved(config, name)
        run.job.write_config(config, run.context.record)

    def get_data(self, config: Config) -> dict[str, Any]:
        """The splits `train`, `valid` and `test`, as far as the data has them."""
        return self._builder.data(config)

    def get_datamodule(self, config: Config, data: Mapping[str, Any]) -> Any:
        datamodule = self._builder.datamodule(config, data, self._start())
        if self._current:  # in case `run_oneturn` is overridden
            self._current.note_datamodule(datamodule)
        return datamodule

    def get_manager(self, config: Config, name: str) -> Any:
        run = self._current or self._reserved(config, name)
        return self._builder.manager(config, run.context)

    def get_imodel(self, config: Config, data: Mapping[str, Any]) -> Any:
        def datamodule() -> Any:
            return (self._current and self._current.datamodule) or self.get_datamodule(config, data)

        return self._builder.imodel(config, data, datamodule, self._start())

    # The steps work on the job that a worker was given. Called by hand, or by a subclass under
    # another name, they check, lock and record a run of their own.

    def _train_job(self, job: Job, context: RunContext) -> None:
        with self._working_on(job, context):
            self.run_oneturn({"root": json.loads(json.dumps(job.spec.root))}, job.name)

    @contextlib.contextmanager
    def _working_on(self, job: Job, context: RunContext) -> Iterator[_CurrentRun]:
        outer, self._current = self._current, _CurrentRun(job, context, list(self._own_steps()))
        try:
            yield self._current
        finally:
            self._current = outer

    @contextlib.contextmanager
    def _training(self, config: Config, name: str) -> Iterator[_CurrentRun]:
        if (run := self._current) and run.job.name == name:
            if run.is_used:
                raise ConfigError(f"run_oneturn was called twice for {name}: give each its name.")
            run.is_used = True
            yield run
            return
        job = self._job(config, name)
        with (
            self._project.snapshot.serving(),
            job.folder.locked(),
            recorder.recording(job) as context,
            self._working_on(job, context) as run,
        ):
            yield run

    def _reserved(self, config: Config, name: str) -> _CurrentRun:
        """A run that `Train.run` can take up and finish."""
        job = self._job(config, name)
        recorder.reserve(job, "interrupted")
        return _CurrentRun(job, RunContext(job.folder, job.new_record(), job.spec.seed))

    def _job(self, config: Config, name: str) -> Job:
        runs = self._project.planned([config], [name], known_runs(self._project.plan))
        (spec,) = Checker(self._project, self.get_data).specs(runs)
        return Matcher().match([spec])[spec]

    def _start(self) -> Start | None:
        current = self._current
        return self._builder.start_of(current.job.spec) if current else self._project.start

    def _list_runs(self) -> None:
        """Of the first stage. With a sampler, these are the trials known so far."""
        runs = known_runs(self._project.plan)
        self.configs: list[Config] = [json.loads(json.dumps({"root": r.root})) for r in runs]
        self.config_names = [run.name for run in runs]
        plan = self._project.plan
        self._fixed = self._digest() if plan.sampler or plan.stage else None

    def _digest(self) -> str:
        return hash_text([repr(self.configs), *self.config_names])

    def _own_steps(self) -> dict[str, Any]:
        steps = {name: vars(self).get(name, getattr(type(self), name)) for name in _STEPS}
        return {name: step for name, step in steps.items() if step != getattr(Train, name)}

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no list of all the runs, unless a subclass's steps may read it."""
        return vars(self) | ({"configs": [], "config_names": []} if type(self) is Train else {})


@dataclasses.dataclass
class _CurrentRun:
    job: Job
    context: RunContext
    own_steps: Sequence[str] = ()
    is_used: bool = False
    datamodule: Any = None

    def note_datamodule(self, datamodule: Any) -> None:
        self.datamodule = datamodule
        facts = getattr(datamodule, "facts", None)
        self.context.portable = self.job.portable(facts if isinstance(facts, Facts) else None)
        if steps := [s for s in self.own_steps if s != "dump_config"]:
            self.context.portable["steps"] = steps  # which `dlk eval` cannot repeat


def make_sweep(driver: Train, **changes: Any) -> Sweep | Stages:
    """The driver's runs as they stand now, checked and matched. `changes` are to its `Options`."""
    project, own_steps = driver._project, driver._own_steps()
    plan, options = project.plan, dataclasses.replace(driver._options, **changes)
    if driver._fixed and driver._fixed != driver._digest():
        chooser = "A _sampler chooses" if plan.sampler else "_stages choose"
        raise ConfigError(f"{chooser} the runs: change the config, not Train.configs.")
    if len(driver.configs) != len(driver.config_names):
        raise ConfigError("Train.configs and Train.config_names differ in length.")
    project.begin(os.fspath(driver.ckpt or ""), own_steps)

    def make(runs: Sequence[PlannedRun], options: Options, origins: Origins) -> Sweep:
        runner = Runner(driver._train_job, project.builder)
        if not options.fuse:
            return Sweep(project, runs, driver.get_data, runner, options, None, origins)
        from dlk.fuse.fuser import Fuser

        fuser = Fuser(runner, list(own_steps))
        return Sweep(project, runs, driver.get_data, fuser, options, fuser.source, origins)

    if not needed(plan, options.stage):
        roots = [config["root"] for config in driver.configs]
        runs = project.planned(roots, driver.config_names, known_runs(plan))
        return make(runs, options, Origins(project, plan))
    if options.debug:  # a later stage is tried as it stands before any winner, from scratch
        plan = plan.previews.get(options.stage or "", plan)
        return make(plan.runs, options, Origins(project, plan))
    return Stages(project, driver.get_data, make, options)
