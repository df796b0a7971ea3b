"""Links: grouping a run's `_link` entries, ordering the copies, and making them."""

from __future__ import annotations

import contextlib
import functools
import graphlib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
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
from dlk.config.formulas import Formula, paths_in
from dlk.config.node import MISSING, REQUIRED, Node, Shape, Steps, key_in, value_at
from dlk.config.paths import ROOT, block_of, dotted, locate_in_run, split, within
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean

_DATAMODULE = (*ROOT, "task", "datamodule")
_MOST_SHARED = 1000
_PLAIN_PATH = re.compile(r"\s*[\w@]+(\.(-\d+|[\w@]*))*\s*")


class Link(NamedTuple):
    source: Steps
    """A path, or the key of a formula in `Links.formulas`."""
    target: Steps
    place: Place
    is_short: bool = False  # a short target may name a parameter of a block without a config yet


class _Writes(dict[str, "_Writes | Link"]):
    """Links by the steps of their targets, so that each object on the way is copied once."""

    may_be_new = False
    """The object is a config block, which a short path creates if need be."""

    def __init__(self) -> None:
        self.sources: dict[Steps, None] = {}
        self.results: dict[tuple[int, ...], tuple[Any, ...]] = {}
        """By the identities of an object and its sources' values: the copy, and then those."""


class Links:
    """The copies to make, and the paths that feed them. Runs of one shape share one of these."""

    def __init__(
        self, rounds: list[list[Link]], variables: frozenset[str], formulas: dict[Steps, Formula]
    ) -> None:
        """No link of a round reads what another of that round writes."""
        self.copies = [link for links in rounds for link in links]
        self.rounds = [(links, _by_steps(links)) for links in rounds]
        self.variables, self.formulas = variables, formulas
        self.origin_of = functools.cache(self._origin_of)

    def reads(self, source: Steps) -> list[Steps]:
        """The paths whose values make up a source."""
        return _reads(source, self.formulas)

    def _origin_of(self, path: Steps) -> Steps:
        """Where the value that ends up at `path` was written."""
        for link in reversed(self.copies):
            if within(path, link.target):
                path = link.source + path[len(link.target) :]
        return path

    def reach_of(self, path: Steps) -> list[Steps]:
        """Where the value at `path` was written, and everywhere that it is copied to."""
        found = [self._origin_of(path)]
        for source, target, *_ in self.copies:
            copied = [target + p[len(source) :] for p in found if within(p, source)]
            pairs = ((read, p) for read in self.reads(source) for p in found)
            found += copied or [target] * any(within(a, b) or within(b, a) for a, b in pairs)
        return [path for path in dict.fromkeys(found) if path not in self.formulas]


def _reads(source: Steps, formulas: dict[Steps, Formula]) -> list[Steps]:
    return list(formulas[source].reads.values()) if source in formulas else [source]


def _by_steps(links: list[Link]) -> _Writes:
    top = _Writes()
    for link in links:
        writes: Any = top
        for step in link.target[:-1]:
            writes.sources[link.source] = None
            writes = writes.setdefault(step, _Writes())
        writes.sources[link.source] = None
        writes[link.target[-1]] = link
        writes.may_be_new |= link.is_short and link.target[-2] == "config"
    return top


def links_of(document: Node, kinds: frozenset[str]) -> Links:
    tables = _tables(document.shape, kinds)
    # dims.-1 and dims.2 may be one path, which only this run's lists can tell.
    aliases = tuple((path, _from_start(document.plain, path)) for path in tables.from_end)
    return _plan(tables, aliases)


@functools.lru_cache(maxsize=256)
def _tables(shape: Shape, kinds: frozenset[str]) -> _Tables:
    faults = Faults()
    written: list[list[tuple[Steps, str, Link]]] = []
    count = 0
    for base, table in shape.entries("_link"):
        if not table.is_object:
            faults.add(error("_link must be an object: {source: target}.", table.place))
            continue
        written.append([])
        for source, targets in table.value.items():
            for target in targets.value if isinstance(targets.value, list) else [targets]:
                count += 1
                if count > MAX_LINKS:
                    raise past_limit(f"too many links; the limit is {MAX_LINKS:,}.", target.place)
                with faults.gather():
                    written[-1].append((base, source, _to(shape, base, source, target, kinds)))
    found = _Tables(shape, kinds, {link.target for table in written for _, _, link in table})
    for entries in written:
        found.tables.append([])
        for base, source, link in entries:
            with faults.gather():
                found.tables[-1].append(link._replace(source=found.read(base, source, link.place)))
    faults.raise_any()
    return found


