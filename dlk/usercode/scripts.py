"""The user's files that another program will run, as far as their text shows."""

from __future__ import annotations

import ast
import itertools
import os
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence

from dlk.usercode.modules import ENDINGS, SourceFile, is_own
from dlk.usercode.snapshot import Snapshot

_SUFFIXES = (".py", ".sh", ".bash", ".R", ".r", ".jl", ".js", ".lua", ".m", ".pl", ".rb")
_COMMENT = re.compile(r"(^|\s)#.*")
_WORD = re.compile(r"(?:[)}]/|\$\w+/)?([\w./+-]+)")
"""Of a shell script. What follows a variable and a slash is tried beside the script."""


def named_in(words: Sequence[str], folders: Sequence[str] = (".",)) -> list[str]:
    """The scripts among a command's words, and the module after `-m`."""
    files = [os.path.join(f, w) for w in words if w.endswith(_SUFFIXES) for f in folders]
    for flag, name in itertools.pairwise(words):
        if flag == "-m":
            files += _module_files(f"{name}.__main__", _import_roots())
    return [file for file in map(os.path.realpath, filter(os.path.isfile, files)) if is_own(file)]


def reached_from(files: Iterable[str], snapshot: Snapshot) -> list[SourceFile]:
    """These, the modules that they import, and the scripts that they name, at any depth."""
    found: dict[str, SourceFile] = {}
    pending = [(file, os.path.dirname(file)) for file in files]
    while pending:
        file, home = pending.pop()
        if file in found or not is_own(file) or not (source := snapshot.script(file)):
            continue
        found[file] = source
        imported, words = _read(source, [home, *_import_roots()])
        pending += [(os.path.realpath(each), home) for each in imported]
        pending += [(f, os.path.dirname(f)) for f in named_in(words, (".", os.path.dirname(file)))]
    snapshot.read_ahead({os.path.dirname(file) for file in found})
    return list(found.values())


def _read(source: SourceFile, roots: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files that it imports, and its words that may name others."""
    text = source.text.decode(errors="replace")
    if not source.file.endswith(".py") and not re.match("#!.*python", text):
        return [], _WORD.findall(_COMMENT.sub("", text))
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source.text)
    except (SyntaxError, ValueError):  # it may be for a newer Python
        return [], []
    files, words = [], []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            files += [file for alias in node.names for file in _module_files(alias.name, roots)]
        elif isinstance(node, ast.ImportFrom):
            package = os.path.normpath(os.path.join(source.file, *[".."] * node.level))
            for alias in node.names:
                name = ".".join(filter(None, (node.module, alias.name)))
                files += _module_files(name, [package] if node.level else roots)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            words.append(node.value)
    return files, words


def _module_files(name: str, roots: Sequence[str]) -> Iterator[str]:
    """Its own file and its packages', in the first root that has any of them."""
    parts = name.split(".")
    for root in roots:
        stems = (os.path.join(root, *parts[: index + 1]) for index in range(len(parts)))
        if files := [stem + end for stem in stems for end in ENDINGS if os.path.isfile(stem + end)]:
            yield from files
            return


def _import_roots() -> list[str]:
    return [".", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
