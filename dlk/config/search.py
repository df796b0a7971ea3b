"""One block's `_search`: putting each combination of candidates into each expansion."""

from __future__ import annotations

import difflib
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from dlk.config.axes import Axis, Choice, Column, Expansion, first_fastest, size, title
from dlk.config.blocks import check_name, names_a_class, resolve_data
from dlk.config.expand import Expander
from dlk.config.expressions import Distribution
from dlk.config.faults import Faults, check_runs, error, quote
from dlk.config.names import compact
from dlk.config.node import Node, Shape, Steps, canonical, from_python
from dlk.config.overrides import COMMAND_LINE, fit, outline
from dlk.config.paths import (
    OWN_KEYS,
    ROOT,
    ROOT_KEYS,
    block_of,
    components,
    dotted,
    in_component,
    is_block,
    is_item,
    kind_at,
    kind_of,
    locate,
    within,
)
from dlk.credentials import hide
from dlk.errors import ConfigError

Cell = tuple[Column, int]


def search_block(
    expander: Expander, path: Steps, axes: Sequence[Axis], expansions: list[Expansion]
) -> list[Expansion]:
    return Search(expander, path, axes, expander.edits).expand(expansions)


class Search:
    """The axes of the block at `owner`. The command line's own axes are the outermost search."""

    def __init__(
        self, expander: Expander, owner: Steps, axes: Sequence[Axis], edits: Sequence[Axis] = ()
    ) -> None:
        self.expander = expander
        self.owner = owner
        self.axes = axes
        self.edits = edits
        self._paths: dict[tuple[Shape, Column], Steps] = {}
        self._fitted: dict[tuple[Any, ...], Axis] = {}
        self._resolved: dict[tuple[Cell, Steps], list[Expansion]] = {}
        self._steps: dict[tuple[int, Cell], tuple[Expansion, list[Expansion]]] = {}
        self._shown: dict[Column, list[Any]] = {}
        self._as_written: dict[Column, Column] = {}
        self._as_drawn: dict[Column, Column] = {}

    def expand(self, expansions: Sequence[Expansion]) -> list[Expansion]:
        faults = Faults()
        results: list[Expansion] = []
        for expansion in expansions:
            fitted = (self._fit(axis, expansion.node) for axis in self.axes)
            axes = dict(self._narrow(axis, expansion.node) for axis in fitted if self._keeps(axis))
            check_runs(len(expansions) * math.prod(map(len, axes.values())), self.axes[0][0].place)
            paths = {c: self.try_locate(c, expansion.node) for axis in axes for c in axis}
            for rows in first_fastest([*axes.values()]):
                cells = [(c, row) for axis, row in zip(axes, rows, strict=True) for c in axis]
                results += self._combine(expansion, cells, paths, faults)
                check_runs(len(results), self.axes[0][0].place)
        faults.raise_any()
        return results

    def _keeps(self, axis: Axis) -> bool:
        kept, is_fixed = self.expander.narrowing.kept, size(axis) == 1 and not axis[0].distribution
        return kept is None or is_fixed or any((self.owner, c.order) in kept for c in axis)

    def _narrow(self, axis: Axis, block: Node) -> tuple[Axis, Sequence[int]]:
        """An axis as the sampler wants it, with the rows of it to expand."""
        narrowing, column, every_row = self.expander.narrowing, axis[0], range(size(axis))
        key = self.owner, column.order
        is_drawn = narrowing.lists is None or key in narrowing.lists
        if len(axis) > 1 or size(axis) == 1 or not (is_drawn or key in narrowing.rows):
            return axis, every_row
        path = self.try_locate(column, block)
        if not path or is_block(path) or path[-1] in ("_base", "_name", "_link"):
            return axis, every_row
        if not is_drawn:
            return axis, [narrowing.rows[key]]
        if column not in self._as_drawn:
            options = tuple(candidate.plain for candidate in column.candidates)
            rows = Distribution("randint", 0, size(axis) - 1, column.place, options)
            self._as_drawn[column] = column.taking(column.candidates, distribution=rows)
        return (self._as_drawn[column],), [int(narrowing.drawn.get(key, 0))]

    def locate(self, column: Column, block: Node) -> Steps:
        key = (block.shape, column)
        if key not in self._paths:
            kinds = self._kinds(column)
            path = self._new_parameter(column, block) or locate(
                block.shape, self.owner, column.steps, kinds, column.place
            )
            if column.source != "file" and len(path) == 2 and block.find(path) is None:
                found = [p for p in components(block.shape, ()) if p[-1] == path[-1]]
                path = found[0] if len(found) == 1 else path
            check_searchable(column, path)
            if self.owner in ((), ROOT) and path == (*ROOT, "config", *column.steps):
                check_variable(column, block.shape.at(ROOT[len(self.owner) :]), block.shape, kinds)
            self._paths[key] = path
        return self._paths[key]

    def _new_parameter(self, column: Column, block: Node) -> Steps | None:
        """The path, if the candidates are blocks for a parameter whose name is no kind."""
        names_it = column.steps[-1] in ("_name", "_base") and len(column.steps) > 1
        key = column.steps[-1 - names_it]
        if kind_of(key) in self.expander.kinds or not kind_of(key).isidentifier() or key[0] == "_":
            return None
        candidates = self._as_written.get(column, column).candidates
        are_blocks = any(names_a_class(c) or self.expander.is_preset(c, (key,)) for c in candidates)
        if not (names_it or are_blocks) or not self.expander.code.any_key(block, *candidates):
            return None
        kinds = self.expander.kinds | {kind_of(key)}
        path = locate(block.shape, self.owner, column.steps, kinds, column.place)
        return path if in_component(block_of(path)) else None

    def _kinds(self, column: Column) -> frozenset[str]:
        """The kinds, as the candidates suggest: `manager.logger=false` sets a parameter."""
        kinds, last = self.expander.kinds, frozenset({kind_of(column.steps[-1])})
        values = [candidate.value for candidate in column.candidates]
        has_blocks = any(isinstance(v, dict) and {"_name", "_base"} & set(v) for v in values)
        is_child = len(column.steps) == 1 and len(self.owner) > 1
        if self.expander.code.any_kind and (has_blocks or is_child):
            return kinds | last
        if len(column.steps) > 1 and not any(isinstance(v, str | dict | None) for v in values):
            return kinds - last
        return kinds

    def try_locate(self, column: Column, block: Node) -> Steps | None:
        """None if the path is wrong, or leads into a block that another column has yet to add."""
        try:
            return self.locate(column, block)
        except ConfigError:
            return None

    def _fit(self, axis: Axis, block: Node) -> Axis:
        if not self.edits or axis[0].is_plain_override:
            return axis
        paths = [self.try_locate(c, block) or self.owner + c.steps for c in axis]
        key = (axis, *paths)
        if key not in self._fitted:
            self._fitted[key] = fit(axis, paths, self.edits)
            self._as_written.update(zip(self._fitted[key], axis, strict=True))
        return self._fitted[key]

    def _combine(
        self,
        expansion: Expansion,
        cells: list[Cell],
        paths: dict[Column, Steps | None],
        faults: Faults,
    ) -> list[Expansion]:
        """Blocks go in first, then `_base`, then values, which may belong inside those blocks."""
        blocks = [(cell, path) for cell in cells if (path := paths[cell[0]]) and is_block(path)]
        states = [expansion]
        if blocks:
            states = []
            with faults.gather():
                states = list(self._with_blocks(expansion, blocks))
        rest = [cell for cell in cells if all(cell is not other for other, _ in blocks)]
        rest.sort(key=lambda cell: cell[0].steps[-1] != "_base")
        is_reshaped = bool(blocks)
        for cell in rest:
            known = None if is_reshaped else paths[cell[0]]
            is_reshaped = is_reshaped or cell[0].steps[-1] == "_base" or known is None
            try:
                states = [each for state in states for each in self._with_value(state, cell, known)]
            except ConfigError as problem:
                faults.add(problem)
        return states

    def _with_value(self, state: Expansion, cell: Cell, path: Steps | None) -> list[Expansion]:
        """Put one candidate in. Combinations that begin alike share these steps."""
        if (key := (id(state), cell)) not in self._steps:
            path = path or self.locate(cell[0], state.node)
            parts = self._resolve(cell, path)
            self._steps[key] = state, [self._put(state, cell, path, part) for part in parts]
        return self._steps[key][1]

    def _with_blocks(
        self, expansion: Expansion, blocks: list[tuple[Cell, Steps]]
    ) -> Iterator[Expansion]:
        options = [self._resolve(cell, path) for cell, path in blocks]
        check_runs(math.prod(map(len, options)), blocks[0][0][0].place)
        for parts in first_fastest(options):
            state = expansion
            pairs = zip(blocks, parts, strict=True)
            for (cell, path), part in sorted(pairs, key=lambda pair: len(pair[0][1])):
                state = self._put(state, cell, path, part)
            yield state

    def _resolve(self, cell: Cell, path: Steps) -> list[Expansion]:
        """The expansions of one candidate, each with the choice of it."""
        if (cell, path) not in self._resolved:
            column, row = cell
            node = column.candidates[row]
            key = (self.owner, column.order)
            draw = key if column.distribution else None
            if column.distribution and not column.distribution.options:
                drawn = self.expander.narrowing.drawn.get(key, node.value)
                node = from_python(drawn, column.distribution.place)
            shown = hide(node.plain, path[-1])
            if is_block(path):
                expansions = self._block(
                    node, path, is_edit=bool(column.replaces) or column.is_written
                )
                shown = self._titles(column)[row]
            elif path == (*block_of(path), "_name"):
                expansions = [Expansion(check_name(node))]
            else:
                expansions = [Expansion(node if path[-1] == "_link" else resolve_data(node))]
            choice = Choice(column, self.owner, path, shown, draw, (key, row))
            self._resolved[cell, path] = [
                Expansion(v.node, (choice, *v.choices)) for v in expansions
            ]
        return self._resolved[cell, path]

    def _block(self, node: Node, path: Steps, *, is_edit: bool) -> list[Expansion]:
        if (is_edit or node.place == COMMAND_LINE) and path == block_of(path) != ROOT:
            if node.value is None:
                return [Expansion(node)]
            if isinstance(node.value, str) and node.value.startswith("{"):
                hint = 'On the command line an object is JSON: {"_name": "sgd"}.'
                raise error(f"{quote(node.value)} is not JSON.", node.place, hint)
            node = self._spelled_out(node, path)
        return self.expander.block(node, path)

    def _spelled_out(self, node: Node, path: Steps) -> Node:
        """On the command line, a word that is no preset's name is a component's."""
        if isinstance(node.value, list):
            return Node([self._spelled_out(item, (*path, "0")) for item in node.value], node.place)
        is_word = isinstance(node.value, str) and node.value.replace(".", "").isidentifier()
        if is_word and not self.expander.presets.has(kind_at(path), node.value):
            return Node({"_name": node}, node.place)
        return node

    def _titles(self, column: Column) -> list[Any]:
        """A short text for each block, with its contents only where its name is not enough."""
        if column not in self._shown:
            titles = [title(candidate) for candidate in column.candidates]
            uses = Counter(map(canonical, titles))
            self._shown[column] = []
            for name, node in zip(titles, column.candidates, strict=True):
                # Blocks typed in different commands must not share a name either.
                is_typed = (node.is_object or names_a_class(node)) and node.place == COMMAND_LINE
                is_vague = is_typed or isinstance(name, dict) or uses[canonical(name)] > 1
                self._shown[column].append(compact(hide(node.plain)) if is_vague else name)
        return self._shown[column]

    def _put(self, state: Expansion, cell: Cell, path: Steps, part: Expansion) -> Expansion:
        try:
            state = self._past_null(state, cell[0], path)
            if path[-1] in ("_base", "_link"):
                block = self._with_directive(state.node, path, part.node)
                node = state.node.put(path[len(self.owner) : -1], block)
            else:
                inside = path[len(self.owner) :]
                node = state.node.put(inside, part.node)
                if part.node.value is None and path == block_of(path) and not is_item(path):
                    owner = self.expander.without_nulls(node.nearest(inside[:-1]), path[:-1])
                    node = node.put(inside[:-1], owner)
            return carry_choices(state, Expansion(node, part.choices), self.owner)
        except LookupError as problem:
            column = cell[0]
            message = f"{quote(column.key)} leads nowhere: cannot step to {quote(problem.args[0])}."
            hint = "A step is a key of an object, or an index within a list that is written here."
            if "args" in path[:-2]:
                group = column.key.rpartition(".")[0]
                hint = f"For a config group of Hydra's beside its values, write {group}._group."
            raise error(message, column.place, hint) from None

    def _past_null(self, state: Expansion, column: Column, path: Steps) -> Expansion:
        """A null block can be given a class, and has no values to set."""
        inside = block_of(path)[len(self.owner) :]
        block = state.node.find(inside) if path != block_of(path) else None
        if block is None or block.value is not None:
            return state
        if path[-1] not in ("_name", "_base"):
            message = f"{quote(column.key)} leads nowhere: {dotted(block_of(path))} is null."
            hint = "Search it in a _search inside the candidate that has it."
            raise error(message, column.place, hint)
        return state._replace(node=state.node.put(inside, Node({}, column.place)))

    def _with_directive(self, block: Node, path: Steps, candidate: Node) -> Node:
        target = block.find(path[len(self.owner) : -1]) or Node({}, candidate.place)
        if not target.is_object:
            raise error(f"{quote(dotted(path[:-1]))} is not an object.", candidate.place)
        if path[-1] == "_link":
            return Node(target.value, target.place, (("_link", candidate), *target.directives))
        if "_name" in target.value:
            hint = f"To put a preset in its place, set {path[-2]} itself to the preset's name."
            message = f"cannot set the _base of {dotted(path[:-1])}: it already has a _name."
            raise error(message, candidate.place, hint)
        return self.expander.inherit(target, candidate, path[:-1])


