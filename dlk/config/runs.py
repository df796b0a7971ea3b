"""From expansions to runs: link, check and name."""

from __future__ import annotations

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal, NamedTuple

from dlk.config import links as linking
from dlk.config.axes import Choice, Expansion
from dlk.config.edits import check_not_overwritten, counts_as_axis
from dlk.config.faults import Faults, check_plan_size, error, quote
from dlk.config.names import safe_name
from dlk.config.node import MISSING, REQUIRED, Node, Shape, Steps, Unquoted, canonical, value_at
from dlk.config.paths import ROOT, SEED, dotted
from dlk.config.saved import Saved, check_variable_reaches, dump_links
from dlk.credentials import HIDDEN, hide
from dlk.errors import ConfigError, Diagnostic, Place

Role = Literal["pooled", "compared"]


class Linked(NamedTuple):
    """A run that has no name yet."""

    document: dict[str, Any]
    written: Node
    links: linking.Links
    choices: list[Choice]

    @property
    def digest(self) -> str:
        text = canonical(hide(self.document))
        return hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest()

    def place(self, path: Steps) -> Place:
        origin = self.links.origin_of(path)
        return (self.links.formulas.get(origin[:2]) or self.written.nearest(origin)).place


@dataclass(frozen=True)
class PlannedRun:
    """One run of a plan. Runs share parts of `root`, so copy it before changing it."""

    name: str
    root: dict[str, Any]
    params: dict[str, Any]
    paths: dict[str, str]
    variables: frozenset[str]
    linked: Linked = field(repr=False, compare=False)
    roles: dict[str, Role] = field(default_factory=dict)
    """Of each key of `params` that is not tuned."""
    pooled: tuple[str, ...] = ()
    """The paths besides the seed's in which replicates may differ, with all that links fill."""
    stage: str | None = field(default=None, compare=False)
    follows: Sequence[PlannedRun] = field(default=(), repr=False, compare=False)
    """In a later stage, the replicates of the setting that won the stage before."""

    @property
    def is_edited(self) -> bool:
        """Whether the command line has had a say in its tuned values."""
        edits = (
            choice.column.replaces or choice.column
            for key, choice in zip(self.params, self.linked.choices, strict=False)
            if key not in self.roles
        )
        return any(e.source in ("override", "search") and not e.is_written for e in edits)

    @property
    def tuned(self) -> dict[str, Any]:
        return {key: value for key, value in self.params.items() if key not in self.roles}

    @property
    def group(self) -> dict[str, Any]:
        """The compared values."""
        return {key: self.params[key] for key, role in self.roles.items() if role == "compared"}

    full_name: str = field(default="", compare=False)
    """Before it was cut to a folder's length, for `--only`."""

    def place(self, path: Sequence[str | int]) -> Place:
        """Where the value at `path` under root was written, or the nearest thing around it."""
        return self.linked.place((*ROOT, *map(str, path)))

    def is_unquoted(self, path: Steps) -> bool:
        """Whether the text at `path` under root was typed without quotes."""
        linked = self.linked
        return isinstance(linked.written.find(linked.links.origin_of((*ROOT, *path))), Unquoted)

    def saved(self) -> dict[str, Any]:
        """The `_run` block of its config.json."""
        keys, choices = list(self.params), self.linked.choices
        labels = [k for k, c in zip(keys, choices, strict=False) if c.column.source == "label"]
        pooled = {self.paths[key] for key, role in self.roles.items() if role == "pooled"}
        seed = dotted(self.linked.links.origin_of(SEED))
        roles = {
            "labels": labels,
            "fixed": keys[len(choices) :],
            "pooled": sorted(pooled - {seed}),
            "compared": [self.paths[key] for key in self.group if key not in labels],
        }
        return {
            "name": self.name,
            "params": self.params,
            "paths": self.paths,
            "variables": sorted(self.variables),
            "links": dump_links(self.linked.links),
            **{key: values for key, values in roles.items() if values},
        }


