"""The role of each axis: tuned, pooled into replicates, or compared as groups."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dlk.config.axes import Choice
from dlk.config.faults import error, quote
from dlk.config.links import why_missing
from dlk.config.node import MISSING, Node, Steps, canonical, from_python, value_at
from dlk.config.overrides import outline
from dlk.config.paths import DATA, FOLD, SEED, SEED_NAMES, block_of, dotted, locate_in_run, split
from dlk.config.runs import Linked, Role
from dlk.config.saved import Saved
from dlk.config.sections import read_paths
from dlk.credentials import hide
from dlk.errors import ConfigError, Diagnostic, did_you_mean

_LUCK = re.compile(r"(.*[_.])?seed|random_state|fold")
_SECTION: dict[Role, str] = {"pooled": "_pool", "compared": "_compare"}


class AxisRoles(NamedTuple):
    """The roles in one run, which the runs with the same axes and links share."""

    roles: dict[str, Role]
    pooled: tuple[str, ...]
    fixed: dict[str, tuple[Steps, Node]]
    """Listed paths that are no axis of this run. Their values are params all the same."""


class Roles:
    """Reads `_pool` and `_compare`, and keeps track of which of their entries have been met."""

    def __init__(self, document: Node, saved: Saved | None) -> None:
        self._listed: dict[Node, Role] = {}
        self._saved: dict[Node, Role] = {}
        for role, section in _SECTION.items():
            self._listed |= dict.fromkeys(read_paths(document, section), role)
            if saved:
                paths = [f"root.{path}" for path in saved.node.plain.get(role, ())]
                self._saved |= dict.fromkeys(from_python(paths, saved.node.place).value, role)
        self._fixed_keys: dict[str, str] = {}
        if saved:
            paths, keys = saved.node.plain.get("paths", {}), saved.node.plain.get("fixed", ())
            self._fixed_keys = {f"root.{paths[key]}": key for key in keys if key in paths}
        self._cast: dict[object, AxisRoles] = {}
        self._searched: set[Node] = set()
        self._values: dict[Node, set[str]] = defaultdict(set)
        self._hints: dict[Node, str] = {}
        self.warnings: dict[Diagnostic, None] = {}

    def of(self, run: Linked, keys: Sequence[str], kinds: frozenset[str]) -> AxisRoles:
        """The roles in one run. `keys` are the params that its choices stand for."""
        has_folds = not split_settings(run.document["root"]).keys().isdisjoint(("fold", "folds"))
        axes = [(choice.column.order, choice.path) for choice in run.choices]
        key = (run.written.shape, run.links, has_folds, *keys, *axes)
        if key not in self._cast:
            choices = dict(zip(keys, run.choices, strict=True))
            self._cast[key] = self._work_out(run, choices, kinds, has_folds)
        return self._cast[key]

    def fixed_value(self, run: Linked, path: Steps, entry: Node) -> Any:
        """What a listed path that is no axis shows: its value, or the name of its block."""
        name = value_at(run.document, (*path, "_name"))
        value = hide(value_at(run.document, path), path[-1]) if name is MISSING else name
        self._values[entry].add(canonical(value))
        return value

    def idle(self, *, is_whole: bool) -> Iterator[Diagnostic]:
        """Warnings for the entries that no run searches; an error if one is not even there.

        Unless the plan `is_whole`, an entry may be meant for a variant that was left out.
        """
        faults = []
        for entry, role in self._listed.items():
            what = f"{quote(entry.value)} in {_SECTION[role]}"
            if entry in self._searched or len(self._values[entry]) > 1:
                continue
            if not self._values[entry]:
                message = f"{what} is not searched, and has no value."
                faults.append(Diagnostic(message, entry.place, self._hints.get(entry, "")))
            elif is_whole:
                yield Diagnostic(
                    f"{what} is not searched.", entry.place, "List its values in _search."
                )
        if faults and is_whole:
            raise ConfigError(*faults)
        yield from faults

    def _work_out(
        self, run: Linked, choices: Mapping[str, Choice], kinds: frozenset[str], has_folds: bool
    ) -> AxisRoles:
        paths: dict[Steps, Role] = {SEED: "pooled"}
        paths |= {c.path: "pooled" for c in choices.values() if _is_luck(c, run)}
        if has_folds:
            paths[FOLD] = "pooled"
        roles = {key: role for path, role in paths.items() for key in _feeding(path, run, choices)}
        roles |= {key: "compared" for key, c in choices.items() if c.column.source == "label"}
        fixed: dict[str, tuple[Steps, Node]] = {}
        listed: dict[str, Role] = {}
        for entry, role in (self._saved | self._listed).items():
            path = self._locate(entry, run, choices, kinds)
            if path is None:
                continue
            paths[path] = role
            keys = _feeding(path, run, choices)
            if keys:
                self._searched.add(entry)
            elif value_at(run.document, path) is not MISSING:
                keys = [self._fixed_keys.get(entry.value, entry.value.strip())]
                fixed[keys[0]] = path, entry
            for key in keys:
                is_label = key in choices and choices[key].column.source == "label"
                if entry in self._listed and (
                    listed.setdefault(key, role) != role or (is_label and role == "pooled")
                ):
                    raise error(f"{quote(key)} cannot be both pooled and compared.", entry.place)
                roles[key] = role
        # A seed that moves with a learning rate says nothing of how that is to be ranked.
        for key in [key for key in choices if roles.get(key) == "pooled"]:
            if key in listed or choices[key].path == FOLD:
                for partner in _moving_with(choices[key], choices):
                    roles.setdefault(partner, "pooled")
        self._check(run, choices, roles)
        sources = [path for path, role in paths.items() if role == "pooled"]
        sources += [c.path for key, c in choices.items() if roles.get(key) == "pooled"]
        reached = {dotted(p) for path in sources for p in run.links.reach_of(_whole(path))}
        ordered = {key: roles[key] for key in (*choices, *fixed) if key in roles}
        return AxisRoles(ordered, tuple(sorted(reached - {dotted(SEED)})), fixed)

    def _locate(
        self, entry: Node, run: Linked, choices: Mapping[str, Choice], kinds: frozenset[str]
    ) -> Steps | None:
        """The path of a listed entry; None if this run lacks the block, which others may have."""
        if entry.value in choices:
            return choices[entry.value].path
        try:
            steps = split(entry.value, entry.place)
            path = locate_in_run(run.written.shape, (), steps, kinds, entry.place)
        except ConfigError as problem:
            self._hints[entry] = f"{problem.faults[0].message} {problem.faults[0].hint}".strip()
            return None
        nearest = did_you_mean(entry.value, choices)
        if nearest or value_at(run.document, path) is MISSING:
            self._hints[entry] = nearest.strip() or why_missing(run.document, path)
        return path

    def _check(self, run: Linked, choices: Mapping[str, Choice], roles: Mapping[str, Role]) -> None:
        for key, choice in choices.items():
            column = choice.column
            if column.distribution and not column.distribution.options and key in roles:
                done = "averaged over" if roles[key] == "pooled" else "compared"
                hint = f'List its values, as in {key}: "range(3)".'
                raise error(
                    f"{quote(key)} is {done}, never sampled.", column.distribution.place, hint
                )
            if key in roles or len({canonical(each.plain) for each in column.candidates}) < 2:
                continue
            if any(c.column.order[0] == column.order[0] for k, c in choices.items() if k in roles):
                continue
            if key in _feeding(DATA, run, choices):
                message = f"{quote(key)} is tuned, so the data set with the best score will win."
                hint = (
                    f"For a winner on each, add _compare: [{quote(key)}] beside root;"
                    f" to average over them, _pool: [{quote(key)}]."
                )
                self.warnings[Diagnostic(message, column.place, hint)] = None


def split_settings(root: Mapping[str, Any]) -> Mapping[str, Any]:
    """The config of the run's datamodule, if it is one of those whose folds dlk makes."""
    datamodule = value_at(root, FOLD[1:3])
    is_builtin = value_at(datamodule, ("_name",)) in ("basic", "text")
    return datamodule.get("config", {}) if is_builtin else {}


