"""From a checked run to its spec."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import dlk
from dlk.config import PlannedRun
from dlk.hashing import hash_file, hash_text
from dlk.prepare.project import Project
from dlk.process import devices
from dlk.registry.blueprint import Blueprint
from dlk.runs.record import Objective
from dlk.runs.spec import RunSpec


class Describer:
    """What many runs share, such as a source file's hash, is found once."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._source_files = functools.cache(_source_files)
        self._hash_file = functools.cache(hash_file)

    def spec(
        self,
        run: PlannedRun,
        blueprint: Blueprint,
        values: dict[str, Any],
        defaults: set[str],
        hashes: dict[str, str],
        started_from: Path | None,
    ) -> RunSpec:
        settings, plan = blueprint.settings, self.project.plan
        manager, hooks = blueprint.parts.get("manager"), blueprint.hooks("manager")
        arguments = manager.arguments if manager else {}
        modules = frozenset(c.target.__module__ for c in blueprint.components())
        modules = modules.union(hooks.source_modules(arguments), self.project.plugin_modules)
        if sources := self._source_files(modules):
            hashes = hashes | {"plugins": hash_text(sorted(map(self._hash_file, sources)))}
        # Threads change the bits, so they follow from the plan alone, never from the workers.
        is_lone = len(plan.runs) == 1 and plan.sampler is None
        usual = plan.saved.get("threads") or (devices.cores() if is_lone else 1)
        return RunSpec(
            name=run.name,
            save_dir=Path(os.path.abspath(blueprint.save_dir)),
            root=run.root,
            params={key: _as_meant(run, key, values) for key in run.params},
            paths=run.paths,
            objective=Objective(settings.monitor, settings.mode),
            values=values,
            defaults=frozenset(defaults),
            hashes={key: digest for key, digest in hashes.items() if digest},
            started_from=str(started_from) if started_from else None,
            seed=settings.seed,
            threads=settings.threads or usual,
            gpus=hooks.gpus_wanted(arguments),
            dumped=plan.dump(run, source_dir=str(self.project.source_dir)),
            sources=sources,
            provenance=self._provenance,
            locate=run.place,
        )

    @functools.cached_property
    def _provenance(self) -> dict[str, Any]:
        versions = {"dlk": dlk.__version__, "python": platform.python_version()}
        for package in ("torch", "pytorch_lightning", "transformers"):
            if package in sys.modules:
                versions[package] = importlib.metadata.version(package)
        return {"versions": versions, "git_commit": _git_commit(self.project.source_dir)}


def _as_meant(run: PlannedRun, key: str, values: dict[str, Any]) -> Any:
    """A searched value; as a number or a truth value, if it was typed as `.01` or `False`."""
    written = run.params[key]
    meant = values.get(run.paths.get(key, ""), written)
    return meant if isinstance(written, str) and not isinstance(meant, str | list) else written


def _git_commit(folder: Path) -> str | None:
    try:
        result = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def _source_files(modules: Iterable[str]) -> list[str]:
    """The files of those modules that are the user's own: neither dlk's nor installed."""
    names = {name for name in modules if name.partition(".")[0] not in ("dlk", "__main__")}
    files = {getattr(sys.modules.get(name), "__file__", None) or "" for name in names}
    installed = {"site-packages", "dist-packages"}
    return sorted(f for f in files if Path(f).is_file() and not installed & {*Path(f).parts})