def carry_choices(before: Expansion, after: Expansion, owner: Steps) -> Expansion:
    """`after`, which holds one new choice, with those of `before` that still apply."""
    node, (new, *inner) = after.node, after.choices
    is_edit = new.column.source != "file"
    kept = []
    for old in before.choices:
        if is_edit and not old.column.is_plain_override and outline(old.path) == outline(new.path):
            new = _in_place_of(old, new)
        elif old.path == new.path:
            continue
        elif not within(old.path, new.path):
            kept.append(old)
        elif _outlives(old, new.path):
            inside = old.path[len(owner) :]
            value, block = (
                before.node.find(inside),
                node.find(block_of(old.path[:-1])[len(owner) :]),
            )
            if value and block and block.is_object:
                node = node.put(inside, value)
                kept.append(old)
    return Expansion(node, (*kept, new, *inner))


def _in_place_of(old: Choice, new: Choice) -> Choice:
    return new._replace(column=_replacement(old.column, new.column), owner=old.owner)


@functools.lru_cache(maxsize=64)
def _replacement(old: Column, new: Column) -> Column:
    """The earlier column keeps its spelling and its place in the name."""
    place = new.place if new.is_written else old.place
    return old.taking((), place=place, distribution=new.distribution, source="search", replaces=new)


def _outlives(choice: Choice, replaced: Steps) -> bool:
    """What is searched from outside a block also holds for the block's replacement."""
    is_outside = not within(choice.owner, replaced) or choice.column.replaces is not None
    return is_outside and is_block(replaced) and choice.path[-1] not in OWN_KEYS


