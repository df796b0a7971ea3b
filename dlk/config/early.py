"""A shortcut: an overlay's fixed values go in once, before root's search multiplies the runs."""

from __future__ import annotations

from collections.abc import Sequence

from dlk.config.axes import Axis, Column, Expansion
from dlk.config.edits import apply_edits
from dlk.config.expand import Expander
from dlk.config.node import Node, Steps
from dlk.config.paths import OWN_KEYS, ROOT, block_of, within
from dlk.config.search import Search


class EarlyEdits:
    """It takes the shortcut only where the order makes no difference."""

    def __init__(self, expander: Expander, body: Node, layers: Sequence[Sequence[Axis]]) -> None:
        self._expander, self._body = expander, body
        self._fixed = [[edit for edit in layer if _is_fixed(edit)] for layer in layers]
        self._others = [edit for layer in layers for edit in layer if not _is_fixed(edit)]
        self.made: list[Axis] = []

    def apply(self, roots: list[Expansion], axes: Sequence[Axis]) -> list[Expansion]:
        """`roots` are the root block before its own `axes`."""
        if not any(self._fixed) or "_search" in self._body.value:
            return roots
        links = (("_link", link),) if (link := self._body.child("_link")) else ()
        place = self._body.place
        expansions = [
            Expansion(Node({"root": node}, place, links), choices) for node, choices in roots
        ]
        if not all(self._commute(expansion.node, axes) for expansion in expansions):
            return roots
        edits = self._expander.edits
        for layer in self._fixed:
            expansions = apply_edits(self._expander, expansions, layer, ())
            self.made += layer
        self._expander.edits = edits
        return [Expansion(node.value["root"], choices) for node, choices in expansions]

    def _commute(self, document: Node, axes: Sequence[Axis]) -> bool:
        top, root = Search(self._expander, (), ()), Search(self._expander, ROOT, ())
        others = [root.try_locate(column, document.value["root"]) for a in axes for column in a]
        others += [top.try_locate(column, document) for edit in self._others for column in edit]
        for (column,) in (edit for layer in self._fixed for edit in layer):
            path = top.try_locate(column, document)
            if not path or not all(other and _is_apart(column, path, other) for other in others):
                return False
        return True


def _is_fixed(edit: Axis) -> bool:
    return len(edit) == 1 and edit[0].is_written and edit[0].is_plain_override


def _is_apart(edit: Column, path: Steps, other: Steps) -> bool:
    if other[-1] in OWN_KEYS or path[-1] in ("_base", "_link"):
        return False
    if path == block_of(other) != other:  # a new block keeps the values searched from outside it
        return len(other) == len(path) + 2 and isinstance(edit.candidates[0].value, dict | str)
    if path == other:
        return path != block_of(path)
    return not within(path, other) and not within(other, path)
