"""The driver. `run_oneturn` is the table of contents of a run."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError, SweepFailed
from dlk.execute import build
from dlk.execute.runner import Worker
from dlk.facts import Facts
from dlk.hashing import hash_text
from dlk.prepare.project import Study
from dlk.runs.context import RunContext
from dlk.runs.spec import Job, RunResult
from dlk.sweep.space import known_runs
from dlk.sweep.sweep import Options, Sweep
from dlk.turns import Config, Turns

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
    ) -> None:
        if workers is not None and workers < 1:
            raise ConfigError(f"workers must be 1 or more, not {workers}.")
        self._options = Options(workers, workers == 1, only, restart, debug, fail_fast, fuse)
        self._study = Study(config, os.fspath(ckpt or ""), overrides, search, [*map(Path, presets)])
        self._study.replace(self._own_steps())
        self._turns = Turns(self._check_one)
        self._list_runs()
        self.focus = self._study.plan.focus
        self.ckpt = self._study.ckpt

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
        with self._turns.training(config, name) as turn:
            self.dump_config(config, name)
            data = self.get_data(config)
            datamodule = self.get_datamodule(config, data)
            turn.note_datamodule(datamodule)
            manager = self.get_manager(config, name)
            imodel = self.get_imodel(config, data)
            self._study.initialise(imodel, config, data)  # in case `get_imodel` is overridden
            manager.fit(model=imodel, datamodule=datamodule)
            turn.context.keep_metrics(manager.test(model=imodel, datamodule=datamodule))

    def dump_config(self, config: Config, name: str) -> None:
        turn = self._turns.of(config, name)
        turn.job.folder.write_config(turn.job.config_json(config, turn.context.record))

    def get_data(self, config: Config) -> dict[str, Any]:
        """The splits `train`, `valid` and `test`, as far as the data has them."""
        return self._study.data(config)

    def get_datamodule(self, config: Config, data: Mapping[str, Any]) -> Any:
        blueprint = self._study.blueprint(config, "datamodule")
        datamodule = build.build_datamodule(blueprint, data, self._study.fitted)
        if self._turns.current:  # in case `run_oneturn` is overridden
            self._turns.current.note_datamodule(datamodule)
        return datamodule

    def get_manager(self, config: Config, name: str) -> Any:
        blueprint = self._study.blueprint(config, "manager")
        return build.build_manager(blueprint, self._turns.of(config, name).context)

    def get_imodel(self, config: Config, data: Mapping[str, Any]) -> Any:
        def facts() -> Facts:
            built = self._turns.current.datamodule if self._turns.current else None
            return build.facts_of(built or self.get_datamodule(config, data))

        imodel = build.build_imodel(self._study.blueprint(config, "imodel"), facts)
        self._study.initialise(imodel, config, data)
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
        if len(self.configs) != len(self.config_names):
            raise ConfigError("Train.configs and Train.config_names differ in length.")
        self._study.begin(os.fspath(self.ckpt or ""), self._own_steps())
        runs = self._study.planned([config["root"] for config in self.configs], self.config_names)
        worker = Worker(self._train_job, self._study.warm)
        if self._options.fuse:
            from dlk.fuse.fuser import Fuser

            worker = Fuser(worker, self._study, self._own_steps())
        preflight = self._study.preflight(self.get_data, restart=self._options.restart)
        return Sweep(preflight, runs, worker, self._options)

    def _check_one(self, config: Config, name: str) -> Job:
        return self._study.preflight(self.get_data).jobs(self._study.planned([config], [name]))[0]

    def _train_job(self, job: Job, context: RunContext) -> None:
        with self._turns.taking(job, context):
            self.run_oneturn({"root": json.loads(json.dumps(job.root))}, job.name)

    def _own_steps(self) -> list[str]:
        return [s for s in _STEPS if s in vars(self) or getattr(type(self), s) != getattr(Train, s)]
