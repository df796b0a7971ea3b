"""The user's code as a run folder keeps it, and when two runs' code differs."""

from __future__ import annotations

import ast
import contextlib
import functools
import hashlib
import itertools
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dlk.files import write_shared
from dlk.hashing import hash_file, hash_text
from dlk.runs.folder import RunFolder
from dlk.runs.record import FINISHED, Record
from dlk.usercode import snapshot as snapshots
from dlk.usercode.modules import SourceFile, module_name, script_file, twin_key
from dlk.usercode.snapshot import Snapshot

PLUGIN = "plugin "
"""In `defined_in`, before its key."""

_QUIET_CALLS = ("getLogger", "TypeVar", "Path", "dataclass", "cache", "no_grad")
_NOT_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING")
_NEIGHBOURS = 16
_meanings: dict[str, str] = {}


@dataclass(frozen=True, eq=False)
class RunCode:
    """Where a run's code begins. What these modules import belongs to it too."""

    modules: frozenset[str] = frozenset()
    others: Sequence[SourceFile] = ()
    """Code that no import brings in."""
    defined_in: Mapping[str, str] = field(default_factory=dict)
    snapshot: Snapshot | None = None
    """In a worker, the one that it serves."""
    has_scripts: bool = False
    """Another program runs it, so its files go by their paths."""

    def sources(self) -> dict[str, SourceFile]:
        reached = (self.snapshot or snapshots.active()).reached_from(self.modules)
        return dict(sorted((reached | {source.key: source for source in self.others}).items()))

    def certain(self) -> list[SourceFile]:
        """The part that is imported before a run begins."""
        return (self.snapshot or snapshots.active()).certain(self.modules)

    def find(self, key: str, folders: Iterable[str] = ()) -> SourceFile | None:
        snapshot = self.snapshot or snapshots.active()
        script = snapshot.script(script_file(key)) if self.has_scripts else None
        return script or snapshot.find(key, folders)

    def is_like(self, stored: Record) -> bool:
        """Whether a stored run has the same components, unlike one of another study."""
        return all(p.startswith(PLUGIN) for p in stored.defined_in.keys() ^ self.defined_in.keys())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None}


@dataclass
class Copy:
    """One file of a run folder's code."""

    file: Path
    digest: str

    @functools.cached_property
    def text(self) -> bytes | None:
        """None if the file is gone, or has been edited."""
        with contextlib.suppress(OSError):
            text = self.file.read_bytes()
            return text if hashlib.sha256(text).hexdigest() == self.digest else None
        return None


def copies(folder: RunFolder, record: Record) -> dict[str, Copy]:
    """By key. The first release kept only the files that a config named, by their last names."""
    digests = dict(record.code or {})
    if record.code is None or record.state not in FINISHED:  # a killed run's last imports too
        digests |= kept_digests(folder, besides=digests)
    home = folder.sources_dir
    return {key: Copy(home / key, digest) for key, digest in digests.items()}


def keep(folder: RunFolder, sources: Collection[SourceFile]) -> list[SourceFile]:
    """Put these files in the folder, and return those that it could not share with a neighbour."""
    if not sources:
        return []
    with os.scandir(folder.save_dir) as listing:
        names = sorted(entry.name for entry in itertools.islice(listing, _NEIGHBOURS))
    homes = [RunFolder(folder.save_dir / n).sources_dir for n in names if n != folder.name]
    return [
        source
        for source in sources
        if not write_shared(
            folder.sources_dir / source.key, source.text, (home / source.key for home in homes)
        )
    ]


def kept_digests(folder: RunFolder, besides: Collection[str]) -> dict[str, str]:
    found, home = {}, str(folder.sources_dir)
    for directory, _, names in os.walk(home):
        for file in (os.path.join(directory, name) for name in names if name.endswith(".py")):
            if (key := file[len(home) + 1 :].replace(os.sep, "/")) not in besides:
                found[key] = hash_file(file)
    return found


def changed_since(
    folder: RunFolder, stored: Record, today: RunCode, plugins: str | None
) -> list[str]:
    """The files of a stored run that now mean something else. `plugins` is as in `hashes`."""
    sources, kept = today.sources(), copies(folder, stored)
    if stored.code is None:
        if stored.hashes.get("plugins") in (None, plugins):
            return []
        is_whole = hash_text(sorted(c.digest for c in kept.values())) == stored.hashes["plugins"]
        rivals = {key: _namesakes(key, sources) for key in kept}
        changed = [key for key in kept if not any(agree(kept[key], r) for r in rivals[key])]
        return changed if is_whole else changed or ["a plugin"]
    parts = {part: sources.get(key) for part, key in today.defined_in.items()}

    @functools.cache
    def find(key: str) -> SourceFile | None:
        return parts.get(key) or sources.get(key) or today.find(key, stored.import_dirs)

    changed = _changes(kept, stored, find)
    if changed or not today.is_like(stored):
        return changed
    snapshot = today.snapshot or snapshots.active()
    # A plugin that comes or goes, with what it alone imports, matters by what importing it does.
    come = {module_name(key) for p, key in today.defined_in.items() if p not in stored.defined_in}
    used = {source.key for source in snapshot.certain(today.modules - come)}
    added = [s for s in today.certain() if not {s.key, twin_key(s.key)} & {*kept}]
    added = [s for s in added if s.key in used or not _only_defines(s)]
    dropped = {key for part, key in stored.defined_in.items() if part not in today.defined_in}
    if dropped and all(_only_defines(kept[key]) for key in kept.keys() - sources.keys()):
        dropped = set()
    gone = [key for key in kept if key in dropped or (not find(key) and snapshot.is_named(key))]
    # A file that was only renamed is no change.
    new = [s.key for s in added if not any(agree(s, copy) for copy in kept.values())]
    return new + [key for key in gone if not any(agree(kept[key], s) for s in sources.values())]


