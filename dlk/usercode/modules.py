"""Which modules are the user's own, what they import, and how one is run from given text."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from dlk.usercode.site import _dlk_observer as observer

_LIBRARIES = (sysconfig.get_path("stdlib") + os.sep, str(Path(__file__).parents[1]) + os.sep)
_PARENT = "__parent__"
_IMPORT = re.compile(rb"import\b[ \t]*(\([^)]*\)|(?:\\\r?\n|[^\n;])*)")
_FROM = re.compile(rb"\bfrom\s*([.\w]+)[\s\\]*$")
_read_on_import: dict[str, list[list[str]]] = {}
"""By a module's file, the journal of its import: what it read counts for every run that has it."""
ENDINGS = (f"{os.sep}__init__.py", ".py")


@dataclass(frozen=True)
class SourceFile:
    key: str
    """Its path below the folder that it is imported from, such as `models/net.py`."""
    file: str
    text: bytes

    @functools.cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text).hexdigest()


def is_own(path: str) -> bool:
    """Whether a file or folder is the user's, as opposed to installed or dlk's."""
    return not observer.is_installed(path) and not f"{path}{os.sep}".startswith(_LIBRARIES)


class Loader(SourceFileLoader):
    """Its bytecode is valid by content, and kept apart from Python's, which misses quick edits."""

    def __init__(
        self, name: str, source: SourceFile, tell: Callable[[ModuleType, SourceFile], None]
    ) -> None:
        super().__init__(name, source.file)
        self.source, self._tell = source, tell

    def exec_module(self, module: ModuleType) -> None:
        self._tell(module, self.source)
        watch = observer.Watch("", "", "", os.getcwd(), os.path.dirname(self.source.file))
        _read_on_import[self.source.file] = watch.rows
        observer.start(watch)
        try:
            super().exec_module(module)
        finally:
            observer.watches.remove(watch)

    def path_stats(self, path: str) -> Mapping[str, Any]:
        return {"mtime": int(self.source.digest[:8], 16), "size": len(self.source.text)}

    def get_data(self, path: str) -> bytes:
        return self.source.text if path == self.path else super().get_data(_own_bytecode(path))

    def set_data(self, path: str, data: Any, *, _mode: int = 0o666) -> None:
        super().set_data(_own_bytecode(path), data, _mode=_mode)


def read_on_import(source: SourceFile) -> list[list[str]]:
    return _read_on_import.get(source.file, [])


def is_served(module: object, name: str) -> bool:
    """Whether dlk imported this module, and it is still the one of its name."""
    return sys.modules.get(name) is module and isinstance(vars(module).get("__loader__"), Loader)


def home_of(name: str, module: object) -> tuple[str, str]:
    """The folder that a module of the user's was imported from, and its key; else two blanks."""
    file = getattr(module, "__dict__", {}).get("__file__")
    key = key_of(name, file) if isinstance(file, str) and is_own_module(file) else ""
    tail = os.sep + os.path.normpath(key)
    return (file.removesuffix(tail), key) if file and key and file.endswith(tail) else ("", "")


def forget(name: str) -> None:
    """The next import of this module runs it anew."""
    module, (package, _, last) = sys.modules.pop(name, None), name.rpartition(".")
    if module and vars(sys.modules.get(package, ModuleType(""))).get(last) is module:
        delattr(sys.modules[package], last)


def script_key(file: str) -> str:
    """Of a file that another program runs or imports: its path from the working directory."""
    parts = os.path.relpath(file).split(os.sep)
    return "/".join(_PARENT if part == ".." else part for part in parts)


def script_file(key: str) -> str:
    return os.path.abspath(key.replace(_PARENT, ".."))


def twin_key(key: str) -> str:
    """The same module as a package, or the same package as a module."""
    is_package = key.endswith("/__init__.py")
    return module_name(key).replace(".", "/") + (".py" if is_package else "/__init__.py")


def importer() -> tuple[str, bool]:
    """Whose code has led to the import in progress, and whether as part of its own import."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(frame.f_globals.get("__loader__"), Loader):
            return frame.f_globals["__name__"], frame.f_code.co_name == "<module>"
    return "", False


def module_name(key: str) -> str:
    return key.removesuffix(".py").removesuffix("/__init__").replace("/", ".")


def key_of(name: str, file: str) -> str:
    return name.replace(".", "/") + ("/__init__.py" if file.endswith(ENDINGS[0]) else ".py")


def is_own_module(file: str) -> bool:
    return file.endswith(".py") and is_own(file)


def _own_bytecode(path: str) -> str:
    return re.sub(r"\.pyc$", ".dlk.pyc", path)


def named_imports(text: bytes, package: str) -> Iterator[str]:
    """By pattern: parsing a large project would take seconds."""
    for statement in _IMPORT.finditer(text):
        before = text[max(statement.start() - 200, 0) : statement.start()]
        listed = re.sub(rb"#.*", b"", statement[1]).decode(errors="replace")
        names = re.findall(r"[\w.]+|\*", listed)
        yield from (name for name in names if name != "*")
        if origin := _FROM.search(before):
            with contextlib.suppress(ImportError):
                base = importlib.util.resolve_name(origin[1].decode(), package)
                yield from (base, *(f"{base}.{name}" for name in names))
