"""What makes a run what it is: its values, less paths, workers and logging, and its inputs."""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib.metadata
import math
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import pydantic

import dlk
from dlk.config import INCIDENTAL_KEYS, MODULE_KINDS, PlannedRun
from dlk.hashing import hash_text, hash_tree
from dlk.prepare.project import Project
from dlk.process import devices
from dlk.registry.blueprint import Blueprint
from dlk.registry.component import FACTORY_KINDS, Component
from dlk.registry.schema import schema_of
from dlk.runs.grouping import DATA, SEED
from dlk.runs.record import Objective
from dlk.runs.spec import RunSpec

_OPAQUE = object()


class Describer:
    """What many runs share, such as a file's hash, is found once."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._hash_tree = functools.cache(hash_tree)
        self._source_files = functools.cache(_source_files)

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
        modules = frozenset(c.module for c in blueprint.components())
        modules = modules.union(hooks.source_modules(arguments), self.project.plugin_modules)
        if sources := self._source_files(modules):
            hashes = hashes | {
                "plugins": hash_text(
                    sorted(self._hash_tree(Path(file), Path()) for file in sources)
                )
            }
        # Threads change the bits, so they follow from the plan alone, never from the workers.
        is_lone = len(plan.runs) == 1 and plan.sampler is None
        usual = plan.saved.get("threads") or (devices.cores() if is_lone else 1)
        return RunSpec(
            name=run.name,
            save_dir=Path(os.path.abspath(blueprint.save_dir)),
            root=run.root,
            params={key: _as_meant(run, key, values) for key in run.params},
            paths=run.paths,
            roles=dict(run.roles),
            pooled=_pooled(run, blueprint),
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

    def values(
        self, component: Component, save_dir: str, checked: Mapping[str, Any]
    ) -> tuple[dict[str, Any], set[str]]:
        """Its effective values, and the paths of the defaults among them.

        `checked` is what the class's own `check_arguments` adds or corrects.
        """
        prefix = ".".join((*component.path, "config"))
        values: dict[str, Any] = {}
        if component.kind:
            values[".".join((*component.path, "_name"))] = component.name
        if component.partial != (component.kind in FACTORY_KINDS):
            values[".".join((*component.path, "_partial"))] = component.partial
        defaults = set()
        parameters = schema_of(component.target).parameters
        for name, value in (component.defaults | component.arguments | dict(checked)).items():
            if name in INCIDENTAL_KEYS or (name == "data_path" and not component.kind):
                continue
            is_default = name in parameters and repr(value) == repr(parameters[name].default)
            # Lightning's own defaults are left out, as its releases add and drop them.
            if is_default and parameters[name].forwarded:
                continue
            plain = _plain(
                self._by_content(value, _reads_files(component), name in checked, save_dir)
            )
            if plain is _OPAQUE:
                plain = component.written.get(name, _OPAQUE)
            for path, leaf in flatten(f"{prefix}.{name}", plain, save_dir):
                values[path] = leaf
                if is_default:
                    defaults.add(path)
        return values, defaults

    def _by_content(self, value: Any, reads: bool, with_folders: bool, save_dir: str) -> Any:
        """Swap input files for their hashes. Any other folder may be one that the run fills."""
        if type(value) in (dict, list, tuple):
            inner = functools.partial(
                self._by_content, reads=reads, with_folders=with_folders, save_dir=save_dir
            )
            is_dict = isinstance(value, dict)
            return {k: inner(v) for k, v in value.items()} if is_dict else list(map(inner, value))
        is_path = isinstance(value, Path) or (reads and isinstance(value, str))
        if is_path and (os.path.isfile(value) or (with_folders and os.path.isdir(value))):
            return f"sha256:{self._hash_tree(Path(value), Path(save_dir).expanduser())}"
        return value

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


def _pooled(run: PlannedRun, blueprint: Blueprint) -> list[str]:
    """The data is pooled too, if a pooled value has a say in what is loaded."""
    read = blueprint.hooks("datamodule").read_settings or ()
    is_read = any(f"task.datamodule.config.{name}" in run.pooled for name in read)
    may_be_read = "data" in blueprint.replaced and any(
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


def _source_files(modules: Iterable[str]) -> list[str]:
    """The files of those modules that are the user's own: neither dlk's nor installed."""
    names = {name for name in modules if name.partition(".")[0] not in ("dlk", "__main__")}
    files = {getattr(sys.modules.get(name), "__file__", None) or "" for name in names}
    installed = {"site-packages", "dist-packages"}
    return sorted(f for f in files if Path(f).is_file() and not installed & {*Path(f).parts})


def _reads_files(component: Component) -> bool:
    """Whether its text values may name data: it is a datamodule, or a dataset or such in one."""
    is_within = component.path[:2] == ("task", "datamodule") and component.kind not in MODULE_KINDS
    return component.kind == "datamodule" or is_within


def flatten(path: str, value: Any, save_dir: str) -> Iterator[tuple[str, Any]]:
    """The leaves of a plain value, but for those that a link has copied from `save_dir`."""
    if isinstance(value, dict) and value:
        for key in sorted(value):
            yield from flatten(f"{path}.{key}", value[key], save_dir)
    elif value is not _OPAQUE and value != save_dir:
        yield path, value


def _plain(value: Any) -> Any:
    """The value as JSON holds it, or `_OPAQUE` if any part of it would print as an address."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, pydantic.BaseModel):
        return _plain(dict(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _plain(dataclasses.asdict(value))
    if isinstance(value, Mapping):
        items = {str(key): _plain(value[key]) for key in sorted(value, key=str)}
        return _OPAQUE if _OPAQUE in items.values() else items
    if isinstance(value, list | tuple | set | frozenset):
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        listed = list(map(_plain, ordered))
        return _OPAQUE if _OPAQUE in listed else listed
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int | str):
        return value
    is_readable = type(value).__module__ in ("datetime", "decimal") or isinstance(value, Path)
    return str(value) if is_readable else _OPAQUE
