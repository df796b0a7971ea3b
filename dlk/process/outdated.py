"""Whether a module that the caller imported, as in a notebook, is still what its file says."""

from __future__ import annotations

import ast
import contextlib
import inspect
import os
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
    held = vars(module)
    classes = [value for value in held.values() if issubclass(type(value), type)]
    members = [*held.values(), *(member for each in classes for member in vars(each).values())]
    functions = [inspect.unwrap(each) for each in members if type(each) is FunctionType]
    codes = [each.__code__ for each in functions if type(each) is FunctionType]
    return any(code.co_filename == file and gist(code) not in written for code in codes) or any(
        repr(held.get(name)) != repr(value) for name, value in _constants(tree)
    )


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def gist(code: CodeType) -> str:
    """What a function does, wherever it stands in its file."""
    return repr(
        [
            (each.co_code, each.co_names, [c for c in each.co_consts if type(c) is not CodeType])
            for each in nested(code)
        ]
    )


def _constants(tree: ast.Module) -> Iterator[tuple[str, object]]:
    """The upper-case names that are set once, to a number or a string."""
    names = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
    for node in tree.body:
        if isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Name):
            with contextlib.suppress(ValueError, TypeError):
                value = ast.literal_eval(node.value)
                is_fixed = target.id.isupper() and names.count(target.id) == 1
                if is_fixed and isinstance(value, int | float | str):
                    yield target.id, value
