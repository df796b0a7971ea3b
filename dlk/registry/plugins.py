"""Importing the user's components: `_plugins`, and the entry points of installed packages."""

from __future__ import annotations

import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from dlk.config import Plugin
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.registry import catalog
from dlk.usercode import snapshot as snapshots
from dlk.usercode.modules import forget, home_of, is_served

_ours: set[str] = set()
_folders: set[str] = set()


def load_plugins(plugins: Iterable[Plugin]) -> list[ModuleType]:
    _load_entry_points()
    modules, faults = [], []
    owners: dict[tuple[str, str], str] = {}
    for plugin in plugins:
        catalog.before_users_code()
        is_file = plugin.target.endswith(".py")
        if is_file and not snapshots.active().plugin(plugin.target):
            faults.append(Diagnostic(f"there is no plugin file {plugin.target}.", plugin.place))
            continue
        try:
            load = _import_file if is_file else importlib.import_module
            before = catalog.registered()
            modules.append(load(plugin.target))
            for kind, name, _ in (entry for entry in catalog.registered() if entry not in before):
                if (owner := owners.setdefault((kind, name), plugin.target)) != plugin.target:
                    message = f'the {kind} "{name}" is already registered by {owner}.'
                    faults.append(Diagnostic(message, plugin.place))
        except (Exception, SystemExit) as error:
            message = f"importing {plugin.target} raised {type(error).__name__}: {error}"
            faults.append(Diagnostic(message, _raised_at(error, plugin.target) or plugin.place))
    if faults:
        raise ConfigError(*faults)
    return modules


def make_importable(folder: Path) -> None:
    """Let import paths name the modules in `folder`, without hiding any installed one."""
    entry = os.path.abspath(folder)
    if entry in _folders:
        _folders.remove(entry)
        sys.path[:] = [other for other in sys.path if other != entry]
    if entry not in sys.path:
        # Two studies in one process may each have a `model.py`: the latest comes first.
        earlier = [sys.path.index(other) for other in _folders if other in sys.path]
        sys.path.insert(min(earlier, default=len(sys.path)), entry)
        for name, module in list(sys.modules.items()) if _folders else ():
            home, key = home_of(name, module)
            is_ours = home in _folders or (home and is_served(module, name))
            if is_ours and home != entry and os.path.isfile(os.path.join(entry, key)):
                forget(name)
        _folders.add(entry)
    importlib.invalidate_caches()


def _import_file(path: str) -> ModuleType:
    source = snapshots.active().plugin(path)
    assert source
    path, name = source.file, Path(source.key).stem
    make_importable(Path(path).parent)
    if name not in _ours:
        if getattr(sys.modules.get(name), "__file__", None) == path:
            return sys.modules[name]
        taken = not name.isidentifier() or name in sys.modules or _belongs_elsewhere(name, path)
        if taken:
            name = f"dlk_plugin_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
    _ours.add(name)
    # It runs each time: a notebook must see its edits, and its components must register again.
    spec = snapshots.spec_of(name, source)
    assert spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _belongs_elsewhere(name: str, path: str) -> bool:
    spec = importlib.util.find_spec(name)
    return spec is not None and spec.origin != path


def _raised_at(error: BaseException, path: str) -> Place | None:
    if isinstance(error, SyntaxError) and error.filename:
        return Place(error.filename, error.lineno)
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
    return Place(path, frames[-1].lineno) if frames else None


@functools.cache
def _load_entry_points() -> None:
    """An entry names a module that registers its components, or is `kind.name = module:Class`."""
    for entry in importlib.metadata.entry_points(group="dlk.components"):
        catalog.before_users_code()
        try:
            loaded = entry.load()
            kind, _, name = entry.name.partition(".")
            if name and callable(loaded):
                catalog.register(kind, name)(loaded)
        except Exception as error:
            message = (
                f"the installed component {entry.value} raised {type(error).__name__}: {error}"
            )
            raise ConfigError(message) from error