def check_searchable(column: Column, path: Steps) -> None:
    rest = path[len(block_of(path)) :]
    is_misplaced = (
        bool({"_search", "_exclude", "_focus"} & set(rest))
        or "_link" in rest[:-1]
        or "_base" in rest[1:]
        or rest[1:] == ("_name",)
        or (rest[:1] in (("_base",), ("_name",)) and len(rest) > 1)
    )
    if is_misplaced:
        message = f"{quote(column.key)} cannot be set here: it would be {quote(dotted(path))}."
        raise error(message, column.place, "_name and _base belong to module blocks, not config.")
    if column.distribution and (is_block(path) or path[-1] in ("_base", "_name", "_link")):
        raise error(f"{quote(column.key)} is a block, so it takes no distribution.", column.place)


def check_variable(column: Column, root: Shape, whole: Shape, kinds: frozenset[str]) -> None:
    """Refuse a new key of root.config that was plainly meant as something else."""
    key, written = column.steps[0], root.at(("config",)).children
    sources = [s for _, n in whole.entries("_link") if n.is_object for s in n.value]
    if key in ROOT_KEYS or key in written or any(key in re.split(r"[^\w@-]", s) for s in sources):
        return
    parameters = [
        f"{path[-1]}.{key}"
        for path in components(root, ())
        if key in root.at((*path, "config")).children
    ]
    meant = parameters or difflib.get_close_matches(key, [*ROOT_KEYS, *written, *kinds], 1, 0.75)
    is_block_like = any(c.child("_name") or c.child("_base") for c in column.candidates)
    if meant or is_block_like:
        hint = f"Did you mean {' or '.join(map(quote, meant))}?" if meant else ""
        message = f"{quote(key)} is no key of root.config and no kind of block."
        raise error(message, column.place, hint)
