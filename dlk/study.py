"""A study: its plan, its plugins and its starting weights, which a worker elsewhere can rebuild."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from dlk import assembly
from dlk.checks.preflight import source_dir
from dlk.config import Plugin, load_plan
from dlk.errors import ConfigError, Fault, Place
from dlk.facts import Facts
from dlk.managers.base import OwnStart
from dlk.registry import catalog
from dlk.registry.blueprint import Blueprints
from dlk.registry.plugins import load_plugins, make_importable
from dlk.runs.folder import RunFolder
from dlk.runs.job import Job
from dlk.weights.locate import find_checkpoint, find_config

if TYPE_CHECKING:
    from dlk.data.splits import Splits
    from dlk.weights.start import StartingWeights


class Study:
    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        ckpt: str,
        replaced: Collection[str],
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
        self.import_dirs = [source_dir(self.plan), Path.cwd()]
        if self._home and self.plan.saved:
            self.import_dirs.append(self._home.sources_dir)
        for folder in self.import_dirs:
            make_importable(folder)
        self.ckpt = ckpt or str(self.plan.saved.get("ckpt") or "")
        self._expected_weights = None if ckpt else self.plan.saved.get("weights")
        variables = {path for run in self.plan.runs for path in run.variables}
        self.blueprints = Blueprints(variables, replaced)
        self._data: dict[str, Splits] = {}
        self._first_root = self.plan.runs[0].root

    def _import_plugins(self, plugins: list[Plugin]) -> list[str]:
        if self._home:
            plugins = [p._replace(target=self._home.find_source(p.target)) for p in plugins]
        make_importable(self._home.path if self._home else Path())
        make_importable(Path())
        self.plugins = plugins
        self.plugin_modules = [module.__name__ for module in load_plugins(plugins)]
        return catalog.kinds()

    def data(self, root: Mapping[str, Any]) -> Splits:
        """Loaded once for all the runs that share it."""
        blueprint = self.blueprints.of(root)
        if "data" in self.blueprints.replaced:  # the subclass may change what it gets in place
            return assembly.load_data(blueprint)
        key = assembly.data_key(blueprint)
        if key not in self._data:
            self._data[key] = assembly.load_data(blueprint)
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
            if datamodule and catalog.is_builtin("datamodule", datamodule.name):
                assembly.build_datamodule(blueprint, data, self.fitted)  # its tensors are kept

    def forget_files(self) -> None:
        """Read the data and the starting weights anew, as they may have changed."""
        self._data = {}
        vars(self).pop("start", None)

    @functools.cached_property
    def start(self) -> StartingWeights | None:
        if not self.ckpt:
            return None
        start = self._read_start(find_checkpoint(self.ckpt, for_training=True))
        if self._expected_weights not in (None, start.digest):
            message = "these starting weights have changed since this config was written."
            self.plan.warnings.append(Fault(message, Place(str(start.path))))
        return start

    def _read_start(self, path: Path) -> StartingWeights:
        manager = self.blueprints.of(self._first_root).parts.get("manager")
        if manager and hasattr(manager.target, "hash_start"):
            own = OwnStart(Path(os.path.abspath(path)), manager.target.hash_start(path))
            return cast("StartingWeights", own)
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
        return state | lean | {"_registered": catalog.registered(outside=self.plugin_modules)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for kind, name, target in state.pop("_registered"):
            catalog.register(kind, name)(target)
        vars(self).update(state)
        for folder in self.import_dirs:
            make_importable(folder)
        # By name where possible: a launcher has shipped the source under it.
        load_plugins(
            p._replace(target=name) if name in sys.modules or importlib.util.find_spec(name) else p
            for p, name in zip(self.plugins, self.plugin_modules, strict=True)
        )
