"""Config values that remember where they were written. Nodes never change, so runs share them."""

from __future__ import annotations

import functools
import json
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dlk.config.faults import MAX_VALUES, check_depth, error, past_limit, quote
from dlk.errors import Place

REQUIRED = "*@*"
MISSING: Any = object()
Steps = tuple[str, ...]

_INDEX = re.compile(r"-?[0-9]{1,9}")


class Node:
    """A scalar, a list of nodes or a dict of nodes.

    A resolved object keeps its `_link` and `_exclude` entries in `directives`, its own before
    those it inherits, so that they go wherever the object goes.
    """

    __slots__ = ("directives", "is_object", "place", "plain", "shape", "value")

    def __init__(
        self, value: Any, place: Place, directives: tuple[tuple[str, Node], ...] = ()
    ) -> None:
        self.value, self.place, self.directives = value, place, directives
        self.is_object = isinstance(value, dict)
        self.plain: Any = value
        """The value as plain dicts and lists."""
        children = []
        if self.is_object:
            self.plain = {key: child.plain for key, child in value.items()}
            children = [(key, child.shape) for key, child in value.items()]
        elif isinstance(value, list):
            self.plain = [item.plain for item in value]
            if any(item.shape.has_blanks or _may_be_block(item) for item in value):
                children = [(str(index), item.shape) for index, item in enumerate(value)]
        self.shape: Shape = _shared_shape(tuple(children), directives, value == REQUIRED)

    def child(self, step: str) -> Node | None:
        key = key_in(self.value, step)
        return None if key is None else self.value[key]

    def find(self, path: Sequence[str]) -> Node | None:
        node: Node | None = self
        for step in path:
            node = node and node.child(step)
        return node

    def nearest(self, path: Sequence[str]) -> Node:
        """The node at `path`, or the last one on the way to it."""
        child = self.child(path[0]) if path else None
        return child.nearest(path[1:]) if child else self

    def put(self, path: Steps, new: Node | None) -> Node:
        """A copy with `new` at `path` (None removes it), adding objects on the way.

        Raises LookupError with the step that cannot be taken.
        """
        if not path:
            assert new is not None
            return new
        return _put(self, path, new)


class Unquoted(Node):
    """Text that was typed without quotes, so that `False` or `.01` may mean what Python reads."""

    __slots__ = ()


def _may_be_block(item: Node) -> bool:
    return "_name" in item.value if item.is_object else item.value is None


# Remembering results lets the runs of a grid share every subtree that they agree on.
@functools.lru_cache(maxsize=8192)
def _put(node: Node, path: Steps, new: Node | None) -> Node:
    step = path[0]
    key = step if node.is_object else key_in(node.value, step)
    if key is None:
        raise LookupError(step)
    if len(path) > 1:
        child = node.child(step)
        if child is None and _INDEX.fullmatch(path[1]):
            raise LookupError(step)
        new = _put(child or Node({}, (new or node).place), path[1:], new)
    value = node.value.copy()
    value[key] = new
    if new is None:
        del value[key]
    return Node(value, node.place, node.directives)


class Shape:
    """The keys and directives of a tree, without its values. A list of blocks has indices as keys.

    Most runs of a sweep share one Shape, so what follows from it is worked out once.
    """

    def __init__(
        self,
        children: tuple[tuple[str, Shape], ...],
        directives: tuple[tuple[str, Node], ...],
        is_blank: bool = False,
    ) -> None:
        self.children = dict(children)
        self.directives = directives
        self.has_blanks: bool = is_blank or any(child.has_blanks for _, child in children)
        """Whether "*@*" stands anywhere in the tree."""

    def at(self, path: Steps) -> Shape:
        return self.children.get(path[0], _EMPTY).at(path[1:]) if path else self

    def entries(self, directive: str) -> Iterator[tuple[Steps, Node]]:
        """Each `directive` in the tree with its object's path, nearest the top first."""
        level: list[tuple[Steps, Shape]] = [((), self)]
        while level:
            for path, shape in level:
                yield from ((path, node) for name, node in shape.directives if name == directive)
            level = [((*p, key), child) for p, s in level for key, child in s.children.items()]


_shared_shape = functools.lru_cache(maxsize=4096)(Shape)
_EMPTY = Shape((), ())


def key_in(container: Any, step: str) -> str | int | None:
    """The key or index that `step` names in a dict or list, or None."""
    if isinstance(container, dict):
        return step if step in container else None
    if isinstance(container, list) and _INDEX.fullmatch(step):
        index = int(step)
        return index % len(container) if -len(container) <= index < len(container) else None
    return None


def value_at(value: Any, path: Steps) -> Any:
    """The plain value at `path`, or MISSING."""
    for step in path:
        try:
            value = value[step]
        except (KeyError, TypeError):
            if (index := key_in(value, step)) is None:
                return MISSING
            value = value[index]
    return value


# Equal texts mean equal values; unlike ==, this tells 1, 1.0 and true apart.
canonical = json.JSONEncoder(sort_keys=True, check_circular=False).encode


def from_python(value: Any, place: Place) -> Node:
    """Copy Python values into nodes. Tuples, paths and numpy values become plain ones."""
    count = 0

    def convert(item: Any, path: Steps) -> Node:
        nonlocal count
        count += 1
        if count > MAX_VALUES:
            raise past_limit(f"too many values; the limit is {MAX_VALUES:,}.", place)
        if type(item).__module__ == "numpy" and hasattr(item, "tolist"):
            item = item.tolist()
        if isinstance(item, Mapping | list | tuple | range):
            check_depth(len(path) + 1, place)
            if isinstance(item, Mapping):
                return Node({key(k): convert(v, (*path, key(k))) for k, v in item.items()}, place)
            return Node([convert(v, (*path, str(i))) for i, v in enumerate(item)], place)
        return Node(_scalar(item, path, place), place)

    def key(item: Any) -> str:
        if not isinstance(item, str | int):
            raise error(f"a key must be text, not a {type(item).__name__}.", place)
        return str(_scalar(item, (), place))

    return convert(value, ())


def _scalar(value: Any, path: Steps, place: Place) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str | os.PathLike):
        return str.__str__(os.fsdecode(value))
    if isinstance(value, int) and value.bit_length() <= 1024:
        return int(value)
    if isinstance(value, float) and math.isfinite(value):
        return float(value)
    what = quote(".".join(path)) if path else "the value"
    if isinstance(value, int | float):
        raise error(f"{what} is too large, or not a finite number.", place)
    hint = "A config holds text, numbers, lists and objects; name a class by its import path."
    raise error(f"{what} is a {type(value).__name__}, which cannot be saved.", place, hint)
