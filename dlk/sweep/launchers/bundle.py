"""A sweep's work, packed with the user's code for a process that starts from nothing."""

from __future__ import annotations

import contextlib
import importlib.abc
import os
import sys
import sysconfig
import tempfile
from dataclasses import replace
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any, NamedTuple

import dlk
from dlk.errors import ConfigError, Fault, describe
from dlk.process import devices
from dlk.sweep.launchers.base import Task, Work


class Bundle:
    """A `Work` whose own pickle needs only dlk. Unpickle its tasks with `load`."""

    def __init__(self, work: Work) -> None:
        self._version = dlk.__version__
        self._directory = os.getcwd()
        self._import_dirs = [folder for folder in map(os.path.abspath, sys.path) if _is_own(folder)]
        self._sources = _own_sources()
        self._packed = pack(work)
        self._work: Work | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_work": None}

    def unpack(self) -> Work:
        """Make this process like the command's: its working directory, and its modules."""
        import cloudpickle

        if self._work is None:
            if self._version != dlk.__version__:
                raise ConfigError(f"it has dlk {dlk.__version__}, and the command {self._version}")
            with contextlib.suppress(OSError):  # only relative paths need it
                os.chdir(self._directory)
            sys.path += [folder for folder in self._import_dirs if folder not in sys.path]
            sys.meta_path.insert(0, _Importer(self._sources))
            self._work = cloudpickle.loads(self._packed)
        return self._work

    def load(self, packed: bytes) -> Any:
        import cloudpickle

        self.unpack()
        return cloudpickle.loads(packed)

    def warm(self, task: Task) -> None:
        with devices.one_thread():
            self.unpack().warm(task)

    def __call__(self, task: Task) -> str:
        try:
            self.warm(task)  # quick where the parent has, and its fault is now this task's
        except Exception as error:
            return describe(error)
        shipped = {source.file: source.text for source in self._sources.values()}
        # A run keeps copies of the code that trained it, which the files here need not hold.
        with tempfile.TemporaryDirectory(prefix="dlk-sources-") as scratch:

            def copied(file: str) -> str:
                if file not in shipped:
                    return file
                Path(scratch, os.path.basename(file)).write_bytes(shipped[file])
                return os.path.join(scratch, os.path.basename(file))

            specs = [replace(job.spec, sources=[*map(copied, job.spec.sources)]) for job in task]
            return self.unpack()(
                tuple(replace(j, spec=s) for j, s in zip(task, specs, strict=True))
            )


def pack(value: object) -> bytes:
    import cloudpickle

    try:
        packed: bytes = cloudpickle.dumps(value)
    except Exception as error:  # the object is the user's
        hint = "Create such things inside the step that uses them, not on the Train object."
        message = f"the study cannot be sent to another process: {describe(error)}."
        raise ConfigError(Fault(message, hint=hint)) from None
    return packed


class _Source(NamedTuple):
    file: str
    text: bytes
    folders: list[str] | None
    """A package's `__path__`."""


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.SourceLoader):  # type: ignore[misc]
    """Serves shipped modules under their own file names, so that files beside them are found."""

    def __init__(self, sources: dict[str, _Source]) -> None:
        self._sources = sources

    def find_spec(self, fullname: str, path: object, target: object = None) -> ModuleSpec | None:
        if (source := self._sources.get(fullname)) is None:
            return None
        spec = ModuleSpec(fullname, self, origin=source.file)
        spec.has_location, spec.submodule_search_locations = bool(source.file), source.folders
        return spec

    def get_filename(self, fullname: str) -> str:
        return self._sources[fullname].file

    def get_data(self, path: str) -> bytes:
        text = next((s.text for s in self._sources.values() if s.file == path), None)
        return Path(path).read_bytes() if text is None else text


def _own_sources() -> dict[str, _Source]:
    """The imported modules that are the user's own, as opposed to installed."""
    sources = {}
    for name, module in list(sys.modules.items()):
        attributes = getattr(module, "__dict__", {})  # asking a lazy module would import it
        file, folders = attributes.get("__file__"), attributes.get("__path__")
        if name.partition(".")[0] in ("dlk", "__main__", "__mp_main__"):
            continue
        is_own = isinstance(file, str) and os.path.isabs(file) and _is_own(file)
        if is_own and str(file).endswith(".py") and os.path.isfile(str(file)):
            sources[name] = _Source(str(file), Path(str(file)).read_bytes(), folders and [*folders])
    for name in list(sources):
        while name := name.rpartition(".")[0]:
            parent = sys.modules.get(name)
            if hasattr(parent, "__path__") and not getattr(parent, "__file__", None):
                sources[name] = _Source("", b"", [*sys.modules[name].__path__])  # no __init__.py
    return sources


def _is_own(path: str) -> bool:
    is_installed = "site-packages" in path or "dist-packages" in path
    return not is_installed and not path.startswith(_STANDARD_LIBRARY)


_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
