"""A study: its plan, its plugins and its starting weights, which a worker elsewhere can rebuild."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.config import PlannedRun, Plugin, load_plan, safe_name
from dlk.data.splits import Splits
from dlk.errors import ConfigError, Fault, Place
from dlk.execute import build
from dlk.facts import Facts
from dlk.managers.base import OwnStart
from dlk.prepare.checker import Preflight, source_dir
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprint, Blueprints
from dlk.registry.plugins import load_plugins, make_importable
from dlk.runs.folder import RunFolder
from dlk.runs.spec import Job
from dlk.sweep.space import known_runs
from dlk.weights.locate import find_checkpoint, find_config


class Study:
    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        ckpt: str,
        overrides: Sequence[str],
        searches: Sequence[str],
        presets: Sequence[Path],
    ) -> None:
        source = config if isinstance(config, Mapping) else find_config(config)
        self._home = None if isinstance(source, Mapping) else RunFolder(source.parent)
        self.plan = load_plan(
            source,
            overrides=overrides,
            searches=searches,
            presets=presets,
            plugin_kinds=self._import_plugins,
        )
        copies = [self._home.sources_dir] if self._home and self.plan.saved else []
        self.import_dirs = [*copies, Path.cwd(), source_dir(self.plan)]  # the last comes first
        for folder in self.import_dirs:
            make_importable(folder)
        self.ckpt = ckpt or str(self.plan.saved.get("ckpt") or "")
        self._expected_weights = None if ckpt else self.plan.saved.get("weights")
        variables = {path for run in self.plan.runs for path in run.variables}
        self.blueprints = Blueprints(variables)
        self._registered = catalog.registered()
        self._data: dict[str, Splits] = {}
        self._first_root = self.plan.runs[0].root

    def _import_plugins(self, plugins: list[Plugin]) -> list[str]:
        if self._home:
            plugins = [p._replace(target=self._home.find_source(p.target)) for p in plugins]
        make_importable(Path())
        make_importable(self._home.path if self._home else Path())
        self.plugins = plugins
        self.plugin_modules = [module.__name__ for module in load_plugins(plugins)]
        return catalog.kinds()

    def replace(self, steps: Collection[str]) -> None:
        """Name the steps of Train that a subclass overrides."""
        self.blueprints.replaced = {step.removeprefix("get_") for step in steps}

    def begin(self, ckpt: str, own_steps: Collection[str]) -> None:
        """Before each sweep: the files may have changed, and another study may have been loaded."""
        self.ckpt, self._data = ckpt, {}
        vars(self).pop("start", None)
        self.replace(own_steps)
        catalog.restore(entry for entry in self._registered if self._is_plugin(entry))

    def _is_plugin(self, entry: catalog.Entry) -> bool:
        return entry.target.__module__ in self.plugin_modules

    def planned(self, roots: Sequence[dict[str, Any]], names: Sequence[str]) -> list[PlannedRun]:
        """The caller may have edited `Train.configs` and `config_names`, or added to them."""
        known = {run.name: run for run in known_runs(self.plan)}
        other = dataclasses.replace(self.plan.runs[0], params={}, paths={})
        return [
            dataclasses.replace(
                known.get(name, other), root=root, name=name if name in known else safe_name(name)
            )
            for root, name in zip(roots, names, strict=True)
        ]

    def preflight(self, get_data: Callable[..., Any], *, restart: bool = False) -> Preflight:
        return Preflight(
            self.plan, self.blueprints, get_data, lambda: self.start, self.plugin_modules, restart
        )

    def blueprint(self, root: Mapping[str, Any], part: str) -> Blueprint:
        """To build `part` from. A subclass may have changed the config since it was checked."""
        blueprint = self.blueprints.of(root)
        if problems := [*blueprint.problems, *blueprint.foreign_problems.get(part, ())]:
            raise ConfigError(*(f"{p.message} {p.hint}".strip() for p in problems))
        return blueprint

    def initialise(self, imodel: Any, root: Mapping[str, Any], data: Mapping[str, Any]) -> None:
        """Give an imodel its starting weights and the original splits, unless it has them."""
        if imodel is not None and not hasattr(imodel, "_dlk_initialised"):
            imodel._dlk_initialised = True
            build.initialise(imodel, self.blueprints.of(root), self.start)
            imodel._origin_valid_data = (data or {}).get("valid")
            imodel._origin_test_data = (data or {}).get("test")

    def data(self, root: Mapping[str, Any]) -> Splits:
        """Loaded once for all the runs that share it."""
        blueprint = self.blueprints.of(root)
        if "data" in self.blueprints.replaced:  # the subclass may change what it gets in place
            return build.load_data(blueprint)
        key = build.data_key(blueprint)
        if key not in self._data:
            self._data[key] = build.load_data(blueprint)
        return self._data[key]

    def warm(self, task: Sequence[Job]) -> None:
        """Import and load what these runs need, in the process that they will be forked from."""
        for job in task:
            blueprint = self.blueprints.of(job.root)
            if "manager" in blueprint.parts:
                getattr(blueprint.parts["manager"].target, "warm_up", lambda: None)()
            if self.start and self.start.digest != job.record.hashes.get("weights"):
                raise ConfigError(f"{self.start.path} is not the file that the command checked.")
            if "data" in self.blueprints.replaced or not blueprint.settings.data_path:
                continue
            data = self.data(job.root)
            if data.digest and data.digest != job.record.hashes.get("data"):
                path = blueprint.settings.data_path
                raise ConfigError(f"{path} does not hold the data that the command checked.")
            datamodule = blueprint.parts.get("datamodule")
            is_builtin = datamodule and catalog.is_builtin("datamodule", datamodule.name)
            if is_builtin and "datamodule" not in self.blueprints.replaced:
                build.build_datamodule(blueprint, data, self.fitted)  # its tensors are kept

    @functools.cached_property
    def start(self) -> build.Start | None:
        if not self.ckpt:
            return None
        start = self._read_start(find_checkpoint(self.ckpt, for_training=True))
        if self._expected_weights not in (None, start.digest):
            message = "these starting weights have changed since this config was written."
            self.plan.warnings.append(Fault(message, Place(str(start.path))))
        return start

    def _read_start(self, path: Path) -> build.Start:
        manager = self.blueprints.of(self._first_root).parts.get("manager")
        if manager and hasattr(manager.target, "hash_start"):
            return OwnStart(Path(os.path.abspath(path)), manager.target.hash_start(path))
        from dlk.weights.start import StartingWeights

        return StartingWeights(path)

    @property
    def fitted(self) -> Facts | None:
        """The preprocessing that belongs to the starting weights."""
        return self.start.facts if self.start else None

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is large, and can be read again from its files."""
        state = {key: value for key, value in vars(self).items() if key not in ("plan", "start")}
        blueprints = Blueprints(self.blueprints.variables, self.blueprints.replaced)
        ckpt = str(self.start.path) if self.start else ""
        lean = {"_data": {}, "blueprints": blueprints, "ckpt": ckpt, "_expected_weights": None}
        # What a notebook or a script defined must travel; plugins register themselves again.
        used = {catalog.Entry(c.kind, c.name, c.target) for c in self.blueprints.resolved()}
        registered = [e for e in catalog.registered() if e in used and not self._is_plugin(e)]
        ours = registered + [entry for entry in used if entry.name.startswith("__main__")]
        return state | lean | {"_registered": ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        catalog.restore(state["_registered"])
        vars(self).update(state)
        for folder in self.import_dirs:
            make_importable(folder)
        # By name where possible: a launcher has shipped the source under it.
        load_plugins(
            p._replace(target=name) if name in sys.modules or importlib.util.find_spec(name) else p
            for p, name in zip(self.plugins, self.plugin_modules, strict=True)
        )
