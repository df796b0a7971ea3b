"""Links: grouping a run's `_link` entries, ordering the copies, and making them."""

from __future__ import annotations

import functools
import graphlib
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from dlk.config.faults import (
    MAX_LINKS,
    MAX_VALUES,
    Faults,
    check_depth,
    error,
    past_limit,
    quote,
)
from dlk.config.node import MISSING, Node, Shape, Steps, key_in, value_at
from dlk.config.paths import ROOT, block_of, dotted, locate_in_run, split, within
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean


class Link(NamedTuple):
    source: Steps
    target: Steps
    place: Place
    is_short: bool = False  # a short target may name a parameter of a block without a config yet


class Links(NamedTuple):
    """The copies to make, in order, and the paths that feed them."""

    copies: tuple[Link, ...]
    variables: frozenset[str]

    def origin_of(self, path: Steps) -> Steps:
        """Where the value that ends up at `path` was written."""
        for link in reversed(self.copies):
            if within(path, link.target):
                path = link.source + path[len(link.target) :]
        return path

    def reach_of(self, path: Steps) -> list[Steps]:
        """Where the value at `path` was written, and everywhere that it is copied to."""
        found = [self.origin_of(path)]
        for source, target, *_ in self.copies:
            copied = [target + p[len(source) :] for p in found if within(p, source)]
            found += copied or [target for p in found if within(source, p)][:1]
        return list(dict.fromkeys(found))


def links_of(document: Node, kinds: frozenset[str]) -> Links:
    tables, from_end = _tables(document.shape, kinds)
    # dims.-1 and dims.2 may be one path, which only this run's lists can tell.
    aliases = tuple((path, _from_start(document.plain, path)) for path in from_end)
    return _plan(tables, aliases)


class _Tables:
    """Each `_link` of a run in rank order, hashed by identity to keep `_plan`'s cache cheap."""

    def __init__(self, tables: list[list[Link]]) -> None:
        self.tables = tables


@functools.lru_cache(maxsize=256)
def _tables(shape: Shape, kinds: frozenset[str]) -> tuple[_Tables, tuple[Steps, ...]]:
    faults = Faults()
    tables: list[list[Link]] = []
    count = 0
    for base, table in shape.entries("_link"):
        if not table.is_object:
            faults.add(error("_link must be an object: {source: target}.", table.place))
            continue
        tables.append([])
        for source, targets in table.value.items():
            for target in targets.value if isinstance(targets.value, list) else [targets]:
                count += 1
                if count > MAX_LINKS:
                    message = f"too many links; the limit is {MAX_LINKS:,}."
                    raise past_limit(message, target.place)
                with faults.gather():
                    tables[-1].append(_read(shape, base, source, target, kinds))
    faults.raise_any()
    paths = {path: None for table in tables for link in table for path in link[:2]}
    return _Tables(tables), tuple(path for path in paths if any(s[0] == "-" for s in path))


def _read(shape: Shape, base: Steps, source: str, target: Node, kinds: frozenset[str]) -> Link:
    place = target.place
    if not isinstance(target.value, str):
        message = f"the link from {quote(source)} needs a path, not {quote(target.plain)}."
        raise error(message, place)
    ends = [
        locate_in_run(shape, base, split(t, place), kinds, place) for t in (source, target.value)
    ]
    for text, path in zip((source, target.value), ends, strict=True):
        if not within(path, ROOT) or path == ROOT:
            hint = "Beside root, a full path starts with root."
            raise error(f"the linked path {quote(text)} is not inside root.", place, hint)
        if {"_base", "_search", "_link", "_exclude", "_focus"} & set(path):
            raise error(f"the linked path {quote(text)} names a directive.", place)
    return Link(ends[0], ends[1], place, "config" not in base + split(target.value, place))


def _from_start(document: Any, path: Steps) -> Steps:
    keys = [key_in(value_at(document, path[:index]), step) for index, step in enumerate(path)]
    return tuple(step if key is None else str(key) for step, key in zip(path, keys, strict=True))


@functools.lru_cache(maxsize=256)
def _plan(tables: _Tables, aliases: tuple[tuple[Steps, Steps], ...]) -> Links:
    alias = dict(aliases)
    faults = Faults()
    origins: dict[Steps, Steps] = {}
    copies: list[Link] = []
    variables = set()
    for written in tables.tables:
        table = [Link(alias.get(s, s), alias.get(t, t), place) for s, t, place, _ in written]
        for source, *_ in table:
            variables |= {dotted(source), dotted(source[: len(block_of(source)) + 2])}
        with faults.gather():
            for origin, members in _groups(table).items():
                copies += _join(origin, members, origins)
    faults.raise_any()
    short = {link.target for table in tables.tables for link in table if link.is_short}
    copies = [link._replace(is_short=link.target in short) for link in copies]
    return Links(_in_order(copies), frozenset(variables))


def _groups(table: list[Link]) -> dict[Steps, dict[Steps, Place]]:
    """The paths that one `_link` connects, under the origin of each group."""
    by_target: dict[Steps, Link] = {}
    for link in table:
        if by_target.setdefault(link.target, link) is not link:
            raise error(f"{quote(dotted(link.target))} is set twice in one _link.", link.place)
    groups: dict[Steps, dict[Steps, Place]] = {}
    origin_of: dict[Steps, Steps] = {}
    for link in table:
        path = link.target
        chain: dict[Steps, Place] = {}
        while path in by_target and path not in origin_of:
            if path in chain:
                ring = [*chain][[*chain].index(path) :]
                steps = " -> ".join(quote(dotted(step)) for step in (path, *reversed(ring)))
                raise error(f"the links form a cycle: {steps}.", link.place, "Remove one of them.")
            chain[path] = by_target[path].place
            path = by_target[path].source
        origin = origin_of.get(path, path)
        origin_of.update(dict.fromkeys(chain, origin))
        groups.setdefault(origin, {origin: link.place}).update(chain)
    return groups


