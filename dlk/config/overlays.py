"""Sets of overrides: `_variants` and `_stages` in the file, and the command line."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from dlk.config.axes import Axes, Axis, Choice, Expansion, label
from dlk.config.edits import last_wins
from dlk.config.faults import MAX_STAGES, Faults, error, past_limit, quote
from dlk.config.names import folder_key, safe_name
from dlk.config.node import REQUIRED, Node, canonical
from dlk.config.overrides import parse_value, read_override, read_search, split_override
from dlk.config.paths import ROOT, VARIANT
from dlk.config.sections import (
    STAGE_SECTIONS,
    TOP_KEYS,
    is_stage_section,
    is_top_level,
    override_top_level,
)
from dlk.errors import did_you_mean

_STAGE_KEYS = ("_from", "_weights", *STAGE_SECTIONS)


@dataclass(frozen=True)
class Overlay:
    """One entry of `_variants` or `_stages`."""

    kind: str
    name: str
    node: Node

    def __str__(self) -> str:
        return f"the {self.kind} {quote(self.name)}"

    @property
    def label(self) -> Choice:
        return label(self.kind, self.name, self.node.place)

    @property
    def picks(self) -> Node | None:
        """The variants that a stage is for, if it names any."""
        return self.node.child(VARIANT) or self.node.find(("_search", VARIANT))

    def edits(self, axes: Axes, faults: Faults) -> list[Axis]:
        edits = []
        for key, candidates, source in self._written():
            with faults.gather():
                axis = axes.read(key, candidates, source)
                edits.append(tuple(dataclasses.replace(c, is_written=True) for c in axis))
        return last_wins(edits, faults)

    def with_exclusions(self, expansions: list[Expansion]) -> list[Expansion]:
        rules = self.node.child("_exclude")
        if rules is None:
            return expansions
        return [
            Expansion(
                Node(node.value, node.place, (*node.directives, ("_exclude", rules))), choices
            )
            for node, choices in expansions
        ]

    def _written(self) -> Iterator[tuple[str, Node, str]]:
        for key, value in self.node.value.items():
            if key == "_search":
                yield from ((k, v, "search") for k, v in value.value.items() if k != VARIANT)
            elif key.partition(".")[0] not in (VARIANT, "_exclude", *_STAGE_KEYS):
                yield key, Node([value], value.place), "override"


@dataclass(frozen=True)
class Stage(Overlay):
    follows: str | None = None
    """The stage that it goes on from; None for the first."""
    takes_weights: bool = False

    @property
    def only_reseeds(self) -> bool:
        """Whether the only key that the stage sets is a seed."""
        return [key.rpartition(".")[2] for key, _, _ in self._written()] == ["seed"]

    @property
    def states_weights(self) -> bool:
        return self.node.child("_weights") is not None

    @property
    def sections(self) -> list[tuple[str, Node]]:
        return [(key, value) for key, value in self.node.value.items() if is_stage_section(key)]


def read_variants(document: Node) -> list[Overlay]:
    faults = Faults()
    variants = [Overlay(VARIANT, *entry) for entry in _entries(document, VARIANT, faults)]
    for variant in variants:
        if variant.picks:
            faults.add(error("a variant cannot name another variant.", variant.picks.place))
    faults.raise_any()
    return variants


def read_stages(document: Node) -> list[Stage]:
    faults = Faults()
    entries = dict(_entries(document, "stage", faults))
    if len(entries) > MAX_STAGES:  # each is checked with the values of all the stages before it
        message = f"this study has {len(entries):,} stages; the limit is {MAX_STAGES}."
        raise past_limit(message, document.value["_stages"].place)
    stages = []
    for name, node in entries.items():
        with faults.gather():
            stages.append(_stage(name, node, list(entries)))
    faults.raise_any()
    return stages


def pick(variants: Sequence[Overlay], wanted: Node | None) -> list[Overlay]:
    """The variants that `variant=NAME` or `variant=[NAME, ...]` asks for, in written order."""
    if wanted is None:
        return list(variants)
    if not variants:
        raise error("there are no _variants to choose from.", wanted.place)
    names = [variant.name for variant in variants]
    chosen = set()
    for item in wanted.value if isinstance(wanted.value, list) and wanted.value else [wanted]:
        # A name such as 2 or 0.50 is a number by the time that it is typed.
        typed = canonical(item.plain)
        found = [n for n in names if n == item.plain or canonical(parse_value(n).plain) == typed]
        if not found:
            hint = f"{did_you_mean(str(item.plain), names)}The variants are: {', '.join(names)}."
            raise error(f"there is no variant {quote(item.plain)}.", item.place, hint)
        chosen.add(found[0])
    return [variant for variant in variants if variant.name in chosen]


def check_name_is_free(document: Node) -> None:
    if taken := document.find((*ROOT, "config", VARIANT)):
        message = f"beside _variants, root.config cannot have a variable named {quote(VARIANT)}."
        raise error(message, taken.place, "Rename the variable.")


def _entries(document: Node, kind: str, faults: Faults) -> Iterator[tuple[str, Node]]:
    key = f"_{kind}s"
    table = document.child(key)
    if table is None or table.value is None:
        return
    form = f"Write {key}: {{first: {{}}, second: {{optimizer.lr: 0.1}}}}."
    if not table.is_object or not table.value:
        raise error(f"{key} must be an object with an entry for each {kind}.", table.place, form)
    seen: dict[str, str] = {}
    for name, node in table.value.items():
        if name[:1] in "_" or name != name.strip():
            message = f"{quote(name)} cannot be the name of a {kind}."
            faults.add(error(message, node.place, form))
        elif seen.setdefault(folder_key(name), name) != name:
            names = f"{quote(seen[folder_key(name)])} and {quote(name)}"
            hint = "On macOS and Windows they would share a folder."
            faults.add(error(f"the {kind}s {names} differ only in case.", node.place, hint))
        elif not node.is_object:
            message = f"the {kind} {quote(name)} must be an object of overrides."
            faults.add(error(message, node.place, form))
        else:
            _check_keys(node, kind, _STAGE_KEYS if kind == "stage" else (), faults)
            yield name, node


def _check_keys(entry: Node, kind: str, own: Collection[str], faults: Faults) -> None:
    allowed = ("_search", "_exclude", "_link", *own)
    for key, node in entry.value.items():
        head = key.partition(".")[0]
        is_path = head[:1] != "_" or head in ("_name", "_base")
        if key == "_search" and not node.is_object:
            faults.add(error("_search must be an object: {key: [candidates]}.", node.place))
        elif not (is_path or key in allowed or (own and is_stage_section(key))):
            hint = "Put it beside root." if head in TOP_KEYS else did_you_mean(key, allowed)
            hint = hint or f"Besides paths, a {kind} takes: {', '.join(allowed)}."
            faults.add(error(f"{quote(key)} cannot sit in a {kind}.", node.place, hint))
        elif key == "seed" and isinstance(node.value, list | str) and node.value != REQUIRED:
            hint = f"For a run with each, write _search: {{seed: {quote(node.plain)}}}."
            faults.add(error("seed takes one number.", node.place, hint))
        elif key in ("from", "weights", "search"):
            message = f"{quote(key)} is no path."
            faults.add(error(message, node.place, f'Did you mean "_{key}"?'))


def _stage(name: str, node: Node, names: list[str]) -> Stage:
    if safe_name(name) != name or "." in name:
        hint = "Its runs go to a folder of that name: use letters, digits, - and _."
        raise error(f"{quote(name)} cannot be the name of a stage.", node.place, hint)
    earlier = names[: names.index(name)]
    origin, weights = node.child("_from"), node.child("_weights")
    if weights and not isinstance(weights.value, bool):
        raise error(f"_weights must be true or false, not {quote(weights.plain)}.", weights.place)
    if origin and origin.plain not in earlier:
        message = f"{quote(name)} cannot go on from {quote(origin.plain)}: it is no earlier stage."
        listed = f"The earlier stages are: {', '.join(earlier)}." if earlier else "Remove _from."
        raise error(message, origin.place, did_you_mean(str(origin.plain), earlier) + listed)
    if not earlier:
        return Stage("stage", name, node)
    follows = origin.value if origin else earlier[-1]
    return Stage("stage", name, node, follows, weights.value if weights else True)


class CommandLine:
    """The overrides and searches that were typed, sorted by what they change."""

    def __init__(
        self, document: Node, overrides: Sequence[str], searches: Sequence[str], faults: Faults
    ) -> None:
        self.document = document
        """With the changes that hold for every stage."""
        self.sections: list[tuple[str, Node]] = []
        """The changes to what a stage may set too."""
        self.picks: Node | None = None
        """The variants that it asks for."""
        typed: list[tuple[str, Callable[[str, Axes], Axis], str]] = []
        for read, texts in ((read_override, overrides), (read_search, searches)):
            for text in texts:
                with faults.gather():
                    key, value = split_override(text)
                    if read is read_search or not is_top_level(key):
                        typed.append((key, read, text))
                    elif is_stage_section(key):
                        self.sections.append((key, parse_value(value)))
                    else:
                        self.document = override_top_level(self.document, key, parse_value(value))
        variants = self.document.child("_variants")
        self._edits = []
        for key, reader, text in typed:
            if key == VARIANT and variants and variants.value:
                self.picks = parse_value(split_override(text)[1])
            else:
                self._edits.append((reader, text))

    def edits(self, axes: Axes, faults: Faults) -> list[Axis]:
        edits = []
        for read, text in self._edits:
            with faults.gather():
                edits.append(read(text, axes))
        return last_wins(edits, faults)
