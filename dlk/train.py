"""The driver. `run_oneturn` is the table of contents of a run."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk import assembly
from dlk.checks.preflight import Preflight
from dlk.checks.values import hash_text
from dlk.config import PlannedRun, safe_name
from dlk.errors import ConfigError, SweepFailed
from dlk.facts import Facts
from dlk.registry.blueprint import Blueprint
from dlk.runs import attempt
from dlk.runs.context import RunContext
from dlk.runs.job import Job, RunResult
from dlk.runs.reconcile import Reconciler
from dlk.study import Study
from dlk.sweep.space import known_runs
from dlk.sweep.sweep import Options, Sweep
from dlk.sweep.worker import Worker

Config = dict[str, Any]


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
    ) -> None:
        if workers is not None and workers < 1:
            raise ConfigError(f"workers must be 1 or more, not {workers}.")
        self._options = Options(workers, workers == 1, only, restart, debug, fail_fast, fuse)
        self._study = Study(
            config,
            os.fspath(ckpt or ""),
            self._replaced(),
            overrides,
            search,
            [*map(Path, presets)],
        )
        self._list_runs()
        self.focus = self._study.plan.focus
        self.ckpt = self._study.ckpt
        self._turn: tuple[Job, RunContext] | None = None
        self._datamodule: tuple[Config, Any] | None = None

    def run(self) -> list[RunResult]:
        """Check everything, train what is missing, and raise `SweepFailed` if any run failed."""
        sweep = self._sweep()
        try:
            results = sweep.run()
        finally:
            if sweep.sampler:
                self._list_runs()
        if failed := [result for result in results if result.state == "failed"]:
            causes = "".join(f"\n  {result.name}: {result.error}" for result in failed[:10])
            raise SweepFailed(f"{len(failed)} of {len(results)} runs failed:{causes}", results)
        return results

    def run_oneturn(self, config: Config, name: str) -> None:
        """Train and test one run. `config` is {"root": ...}; the steps take what is under root."""
        config = config["root"]
        with self._recording(config, name) as context:
            self.dump_config(config, name)
            data = self.get_data(config)
            datamodule = self.get_datamodule(config, data)
            self._note_datamodule(config, datamodule)
            manager = self.get_manager(config, name)
            imodel = self.get_imodel(config, data)
            self._initialise(imodel, config, data)
            manager.fit(model=imodel, datamodule=datamodule)
            context.keep_metrics(manager.test(model=imodel, datamodule=datamodule))

    def dump_config(self, config: Config, name: str) -> None:
        job, context = self._turn_of(config, name)
        job.folder.write_config(job.config_json(config, context.record))

    def get_data(self, config: Config) -> dict[str, Any]:
        """The splits `train`, `valid` and `test`, as far as the data has them."""
        return self._study.data(config)

    def get_datamodule(self, config: Config, data: Mapping[str, Any]) -> Any:
        datamodule = assembly.build_datamodule(self._blueprint(config), data, self._study.fitted)
        self._note_datamodule(config, datamodule)
        return datamodule

    def get_manager(self, config: Config, name: str) -> Any:
        return assembly.build_manager(self._blueprint(config), self._turn_of(config, name)[1])

    def get_imodel(self, config: Config, data: Mapping[str, Any]) -> Any:
        imodel = assembly.build_imodel(self._blueprint(config), lambda: self._facts(config, data))
        self._initialise(imodel, config, data)
        return imodel

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no list of all the runs, unless a subclass's steps may read it."""
        return vars(self) | ({"configs": [], "config_names": []} if type(self) is Train else {})

    def _list_runs(self) -> None:
        """With a sampler, these are the trials known so far."""
        runs = known_runs(self._study.plan)
        self.configs: list[Config] = [json.loads(json.dumps({"root": r.root})) for r in runs]
        self.config_names = [run.name for run in runs]
        self._sampled = self._digest() if self._study.plan.sampler else None

    def _digest(self) -> str:
        return hash_text([repr(self.configs), *self.config_names])

    def _sweep(self) -> Sweep:
        if self._sampled and self._sampled != self._digest():
            raise ConfigError("A _sampler chooses the runs: change the config, not Train.configs.")
        self._study.ckpt = os.fspath(self.ckpt or "")
        self._study.forget_files()
        pairs = zip(self.configs, self.config_names, strict=True)
        planned = {run.name: run for run in self._study.plan.runs}
        runs = [self._planned(config["root"], name, planned.get(name)) for config, name in pairs]
        worker = Worker(self._train_job, self._study.warm)
        if self._options.fuse:
            from dlk.fuse.fuser import Fuser

            worker = Fuser(worker, self._study, self._own_steps())
        return Sweep(self._preflight(), runs, worker, self._options)

    def _preflight(self) -> Preflight:
        study = self._study
        return Preflight(
            study.plan,
            study.blueprints,
            self.get_data,
            lambda: study.start,
            study.plugin_modules,
            self._options.restart,
        )

    def _planned(self, root: Config, name: str, run: PlannedRun | None) -> PlannedRun:
        """The caller may have edited `configs` and `config_names`, or added to them."""
        if run is None:
            run = dataclasses.replace(self._study.plan.runs[0], params={}, paths={})
            name = safe_name(name)
        return dataclasses.replace(run, root=root, name=name)

    def _train_job(self, job: Job, context: RunContext) -> None:
        with self._taking_turn(job, context):
            self.run_oneturn({"root": json.loads(json.dumps(job.root))}, job.name)

    @contextlib.contextmanager
    def _taking_turn(self, job: Job, context: RunContext) -> Iterator[None]:
        self._turn = job, context
        try:
            yield
        finally:
            self._turn = self._datamodule = None

    @contextlib.contextmanager
    def _recording(self, config: Config, name: str) -> Iterator[RunContext]:
        """The run in progress. Called outside `run`, this locks and records one itself."""
        if self._turn:
            yield self._turn[1]
            return
        job = self._lone_job(config, name)
        Reconciler().match([job])
        with (
            job.folder.locked(),
            attempt.recording(job) as context,
            self._taking_turn(job, context),
        ):
            yield context

    def _turn_of(self, config: Config, name: str) -> tuple[Job, RunContext]:
        if self._turn:
            return self._turn
        job = self._lone_job(config, name)
        job.folder.path.mkdir(parents=True, exist_ok=True)
        return job, RunContext(job.folder, copy.deepcopy(job.record), job.seed)

    def _lone_job(self, config: Config, name: str) -> Job:
        run = next((run for run in known_runs(self._study.plan) if run.name == name), None)
        return self._preflight().jobs([self._planned(config, name, run)])[0]

    def _blueprint(self, config: Config) -> Blueprint:
        blueprint = self._study.blueprints.of(config)
        if blueprint.problems:  # a subclass has changed the config since it was checked
            raise ConfigError(*(f"{p.message} {p.hint}" for p in blueprint.problems))
        return blueprint

    def _note_datamodule(self, config: Config, datamodule: Any) -> None:
        self._datamodule = config, datamodule
        facts = getattr(datamodule, "facts", None)
        if self._turn:
            job, context = self._turn
            context.portable = job.portable(facts if isinstance(facts, Facts) else None)

    def _facts(self, config: Config, data: Mapping[str, Any]) -> Facts:
        if self._datamodule and self._datamodule[0] == config:
            return assembly.facts_of(self._datamodule[1])
        return assembly.facts_of(self.get_datamodule(config, data))

    def _initialise(self, imodel: Any, config: Config, data: Mapping[str, Any] | None) -> None:
        """Once per imodel, whether it came from `get_imodel` or from an override of it."""
        if imodel is None or getattr(imodel, "_dlk_initialised", False):
            return
        assembly.initialise(imodel, self._blueprint(config), self._study.start)
        imodel._origin_valid_data = (data or {}).get("valid")
        imodel._origin_test_data = (data or {}).get("test")
        imodel._dlk_initialised = True

    def _own_steps(self) -> list[str]:
        steps = [f"get_{part}" for part in ("data", "datamodule", "manager", "imodel")]
        steps = ["run_oneturn", "dump_config", *steps]
        return [s for s in steps if s in vars(self) or getattr(type(self), s) != getattr(Train, s)]

    def _replaced(self) -> set[str]:
        """The parts whose step a subclass overrides."""
        parts = ("data", "datamodule", "manager", "imodel")
        return {
            p for p in parts if getattr(type(self), f"get_{p}") is not getattr(Train, f"get_{p}")
        }
