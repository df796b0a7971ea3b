"""Overrides and searches, of the command line or an overlay, applied to what the file gives."""

from __future__ import annotations

from collections.abc import Sequence

from dlk.config.axes import Axis, Choice, Column, Expansion
from dlk.config.expand import Expander
from dlk.config.faults import Faults, check_runs, error, quote
from dlk.config.links import Links
from dlk.config.node import MISSING, Steps, canonical, value_at
from dlk.config.overrides import outline
from dlk.config.paths import block_of, dotted, leaves_name_alone, within
from dlk.config.search import Search
from dlk.credentials import HIDDEN


def last_wins(edits: Sequence[Axis], faults: Faults) -> list[Axis]:
    """Of two overrides of one path, or two searches, keep the later."""
    kept: list[Axis] = []
    for edit in edits:
        for earlier in [e for e in kept if overlaps(e, edit)]:
            if earlier[0].source != edit[0].source or len(earlier) > len(edit):
                keys = " and ".join(quote(", ".join(c.key for c in e)) for e in (earlier, edit))
                faults.add(error(f"{keys} set the same path.", edit[0].place, "Keep one of them."))
            kept.remove(earlier)
        kept.append(edit)
    return kept


def overlaps(first: Axis, second: Axis) -> bool:
    return any(_same_path(a, b) for a in first for b in second)


def _same_path(a: Column, b: Column) -> bool:
    short, long = sorted((outline(a.steps), outline(b.steps)), key=len)
    is_ending = len(short) > 1 and long[-len(short) :] == short
    return a.steps[-1] == b.steps[-1] and (short == long or is_ending)


def apply_edits(
    expander: Expander,
    expansions: Sequence[Expansion],
    edits: Sequence[Axis],
    later: Sequence[Axis],
) -> list[Expansion]:
    """Apply each edit that has not already taken the place of one of an expansion's own axes.

    An axis that this adds may in turn give its place to one of the `later` edits.
    """
    if not edits:
        return list(expansions)
    searches: dict[tuple[Axis, ...], Search] = {}
    locator = Search(expander, (), edits)
    results: dict[object, Expansion] = {}
    expander.edits = ()
    may_merge = len(expansions) > 1 or not edits[0][0].is_written
    for index, expansion in enumerate(expansions):
        pending = tuple(edit for edit in edits if not _is_placed(edit, expansion, locator))
        if not pending:
            results[index] = expansion
            continue
        if pending not in searches:
            searches[pending] = Search(expander, (), pending, later)
        old = set(map(id, expansion.choices))
        for row, edited in enumerate(searches[pending].expand([expansion])):
            new = [choice for choice in edited.choices if id(choice) not in old]
            # An edit that cuts into a searched value can make two of its expansions alike.
            is_cut = may_merge and _cuts_in(expansion, new)
            key = canonical(edited.node.plain) if is_cut else (index, row)
            idle = {id(choice) for choice in new if _changes_nothing(choice, expansion, edited)}
            choices = tuple(choice for choice in edited.choices if id(choice) not in idle)
            results.setdefault(key, Expansion(edited.node, choices))
        check_runs(len(results), edits[0][0].place)
    return list(results.values())


def _is_placed(edit: Axis, expansion: Expansion, locator: Search) -> bool:
    column = edit[0]
    placed = [c for c in expansion.choices if c.column.replaces and _stands_for(c.column, column)]
    if len(edit) > 1 or not placed:
        return False
    path = locator.locate(column, expansion.node)
    if any(outline(choice.path) != outline(path) for choice in placed):
        options = " or ".join(dotted(p) for p in (path, *(choice.path for choice in placed)))
        raise error(f"{quote(column.key)} is ambiguous.", column.place, f"Write {options}.")
    return True


def _stands_for(column: Column, edit: Column) -> bool:
    taken = column.replaces
    return taken is not None and (taken.order == edit.order or _stands_for(taken, edit))


def _cuts_in(before: Expansion, new: Sequence[Choice]) -> bool:
    paths = [choice.path for choice in new if choice.column.source in ("override", "search")]
    return any(
        within(old.path, path) or within(path, old.path)
        for old in before.choices
        if not old.column.is_plain_override
        for path in paths
    )


def _changes_nothing(choice: Choice, before: Expansion, after: Expansion) -> bool:
    is_typed = choice.column.is_plain_override and not choice.column.is_written
    return is_typed and _equal_at(choice.path, before.node.plain, after.node.plain)


def _equal_at(path: Steps, a: object, b: object) -> bool:
    if path[-1] in ("_base", "_link"):
        return False
    first, second = value_at(a, path), value_at(b, path)
    if path == block_of(path):  # a null block is no block
        first, second = (MISSING if value is None else value for value in (first, second))
    if first is MISSING or second is MISSING:
        return first is second
    return first is second or (first == second and canonical(first) == canonical(second))


def counts_as_axis(choice: Choice, links: Links) -> bool:
    """Whether a choice is in its run's name. An override of a budget or an incidental key is not.

    Nor is a credential, or one from a variant or a stage, whose name stands for it.
    """
    if not choice.column.is_plain_override:
        return True
    if choice.column.is_written or choice.shown == HIDDEN:
        return False
    if leaves_name_alone(choice.path):
        return False
    feeds = links.copies if choice.path[:2] == ("root", "config") else ()
    targets = [link.target for link in feeds if choice.path in links.reads(link.source)]
    return not (targets and all(map(leaves_name_alone, targets)))


def check_not_overwritten(choice: Choice, links: Links, before: object, after: object) -> None:
    """Refuse a value from the command line, or a sampler, that a link then overwrites."""
    origin = links.origin_of(choice.path)
    if origin == choice.path:
        return
    if choice.column.distribution or not _equal_at(choice.path, before, after):
        message = f"setting {quote(choice.column.key)} has no effect: a link overwrites it."
        paths = " or ".join(map(dotted, links.reads(origin)))
        raise error(message, choice.column.place, f"Set {paths or 'the datamodule'} instead.")
