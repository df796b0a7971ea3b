"""Whether a module that the caller imported, as in a notebook, is still what its file says."""

from __future__ import annotations

import ast
import contextlib
import dis
import inspect
import os
import re
import warnings
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType


def is_outdated(module: ModuleType, file: str, text: bytes) -> bool:
    """Python does not keep the text, so this goes by the functions and the constants."""
    import psutil

    if os.path.getmtime(file) < psutil.Process().create_time():
        return False
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
            written = set(map(gist, nested(compile(tree, file, "exec", dont_inherit=True))))
    except (SyntaxError, ValueError):
        return True
    # A reload leaves behind the names that the file has lost.
    words = set(re.findall(r"\w+", text.decode(errors="replace")))
    held = {name: value for name, value in vars(module).items() if name in words}
    classes = [value for value in held.values() if issubclass(type(value), type)]
    members = [*held.values(), *(member for each in classes for member in vars(each).values())]
    functions = [inspect.unwrap(each) for each in members if type(each) is FunctionType]
    codes = [each.__code__ for each in functions if type(each) is FunctionType]
    return (
        any(code.co_filename == file and gist(code) not in written for code in codes)
        or any(repr(held.get(name)) != repr(value) for name, value in _constants(tree))
        or any(
            issubclass(type(held.get(owner)), type) and name not in vars(held[owner])
            for owner, name in _methods(tree)
        )
    )


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def gist(code: CodeType) -> str:
    """What a function does, wherever it stands in its file and whatever its docstring."""

    def argument(value: object) -> object:
        if isinstance(value, frozenset):  # its order differs from process to process
            return sorted(map(repr, value))
        return gist(value) if isinstance(value, CodeType) else value

    return repr([(each.opname, argument(each.argval)) for each in dis.get_instructions(code)])


def _methods(tree: ast.Module) -> Iterator[tuple[str, str]]:
    """The public ones of each class, as a new hook changes a run with no other edit."""
    for owner in tree.body:
        if isinstance(owner, ast.ClassDef):
            names = (node.name for node in owner.body if isinstance(node, ast.FunctionDef))
            yield from ((owner.name, name) for name in names if not name.startswith("_"))


def _constants(tree: ast.Module) -> Iterator[tuple[str, object]]:
    """The upper-case names that are set once, to a number or a string."""
    names = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
    imported = [n.asname or n.name for n in ast.walk(tree) if isinstance(n, ast.alias)]
    for node in () if "*" in imported else tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            with contextlib.suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)
                is_fixed = target.id.isupper() and [*names, *imported].count(target.id) == 1
                if is_fixed and isinstance(value, int | float | str):
                    yield target.id, value
