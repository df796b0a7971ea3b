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
from dlk.errors import ConfigError, Fault, Place
from dlk.registry import catalog

_ours: set[str] = set()
_folders: set[str] = set()


def load_plugins(plugins: Iterable[Plugin]) -> list[ModuleType]:
    _load_entry_points()
    modules, faults = [], []
    owners: dict[tuple[str, str], str] = {}
    for plugin in plugins:
        catalog.before_users_code()
        is_file = plugin.target.endswith(".py")
        if is_file and not os.path.isfile(plugin.target):
            faults.append(Fault(f"there is no plugin file {plugin.target}.", plugin.place))
            continue
        try:
            load = _import_file if is_file else importlib.import_module
            before = catalog.registered()
            modules.append(load(plugin.target))
            for kind, name, _ in (entry for entry in catalog.registered() if entry not in before):
                if (owner := owners.setdefault((kind, name), plugin.target)) != plugin.target:
                    message = f'the {kind} "{name}" is already registered by {owner}.'
                    faults.append(Fault(message, plugin.place))
        except (Exception, SystemExit) as error:
            message = f"importing {plugin.target} raised {type(error).__name__}: {error}"
            faults.append(Fault(message, _raised_at(error, plugin.target) or plugin.place))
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
            home, file = os.path.split(getattr(module, "__dict__", {}).get("__file__") or "")
            if home in _folders and os.path.isfile(os.path.join(entry, file)):
                del sys.modules[name]
        _folders.add(entry)
    importlib.invalidate_caches()


def _import_file(path: str) -> ModuleType:
    file = Path(path)
    make_importable(file.parent)
    name = file.stem
    if name not in _ours:
        if getattr(sys.modules.get(name), "__file__", None) == path:
            return sys.modules[name]
        taken = not name.isidentifier() or name in sys.modules or _belongs_elsewhere(name, path)
        if taken:
            name = f"dlk_plugin_{hashlib.sha256(path.encode()).hexdigest()[:12]}"
    _ours.add(name)
    # Run from source each time: a notebook must see its edits, and cached bytecode can miss them.
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    exec(compile(file.read_bytes(), path, "exec", dont_inherit=True), vars(module))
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
