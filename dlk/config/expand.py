"""Inheritance and search: a written block becomes the list of its expansions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from dlk.config.axes import Axes, Axis, Expansion, Narrowing, first_fastest
from dlk.config.blocks import (
    check_name,
    is_import_path,
    merge,
    names_a_class,
    names_an_import,
    resolve_data,
)
from dlk.config.faults import (
    MAX_PRESET_USES,
    Faults,
    check_depth,
    check_runs,
    error,
    past_limit,
    quote,
)
from dlk.config.node import REQUIRED, Node, Steps
from dlk.config.overrides import COMMAND_LINE
from dlk.config.paths import block_of, dotted, in_component, is_item, kind_at, kind_of
from dlk.config.read import Presets
from dlk.config.sections import PROTOCOL_KEYS
from dlk.errors import ConfigError, Diagnostic, did_you_mean

DIRECTIVES = ("_name", "_base", "_search", "_exclude", "_link", "_partial")
TOP_LEVEL = ("_focus", "_plugins", "_sampler", "_pruner", "_launcher", *PROTOCOL_KEYS)


class Code(NamedTuple):
    """What is known of the user's classes, whose constructors may take a block under any key."""

    has_plugins: bool
    is_checked: bool
    """The runs will be checked against their constructors."""

    @property
    def any_kind(self) -> bool:
        return self.has_plugins and not self.is_checked

    def any_key(self, *blocks: Node) -> bool:
        """Whether a key that is no kind may name a parameter, in a component among `blocks`."""
        return self.is_checked or self.has_plugins or any(map(names_an_import, blocks))

    def keeps_null(self, owner: Node, null: Node) -> bool:
        """A null block goes, unless its owner may have a required parameter to give None to."""
        if (name := owner.child("_name")) and is_import_path(name.value):
            return True
        return self.has_plugins and null.place != COMMAND_LINE


