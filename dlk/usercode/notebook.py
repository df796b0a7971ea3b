"""What a script or a notebook defines for a run. The rest, the study too, is free to change."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
import textwrap
from collections.abc import Iterator
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

from dlk.credentials import is_credential
from dlk.hashing import hash_object
from dlk.usercode.modules import SourceFile
from dlk.usercode.outdated import gist, nested

_PLAIN = (bool, int, float, str, bytes, type(None))


def script_code(target: Any) -> tuple[list[SourceFile], set[str]]:
    """A class or function of `__main__` with all that it uses there, and the modules it uses.

    The first file has its text, and the second, if any, the digests of the data that it uses.
    """
    lines, data, modules = [], [], set()
    seen: set[Any] = set()
    title = getattr(target, "__name__", type(target).__name__)
    pending = [(title, target), (title, type(target))]
    while pending:
        name, value = pending.pop()
        value = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        if isinstance(value, functools.partial):
            pending += [(name, each) for each in (value.func, *value.args)]
            pending += value.keywords.items()
        elif isinstance(value, ModuleType):
            modules.add(value.__name__)
        elif isinstance(value, str) and is_credential(name):
            continue
        elif _is_plain(value):
            lines.append(f"{name} = {value!r}")
        elif not isinstance(value, type | FunctionType):
            if inspect.isfunction(inner := inspect.getattr_static(value, "__wrapped__", None)):
                pending.append((name, inner))
            elif not name.startswith("_") and _is_data(value):
                data.append(f"{name} = {hash_object([value])!r}")
        elif value in seen:
            continue
        elif value.__module__ != "__main__":
            modules.add(value.__module__)
        elif isinstance(value, type):
            seen.add(value)
            lines.append(f"{value.__name__} = class_of{[b.__name__ for b in value.__bases__]}")
            members = [pair for pair in vars(value).items() if pair[0] not in _ABOUT_A_CLASS]
            pending += [*members, *((base.__name__, base) for base in value.__bases__)]
        elif value.__globals__.get("__name__") != "__main__":  # a library's decorator
            seen.add(value)
            modules.add(value.__globals__.get("__name__", ""))
            pending.append((name, getattr(value, "__wrapped__", None)))
        else:
            seen.add(value)
            lines.append(_text_of(value))
            steps = (each for code in nested(value.__code__) for each in dis.get_instructions(code))
            # Not all of `co_names`: `self.lr` is no use of the script's loop variable `lr`.
            used = dict.fromkeys(
                s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            )
            pending += [(n, value.__globals__[n]) for n in used if n in value.__globals__]
            pending += _bound_to(value)
    file = getattr(sys.modules["__main__"], "__file__", "")
    texts = {f"__main__/{title}.py": lines} | ({f"__main__/{title}.data.py": data} if data else {})
    return [SourceFile(key, file, "\n".join(text).encode()) for key, text in texts.items()], modules


_ABOUT_A_CLASS = (
    "__doc__",
    "__module__",
    "__firstlineno__",
    "__slotnames__",
    "__static_attributes__",
)


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in _PLAIN


def _is_data(value: Any) -> bool:
    """Whether a value is an array, a table, or a container of those and of plain values."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_data, value.values() if type(value) is dict else value))
    return _is_plain(value) or isinstance(value, PurePath) or hasattr(type(value), "__array__")


def _bound_to(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """What it was given when it was defined: defaults, its closure, and what it decorates."""
    yield from (("default", each) for each in function.__defaults__ or ())
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # not yet set
            yield name, cell.cell_contents


def _text_of(function: FunctionType) -> str:
    try:
        return textwrap.dedent(inspect.getsource(function.__code__))
    except OSError:  # typed at a prompt
        return gist(function.__code__)
