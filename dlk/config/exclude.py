"""`_exclude`: dropping the points of a grid that match a rule."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from dlk.config.axes import Expansion
from dlk.config.faults import error, quote
from dlk.config.node import MISSING, Node, Shape, Steps, value_at
from dlk.config.paths import Ambiguous, block_of, locate_in_run, split
from dlk.errors import ConfigError, Diagnostic

Conditions = list[tuple[Steps, Any]]


def exclude(
    expansions: Sequence[Expansion], kinds: frozenset[str], has_matched: dict[Node, bool]
) -> list[Expansion]:
    """The expansions that no rule matches. Each rule that is met goes into `has_matched`."""
    kept = []
    for expansion in expansions:
        is_kept = True
        for rule, conditions in _rules(expansion.node.shape, kinds):
            matches = bool(conditions) and all(_holds(expansion, *pair) for pair in conditions)
            has_matched[rule] = matches or has_matched.get(rule, False)
            is_kept = is_kept and not matches
        if is_kept:
            kept.append(expansion)
    return kept


def idle_rules(has_matched: dict[Node, bool]) -> Iterator[Diagnostic]:
    for rule, matched in has_matched.items():
        if not matched:
            message = f"the _exclude entry {quote(rule.plain)} matches nothing."
            yield Diagnostic(message, rule.place, "Compare it with the searched values.")


@functools.lru_cache(maxsize=256)
def _rules(shape: Shape, kinds: frozenset[str]) -> list[tuple[Node, Conditions]]:
    rules = []
    for base, entries in shape.entries("_exclude"):
        is_list = isinstance(entries.value, list)
        if not is_list or not all(rule.is_object and rule.value for rule in entries.value):
            hint = "Write _exclude: [{optimizer.lr: 0.1, model.dropout: 0}]."
            raise error("_exclude must be a list of objects, none empty.", entries.place, hint)
        rules += [(rule, _conditions(rule, shape, base, kinds)) for rule in entries.value]
    return rules


def _conditions(rule: Node, shape: Shape, base: Steps, kinds: frozenset[str]) -> Conditions:
    conditions = []
    for key, wanted in rule.value.items():
        try:
            path = locate_in_run(shape, base, split(key, wanted.place), kinds, wanted.place)
        except Ambiguous:
            raise
        except ConfigError:
            return []  # other runs may have the block that this one lacks
        conditions.append((path, wanted.plain))
    return conditions


def _holds(expansion: Expansion, path: Steps, wanted: Any) -> bool:
    found = [value_at(expansion.node.plain, path)]
    if path == block_of(path):
        found.append(value_at(found[0], ("_name",)))
    for choice in expansion.choices:
        if choice.path in (path, (*path, "_base")):
            found.append(choice.shown)
    return any(_equal(value, wanted) for value in found if value is not MISSING)


def _equal(a: Any, b: Any) -> bool:
    return a == b and isinstance(a, bool) == isinstance(b, bool)
