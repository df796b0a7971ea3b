"""`Train`: the six steps of a run, which a subclass may override."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.driver import Config, Driver
from dlk.errors import ConfigError
from dlk.prepare.project import Project
from dlk.runs.spec import RunResult
from dlk.sweep.stages import Stages
from dlk.sweep.sweep import Options, Sweep


class Train:
    """Train every run of a config: a path (a file, a run folder, a sweep folder) or a dict.

    Each run gets a process of its own, `workers` at a time, or for None one per core or GPU. With
    0, they train in this process. The other keywords are the flags of `dlk-train`.
    A subclass may override any step.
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
        share: bool = True,
        accept_stale: bool = False,
        stored_code: bool = False,
    ) -> None:
        if workers is not None and workers < 0:
            raise ConfigError(f"workers must be 0 or more, not {workers}.")
        if accept_stale and restart_stale:
            raise ConfigError("--accept-stale keeps what --restart-stale sets aside: choose one.")
        options = Options(
            workers=1 if workers == 0 else workers,
            in_process=workers == 0,
            only=only,
            restart=restart,
            debug=debug,
            fail_fast=fail_fast,
            fuse=fuse,
            restart_stale=restart_stale,
            stage=stage,
            share=share,
            accept_stale=accept_stale,
        )
        wants_todays_code = ckpt or restart or restart_stale or accept_stale
        own_code = stored_code or (False if wants_todays_code else None)
        project = Project(
            config, os.fspath(ckpt or ""), overrides, search, [*map(Path, presets)], own_code
        )
        self.focus, self.ckpt = project.plan.focus, project.ckpt
        self.configs: list[Config] = []
        self.config_names: list[str] = []
        # All else is under this one name, so that it takes none that a subclass may use.
        self._dlk = Driver(self, Train, project, options)
        self._dlk.list_runs()

    def run(self) -> list[RunResult]:
        """Check everything, train what is missing, and raise `SweepFailed` if any run failed."""
        sweep = self._dlk.sweep()
        try:
            return sweep.run()
        finally:
            if self._dlk.project.plan.sampler:
                self._dlk.list_runs()

    def run_oneturn(self, config: Config, name: str) -> None:
        """Train and test one run. `config` is {"root": ...}; the steps take what is under root."""
        config = config["root"]
        with self._dlk.training(config, name) as run:
            self.dump_config(config, name)
            data = self.get_data(config)
            datamodule = self.get_datamodule(config, data)
            run.note_datamodule(datamodule)
            manager = self.get_manager(config, name)
            imodel = self.get_imodel(config, data)
            # In case `get_imodel` is overridden:
            self._dlk.builder.initialise(imodel, config, data, self._dlk.start())
            manager.fit(model=imodel, datamodule=datamodule)
            run.context.begin_testing()
            run.context.keep_metrics(manager.test(model=imodel, datamodule=datamodule))

    def dump_config(self, config: Config, name: str) -> None:
        run = self._dlk.run_of(config, name)
        run.job.write_config(config, run.context.record)

    def get_data(self, config: Config) -> dict[str, Any]:
        """The splits `train`, `valid` and `test`, as far as the data has them."""
        return self._dlk.builder.data(config)

    def get_datamodule(self, config: Config, data: Mapping[str, Any]) -> Any:
        run, start = self._dlk.current, self._dlk.start()
        datamodule = self._dlk.builder.datamodule(config, data, start, run.context if run else None)
        if run:  # in case `run_oneturn` is overridden
            run.note_datamodule(datamodule)
        return datamodule

    def get_manager(self, config: Config, name: str) -> Any:
        run = self._dlk.run_of(config, name)
        return self._dlk.builder.manager(config, run.context)

    def get_imodel(self, config: Config, data: Mapping[str, Any]) -> Any:
        run = self._dlk.current

        def datamodule() -> Any:
            return (run and run.datamodule) or self.get_datamodule(config, data)

        context = run.context if run else None
        return self._dlk.builder.imodel(config, data, datamodule, self._dlk.start(), context)

    def __getstate__(self) -> dict[str, Any]:
        """A worker needs no list of all the runs, unless a subclass's steps may read it."""
        return vars(self) | ({"configs": [], "config_names": []} if type(self) is Train else {})


def make_sweep(train: Train, **changes: Any) -> Sweep | Stages:
    """For the command line: what `run` would train, checked and matched, and not yet begun."""
    return train._dlk.sweep(**changes)