def link_all(
    expansions: Sequence[Expansion], kinds: frozenset[str], saved: Saved | None
) -> list[Linked]:
    """Make each expansion's links, and refuse runs that are unfilled, too large or alike."""
    faults = Faults()
    runs: list[Linked] = []
    sound: set[tuple[Shape, linking.Links]] = set()
    for expansion in expansions:
        try:
            run = _link(expansion, kinds, saved)
            if (form := (run.written.shape, run.links)) not in sound:
                check_plan_size(len(expansions), len(canonical(run.document)), run.written.place)
                _check_filled(run)
                sound.add(form)
            runs.append(run)
        except ConfigError as problem:
            faults.add(problem)
    with faults.gather():
        _check_distinct(runs, {choice.path for each in expansions for choice in each.choices})
    faults.raise_any()
    return runs


def _link(expansion: Expansion, kinds: frozenset[str], saved: Saved | None) -> Linked:
    links = linking.links_of(expansion.node, kinds)
    document = linking.apply(links, expansion.node.plain)
    for choice in expansion.choices:
        if choice.column.source in ("override", "search") or choice.column.distribution:
            check_not_overwritten(choice, links, expansion.node.plain, document)
            if saved:
                check_variable_reaches(saved, choice, links)
    choices = [choice for choice in expansion.choices if counts_as_axis(choice, links)]
    choices.sort(key=attrgetter("column.order"))
    return Linked(document, expansion.node, links, choices)


def _check_distinct(runs: Sequence[Linked], searched: set[Steps]) -> None:
    """Refuse two equal runs. Only those that agree at the `searched` paths are compared whole."""
    alike = defaultdict(list)
    for run in runs:
        values = [hide(value_at(run.document, path), path[-1]) for path in searched]
        text = canonical([value for value in values if value is not MISSING])
        check_plan_size(len(runs), len(text), run.written.place)
        alike[text].append(run)
    first: dict[str, Linked] = {}
    for run in (run for some in alike.values() if len(some) > 1 for run in some):
        if (other := first.setdefault(run.digest, run)) is not run:
            raise _duplicate(other, run)


def _check_filled(run: Linked) -> None:
    unfilled = [path for path, value in leaves(run.document, ()) if value == REQUIRED]
    faults = []
    for path in unfilled:
        origin = run.links.origin_of(path)
        if origin == path or origin not in unfilled:
            message = f'{quote(dotted(path))} is required ("{REQUIRED}") and has no value.'
            hint = "Set it in the config, or on the command line as PATH=VALUE."
            faults.append(Diagnostic(message, run.place(path), hint))
    if faults:
        raise ConfigError(*faults)


def _duplicate(first: Linked, second: Linked) -> ConfigError:
    if canonical(first.document) != canonical(second.document):
        column = max(second.choices, key=lambda choice: HIDDEN in str(choice.shown)).column
        message = f"duplicate runs: {quote(column.key)} differs only in a credential."
        return error(message, column.place, "A credential is no part of a run: give it one value.")
    shown = Counter((c.path, canonical(c.shown)) for run in (first, second) for c in run.choices)
    differing = [c for c in second.choices if shown[c.path, canonical(c.shown)] == 1]
    if differing:
        keys = ", ".join(quote(choice.column.key) for choice in differing)
        hint = "A link or another search overwrites it, or its candidates come to the same."
        return error(
            f"duplicate runs: {keys} makes no difference.", differing[0].column.place, hint
        )
    for choice in second.choices:
        values = Counter(canonical(candidate.plain) for candidate in choice.column.candidates)
        if values[canonical(choice.shown)] > 1:
            message = (
                f"duplicate runs: {quote(choice.column.key)} lists {quote(choice.shown)} twice."
            )
            return error(message, choice.column.place)
    place = second.choices[0].column.place if second.choices else second.written.place
    return error("duplicate runs: two are equal.", place, "Look for a path that is searched twice.")


def save_dir_of(root: Mapping[str, Any]) -> str:
    usual = f"runs/{safe_name(root['_name'])}" if isinstance(root.get("_name"), str) else "runs"
    return str(root.get("config", {}).get("save_dir", usual))


def leaves(value: Any, path: Steps) -> Iterator[tuple[Steps, Any]]:
    """Every scalar and empty container in a plain value, with its path."""
    if not value or not isinstance(value, dict | list):
        yield path, value
        return
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield from leaves(item, (*path, str(key)))
