"""The user's own modules, read once for a command, so that an edit meanwhile reaches no run."""

from __future__ import annotations

import contextlib
import importlib.util
import itertools
import os
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from dlk.usercode.modules import (
    ENDINGS,
    Loader,
    SourceFile,
    forget,
    importer,
    is_own,
    is_own_module,
    is_served,
    key_of,
    module_name,
    named_imports,
    read_on_import,
    script_key,
    twin_key,
)
from dlk.usercode.outdated import is_outdated

_MOST_ENTRIES, _MOST_IN_A_FOLDER = 20_000, 2_000
"""Of `read_ahead`. A module beyond them is read when it is imported, and is recorded as well."""
_NO_PROJECTS = {"pyvenv.cfg", "conda-meta", "run.json"}


class _Imported(NamedTuple):
    module: ModuleType
    spec: ModuleSpec | None
    source: SourceFile


_imported: dict[str, _Imported] = {}
"""The text behind each module in memory, which the file may no longer hold."""
_brought_in: dict[str, dict[str, bool]] = {}
"""What each was seen to import, also through a library; true if as part of its own import."""
_active: Snapshot | None = None
_UNKNOWN = b"\nEDITED_AFTER_IMPORT = True\n"
"""Makes the record of a module whose text is lost differ from every version of its file."""


def active() -> Snapshot:
    return _active or Snapshot()