def _is_luck(choice: Choice, run: Linked) -> bool:
    """Whether an axis sets a seed or a fold of any component, whose best value would be luck."""
    reached = run.links.reach_of(choice.path)
    names = [path[-1].lower().replace("-", "_").lstrip("+_") for path in reached]
    is_count = type(choice.shown) is int  # and not `fix_seed: true`, say
    is_named = any(name in SEED_NAMES or (is_count and _LUCK.fullmatch(name)) for name in names)
    return is_named and SEED not in reached


def _feeding(path: Steps, run: Linked, choices: Mapping[str, Choice]) -> list[str]:
    """The axes that set the value at `path`, also by way of a link."""
    origin = outline(run.links.origin_of(path))
    return [key for key, choice in choices.items() if outline(choice.path) == origin]


def _moving_with(choice: Choice, choices: Mapping[str, Choice]) -> list[str]:
    """The paired columns, if this one's value settles theirs."""
    values = [canonical(candidate.plain) for candidate in choice.column.candidates]
    if len(set(values)) < len(values) or choice.column.source == "saved":
        return []
    return [
        key for key, other in choices.items() if other.column.order[0] == choice.column.order[0]
    ]


def _whole(path: Steps) -> Steps:
    """Whoever chooses a block's class or preset chooses all its defaults."""
    return block_of(path) if path[-1] in ("_name", "_base") else path
