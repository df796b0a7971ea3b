"""The runs of one variant in one stage; in a later stage, those that follow one winner."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dlk.config.axes import Axes, Axis, Choice, DrawKey, Expansion, Narrowing, label
from dlk.config.edits import apply_edits
from dlk.config.exclude import exclude
from dlk.config.expand import Code, Expander
from dlk.config.expressions import Distribution
from dlk.config.faults import error, quote
from dlk.config.links import with_value
from dlk.config.naming import Namer, param_keys
from dlk.config.node import Node
from dlk.config.overlays import Overlay, Stage, check_name_is_free
from dlk.config.paths import ROOT, VARIANT, dotted, within
from dlk.config.read import Presets
from dlk.config.roles import Roles
from dlk.config.runs import Linked, PlannedRun, link_all, save_dir_of
from dlk.config.saved import Saved
from dlk.config.search import search_block
from dlk.config.succession import parents
from dlk.errors import Diagnostic

_SAVE_DIR = (*ROOT, "config", "save_dir")
_MOST_TO_MULTIPLY = 100


@dataclass
class Setup:
    """What all the grids of a config share."""

    body: Node
    presets: Presets
    kinds: frozenset[str]
    code: Code
    saved: Saved | None
    roles: Roles
    fallback_name: str
    warnings: list[Diagnostic]
    has_matched: dict[Node, bool] = field(default_factory=dict)
    """Each `_exclude` entry that has been met."""


@dataclass
class Recipe:
    """How a grid comes about. A sampler follows it again for each trial."""

    setup: Setup
    axes: Axes
    layers: Sequence[Sequence[Axis]]
    """Sets of edits, of which a later one wins."""
    overlays: Sequence[Overlay] = ()
    labels: Sequence[Choice] = ()
    winner: Sequence[PlannedRun] = ()
    """What a later stage edits in place of the file's own runs."""

    def expand(self, narrowing: Narrowing, warnings: list[Diagnostic]) -> list[Expansion]:
        setup = self.setup
        edits = [edit for layer in self.layers for edit in layer]
        expander = Expander(
            self.axes, setup.presets, setup.kinds, setup.code, edits, narrowing, search_block
        )
        expansions = parents(self.winner, edits) if self.winner else expander.block(setup.body, ())
        if setup.saved and not self.winner:
            expansions = [setup.saved.restore(v, setup.kinds, warnings) for v in expansions]
        for layer in self.layers:
            edits = edits[len(layer) :]
            expansions = apply_edits(expander, expansions, layer, edits)
        for overlay in self.overlays:
            expansions = overlay.with_exclusions(expansions)
        labels = (*self.labels, *self._lost_groups(expansions[0]))
        if any(choice.column.key == VARIANT for choice in labels):
            check_name_is_free(expansions[0].node)
        return [Expansion(v.node, labels + v.choices) for v in expansions] if labels else expansions

    def _lost_groups(self, edited: Expansion) -> Iterator[Choice]:
        """A compared axis that a stage sets anew still tells apart the runs that follow from it."""
        kept = {(choice.path, choice.column) for choice in edited.choices}
        for run in self.winner[:1]:
            for key, choice in zip(run.params, run.linked.choices, strict=False):
                is_axis = key in run.group and choice.column.source != "label"
                if is_axis and (choice.path, choice.column) not in kept:
                    yield label(f"{run.stage}.{key}", choice.shown, choice.column.place)


