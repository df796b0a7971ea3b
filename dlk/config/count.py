"""Counting a config's runs from its text alone, so that a huge grid is refused unexpanded.

This walk is also the first to read the axes, which numbers them in written order. Names follow it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from dlk.config.axes import Axes, Axis, size
from dlk.config.edits import overlaps
from dlk.config.faults import MAX_RUNS, LimitError, check_depth, check_plan_size, check_runs
from dlk.config.node import Node, Steps
from dlk.config.overrides import outline
from dlk.config.paths import block_of, kind_of
from dlk.config.read import Presets
from dlk.errors import ConfigError


class RunCounter:
    """A lower bound on the runs. It leaves faults, and the exact count, to the expansion."""

    def __init__(self, axes: Axes, presets: Presets) -> None:
        self.axes = axes
        self.presets = presets
        self.edited: list[Steps] = []
        self.counted: dict[Node, int] = {}

    def check(self, document: Node, layers: Sequence[Sequence[Axis]]) -> int:
        edits: list[Axis] = []
        for layer in layers:
            edits = [*(e for e in edits if not any(overlaps(e, new) for new in layer)), *layer]
        self.edited = [outline(column.steps) for edit in edits for column in edit]
        total = self.block(document, ())
        for edit in edits:
            total *= size(edit)
            check_runs(total, edit[0].place)
        check_plan_size(total, _fixed_bytes(document.plain), document.place)
        return total

    def block(self, node: Node, path: Steps) -> int:
        check_depth(len(path), node.place)
        if isinstance(node.value, str) and path == block_of(path):
            return self.preset(node, path)
        if isinstance(node.value, list) and path == block_of(path):
            return math.prod(
                self.block(item, (*path, "0")) for item in node.value if item.is_object
            )
        if not node.is_object:
            return 1
        total = 1
        for key, child in node.value.items():
            if key == "_search" and child.is_object:
                total *= math.prod([self.axis(k, v, path) for k, v in child.value.items()])
            elif key[:1] != "_" and path == block_of(path) and not self.is_edited((*path, key)):
                total *= self.block(child, (*path, key))
            if total > MAX_RUNS:
                check_runs(total, child.place)
        return total

    def preset(self, name: Node, path: Steps) -> int:
        if not self.presets.has(kind_of(path[-1]), name.value):
            return 1
        preset = self.presets.get(kind_of(path[-1]), name.value, name.place)
        if preset not in self.counted:
            self.counted[preset] = 1  # in case it includes itself
            self.counted[preset] = self.block(preset, path)
        return self.counted[preset]

    def axis(self, key: str, node: Node, path: Steps) -> int:
        try:
            axis = self.axes.read(key, node)
        except LimitError:
            raise
        except ConfigError:
            return 1
        if any(self.is_edited(path + column.steps) for column in axis):
            return 1
        inner = [[self.block(cell, path + c.steps) for cell in c.candidates] for c in axis]
        return sum(map(math.prod, zip(*inner, strict=True)))

    def is_edited(self, path: Steps) -> bool:
        found = outline(path)
        return bool(found) and any(
            found[-len(edit) :] == edit or edit[-len(found) :] == found for edit in self.edited
        )


def _fixed_bytes(value: object) -> int:
    """About how much of the file each run repeats: all but its directives."""
    if isinstance(value, dict):
        return sum(len(key) + _fixed_bytes(item) for key, item in value.items() if key[:1] != "_")
    return len(str(value))