def _to(shape: Shape, base: Steps, source: str, target: Node, kinds: frozenset[str]) -> Link:
    """A link to this target, whose source is yet to be read."""
    place = target.place
    if not isinstance(target.value, str):
        message = f"the link from {quote(source)} needs a path, not {quote(target.plain)}."
        raise error(message, place)
    path = _locate(shape, base, target.value, kinds, place)
    return Link((), path, place, "config" not in base + split(target.value, place))


def _locate(shape: Shape, base: Steps, text: str, kinds: frozenset[str], place: Place) -> Steps:
    path = locate_in_run(shape, base, split(text, place), kinds, place)
    if not within(path, ROOT) or path == ROOT:
        hint = "Beside root, a full path starts with root."
        raise error(f"the linked path {quote(text)} is not inside root.", place, hint)
    if {"_base", "_search", "_link", "_exclude", "_focus"} & set(path):
        raise error(f"the linked path {quote(text)} names a directive.", place)
    return path


@dataclass(eq=False)  # hashed by identity, to keep `_plan`'s cache cheap
class _Tables:
    """Each `_link` of a run in rank order, and the formulas among their sources."""

    shape: Shape
    kinds: frozenset[str]
    targets: set[Steps]
    formulas: dict[Steps, Formula] = field(default_factory=dict)
    tables: list[list[Link]] = field(default_factory=list)

    @functools.cached_property
    def from_end(self) -> set[Steps]:
        """The linked paths that count from the end of a list."""
        paths = {path for table in self.tables for link in table for path in link[:2]}
        return {path for path in paths - self.formulas.keys() if any(s[0] == "-" for s in path)}

    def read(self, base: Steps, text: str, place: Place) -> Steps:
        """The path that a source names; or else the key of its formula."""
        if _PLAIN_PATH.fullmatch(text) or not text.strip():
            path = _locate(self.shape, base, text, self.kinds, place)
            if not self._attribute(base, text, path):
                return path
        else:  # a key may hold a hyphen, or any other sign
            with contextlib.suppress(ConfigError):
                if self._has(path := _locate(self.shape, base, text, self.kinds, place)):
                    return path
        formula = self.formulas[key := (f"={base}", text)] = Formula(text, place, {}, {})
        for each in paths_in(text):
            path = _locate(self.shape, base, each, self.kinds, place)
            if name := self._attribute(base, each, path):
                formula.attributes[each] = name
            else:
                formula.reads[each] = path
        return key

    def _has(self, path: Steps) -> bool:
        """Whether the run has a value at `path`, as far as its keys tell."""
        keys = tuple(itertools.takewhile(lambda step: not re.fullmatch(r"-?\d+", step), path))
        is_linked = any(within(path, target) for target in self.targets)
        return is_linked or keys[-1] in self.shape.at(keys[:-1]).children

    def _attribute(self, base: Steps, text: str, path: Steps) -> str | None:
        """A short path into the datamodule that finds no value there names an attribute."""
        is_short = "config" not in (*base, *text.split(".")) and "config" in path
        if not (is_short and within(path, _DATAMODULE)) or self._has(path):
            return None
        return ".".join(step for step in path[2:] if step != "config")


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
        for path in (path for link in table for path in _reads(link.source, tables.formulas)):
            variables |= {dotted(path), dotted(path[: len(block_of(path)) + 2])}
        with faults.gather():
            for origin, members in _groups(table).items():
                copies += _join(origin, members, origins)
    faults.raise_any()
    short = {link.target for table in tables.tables for link in table if link.is_short}
    # A formula gives way to a higher link to its target, and cannot follow that as a path does.
    copies = [link for link in copies if link.target not in tables.formulas]
    copies = [link._replace(is_short=link.target in short) for link in copies]
    return Links(_in_order(copies, tables.formulas), frozenset(variables), tables.formulas)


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


