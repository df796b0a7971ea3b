"""From planned runs to jobs, by way of every check. It reads, and never writes."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from dlk.config import Plan, PlannedRun
from dlk.errors import ConfigError, Fault
from dlk.execute import build
from dlk.hashing import hash_file, hash_object, hash_text
from dlk.prepare import provenance, rehearsal
from dlk.prepare.findings import Findings, placed
from dlk.prepare.values import Values, flatten
from dlk.process import devices
from dlk.process.seeds import reseed
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprint, Blueprints
from dlk.registry.component import FACTORY_KINDS, Component, Steps
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record
from dlk.runs.spec import Job


class Preflight:
    """Each distinct block, data set and model is checked once, however many runs share it."""

    def __init__(
        self,
        plan: Plan,
        blueprints: Blueprints,
        get_data: Callable[[dict[str, Any]], Any],
        start: Callable[[], build.Start | None],
        plugin_modules: Sequence[str],
        restart: bool = False,
    ) -> None:
        self.plan, self.blueprints = plan, blueprints
        self.get_data, self.get_start = get_data, start
        self.plugin_modules, self.restart = plugin_modules, restart
        self.warnings: dict[Fault, None] = {}
        self.notes: dict[str, None] = {}
        """What the datamodules say that they did."""
        self._found = Findings()
        self._values = Values()
        self._start: build.Start | None = None
        self._source_files = functools.cache(provenance.source_files)
        self._hash_file = functools.cache(hash_file)

    def jobs(self, runs: Sequence[PlannedRun], other_faults: Iterable[Fault] = ()) -> list[Job]:
        """Check the runs, and raise one ConfigError with all their faults."""
        self._found.faults = list(other_faults)
        blueprints = [self.blueprints.of(run.root) for run in runs]
        try:
            self._start = self.get_start()
        except ConfigError as error:
            self._found.faults += error.faults
        self.warnings |= dict.fromkeys(self.plan.warnings)
        with devices.one_thread():
            jobs = [self._job(run, each) for run, each in zip(runs, blueprints, strict=True)]
        if self._found.faults:
            raise ConfigError(*self._found.in_order(), *map(Fault.as_warning, self.warnings))
        return [job for job in jobs if job]

    def _job(self, run: PlannedRun, blueprint: Blueprint) -> Job | None:
        found = self._found
        run, blueprint = self._inheriting(run, blueprint)
        is_local = self.plan.launcher is None or self.plan.launcher.name == "local"
        problems = [
            *blueprint.problems,
            *rehearsal.class_problems(blueprint),
            *rehearsal.monitor_problems(blueprint),
            *(rehearsal.device_problems(blueprint) if is_local else ()),
        ]
        found.faults += placed(run, problems)
        if not problems:
            self.warnings |= dict.fromkeys(placed(run, rehearsal.mode_warnings(blueprint)))
        broken = {problem.path[:2] for problem in problems}
        if blueprint.lacks_data:
            broken.add(("task", "datamodule"))
        save_dir = blueprint.save_dir
        found.once(run, ("config", "save_dir"), save_dir, _check_folder, save_dir)
        values, defaults = self._all_values(run, blueprint, broken)
        hashes = {}
        if ("task", "datamodule") not in broken or "datamodule" in blueprint.parts:
            hashes["data"] = self._check_data(run, blueprint, broken)
        if found.faults:
            return None
        hashes["weights"] = self._start.digest if self._start else ""
        if sources := self._sources(blueprint):
            hashes["plugins"] = hash_text(sorted(map(self._hash_file, sources)))
        hashes = {key: digest for key, digest in hashes.items() if digest}
        return self._describe(run, blueprint, values, defaults, hashes)

    def _inheriting(self, run: PlannedRun, blueprint: Blueprint) -> tuple[PlannedRun, Blueprint]:
        """The run with the values that its manager takes from a checkpoint."""
        manager, start = blueprint.parts.get("manager"), self._start
        if not manager or blueprint.problems or not hasattr(manager.target, "inherit"):
            return run, blueprint
        path = blueprint.save_dir / run.name
        asked = manager.arguments, None if self.restart else RunFolder(path), start and start.path
        taken = self._found.once(run, manager.path, (manager, path), manager.target.inherit, *asked)
        if not taken:
            return run, blueprint
        root = json.loads(json.dumps(run.root))
        root["task"]["manager"].setdefault("config", {}).update(taken)
        return dataclasses.replace(run, root=root), self.blueprints.of(root)

    def _all_values(
        self, run: PlannedRun, blueprint: Blueprint, broken: set[Steps]
    ) -> tuple[dict[str, Any], set[str]]:
        save_dir = blueprint.settings.save_dir
        values, defaults = self._values.of(blueprint.config, save_dir, {})
        for component in (c for c in blueprint.components() if c.path[:2] not in broken):
            key = (component, save_dir)
            if own := self._found.once(run, component.path, key, self._check_component, *key):
                values, defaults = values | own[0], defaults | own[1]
        for part, block in blueprint.foreign.items():
            values.update(flatten(f"task.{part}", block, save_dir))
        return values, defaults

    def _check_component(self, component: Component, save_dir: str) -> Any:
        rehearsal.try_alone(component)
        if component.kind == "logger":
            return None
        check = getattr(component.target, "check_arguments", None)
        checked = check(component.arguments) if check and component.kind == "manager" else None
        return self._values.of(component, save_dir, checked or {})

    def _check_data(self, run: PlannedRun, blueprint: Blueprint, broken: set[Steps]) -> str:
        """Load the data, try the parts that depend on it, and return its hash."""
        found, where = self._found, ("config", "data_path")
        if "data" in blueprint.replaced:  # their `get_data` may read any value, so each run asks it
            loaded = found.attempt(run, where, self._own_data, run, blueprint)
        else:
            data = found.once(run, where, build.data_key(blueprint), self.get_data, run.root)
            loaded = None if data is None else (data, data.digest)
        if (
            loaded
            and ("task", "datamodule") not in broken
            and "datamodule" not in blueprint.replaced
        ):
            self._try_parts(run, blueprint, loaded[0], loaded[1], broken)
        return str(loaded[1]) if loaded else ""

    def _own_data(self, run: PlannedRun, blueprint: Blueprint) -> tuple[Any, str]:
        reseed(blueprint.settings.seed)
        data = self.get_data(json.loads(json.dumps(run.root)))
        return data, hash_object(data)

    def _try_parts(
        self, run: PlannedRun, blueprint: Blueprint, data: Any, digest: str, broken: set[Steps]
    ) -> None:
        start, settings = self._start, blueprint.settings
        datamodule, imodel = blueprint.parts.get("datamodule"), blueprint.parts.get("imodel")
        fitted = start.facts if start else None
        build = functools.partial(build.build_datamodule, blueprint, data, fitted)
        data_key = (digest, datamodule and rehearsal.describe(datamodule))
        if datamodule and catalog.is_builtin("datamodule", datamodule.name):
            notes = self._found.once(run, datamodule.path, data_key, lambda: build().notes)
            if notes is None:
                return
            self.notes |= dict.fromkeys(notes)
        if not imodel or ("task", "imodel") in broken or "imodel" in blueprint.replaced:
            return
        patterns = [rehearsal.group_patterns(imodel), settings.freeze, settings.reinit]
        if rehearsal.is_all_builtin(imodel) or start or any(patterns):
            key = (
                data_key,
                rehearsal.describe(imodel, without=FACTORY_KINDS),
                json.dumps(patterns),
            )
            self._found.once(run, imodel.path, key, rehearsal.try_imodel, blueprint, build, start)

    def _sources(self, blueprint: Blueprint) -> list[str]:
        modules = frozenset(c.target.__module__ for c in blueprint.components())
        manager = blueprint.parts.get("manager")
        if manager and hasattr(manager.target, "source_modules"):
            modules |= frozenset(manager.target.source_modules(manager.arguments))
        return self._source_files(modules.union(self.plugin_modules))

    def _describe(
        self,
        run: PlannedRun,
        blueprint: Blueprint,
        values: dict[str, Any],
        defaults: set[str],
        hashes: dict[str, str],
    ) -> Job:
        settings, start, plan = blueprint.settings, self._start, self.plan
        # Threads change the bits, so they follow from the plan alone, never from the workers.
        is_lone = len(plan.runs) == 1 and plan.sampler is None
        usual = plan.saved.get("threads") or (devices.cores() if is_lone else 1)
        record = Record(
            name=run.name,
            params={key: _as_meant(run, key, values) for key in run.params},
            paths=run.paths,
            monitor=settings.monitor,
            mode=settings.mode,
            values=values,
            hashes=hashes,
            started_from=str(start.path) if start else None,
            threads=settings.threads or usual,
            **self._provenance,
        )
        manager = blueprint.parts.get("manager")
        count_gpus = getattr(manager.target, "gpus_wanted", None) if manager else None
        return Job(
            folder=RunFolder(Path(os.path.abspath(blueprint.save_dir)) / run.name),
            root=run.root,
            seed=settings.seed,
            record=record,
            defaults=frozenset(defaults),
            dumped=plan.dump(run, source_dir=str(source_dir(plan))),
            sources=self._sources(blueprint),
            gpus=count_gpus(manager.arguments) if manager and count_gpus else 0,
            place=run.place,
        )

    @functools.cached_property
    def _provenance(self) -> dict[str, Any]:
        commit = provenance.git_commit(source_dir(self.plan))
        return {"versions": provenance.versions(), "git_commit": commit}


def source_dir(plan: Plan) -> Path:
    """The folder of the study's file, also when the plan comes from one run's config.json."""
    beside = plan.source.parent if plan.source else Path()
    return Path(os.path.abspath(plan.saved.get("source_dir") or beside))


def _as_meant(run: PlannedRun, key: str, values: dict[str, Any]) -> Any:
    """A searched value; as a number or a truth value, if it was typed as `.01` or `False`."""
    written = run.params[key]
    meant = values.get(run.paths.get(key, ""), written)
    return meant if isinstance(written, str) and not isinstance(meant, str | list) else written


def _check_folder(save_dir: Path) -> None:
    nearest = next(path for path in (save_dir, *save_dir.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, not a folder.")
