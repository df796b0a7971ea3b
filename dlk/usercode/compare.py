"""Whether a stored run's code means the same as today's, or as another run's."""

from __future__ import annotations

import ast
import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlk.hashing import hash_text
from dlk.usercode import snapshot as snapshots
from dlk.usercode.modules import SourceFile, module_name, script_file, twin_key
from dlk.usercode.snapshot import Snapshot
from dlk.usercode.store import Copy, StoredCode

PLUGIN = "plugin "
"""In `defined_in`, before its key."""

_QUIET_CALLS = ("getLogger", "TypeVar", "Path", "dataclass", "cache", "no_grad")
_NOT_ON_IMPORT = ("__name__ == '__main__'", "TYPE_CHECKING")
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
        reached = (self.snapshot or snapshots.active()).reached_from(self.modules).values()
        return dict(sorted({each.key: each for each in (*reached, *self.others) if each}.items()))

    def names(self) -> Iterable[str]:
        """The modules that it imports, installed ones too."""
        return (self.snapshot or snapshots.active()).reached_from(self.modules).keys()

    def like(self, stored: StoredCode) -> dict[str, SourceFile]:
        """Today's version of a stored run's code."""
        found = {key: self.find(key, stored.import_dirs) for key in stored.copies()}
        return {key: source for key, source in found.items() if source} | self.sources()

    def certain(self) -> list[SourceFile]:
        """The files that are imported before a run begins."""
        return (self.snapshot or snapshots.active()).certain(self.modules)

    def find(self, key: str, folders: Iterable[str] = ()) -> SourceFile | None:
        snapshot = self.snapshot or snapshots.active()
        script = snapshot.script(script_file(key)) if self.has_scripts else None
        return script or snapshot.find(key, folders)

    def is_like(self, stored: StoredCode) -> bool:
        """Whether a stored run has the same components, unlike one of another study."""
        return all(p.startswith(PLUGIN) for p in stored.defined_in.keys() ^ self.defined_in.keys())

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None}


def changed_since(stored: StoredCode, today: RunCode, *, is_same_run: bool) -> list[str]:
    """The files of a stored run that now mean something else. Another run may use others too."""
    sources, kept = today.sources(), stored.copies()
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
    added = [s for s in added if (is_same_run if s.key in used else not _only_defines(s))]
    dropped = {key for part, key in stored.defined_in.items() if part not in today.defined_in}
    if dropped and all(_only_defines(kept[key]) for key in kept.keys() - sources.keys()):
        dropped = set()
    gone = [key for key in kept if key in dropped or (not find(key) and snapshot.is_named(key))]
    # A file that was only renamed is no change.
    new = [s.key for s in added if not any(agree(s, copy) for copy in kept.values())]
    return new + [key for key in gone if not any(agree(kept[key], s) for s in sources.values())]


class NewestCode:
    """The code of the latest runs in a save_dir, by which earlier runs are judged."""

    def __init__(self) -> None:
        self._files: dict[str, Copy] = {}
        self._verdicts: dict[object, list[str]] = {}

    def changed_since(self, stored: StoredCode) -> list[str]:
        """The files that differ from the later runs'. If none do, this run joins those."""
        if (key := stored.version) not in self._verdicts:
            kept = stored.copies()
            self._verdicts[key] = _changes(kept, stored, self._find)
            if not self._verdicts[key]:
                parts = {p: kept[file] for p, file in stored.defined_in.items() if file in kept}
                self._files = kept | parts | self._files
        return self._verdicts[key]

    def _find(self, key: str) -> Copy | None:
        return self._files.get(key) or self._files.get(twin_key(key))


def _changes(
    kept: Mapping[str, Copy], stored: StoredCode, other: Callable[[str], SourceFile | Copy | None]
) -> list[str]:
    """The kept files that `other` finds otherwise. A component counts under its name too."""
    pairs = [*zip(kept, kept, strict=True), *stored.defined_in.items()]
    changed = (k for name, k in pairs if k in kept and (o := other(name)) and not agree(kept[k], o))
    return list(dict.fromkeys(changed))


def agree(first: SourceFile | Copy, second: SourceFile | Copy) -> bool:
    return first.digest == second.digest or meaning(first) == meaning(second)


def meaning(source: SourceFile | Copy) -> str:
    """A digest that is equal for texts that differ in comments, docstrings and layout alone."""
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