def outdated(runs: Iterable[tuple[RunFolder, Record]]) -> list[Record]:
    """Those whose code differs from that of the runs which were trained after them."""
    newest: dict[str, Copy] = {}
    verdicts: dict[object, bool] = {}

    def latest(key: str) -> Copy | None:
        return newest.get(key) or newest.get(twin_key(key))

    found = []
    coded = [
        run for run in runs if not run[1].stale and (run[1].code or run[1].hashes.get("plugins"))
    ]
    # A run without a result sets no standard: a typo since undone may have ended it.
    coded.sort(key=lambda run: (run[1].state in FINISHED, run[1].coded, run[1].started))
    for folder, record in reversed(coded):
        if (key := version(record)) not in verdicts:
            kept = copies(folder, record)
            if record.code is None:
                rivals = ((copy, _namesakes(name, newest)) for name, copy in kept.items())
                verdicts[key] = any(r and not any(agree(c, x) for x in r) for c, r in rivals)
            else:
                verdicts[key] = bool(_changes(kept, record, latest))
            if not verdicts[key]:
                parts = {
                    part: kept[file] for part, file in record.defined_in.items() if file in kept
                }
                newest = kept | parts | newest
        if verdicts[key]:
            found.append(record)
    return found


def version(record: Record) -> object:
    """Equal for runs with the very same code."""
    unfinished = None if record.state in FINISHED else record.name
    files = None if record.code is None else tuple(record.code.items())
    return record.hashes.get("plugins"), files, tuple(record.defined_in.items()), unfinished


def _changes(
    kept: Mapping[str, Copy], record: Record, other: Callable[[str], SourceFile | Copy | None]
) -> list[str]:
    """A component counts under its name too, as its file may have been renamed."""
    pairs = [*zip(kept, kept, strict=True), *record.defined_in.items()]
    changed = (k for name, k in pairs if k in kept and (o := other(name)) and not agree(kept[k], o))
    return list(dict.fromkeys(changed))


def _namesakes(name: str, others: Mapping[str, SourceFile | Copy]) -> list[SourceFile | Copy]:
    return [other for key, other in others.items() if key.rpartition("/")[2] == name]


def agree(first: SourceFile | Copy, second: SourceFile | Copy) -> bool:
    return first.digest == second.digest or _meaning(first) == _meaning(second)


def _meaning(source: SourceFile | Copy) -> str:
    """Equal for texts that differ in comments, docstrings and layout alone."""
    if source.digest not in _meanings and source.text is not None:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
            tree = _WithoutDocstrings().visit(ast.parse(source.text))
            _meanings[source.digest] = hash_text([ast.dump(tree)])
    return _meanings.get(source.digest, source.digest)


def _only_defines(source: SourceFile | Copy) -> bool:
    """Whether importing it binds names of its own and no more, unlike a patch or a setting."""

    def are_quiet(calls: Iterable[ast.AST]) -> bool:
        names = (ast.unparse(getattr(each, "func", each)) for each in calls)
        return all(name == "dlk.register" or name.endswith(_QUIET_CALLS) for name in names)

    def is_definition(node: ast.stmt) -> bool:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            calls = (each for each in ast.walk(node) if isinstance(each, ast.Call))
            return are_quiet(calls) and all(isinstance(target, ast.Name) for target in targets)
        if isinstance(node, ast.If):
            return ast.unparse(node.test) in _NOT_ON_IMPORT and not node.orelse
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            return are_quiet(node.decorator_list)
        return isinstance(node, ast.Import | ast.ImportFrom)

    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        if source.text is not None:
            return all(map(is_definition, _WithoutDocstrings().visit(ast.parse(source.text)).body))
    return False


class _WithoutDocstrings(ast.NodeTransformer):
    def visit_Expr(self, node: ast.Expr) -> ast.AST | None:
        return None if isinstance(node.value, ast.Constant) else self.generic_visit(node)

    def visit_Pass(self, node: ast.Pass) -> None:
        return None

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(node.value)  # without the `u` of u"text"
