"""The axes of a search, and the choices along them that make a run."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, TypeVar

from dlk.config.expressions import Distribution, Evaluator
from dlk.config.faults import MAX_VALUES, LimitError, error, quote
from dlk.config.node import Node, Steps, canonical, from_python
from dlk.config.paths import ROOT, block_of, kind_at, split
from dlk.config.read import Presets
from dlk.errors import ConfigError, Place

T = TypeVar("T")
DrawKey = tuple[Steps, tuple[int, int]]  # an axis: its block, and its column's order


@dataclass(frozen=True, eq=False)
class Column:
    """One searched path. An axis has several when values move together."""

    key: str
    steps: Steps
    place: Place
    order: tuple[int, int]
    candidates: tuple[Node, ...]
    distribution: Distribution | None = None
    source: str = "file"  # an edit's is "search" or "override"; see also `label` and saved.py
    replaces: Column | None = None  # the edit's column, when it has taken this one's place
    is_written: bool = False  # an edit from a variant or a stage, not from the command line

    @property
    def is_plain_override(self) -> bool:
        return self.source == "override" and self.replaces is None

    def taking(self, candidates: Sequence[Node], **changes: Any) -> Column:
        return dataclasses.replace(self, candidates=tuple(candidates), **changes)


Axis = tuple[Column, ...]


class Choice(NamedTuple):
    """The value that one run takes in one column."""

    column: Column
    owner: Steps  # the block that holds the `_search`
    path: Steps
    shown: Any
    draw: DrawKey | None = None  # set when the value comes from a distribution
    cell: tuple[DrawKey, int] | None = None  # its axis, and its row there


@dataclass(frozen=True)
class Narrowing:
    """How a sampler narrows the axes, so that only the runs that it needs are expanded."""

    drawn: Mapping[DrawKey, float] = field(default_factory=dict)
    lists: Container[DrawKey] | None = ()
    """The lists of plain values that are drawn from like distributions. None stands for all."""
    rows: Mapping[DrawKey, int] = field(default_factory=dict)
    """The lists of plain values that are held at one row, as a group's are."""
    kept: Container[DrawKey] | None = None
    """If given, every other axis with a choice to make is left out."""


def label(key: str, shown: Any, place: Place) -> Choice:
    """A compared choice that sets no value: the variant, or the group that a run came from."""
    column = Column(key, (key,), place, (-2, 0), (), source="label")
    return Choice(column, (), (*ROOT, "config", key), shown)


class Expansion(NamedTuple):
    """One way in which a block resolves."""

    node: Node
    choices: tuple[Choice, ...] = ()


class Axes:
    """Reads each axis once, numbering them in the order in which they are met."""

    def __init__(self) -> None:
        self._evaluator = Evaluator()
        self._known: dict[tuple[str, Node], Axis] = {}
        self._walked: set[Node] = set()

    def read(self, key: str, node: Node, source: str = "file") -> Axis:
        if (key, node) not in self._known:
            self._known[key, node] = self._read(key, node, source)
        return self._known[key, node]

    def read_all(self, node: Node, path: Steps, presets: Presets) -> None:
        """Meet a block's axes in written order, which names follow. Faults are the expansion's."""
        is_module = path == block_of(path)
        if isinstance(node.value, str) and is_module and presets.has(kind_at(path), node.value):
            node = presets.get(kind_at(path), node.value, node.place)
        if node in self._walked:
            return
        self._walked.add(node)
        for item in node.value if isinstance(node.value, list) and is_module else ():
            self.read_all(item, (*path, "0"), presets)
        for key, child in node.value.items() if node.is_object else ():
            if key[:1] != "_" and is_module:
                self.read_all(child, (*path, key), presets)
            for entry in child.value.items() if key == "_search" and child.is_object else ():
                try:
                    axis = self.read(*entry)
                except LimitError:
                    raise
                except ConfigError:
                    continue
                for column in axis:
                    for cell in column.candidates:
                        self.read_all(cell, path + column.steps, presets)

    def _read(self, key: str, node: Node, source: str) -> Axis:
        keys = [part.strip() for part in key.split(",")]
        place, distribution = node.place, None
        if len(set(keys)) < len(keys):
            raise error(f"{quote(key)} names one path twice.", place)
        if isinstance(node.value, str):
            values = self._evaluator.evaluate(node.value, key, place)
            if isinstance(values, Distribution):
                distribution, values = values, [values.low]
            node = from_python(values, place)
        if not isinstance(node.value, list):
            hint = 'Write [1, 2], or an expression such as "range(5)".'
            if node.is_object:
                hint = f"To search inside it, use a dotted key: {key}.NAME: [1, 2]."
            raise error(f"the candidates for {quote(key)} are not a list.", place, hint)
        if not node.value:
            raise error(f"the list of candidates for {quote(key)} is empty.", place)
        rows = [[row] if len(keys) == 1 else _paired(row, keys) for row in node.value]
        number = len(self._known) + (0 if source == "file" else MAX_VALUES)  # the file's come first
        return tuple(
            Column(name, split(name, place), place, (number, index), values, distribution, source)
            for index, (name, values) in enumerate(zip(keys, zip(*rows, strict=True), strict=True))
        )


def _paired(row: Node, keys: list[str]) -> list[Node]:
    if not isinstance(row.value, list) or len(row.value) != len(keys):
        message = f"each candidate for {quote(', '.join(keys))} must list {len(keys)} values."
        raise error(message, row.place, f"This one is {quote(row.plain)}.")
    return row.value


def size(axis: Axis) -> int:
    return len(axis[0].candidates)


def title(candidate: Node) -> Any:
    """What a candidate for a block is called: its preset or its `_name`."""
    if isinstance(candidate.value, list):
        return [title(item) for item in candidate.value]
    return (candidate.child("_base") or candidate.child("_name") or candidate).plain


def distinct_rows(rows: Sequence[Sequence[Node]]) -> list[Sequence[Node]]:
    return list({canonical([cell.plain for cell in row]): row for row in rows}.values())


def first_fastest(lists: Sequence[Sequence[T]]) -> Iterator[tuple[T, ...]]:
    """Every combination, with the first list varying fastest."""
    return (combination[::-1] for combination in product(*reversed(lists)))
