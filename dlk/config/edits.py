"""The command line's overrides and searches, applied to the file's variants."""

from __future__ import annotations

from collections.abc import Sequence

from dlk.config.axes import Axis, Choice, Column, Variant
from dlk.config.expand import Expander
from dlk.config.faults import error, quote
from dlk.config.limits import check_runs
from dlk.config.links import Links
from dlk.config.node import MISSING, Steps, canonical, value_at
from dlk.config.overrides import COMMAND_LINE, outline
from dlk.config.paths import dotted, leaves_name_alone, within
from dlk.config.search import Search


def last_wins(edits: Sequence[Axis]) -> list[Axis]:
    """Of two overrides of one path, or two searches, keep the later."""
    kept: list[Axis] = []
    for edit in edits:
        for earlier in [e for e in kept if any(_same_path(a, b) for a in e for b in edit)]:
            if earlier[0].source != edit[0].source or len(earlier) > len(edit):
                keys = " and ".join(quote(", ".join(c.key for c in e)) for e in (earlier, edit))
                raise error(f"{keys} set the same path.", COMMAND_LINE, "Keep one of them.")
            kept.remove(earlier)
        kept.append(edit)
    return kept


def _same_path(a: Column, b: Column) -> bool:
    short, long = sorted((outline(a.steps), outline(b.steps)), key=len)
    is_ending = len(short) > 1 and long[-len(short) :] == short
    return a.steps[-1] == b.steps[-1] and (short == long or is_ending)


def apply_edits(expander: Expander, variants: Sequence[Variant]) -> list[Variant]:
    """Apply each edit that has not already taken the place of one of a variant's own axes."""
    edits = expander.edits
    if not edits:
        return list(variants)
    searches: dict[tuple[Axis, ...], Search] = {}
    locator = Search(expander, (), edits)
    results: dict[object, Variant] = {}
    expander.edits = ()
    for index, variant in enumerate(variants):
        pending = tuple(edit for edit in edits if not _is_placed(edit, variant, locator))
        if pending not in searches:
            searches[pending] = Search(expander, (), pending)
        for row, edited in enumerate(searches[pending].expand([variant]) if pending else [variant]):
            # An edit that cuts into a searched value can make two of its variants alike.
            key = canonical(edited.node.plain) if _cuts_in(variant, edited) else (index, row)
            choices = tuple(c for c in edited.choices if not _changes_nothing(c, variant, edited))
            results.setdefault(key, Variant(edited.node, choices))
        check_runs(len(results), COMMAND_LINE)
    return list(results.values())


def _is_placed(edit: Axis, variant: Variant, locator: Search) -> bool:
    column = edit[0]
    placed = [
        choice
        for choice in variant.choices
        if choice.column.replaces and choice.column.replaces.order == column.order
    ]
    if len(edit) > 1 or not placed:
        return False
    path = locator.locate(column, variant.node)
    if any(outline(choice.path) != outline(path) for choice in placed):
        options = " or ".join(dotted(p) for p in (path, *(choice.path for choice in placed)))
        raise error(f"{quote(column.key)} is ambiguous.", column.place, f"Write {options}.")
    return True


def _cuts_in(before: Variant, after: Variant) -> bool:
    new = [
        choice.path for choice in after.choices if choice.column.source in ("override", "search")
    ]
    return any(
        old.path != path and (within(old.path, path) or within(path, old.path))
        for old in before.choices
        for path in new
    )


def _changes_nothing(choice: Choice, before: Variant, after: Variant) -> bool:
    return choice.column.is_plain_override and _equal_at(
        choice.path, before.node.plain, after.node.plain
    )


def _equal_at(path: Steps, a: object, b: object) -> bool:
    if path[-1] in ("_base", "_link"):
        return False
    first, second = value_at(a, path), value_at(b, path)
    if first is MISSING or second is MISSING:
        return first is second
    return canonical(first) == canonical(second)


def counts_as_axis(choice: Choice, links: Links) -> bool:
    """An override does not if all that it reaches is a budget or has no effect on results."""
    if not choice.column.is_plain_override:
        return True
    targets = [link.target for link in links.copies if link.source == choice.path]
    is_variable = choice.path[:2] == ("root", "config") and bool(targets)
    if leaves_name_alone(choice.path):
        return False
    return not (is_variable and all(map(leaves_name_alone, targets)))


def check_not_overwritten(choice: Choice, links: Links, before: object, after: object) -> None:
    """Refuse a value from the command line, or a sampler, that a link then overwrites."""
    origin = links.origin_of(choice.path)
    is_lost = choice.column.distribution or not _equal_at(choice.path, before, after)
    if origin != choice.path and is_lost:
        message = f"setting {quote(choice.column.key)} has no effect: a link overwrites it."
        raise error(message, choice.column.place, f"Set {dotted(origin)} instead.")
