"""A plan with its plugins and its starting weights, which a worker elsewhere can rebuild."""

from __future__ import annotations

import dataclasses
import functools
import importlib.util
import os
import sys
from collections.abc import Mapping, Sequence
from inspect import isfunction
from pathlib import Path
from typing import Any

from dlk.config import Plan, PlannedRun, Plugin, load_plan, safe_name
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.execute.build import Builder, Start
from dlk.prepare.moved import PathRebaser
from dlk.prepare.stored_code import snapshot_for_edits, stored_snapshot
from dlk.registry import catalog
from dlk.registry.plugins import load_plugins, make_importable
from dlk.registry.resolved import ConfigResolver
from dlk.runs.folder import RunFolder
from dlk.usercode import snapshot as snapshots
from dlk.weights.locate import find_checkpoint, find_config, refuse_if_cleaned


class Project:
    def __init__(
        self,
        config: str | os.PathLike[str] | Mapping[str, Any],
        ckpt: str,
        overrides: Sequence[str],
        searches: Sequence[str],
        presets: Sequence[Path],
        stored_code: bool | None = None,
    ) -> None:
        """`stored_code` is whether a run's folder trains with its own code; None if it may."""
        source = (
            config if isinstance(config, Mapping) else find_config(config, with_ckpt=bool(ckpt))
        )
        self._rebaser = PathRebaser(
            None if isinstance(source, Mapping) else RunFolder(source.parent)
        )
        if stored_code is None:
            self.snapshot = snapshot_for_edits(source, [*overrides, *searches])
        else:
            self.snapshot = stored_snapshot(source) if stored_code else snapshots.Snapshot()
        with self.snapshot.serving():
            self.plan = load_plan(
                source,
                overrides=overrides,
                searches=searches,
                presets=presets,
                plugin_kinds=self._import_plugins,
            )
        beside = self.plan.source.parent if self.plan.source else Path()
        saved_dir = self.plan.saved.get("source_dir")
        self.source_dir = Path(
            os.path.abspath(self._rebaser.folder_at(saved_dir) if saved_dir else beside)
        )
        """The folder of the study's file, also when the plan comes from one run's config.json."""
        own_name = self.plan.source.name if self.plan.source else ""
        self.study_name = str(self.plan.saved.get("study", "") if saved_dir else own_name)
        """That file's name, if the study has one."""
        self.import_dirs = [*self._rebaser.import_dirs, Path.cwd(), self.source_dir]
        for folder in self.import_dirs:  # the last comes first
            make_importable(folder)
        self.saved_ckpt = self._rebaser.file_at(str(self.plan.saved.get("ckpt") or ""))
        self.ckpt = ckpt or self.saved_ckpt
        self._expected_weights = None if ckpt else self.plan.saved.get("weights")
        variables = {path for run in self.plan.examples for path in run.variables}
        self.builder = Builder(ConfigResolver(variables), has_stages=bool(self.plan.stages))
        self._registered = catalog.registered()
        self._first_root = self.plan.runs[0].root

    def _import_plugins(self, plugins: list[Plugin]) -> list[str]:
        plugins = [p._replace(target=self._rebaser.plugin_at(p.target)) for p in plugins]
        for folder in (*self._rebaser.import_dirs, Path()):
            make_importable(folder)
        self.plugins = plugins
        self.plugin_modules = [module.__name__ for module in load_plugins(plugins)]
        return catalog.kinds()

    def replace(self, steps: Mapping[str, Any]) -> None:
        """Name the steps of Train that a subclass overrides, each with its function."""
        self.own_steps = {f"step {name}": step for name, step in steps.items() if isfunction(step)}
        self.builder.resolver.replaced = {step.removeprefix("get_") for step in steps}

    def begin(self, ckpt: str, own_steps: Mapping[str, Any]) -> None:
        """Before each sweep: the files may have changed, and another study may have been loaded."""
        self.ckpt = ckpt
        self.builder.forget()
        vars(self).pop("start", None)
        self.replace(own_steps)
        catalog.restore(entry for entry in self._registered if self._is_plugin(entry))

    def _is_plugin(self, entry: catalog.Entry) -> bool:
        return entry.target.__module__ in self.plugin_modules

    def planned(
        self, roots: Sequence[dict[str, Any]], names: Sequence[str], runs: Sequence[PlannedRun]
    ) -> list[PlannedRun]:
        """The caller may have edited `Train.configs` and `config_names`, or added to them."""
        known = {run.name: run for run in runs}
        other = dataclasses.replace(self.plan.runs[0], params={}, paths={}, roles={}, full_name="")
        return [
            dataclasses.replace(
                known.get(name, other), root=root, name=name if name in known else safe_name(name)
            )
            for root, name in zip(roots, names, strict=True)
        ]

    @functools.cached_property
    def start(self) -> Start | None:
        if not self.ckpt:
            return None
        if self._expected_weights is None or self.ckpt != self.saved_ckpt:
            return self.builder.start(
                find_checkpoint(self.ckpt, for_training=True), self._first_root
            )
        files = [*self._rebaser.start_files, Path(self.ckpt)]
        for start in (self.builder.start(f, self._first_root) for f in files if f.is_file()):
            if start.digest == self._expected_weights:
                return start
        if not files[-1].exists():
            refuse_if_cleaned(files[-1])
        message = "these starting weights are gone, or have changed, since this config was written."
        hint = "Restore the file, or name the weights to start from with --ckpt."
        raise ConfigError(Diagnostic(message, Place(self.ckpt), hint))

    def name_of(self, start_file: Path) -> str:
        """A run's own copy of its starting weights goes by the name of their source."""
        return self.ckpt if start_file in self._rebaser.start_files else str(start_file)

    def dump(self, plan: Plan, run: PlannedRun) -> dict[str, Any]:
        """The content of a run's config.json."""
        plugins = {"_plugins": [plugin.target for plugin in self.plugins]} if self.plugins else {}
        return plan.dump(run, source_dir=str(self.source_dir), study=self.study_name) | plugins

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what is large, and can be read again from its files."""
        state = {
            key: value
            for key, value in vars(self).items()
            if key not in ("plan", "start", "snapshot")
        }
        ckpt = str(self.start.path) if self.start else ""
        lean = {"ckpt": ckpt, "_expected_weights": None}
        # What a notebook or a script defined must travel; plugins register themselves again.
        used = {catalog.Entry(c.kind, c.name, c.target) for c in self.builder.resolver.components()}
        registered = [e for e in catalog.registered() if e in used and not self._is_plugin(e)]
        ours = registered + [entry for entry in used if entry.name.startswith("__main__")]
        return state | lean | {"_registered": ours}

    def __setstate__(self, state: dict[str, Any]) -> None:
        catalog.restore(state["_registered"])
        vars(self).update(state, snapshot=snapshots.active())
        for folder in self.import_dirs:
            make_importable(folder)
        # By name where possible: a launcher has shipped the source under it.
        load_plugins(
            p._replace(target=name) if name in sys.modules or importlib.util.find_spec(name) else p
            for p, name in zip(self.plugins, self.plugin_modules, strict=True)
        )