def _in_order(copies: list[Link], formulas: dict[Steps, Formula]) -> list[list[Link]]:
    """Rounds: a path is read after the writes in or above it, and written after those above."""
    writer = {link.target: link for link in copies}
    writers_in: dict[Steps, list[Link]] = defaultdict(list)
    for link in copies:
        for length in range(1, len(link.target)):
            writers_in[link.target[:length]].append(link)
    graph: graphlib.TopologicalSorter[Any] = graphlib.TopologicalSorter()

    def above(path: Steps) -> list[Link]:
        return [writer[path[:n]] for n in range(1, len(path)) if path[:n] in writer]

    for source in dict.fromkeys(link.source for link in copies):
        for path in _reads(source, formulas):
            before = above((*path, "")) + writers_in[path]
            graph.add(source, *(link for link in before if link.source != path))
    for link in copies:
        graph.add(link, link.source, *above(link.target))
    try:
        graph.prepare()
    except graphlib.CycleError as problem:
        cycle = [step for step in problem.args[1] if isinstance(step, Link)]
        paths = ", ".join(dict.fromkeys(quote(dotted(p)) for link in cycle for p in link[:2]))
        raise error(f"the links between {paths} form a cycle.", cycle[0].place) from None
    rounds = []
    while ready := graph.get_ready():
        graph.done(*ready)
        rounds.append([step for step in ready if isinstance(step, Link)])
    return list(filter(None, rounds))


def apply(links: Links, document: dict[str, Any]) -> dict[str, Any]:
    """The plain `document` with the links made. It stays as it is, and shares untouched parts."""
    values: dict[Steps, Any] = {}
    allowance = MAX_VALUES
    for copies, writes in links.rounds:
        faults: list[Diagnostic] = []
        for link in copies:
            if link.source not in values:
                values[link.source] = _source_value(links, link, document, faults)
            if type(value := values[link.source]) in (dict, list):
                allowance -= _count(value, link, len(link.target), allowance)
        lost: list[Link] = []
        written = _written(document, writes, values, lost)
        if faults or lost:
            faults += [_missing("target", link.target, document, link.place) for link in lost]
            raise ConfigError(*faults)
        document = written
    return document


def _source_value(links: Links, link: Link, document: Any, faults: list[Diagnostic]) -> Any:
    if not (formula := links.formulas.get(link.source)):
        if (value := value_at(document, link.source)) is MISSING:
            faults.append(_missing("source", link.source, document, link.place))
        return value
    reads = {text: link._replace(source=path) for text, path in formula.reads.items()}
    values = {text: _source_value(links, each, document, faults) for text, each in reads.items()}
    if MISSING in values.values():
        return MISSING
    return REQUIRED if REQUIRED in values.values() else formula.value(values)


def with_value(document: dict[str, Any], paths: Iterable[Steps], value: Any) -> dict[str, Any]:
    """A copy of the plain `document` with `value` at each path."""
    writes = _by_steps([Link((), path, Place(""), is_short=True) for path in paths])
    return dict(_written(document, writes, {(): value}, []))


def _written(container: Any, writes: _Writes, values: dict[Steps, Any], lost: list[Link]) -> Any:
    """A copy of an object or a list, with its sources' `values`. `lost` gets what has no place.

    Runs that agree on a part and on all that is written into it share one copy of it.
    """
    inputs = container, *map(values.__getitem__, writes.sources)
    if known := writes.results.get(identities := tuple(map(id, inputs))):
        return known[0]
    copy: Any = container.copy() if type(container) in (dict, list) else []
    for step, inner in writes.items():
        key: Any = step if type(copy) is dict else key_in(copy, step)
        if key is None:
            lost += _links_in(inner)
        elif isinstance(inner, Link):
            copy[key] = values[inner.source]
        elif type(copy) is list or key in copy:
            copy[key] = _written(copy[key], inner, values, lost)
        else:
            copy[key] = _written({} if inner.may_be_new else None, inner, values, lost)
    if not lost and len(writes.results) < _MOST_SHARED:
        writes.results[identities] = copy, inputs
    return copy


def _links_in(writes: _Writes | Link) -> list[Link]:
    return (
        [writes]
        if isinstance(writes, Link)
        else [*itertools.chain(*map(_links_in, writes.values()))]
    )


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
