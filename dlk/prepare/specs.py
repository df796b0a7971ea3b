"""From a checked run to its spec."""

from __future__ import annotations

import functools
import importlib.metadata
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from dlk.config import PlannedRun
from dlk.execute.data import own_input
from dlk.prepare.origins import Origins
from dlk.prepare.project import Project
from dlk.prepare.values import Values
from dlk.process import devices
from dlk.registry.resolved import ResolvedConfig, Settings
from dlk.runs.grouping import DATA, SEED
from dlk.runs.record import Objective
from dlk.runs.spec import RunSpec
from dlk.usercode import scripts
from dlk.usercode.compare import PLUGIN, RunCode
from dlk.usercode.notebook import script_code
from dlk.usercode.workspace import Workspace
from dlk.version import __version__


class SpecBuilder:
    """What many runs share, such as a file's hash, is found once."""

    def __init__(self, project: Project, origins: Origins) -> None:
        self.project, self.origins = project, origins
        self._codes: dict[object, RunCode] = {}
        self._workspace = functools.cache(lambda inputs: Workspace(inputs, *self._study()))
        self._relative = functools.cache(os.path.relpath)
        self._own_module = functools.cache(self._module_in)

    def spec(
        self,
        run: PlannedRun,
        resolved: ResolvedConfig,
        found: Values,
        hashes: dict[str, str],
        start_file: Path | None,
    ) -> RunSpec:
        settings, plan = resolved.settings, self.origins.plan
        manager, hooks = resolved.parts.get("manager"), resolved.hooks("manager")
        arguments = manager.arguments if manager else {}
        mentioned = {self._own_module(v) for v in found.values.values() if type(v) is str}
        save_dir, (_, study) = Path(os.path.abspath(resolved.save_dir)), self._study()
        code = self._code(
            resolved, hooks.source_modules(arguments), hooks.source_files(arguments), mentioned
        )
        hashes = {key: digest for key, digest in hashes.items() if digest}
        values = {k: v for k, v in found.values.items() if not _is_save_dir(run, settings, k, v)}
        inputs = self.project.builder.inputs(resolved.save_dir)
        declared = filter(None, (*found.inputs, own_input(resolved)))
        # Threads change the bits, so they follow from the plan alone, never from the workers.
        usual = plan.saved.get("threads") or (devices.cores() if plan.is_lone else 1)
        return RunSpec(
            name=run.name,
            full_name=run.full_name,
            save_dir=save_dir,
            root=run.root,
            params={key: _as_meant(run, key, values) for key in run.params},
            paths=run.paths,
            roles=dict(run.roles),
            pooled=_pooled(run, resolved),
            follows=self.origins.follows(run),
            require=plan.requirement.text if plan.requirement else "",
            objective=Objective(settings.monitor, settings.mode),
            values=values,
            defaults=frozenset(found.defaults),
            hashes=hashes,
            started_from=self.project.name_of(start_file) if start_file else None,
            start_file=start_file,
            seed=settings.seed,
            threads=settings.threads or usual,
            gpus=hooks.gpus_wanted(arguments),
            dumped=self.project.dump(plan, run),
            code=code,
            inputs={path: inputs.digest(path) for path in declared},
            workspace=self._workspace(inputs),
            study=self._relative(study, save_dir) if study else "",
            names_save_dir="save_dir" in run.root.get("config", {}),
            provenance=self._provenance,
            locate=run.place,
        )

    def _study(self) -> tuple[Path, Path | None]:
        folder, name = self.project.source_dir, self.project.study_name
        return folder, folder / name if name else None

    def _module_in(self, value: str) -> str:
        """The user's module that a value names, which a library may have imported for it."""
        if value.startswith(("__main__.", "__main__:")):
            return value.replace(":", ".")
        name = value.replace(":", ".").rpartition(".")[0]
        while name and not self.project.snapshot.source_of(name):
            name = name.rpartition(".")[0]
        member = value[len(name) + 1 :].replace(":", ".").partition(".")[0]
        # "data.csv" is a file, even beside a module called data.
        return name if member in getattr(sys.modules.get(name), "__dict__", ()) else ""

    def _code(
        self,
        resolved: ResolvedConfig,
        more: Iterable[str],
        run: Sequence[str] | None,
        mentioned: set[str],
    ) -> RunCode:
        """The run's code, with `more` modules, the scripts that it will `run`, and others."""
        project, snapshot = self.project, self.project.snapshot
        parts = {f"{c.kind} {c.name}": c for c in resolved.components()}
        key = (
            *parts,
            *(more := tuple(more)),
            None if run is None else tuple(run),
            frozenset(mentioned),
        )
        if key not in self._codes:
            named = {*more, *project.plugin_modules, *(c.module for c in parts.values())}
            # An import path may lead through a module that only passes the class on.
            named |= {c.name.replace(":", ".").rpartition(".")[0] for c in parts.values()}
            defined = [(part, c.target, c.module) for part, c in parts.items()]
            defined += [(part, step, step.__module__) for part, step in project.own_steps.items()]
            defined_in, others = {}, scripts.reached_from(run, snapshot) if run else []
            main = vars(sys.modules["__main__"])
            for name in sorted(mentioned):
                named.add(name)
                module, _, member = name.partition(".")
                if module == "__main__" and (target := main.get(member.partition(".")[0])):
                    files, used = script_code(target)
                    others += files
                    named |= used
            for part, target, module in defined:
                source = snapshot.source_of(module)
                named.add(module)
                if module == "__main__":
                    files, used = script_code(target)
                    source = files[0]
                    others += files
                    named |= used
                if source:
                    defined_in[part] = source.key
            plugins = filter(None, map(snapshot.source_of, project.plugin_modules))
            defined_in |= {PLUGIN + source.key: source.key for source in plugins}
            code = RunCode(frozenset(named), others, defined_in, snapshot, run is not None)
            self._codes[key] = code
        return self._codes[key]

    @functools.cached_property
    def _provenance(self) -> dict[str, Any]:
        versions = {"dlk": __version__, "python": platform.python_version()}
        for package in ("torch", "pytorch_lightning", "transformers"):
            if package in sys.modules:
                versions[package] = importlib.metadata.version(package)
        return {"versions": versions, "git_commit": _git_commit(self.project.source_dir)}


