"""What a searched key may point at, and what becomes of the choices that it overwrites."""

from __future__ import annotations

import difflib
import functools

from dlk.config.axes import Choice, Column, Expansion
from dlk.config.faults import error, quote
from dlk.config.node import Shape, Steps
from dlk.config.overrides import outline
from dlk.config.paths import OWN_KEYS, ROOT_KEYS, block_of, components, dotted, is_block, within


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
    if key in ROOT_KEYS or key in written or any(key in s.split(".") for s in sources):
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
