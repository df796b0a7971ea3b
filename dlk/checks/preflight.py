"""From planned runs to jobs, by way of every check. It reads, and never writes."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlk import assembly, machine
from dlk.checks import provenance, rehearsal
from dlk.checks.values import Values, hash_object, hash_text
from dlk.config import Plan, PlannedRun
from dlk.errors import ConfigError, Fault
from dlk.extras import require
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprint, Blueprints
from dlk.registry.component import FACTORY_KINDS, Component, Problem, Steps
from dlk.runs.folder import RunFolder
from dlk.runs.job import Job
from dlk.runs.record import Record
from dlk.seeding import reseed

if TYPE_CHECKING:
    from dlk.weights.start import StartingWeights


class Preflight:
    """Each distinct block, data set and model is checked once, however many runs share it."""

    def __init__(
        self,
        plan: Plan,
        blueprints: Blueprints,
        get_data: Callable[[dict[str, Any]], Any],
        start: Callable[[], StartingWeights | None],
        plugin_modules: Sequence[str],
        restart: bool = False,
    ) -> None:
        self.plan, self.blueprints = plan, blueprints
        self.get_data, self.get_start = get_data, start
        self.plugin_modules, self.restart = plugin_modules, restart
        self.warnings: dict[Fault, None] = {}
        self.notes: dict[str, None] = {}
        """What the datamodules say that they did."""
        self._faults: list[Fault] = []
        self._failures = 0
        self._results: dict[Hashable, Any] = {}
        self._values = Values()
        self._start: StartingWeights | None = None

    def jobs(self, runs: Sequence[PlannedRun], other_faults: Iterable[Fault] = ()) -> list[Job]:
        """Check the runs, and raise one ConfigError with all their faults."""
        self._faults = list(other_faults)
        blueprints = [self.blueprints.of(run.root) for run in runs]
        try:
            self._start = self.get_start()
        except ConfigError as error:
            self._faults += error.faults
        self.warnings |= dict.fromkeys(self.plan.warnings)
        with machine.one_thread():
            jobs = [self._job(run, each) for run, each in zip(runs, blueprints, strict=True)]
        if self._faults or None in jobs:
            faults = sorted(self._faults, key=_by_place)
            raise ConfigError(*faults, *map(Fault.as_warning, self.warnings))
        return [job for job in jobs if job]

    def _job(self, run: PlannedRun, blueprint: Blueprint) -> Job | None:
        failures = self._failures
        run, blueprint = self._inheriting(run, blueprint)
        problems = [
            *blueprint.problems,
            *rehearsal.class_problems(blueprint),
            *rehearsal.monitor_problems(blueprint),
        ]
        self._faults += _placed(run, problems)
        if not problems:
            self.warnings |= dict.fromkeys(_placed(run, rehearsal.mode_warnings(blueprint)))
        broken = {problem.path[:2] for problem in problems}
        self._once(
            run, ("config", "save_dir"), blueprint.save_dir, _check_folder, blueprint.save_dir
        )
        values, defaults = self._values.of(blueprint.config, "", {})
        for component in blueprint.components():
            if component.path[:2] not in broken:
                key = (component, blueprint.settings.save_dir)
                found = self._once(run, component.path, key, self._component_values, *key)
                values, defaults = (
                    (values | found[0], defaults | found[1]) if found else (values, defaults)
                )
        hashes = {}
        if ("task", "datamodule") not in broken or "datamodule" in blueprint.parts:
            hashes = self._check_data(run, blueprint, broken)
        if problems or self._failures > failures:
            return None
        if self._start:
            hashes["weights"] = self._start.digest
        if sources := self._sources(blueprint):
            hashes["plugins"] = hash_text(sorted(map(self._values.hash_file, sources)))
        return self._describe(run, blueprint, values, defaults, hashes)

    def _inheriting(self, run: PlannedRun, blueprint: Blueprint) -> tuple[PlannedRun, Blueprint]:
        """The run with the values that its manager takes from a checkpoint."""
        manager, start = blueprint.parts.get("manager"), self._start
        if not manager or blueprint.problems or not hasattr(manager.target, "inherit"):
            return run, blueprint
        path = blueprint.save_dir / run.name
        asked = manager.arguments, None if self.restart else RunFolder(path), start and start.path
        taken = self._once(run, manager.path, (manager, path), manager.target.inherit, *asked)
        if not taken:
            return run, blueprint
        root = json.loads(json.dumps(run.root))
        root["task"]["manager"].setdefault("config", {}).update(taken)
        return dataclasses.replace(run, root=root), self.blueprints.of(root)

    def _once(
        self, run: PlannedRun, path: Steps, key: Hashable, check: Callable[..., Any], *args: Any
    ) -> Any:
        """Run a check for the first run that needs it. A failure is a fault at `path`: None."""
        key = (path, key)
        if key not in self._results:
            try:
                self._results[key] = check(*args)
            except Exception as error:
                self._results[key] = _Failed(_as_faults(error, run, path))
        result = self._results[key]
        if isinstance(result, _Failed):
            self._failures += 1
            self._faults += result
            return None
        return result

    def _component_values(self, component: Component, save_dir: str) -> Any:
        check = getattr(component.target, "check_arguments", None)
        checked = check(component.arguments) if check and component.kind == "manager" else None
        if component.kind == "optimizer":
            rehearsal.try_optimizer(component)
        if component.kind == "logger":
            if package := getattr(component.target, "needs", None):
                require(package, f'logger "{component.name}"')
            return {}, set()
        return self._values.of(component, save_dir, self._hash_folders(checked or {}, save_dir))

    def _hash_folders(self, value: Any, save_dir: str) -> Any:
        if isinstance(value, dict):
            return {key: self._hash_folders(item, save_dir) for key, item in value.items()}
        if not (isinstance(value, Path) and value.is_dir()):
            return value
        if Path(save_dir).expanduser().resolve().is_relative_to(value.resolve()):
            raise ValueError(f'the input "{value}" holds save_dir, so each run would change it.')
        if value not in self._results:
            self._results[value] = f"sha256:{self._values.hash_tree(value)}"
        return self._results[value]

    def _check_data(
        self, run: PlannedRun, blueprint: Blueprint, broken: set[Steps]
    ) -> dict[str, str]:
        replaced, parts = self.blueprints.replaced, blueprint.parts
        where = ("config", "data_path")
        if "data" in replaced:  # their `get_data` may read any value, so each run asks it
            try:
                reseed(blueprint.settings.seed)
                data = self.get_data(copy.deepcopy(run.root))
                digest = hash_object(data)
            except Exception as error:
                self._failures += 1
                self._faults += _as_faults(error, run, where)
                return {}
        elif blueprint.settings.data_path is None:
            data, digest = None, ""
        elif not {"datamodule", "imodel"} & {*parts, *replaced} and not broken:
            path = Path(blueprint.settings.data_path).expanduser()
            digest = self._values.hash_tree(path) if path.exists() else hash_text([str(path)])
            return {"data": digest}
        else:
            data = self._once(run, where, assembly.data_key(blueprint), self.get_data, run.root)
            if data is None:
                return {}
            digest = data.digest
        if ("task", "datamodule") not in broken and "datamodule" not in replaced:
            self._try_parts(run, blueprint, data, digest, broken)
        return {"data": digest} if digest else {}

    def _try_parts(
        self, run: PlannedRun, blueprint: Blueprint, data: Any, digest: str, broken: set[Steps]
    ) -> None:
        start, settings = self._start, blueprint.settings
        datamodule, imodel = blueprint.parts.get("datamodule"), blueprint.parts.get("imodel")
        build = functools.partial(assembly.build_datamodule, blueprint, data, start and start.facts)
        data_key = (digest, datamodule and rehearsal.describe(datamodule))
        if datamodule and catalog.is_builtin("datamodule", datamodule.name):
            notes = self._once(run, datamodule.path, data_key, lambda: build().notes)
            if notes is None:
                return
            self.notes |= dict.fromkeys(notes)
        if not imodel or ("task", "imodel") in broken or "imodel" in self.blueprints.replaced:
            return
        patterns = [rehearsal.group_patterns(imodel), settings.freeze, settings.reinit]
        if rehearsal.is_all_builtin(imodel) or start or any(patterns):
            key = (
                data_key,
                rehearsal.describe(imodel, without=FACTORY_KINDS),
                json.dumps(patterns),
            )
            self._once(run, imodel.path, key, rehearsal.try_imodel, blueprint, build, start)

    def _sources(self, blueprint: Blueprint) -> list[str]:
        modules = frozenset(c.target.__module__ for c in blueprint.components())
        manager = blueprint.parts.get("manager")
        if manager and hasattr(manager.target, "source_modules"):
            modules |= frozenset(manager.target.source_modules(manager.arguments))
        if modules not in self._results:
            self._results[modules] = provenance.source_files([*modules, *self.plugin_modules])
        sources: list[str] = self._results[modules]
        return sources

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
        usual = plan.saved.get("threads") or (machine.cores() if is_lone else 1)
        record = Record(
            name=run.name,
            params=run.params,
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


class _Failed(list[Fault]):
    pass


def source_dir(plan: Plan) -> Path:
    """The folder of the study's file, also when the plan comes from one run's config.json."""
    beside = plan.source.parent if plan.source else Path()
    return Path(os.path.abspath(plan.saved.get("source_dir") or beside))


def _by_place(fault: Fault) -> tuple[str, int]:
    return (fault.place.file, fault.place.line or 0) if fault.place else ("", 0)


def _placed(run: PlannedRun, problems: Iterable[Problem]) -> list[Fault]:
    return [Fault(p.message, run.place(p.path), p.hint.strip()) for p in problems]


def _as_faults(error: Exception, run: PlannedRun, path: Steps) -> list[Fault]:
    if not isinstance(error, ConfigError):
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        return [Fault(f"{path[-1]}: {kind}{error}", run.place(path))]
    faults = []
    for fault in error.faults:
        # A fault that starts with a key's name, such as "freeze: ...", belongs on its line.
        key = fault.message.partition(":")[0]
        at = ("config", key) if key in ("freeze", "reinit") else path
        if path[-1] == "manager" and " " not in key:
            at = (*path, "config", *key.split("."))
        if key == "optimizer groups":
            at = (*path, "optimizer", "config", "groups")
        if fault.place and fault.place.line is None:
            fault = fault._replace(message=f"{fault.place}: {fault.message}", place=None)
        faults.append(fault._replace(place=fault.place or run.place(at)))
    return faults


def _check_folder(save_dir: Path) -> None:
    nearest = next(path for path in (save_dir, *save_dir.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise ValueError(f"{nearest} is a file, not a folder.")