class Snapshot:
    """It can be pickled, and serves its modules on a machine that lacks their files."""

    def __init__(self, kept: Iterable[SourceFile] = (), plugins: Sequence[str] = ()) -> None:
        """`kept` is a stored run's code, which then stands in for today's, its `plugins` too."""
        self.taken = time.time()
        self._kept = {source.key: source for source in kept}
        # A plugin may be called datasets.py, and must not hide the library.
        self._modules = {
            module_name(key): source
            for key, source in self._kept.items()
            if key not in map(os.path.basename, plugins) and not key.startswith("__main__")
        }
        self._texts: dict[str, bytes] = {}
        self._plugins: dict[str, SourceFile] = {}
        self._imports: dict[str, list[str]] = {}
        self._listed: set[str] = set()
        self._late: list[str] = []
        self.listeners: list[Callable[[], None]] = []
        """Called when a module is imported while runs train."""

    @contextlib.contextmanager
    def serving(self) -> Iterator[Snapshot]:
        """Inside this, the user's modules are imported from the snapshot."""
        global _active
        outer, _active = _active, self
        if outer is not self:
            self._drop_other_versions()
        if outer is None:
            sys.meta_path.insert(0, _SnapshotFinder)
        try:
            yield self
        finally:
            _active = outer
            if outer is None:
                sys.meta_path.remove(_SnapshotFinder)

    def read_ahead(self, more: Iterable[str] = ()) -> None:
        """Read what a run could yet import: all below the user's folders on `sys.path`."""
        packages = (s.file for s in self._modules.values() if s.key.endswith("__init__.py"))
        roots = [*map(os.path.abspath, sys.path), *map(os.path.dirname, packages), *more]
        queue, room = deque(filter(is_own, roots)), _MOST_ENTRIES
        while queue and room > 0:
            if (folder := queue.popleft()) in self._listed:
                continue
            self._listed.add(folder)
            with contextlib.suppress(OSError), os.scandir(folder) as listing:
                entries = list(itertools.islice(listing, _MOST_IN_A_FOLDER))
                room -= len(entries)
                if folder in roots or not any(entry.name in _NO_PROJECTS for entry in entries):
                    for entry in (e for e in entries if e.name.removesuffix(".py").isidentifier()):
                        if entry.is_dir():
                            queue.append(entry.path)
                        elif entry.name.endswith(".py") and entry.is_file():
                            self._read(entry.path)

    def plugin(self, file: str) -> SourceFile | None:
        """A file that `_plugins` names, if there is one."""
        if file not in self._plugins:
            folder, key = os.path.split(file)
            if any(other.key == key for other in self._plugins.values()):
                key = f"{os.path.basename(folder)}-{key}"
            kept, exists = self._kept.get(key), os.path.isfile(file)
            if not kept and not exists:
                return None
            text = kept.text if kept else self._read(file)
            self._plugins[file] = SourceFile(key, kept.file if kept and not exists else file, text)
        return self._plugins[file]

    def script(self, file: str) -> SourceFile | None:
        """A file that another program runs or imports, by its real path."""
        if kept := self._kept.get(script_key(file)):
            return SourceFile(kept.key, file, kept.text)
        is_there = file in self._texts or os.path.isfile(file)
        return SourceFile(script_key(file), file, self._read(file)) if is_there else None

    def texts(self) -> Mapping[str, bytes]:
        """All that has been read, by file."""
        return self._texts

    def source_of(self, name: str) -> SourceFile | None:
        """Of a module that has been imported, if it is the user's."""
        if name not in self._modules and name not in ("__main__", "__mp_main__"):
            module = sys.modules.get(name)
            attributes = getattr(module, "__dict__", {})  # asking a lazy module would import it
            file, spec = attributes.get("__file__"), attributes.get("__spec__")
            known = _imported.get(name)
            if known and known.module is module and known.spec is spec:
                self._modules[name] = known.source
            elif module and isinstance(file, str) and is_own_module(file) and os.path.isfile(file):
                text = self._read(file)
                text += _UNKNOWN if is_outdated(module, file, text) else b""
                self._modules[name] = SourceFile(key_of(name, file), file, text)
                _imported[name] = _Imported(module, spec, self._modules[name])
        return self._modules.get(name)

    def reached_from(self, modules: Iterable[str]) -> dict[str, SourceFile | None]:
        """These modules, all that the user's among them import, and the late ones.

        Each name has its source, if the module is the user's.
        """
        found: dict[str, SourceFile | None] = {}
        names = [*modules, *self._late]
        while names:
            if (name := names.pop()) and name not in found:
                found[name] = source = self.source_of(name)
                names.append(name.rpartition(".")[0])
                names += self._imported_by(name, source) if source else ()
        return found

    def certain(self, modules: Iterable[str]) -> list[SourceFile]:
        """The user's modules that importing these never fails to bring in."""
        names = [*modules]
        for name in names:
            seen = _brought_in.get(name, {})
            names += [each for each, is_eager in seen.items() if is_eager and each not in names]
        return list(filter(None, map(self.source_of, names)))

    def is_named(self, key: str) -> bool:
        """Whether an import statement in the modules reached so far names this one."""
        return any(module_name(key) in names for names in self._imports.values())

    def find(self, key: str, folders: Iterable[str] = ()) -> SourceFile | None:
        """What a run would get for this key, without importing it. It may add `folders` itself."""
        name = module_name(key)
        known = [*self._plugins.values(), self.source_of(name)]
        if source := next((s for s in known if s and s.key == key), None):
            return source
        top, _, below = key.partition("/")
        spec = _find_elsewhere(top.removesuffix(".py"), None) if top != "__main__" else None
        homes = map(os.path.dirname, (spec and below and spec.submodule_search_locations) or ())
        files = [spec.origin or ""] if spec and below in ("", "__init__.py") else []
        files += [
            os.path.abspath(os.path.join(home, each))
            for home in (*homes, *folders)
            for each in (twin_key(key), key)
        ]
        for file in files:
            if is_own_module(file) and (file in self._texts or os.path.isfile(file)):
                return SourceFile(key, file, self._read(file))
        return None

    def edited_since_import(self, sources: Iterable[SourceFile]) -> list[str]:
        """The files of modules that have changed since they were read."""
        today = (s for s in sources if s.key not in self._kept and not s.key.startswith("__main__"))
        return [
            s.file for s in today if os.path.isfile(s.file) and Path(s.file).read_bytes() != s.text
        ]

    def _read(self, file: str) -> bytes:
        if file not in self._texts:
            self._texts[file] = Path(file).read_bytes()
        return self._texts[file]

    def _imported_by(self, name: str, source: SourceFile) -> Iterable[str]:
        """A few too many do no harm, as only modules that were imported count."""
        if name not in self._imports:
            package = name if source.key.endswith("__init__.py") else name.rpartition(".")[0]
            self._imports[name] = [*named_imports(source.text, package)]
            if b"import_module" in source.text or b"__import__" in source.text:
                self._imports[name].append("*")
        for imported in (*self._imports[name], *_brought_in.get(name, ())):
            if imported.endswith("*"):
                yield from (each for each in self._served() if each.startswith(imported[:-1]))
            else:
                yield imported

    def _served(self) -> list[str]:
        return [name for name, each in _imported.items() if is_served(each.module, name)]

    def _drop_other_versions(self) -> None:
        """All that dlk has imported goes together, as each module may hold on to the others."""

        def is_another(name: str) -> bool:
            source = _imported[name].source
            wanted = self._kept.get(source.key) or self._modules.get(name)
            read_at = (int(row[1]) / 1e9 for row in read_on_import(source) if row[0] != "package")
            if any(time < self.taken for time in read_at):  # a file or variable may have changed
                return True
            with contextlib.suppress(OSError):
                return source.text != (wanted.text if wanted else self._read(source.file))
            return False

        served = self._served()
        kept = [name for name, s in self._modules.items() if s.key in self._kept]
        callers = Snapshot()
        differs = any((s := callers.source_of(n)) and s.text != self._modules[n].text for n in kept)
        if differs or any(map(is_another, served)):
            for name in {*served, *(kept if differs else ())}:
                forget(name)

    def _spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        found = _find_elsewhere(name, path)
        is_file = found and type(found.loader) is SourceFileLoader
        file = found.origin if found and is_file and is_own_module(found.origin or "") else None
        folders = [os.path.join(each, name.rpartition(".")[2]) for each in path or sys.path]
        source = self._modules.get(name)
        if not source and not (found and found.loader):  # it was deleted, or this is a cluster
            files = (f"{os.path.abspath(f)}{end}" for f in folders for end in ENDINGS)
            file = next((each for each in files if each in self._texts), None)
        if file and not source:
            key = key_of(name, file)
            source = self._kept.get(key) or SourceFile(key, file, self._read(file))
        if source:  # under its file's name where it can, so that files beside it are found
            file = file if file and key_of(name, file) == source.key else source.file
            return spec_of(name, SourceFile(source.key, file, source.text))
        if found is None:
            known = [os.path.abspath(f) for f in folders if os.path.abspath(f) in self._listed]
            if known or any(each.startswith(f"{name}.") for each in self._modules):
                found = ModuleSpec(name, None, is_package=True)  # a folder without __init__.py
                found.submodule_search_locations = known
        return found

    def _note(self, module: ModuleType, source: SourceFile) -> None:
        name, (by, is_eager) = module.__name__, importer()
        if name in _imported and _imported[name].source != source:
            _brought_in.pop(name, None)
        _brought_in.setdefault(by, {})[name] = is_eager
        self._modules[name], _imported[name] = source, _Imported(module, module.__spec__, source)
        if self.listeners:
            self._late.append(name)
        for listener in self.listeners:
            listener()

    def __getstate__(self) -> dict[str, Any]:
        for name in list(sys.modules):
            self.source_of(name)
        return vars(self) | {"listeners": []}


def spec_of(name: str, source: SourceFile) -> ModuleSpec:
    """For a module that is to run from this text, and to be noted in the active snapshot."""
    spec = importlib.util.spec_from_file_location(
        name, source.file, loader=Loader(name, source, _note)
    )
    assert spec
    return spec


def _note(module: ModuleType, source: SourceFile) -> None:
    active()._note(module, source)


class _SnapshotFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> Any:
        return _active._spec(name, path) if _active else None


def _find_elsewhere(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    finders: list[Any] = list(sys.meta_path)
    for finder in (
        finders[finders.index(_SnapshotFinder) + 1 :] if _SnapshotFinder in finders else finders
    ):
        if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None