def _as_meant(run: PlannedRun, key: str, values: dict[str, Any]) -> Any:
    """A searched value; as a number or a truth value, if it was typed as `.01` or `False`."""
    written = run.params[key]
    meant = values.get(run.paths.get(key, ""), written)
    return meant if isinstance(written, str) and not isinstance(meant, str | list) else written


def _pooled(run: PlannedRun, resolved: ResolvedConfig) -> list[str]:
    """The data is pooled too, if a pooled value has a say in what is loaded."""
    read = resolved.hooks("datamodule").read_settings or ()
    is_read = any(f"task.datamodule.config.{name}" in run.pooled for name in read)
    may_be_read = "data" in resolved.replaced and any(
        role == "pooled" and run.paths[key] != SEED for key, role in run.roles.items()
    )
    return sorted({*run.pooled, *([DATA] if is_read or may_be_read else [])})


def _git_commit(folder: Path) -> str | None:
    try:
        result = subprocess.run(
            ["git", "rev-parse", "HEAD"], cwd=folder, capture_output=True, text=True, check=True
        )
    except (OSError, subprocess.CalledProcessError):
        return None
    return result.stdout.strip()


def _is_save_dir(run: PlannedRun, settings: Settings, path: str, value: Any) -> bool:
    """Whether a link has copied this value from `save_dir`."""
    if value != settings.save_dir:
        return False
    return run.linked.links.origin_of(("root", *path.split("."))) == ("root", "config", "save_dir")