class Grid:
    """The runs of one recipe. Their keys and names do not depend on the other grids."""

    def __init__(self, recipe: Recipe, focus: Node, stage: Stage | None, is_sampled: bool) -> None:
        self.recipe, self._setup = recipe, recipe.setup
        self._stage = stage.name if stage else None
        setup = self._setup
        self.namer = Namer(
            focus, setup.kinds, setup.saved, setup.fallback_name, bool(recipe.winner)
        )
        self._lists = self._lists_to_draw() if is_sampled else set()
        expansions = recipe.expand(Narrowing(lists=self._lists), setup.warnings)
        self._keys = param_keys(choice for expansion in expansions for choice in expansion.choices)
        self._draw_keys: dict[DrawKey, str] = {}
        self.distributions: dict[str, Distribution] = {}
        self._find_distributions(expansions)
        if self.distributions and not is_sampled:
            key, first = next(iter(self.distributions.items()))
            hint = 'Add _sampler: {_name: "tpe", config: {trials: 40}} beside root.'
            raise error(f"the distribution for {quote(key)} needs a _sampler.", first.place, hint)
        kept = exclude(expansions, setup.kinds, {} if self.distributions else setup.has_matched)
        self.example = expansions[0].node
        self.runs = self._runs(kept or (expansions if self.distributions else []))

    def trial(self, values: Mapping[str, float], like: PlannedRun) -> list[PlannedRun]:
        """The runs with the distributions at these values, at least in the group of `like`."""
        drawn = {draw: values[key] for draw, key in self._draw_keys.items() if key in values}
        rows = dict(_cells(like, like.group))
        expansions = self.recipe.expand(Narrowing(drawn, self._lists, rows), [])
        return self._runs(exclude(expansions, self._setup.kinds, {}))

    @functools.cached_property
    def untuned(self) -> list[PlannedRun]:
        """The runs that the config gives without its tuned axes."""
        kept = {axis for run in self.runs for axis, _ in _cells(run, run.roles)}
        return self._runs(self.recipe.expand(Narrowing(kept=kept), []))

    def _lists_to_draw(self) -> set[DrawKey]:
        """The tuned lists of plain values, if they have too many combinations to expand."""
        setup, expansions = self._setup, self.recipe.expand(Narrowing(lists=None), [])
        choices = [choice for expansion in expansions for choice in expansion.choices]
        drawn = ((c.draw, c.column.distribution) for c in choices)
        sizes = {draw: len(each.options) for draw, each in drawn if draw and each and each.options}
        if math.prod(sizes.values()) > _MOST_TO_MULTIPLY:
            written = param_keys(choices)
            for run in link_all(expansions, setup.kinds, setup.saved):
                keys = {written[c.owner, c.column.key]: c.draw for c in run.choices}
                not_tuned = {
                    keys.get(key) for key in setup.roles.of(run, [*keys], setup.kinds).roles
                }
                sizes = {draw: count for draw, count in sizes.items() if draw not in not_tuned}
        return set(sizes) if math.prod(sizes.values()) > _MOST_TO_MULTIPLY else set()

    def _find_distributions(self, expansions: Sequence[Expansion]) -> None:
        sampled = {
            choice.draw: (choice, choice.column.distribution)
            for expansion in expansions
            for choice in expansion.choices
            if choice.draw and choice.column.distribution
        }
        for draw in sorted(sampled, key=lambda draw: sampled[draw][0].column.order):
            choice, distribution = sampled[draw]
            key = self._keys[choice.owner, choice.column.key]
            if key in self.distributions:  # two candidates of one block each sample this key
                key = f"{key}#{len(self.distributions) + 1}"
            self._draw_keys[draw] = key
            self.distributions[key] = distribution

    def _runs(self, expansions: Sequence[Expansion]) -> list[PlannedRun]:
        linked = link_all(expansions, self._setup.kinds, self._setup.saved)
        names = self.namer.names(linked)
        return [self._planned(*name, run) for name, run in zip(names, linked, strict=True)]

    def _planned(self, name: str, full_name: str, run: Linked) -> PlannedRun:
        setup = self._setup
        params, paths, keys = {}, {}, []
        for choice in run.choices:
            written = self._keys.get((choice.owner, choice.column.key), choice.column.key)
            key = self._draw_keys[choice.draw] if choice.draw else written
            params[key], paths[key] = choice.shown, dotted(choice.path)
            keys.append(key)
        roles, pooled, fixed = setup.roles.of(run, keys, setup.kinds)
        for key, (path, entry) in fixed.items():
            params[key], paths[key] = setup.roles.fixed_value(run, path, entry), dotted(path)
        variables = run.links.variables
        if setup.saved:
            variables |= setup.saved.variables
        root = self._in_stage(run, self._stage) if self._stage else run.document["root"]
        return PlannedRun(
            name,
            root,
            params,
            paths,
            variables,
            run,
            roles,
            pooled,
            self._stage,
            self.recipe.winner,
            full_name=full_name,
        )

    def _in_stage(self, run: Linked, stage: str) -> dict[str, Any]:
        root = run.document["root"]
        folder = os.path.join(save_dir_of(root), stage)
        config = root.get("config", {})
        if not isinstance(written := config.get("save_dir", folder), str) or not written:
            raise error("save_dir must be a folder's path.", run.place(_SAVE_DIR))
        if not any(within(_SAVE_DIR, p) for link in run.links.copies for p in link[:2]):
            return dict(root, config=config | {"save_dir": folder})
        return dict(with_value(run.document, run.links.reach_of(_SAVE_DIR), folder)["root"])


def _cells(run: PlannedRun, keys: Container[str]) -> list[tuple[DrawKey, int]]:
    """The axis and the row from which a run has each of these params."""
    choices = zip(run.params, run.linked.choices, strict=False)
    return [choice.cell for key, choice in choices if key in keys and choice.cell]