def _join(origin: Steps, members: dict[Steps, Place], origins: dict[Steps, Steps]) -> list[Link]:
    """Add a group to the earlier ones in `origins`, and return the copies that this calls for."""
    touched = {origins[path]: path for path in members if path in origins}
    if len(touched) > 1:
        first, second = (quote(dotted(path)) for path in list(touched.values())[:2])
        fed_by = " and ".join(dotted(path) for path in touched)
        message = f"this link connects {first} and {second}, which other links already set."
        raise error(message, members[origin], f"They take their values from {fed_by}.")
    origin = next(iter(touched), origin)
    new = {path: place for path, place in members.items() if path not in origins}
    origins.update(dict.fromkeys(new, origin))
    return [Link(origin, path, place) for path, place in new.items() if path != origin]


def _in_order(copies: list[Link]) -> tuple[Link, ...]:
    """A path is read after the writes in or above it, and written after the writes above it."""
    writer = {link.target: link for link in copies}
    writers_in: dict[Steps, list[Link]] = defaultdict(list)
    for link in copies:
        for length in range(1, len(link.target)):
            writers_in[link.target[:length]].append(link)
    graph: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()

    def above(path: Steps) -> list[Link]:
        return [writer[path[:n]] for n in range(1, len(path)) if path[:n] in writer]

    for source in dict.fromkeys(link.source for link in copies):
        before = above(source) + writers_in[source]
        graph.add(source, *(link for link in before if link.source != source))
    for link in copies:
        graph.add(link, link.source, *above(link.target))
    try:
        return tuple(step for step in graph.static_order() if isinstance(step, Link))
    except graphlib.CycleError as problem:
        cycle = [step for step in problem.args[1] if isinstance(step, Link)]
        paths = ", ".join(dict.fromkeys(quote(dotted(p)) for link in cycle for p in link[:2]))
        raise error(f"the links between {paths} form a cycle.", cycle[0].place) from None


def apply(links: Links, document: dict[str, Any]) -> dict[str, Any]:
    """A copy of the plain `document` with the links made. Untouched parts are shared."""
    faults: list[Diagnostic] = []
    values: dict[Steps, Any] = {}
    document = dict(document)
    copied = {id(document): document}
    allowance = MAX_VALUES
    for link in links.copies:
        if link.source not in values:
            values[link.source] = value_at(document, link.source)
        value = values[link.source]
        if isinstance(value, dict | list):
            allowance -= _count(value, link, len(link.target), allowance)
            copied = {id(document): document}  # parts of `value` now have two owners
        if link.is_short and link.target[-2] == "config":
            config = link.target[:-1]
            if value_at(document, config) is MISSING:
                _write(document, config, {}, copied)
        if value is MISSING:
            faults.append(_missing("source", link.source, document, link.place))
        elif not _write(document, link.target, value, copied):
            faults.append(_missing("target", link.target, document, link.place))
    if faults:
        raise ConfigError(*faults)
    return document


def with_value(document: dict[str, Any], paths: Iterable[Steps], value: Any) -> dict[str, Any]:
    """A copy of the plain `document` with `value` at each path."""
    document = dict(document)
    copied = {id(document): document}
    for path in paths:
        if not _write(document, path, value, copied):
            _write(document, path[:-1], {path[-1]: value}, copied)
    return document


def _write(container: Any, path: Steps, value: Any, copied: dict[int, Any]) -> bool:
    for step in path[:-1]:
        key = key_in(container, step)
        if key is None or not isinstance(container[key], dict | list):
            return False
        if id(container[key]) not in copied:
            container[key] = container[key].copy()
            copied[id(container[key])] = container[key]
        container = container[key]
    key = path[-1] if isinstance(container, dict) else key_in(container, path[-1])
    if key is not None:
        container[key] = value
    return key is not None


def _count(value: Any, link: Link, depth: int, allowance: int) -> int:
    """Links that copy each other's results can double a run's size again and again."""
    check_depth(depth, link.place)
    total = len(value)
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, dict | list):
            total += _count(item, link, depth + 1, allowance - total)
    if total > allowance:
        raise past_limit(f"links copy too much; the limit is {MAX_VALUES:,} values.", link.place)
    return total


def _missing(end: str, path: Steps, document: Any, place: Place) -> Diagnostic:
    return Diagnostic(
        f"the link's {end} {quote(dotted(path))} does not exist.",
        place,
        why_missing(document, path),
    )


def why_missing(document: Any, path: Steps) -> str:
    """A hint that names the step at which `path` leaves the plain `document`."""
    length = max(n for n in range(len(path)) if value_at(document, path[:n]) is not MISSING)
    parent, step = value_at(document, path[:length]), path[length]
    if not length:
        return "A full path starts with root."
    if isinstance(parent, list):
        return f"{quote(dotted(path[:length]))} is a list of {len(parent)} values."
    nearest = did_you_mean(step, parent) if isinstance(parent, dict) else ""
    return f"{nearest}{quote(dotted(path[:length]))} has no {quote(step)}."