@dataclass
class Expander:
    """One expansion of one config."""

    axes: Axes
    presets: Presets
    kinds: frozenset[str]
    code: Code
    edits: Sequence[Axis]
    narrowing: Narrowing
    search: Callable[[Expander, Steps, Sequence[Axis], list[Expansion]], list[Expansion]]
    """Multiplies a block's expansions by its axes. It calls back to resolve each candidate."""
    _loading: list[Node] = field(default_factory=list)
    _inherited: dict[tuple[Node, Steps], Node] = field(default_factory=dict)
    _preset_uses: int = 0

    def block(self, node: Node, path: Steps) -> list[Expansion]:
        """Resolve the module block or config block at `path`."""
        check_depth(len(path), node.place)
        is_module = path == block_of(path)
        if node.value == REQUIRED:
            return [Expansion(node)]
        if isinstance(node.value, str) and is_module:
            return self._preset(node, path)
        if node.value is None and is_module and in_component((*path, "")):
            return [Expansion(node)]
        if isinstance(node.value, list) and is_module and in_component(path) and not is_item(path):
            return self._list(node, path)
        if not node.is_object:
            expected = "an object or a preset's name" if is_module else "an object"
            key = ".".join(path[-2:]) if is_item(path) else path[-1]
            message = f"{quote(key)} must be {expected}, not {quote(node.plain)}."
            raise error(message, node.place)
        faults = Faults()
        axes = self._axes(node, faults)
        searched = {column.steps for axis in axes for column in axis}
        directives = tuple(
            (key, node.value[key])
            for key in ("_link", "_exclude")
            if key in node.value and (key,) not in searched
        )
        with faults.gather():
            if is_module:
                _check_one_origin(node, searched)
                expansions = self._module(node, path, directives)
            else:
                expansions = [Expansion(_config(node, directives))]
        faults.raise_any()
        return self.search(self, path, axes, expansions) if axes else expansions

    def inherit(self, node: Node, base: Node, path: Steps) -> Node:
        """Merge the resolved block `node` over the preset that `base` names."""
        return merge(self._base(base, path), node, path)

    def _axes(self, node: Node, faults: Faults) -> list[Axis]:
        search = node.child("_search") or Node({}, node.place)
        if not search.is_object:
            faults.add(error("_search must be an object: {key: [candidates]}.", search.place))
            return []
        axes = []
        for key, candidates in search.value.items():
            with faults.gather():
                axes.append(self.axes.read(key, candidates))
        return axes

    def _module(
        self, node: Node, path: Steps, directives: tuple[tuple[str, Node], ...]
    ) -> list[Expansion]:
        faults = Faults()
        children: dict[str, list[Expansion]] = {}
        for key, child in node.value.items():
            with faults.gather():
                if key == "_name":
                    children[key] = [Expansion(check_name(child))]
                elif key == "_base":
                    self._base(child, path)
                elif key == "_partial":
                    children[key] = [Expansion(child)]
                elif key not in DIRECTIVES:
                    self._check_kind(key, node, path)
                    children[key] = self.block(child, (*path, key))
                    check_runs(math.prod(map(len, children.values())), child.place)
        faults.raise_any()
        base = node.child("_base")
        expansions = []
        for parts in first_fastest(list(children.values())):
            entries = {key: part.node for key, part in zip(children, parts, strict=True)}
            body = Node(entries, node.place, directives)
            choices = tuple(choice for part in parts for choice in part.choices)
            body = self.inherit(body, base, path) if base else body
            expansions.append(Expansion(self.without_nulls(body, path), choices))
        return expansions

    def without_nulls(self, block: Node, path: Steps) -> Node:
        kept = {
            key: child
            for key, child in block.value.items()
            if child.value is not None
            or key == "_partial"
            or (in_component((*path, key)) and self.code.keeps_null(block, child))
        }
        return block if len(kept) == len(block.value) else Node(kept, block.place, block.directives)

    def _list(self, node: Node, path: Steps) -> list[Expansion]:
        """A null keeps its place in the list, so that the other items keep their paths."""
        faults = Faults()
        items = []
        for index, item in enumerate(node.value):
            with faults.gather():
                items.append(self.block(item, (*path, str(index))))
                check_runs(math.prod(map(len, items)), item.place)
        faults.raise_any()
        return [
            Expansion(
                Node([part.node for part in parts], node.place),
                tuple(choice for part in parts for choice in part.choices),
            )
            for parts in first_fastest(items)
        ]

    def is_preset(self, node: Node, path: Steps) -> bool:
        """Whether `node` is the name of a preset for `path`, or a list that holds one."""
        if isinstance(node.value, list):
            return any(self.is_preset(item, (*path, "0")) for item in node.value)
        return isinstance(node.value, str) and self.presets.has(kind_at(path), node.value)

    def _is_parameter(self, key: str, owner: Node, path: Steps) -> bool:
        child, base = owner.value[key], owner.child("_base")
        items = child.value if isinstance(child.value, list) else [child]
        is_blank = all(item.value in (None, REQUIRED) for item in items)
        is_block = child.is_object or is_blank or names_a_class(child)
        if not in_component((*path, key)) or not kind_of(key).isidentifier() or key[0] == "_":
            return False
        blocks = [owner, self._base(base, path)] if base else [owner]
        return self.is_preset(child, (*path, key)) or (is_block and self.code.any_key(*blocks))

    def _check_kind(self, key: str, owner: Node, path: Steps) -> None:
        kind, child = kind_of(key), owner.value[key]
        is_kind = kind in ("config", *self.kinds) or (self.code.any_kind and kind[:1] not in "_")
        if "." in key:
            hint = "Only keys in _search, _link, _exclude and _focus are paths; nest the blocks."
        elif is_kind or self._is_parameter(key, owner, path):
            return
        elif key in ("_target_", "class_path"):
            hint = "Name the class with _name, and put its parameters inside config: {...}."
        elif key in TOP_LEVEL:
            hint = "Put it at the top of the file, beside root."
        else:
            hint = did_you_mean(kind, [*self.kinds, *DIRECTIVES, "config"])
            if not child.is_object:
                hint += "A parameter goes inside config: {...}."
            hint = hint or f"The kinds are: config, {', '.join(sorted(self.kinds))}."
        raise error(f"{quote(key)} in {dotted(path)} is no kind of block.", child.place, hint)

    def _preset(self, name: Node, path: Steps) -> list[Expansion]:
        preset = self.presets.get(kind_at(path), name.value, name.place)
        if preset in self._loading:
            files = [node.place.file for node in self._loading[self._loading.index(preset) :]]
            message = f"preset {quote(name.value)} inherits from itself: a _base cycle."
            raise error(message, name.place, " -> ".join([*files, preset.place.file]))
        check_depth(len(self._loading), name.place)
        self._preset_uses += 1
        if self._preset_uses > MAX_PRESET_USES:
            message = f"presets are used too many times; the limit is {MAX_PRESET_USES:,}."
            raise past_limit(message, name.place)
        self._loading.append(preset)
        try:
            return self.block(preset, path)
        finally:
            self._loading.pop()

    def _base(self, name: Node, path: Steps) -> Node:
        if not isinstance(name.value, str):
            raise error(f"_base must be a preset's name, not {quote(name.plain)}.", name.place)
        if (name, path) not in self._inherited:
            edits, self.edits = self.edits, ()
            try:
                expansions = self._preset(name, path)
            finally:
                self.edits = edits
            if len(expansions) > 1 or any(c.column.distribution for c in expansions[0].choices):
                message = f"preset {quote(name.value)} has a _search, so it cannot be a _base."
                hint = f"To run its search, write {path[-1]}: {quote(name.value)}."
                raise error(message, name.place, hint)
            self._inherited[name, path] = expansions[0].node
        return self._inherited[name, path]


def _check_one_origin(node: Node, searched: set[Steps]) -> None:
    hint = "_base takes the _name from its preset; keep one of them."
    if "_base" in node.value and "_name" in node.value:
        raise error("a block cannot have both _base and _name.", node.value["_name"].place, hint)
    has_name = "_name" in node.value or ("_name",) in searched
    if ("_base",) in searched and (has_name or "_base" in node.value):
        message = f"a searched _base cannot sit beside {'_name' if has_name else 'another _base'}."
        raise error(message, node.value["_search"].place, hint)


def _config(node: Node, directives: tuple[tuple[str, Node], ...]) -> Node:
    misplaced = [
        Diagnostic(f"{key} cannot sit in a config block.", child.place, "Move it up one level.")
        for key, child in node.value.items()
        if key in ("_name", "_base", "_partial")
    ]
    if misplaced:
        raise ConfigError(*misplaced)
    entries = {key: child for key, child in node.value.items() if key not in DIRECTIVES}
    return resolve_data(Node(entries, node.place, directives))
