"""`load_plan`: a config, with the command line's changes, becomes an ordered list of runs."""

from __future__ import annotations

import contextlib
import copy
import gc
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.config.axes import Axes, Axis
from dlk.config.edits import overlaps
from dlk.config.exclude import idle_rules
from dlk.config.expand import Code
from dlk.config.expressions import Distribution
from dlk.config.faults import Faults, check_runs, error, quote
from dlk.config.grid import Grid, Recipe, Setup
from dlk.config.node import Node, canonical, from_python
from dlk.config.overlays import CommandLine, Overlay, Stage, pick, read_stages, read_variants
from dlk.config.paths import MODULE_KINDS, VARIANT
from dlk.config.read import Misread, Presets, read_file
from dlk.config.requirement import read_requirement
from dlk.config.roles import Roles
from dlk.config.runs import PlannedRun, save_dir_of
from dlk.config.saved import read_saved
from dlk.config.sections import (
    EXPANDED_KEYS,
    Plugin,
    check_top_level,
    override_top_level,
    read_focus,
    read_plugins,
    read_race_margin,
    read_section,
)
from dlk.config.succession import possible_winners, stand_ins
from dlk.credentials import remember
from dlk.errors import ConfigError, Diagnostic, Place

PluginKinds = Callable[[list[Plugin]], Collection[str]]


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A plan makes few cycles, and searching its many objects for them is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@collector_paused()
def load_plan(
    config: str | Path | Mapping[str, Any],
    *,
    overrides: Sequence[str] = (),
    searches: Sequence[str] = (),
    presets: Sequence[Path] = (),
    plugin_kinds: PluginKinds | None = None,
) -> Plan:
    """Expand a config file or dict, or raise a ConfigError that holds every fault found.

    `plugin_kinds` imports the `_plugins` entries and returns the kinds of block that they add.
    Without it the plan is only to be shown: nothing is imported, and plugins may add any kind.
    """
    warnings: list[Diagnostic] = []
    source = None if isinstance(config, Mapping) else Path(config)
    place = Place(str(source or "config dict"))
    try:
        document = read_file(source, warnings) if source else from_python(config, place)
        remember(document.plain)
        for folder in presets:
            if not os.path.isdir(folder):
                raise error("there is no such folder of presets.", Place(str(folder)))
        beside = [source.parent / "presets"] if source else []
        library = Presets([*presets, *beside], warnings)
        plan = Plan(document, source, overrides, searches, library, plugin_kinds, warnings)
        if plugin_kinds and (misread := [each for each in warnings if isinstance(each, Misread)]):
            warnings.clear()
            raise ConfigError(*misread)
        return plan
    except RecursionError:
        raise error("this config and its presets are nested too deeply.", place) from None
    except ConfigError as problem:
        # A warning, such as for a comment that became part of a value, often names the cause.
        raise type(problem)(*problem.faults, *map(Diagnostic.as_warning, warnings)) from None


class Plan:
    """The runs of one stage of a config, and the settings beside them.

    `load_plan` makes that of the first stage, which for most configs is the only one.
    """

    def __init__(
        self,
        document: Node,
        source: Path | None,
        overrides: Sequence[str],
        searches: Sequence[str],
        presets: Presets,
        plugin_kinds: PluginKinds | None,
        warnings: list[Diagnostic],
    ) -> None:
        self.source = source
        faults = Faults()
        check_top_level(document, faults)
        self._typed = CommandLine(document, overrides, searches, faults)
        document = self._typed.document
        self._read_top_level(document, faults)
        self._setup = Setup(
            Node({k: v for k, v in document.value.items() if k in EXPANDED_KEYS}, document.place),
            presets,
            MODULE_KINDS.union(plugin_kinds(self.plugins) if plugin_kinds else ()),
            Code(has_plugins=bool(self.plugins), is_checked=plugin_kinds is not None),
            self._saved,
            self._roles,
            source.stem if source else "run",
            warnings,
        )
        self._group: str | None = None
        self._first = self._first_recipes(faults)
        self._fill(list(self._first.values()), faults)
        self._check_not_empty()
        self.previews: dict[str, Plan] = {}
        """The later stages, with the word "best" for each value that a winner will give."""
        self.probes: dict[str, list[PlannedRun]] = {}
        """Runs that the later stages would have after other winners, to be checked too."""
        self.warnings: list[Diagnostic] = []
        self._look_ahead()
        warnings += idle_rules(self._setup.has_matched)
        warnings += self._roles.idle(is_whole=self._typed.picks is None)
        self.warnings += dict.fromkeys([*warnings, *self._roles.warnings])

    @property
    def is_lone(self) -> bool:
        """Whether the plan's stage is a single run, even once all its groups have gone on."""
        whole = self.previews.get(self.stage.name, self) if self.stage else self
        return len(whole.runs) == 1 and whole.sampler is None

    @property
    def examples(self) -> list[PlannedRun]:
        """The plan's runs, and all that stand in for those of later stages."""
        later = [*(plan.runs for plan in self.previews.values()), *self.probes.values()]
        return [run for runs in (self.runs, *later) for run in runs]

    def trial(self, values: Mapping[str, float | int]) -> list[PlannedRun]:
        """One group's listed grid with each distribution at its value; none if it is excluded."""
        grid = self._grids[0]
        return self._in_group(grid.trial(values, self.runs[0])) if grid.distributions else self.runs

    def untuned(self) -> list[PlannedRun]:
        """One group's runs with the config's own values in place of the tuned ones."""
        return self._in_group(self._grids[0].untuned)

    def _in_group(self, runs: Iterable[PlannedRun]) -> list[PlannedRun]:
        return [run for run in runs if self._group in (None, canonical(run.group))]

    def by_group(self) -> list[Plan]:
        """A plan for each combination of compared values, with its own distributions."""
        plans: dict[str, Plan] = {}
        for grid in self._grids:
            for run in grid.runs:
                key = canonical(run.group)
                if key not in plans:
                    plan = plans[key] = copy.copy(self)
                    plan._grids, plan._group, plan.runs, plan.distributions = [grid], key, [], {}
                plans[key].runs.append(run)
                drawn = grid.distributions.items()
                plans[key].distributions |= {k: each for k, each in drawn if k in run.params}
        return list(plans.values())

    def after(self, stage: Stage, winners: Sequence[Sequence[PlannedRun]]) -> Plan:
        """The plan of a stage that goes on from this one, given each winner's replicates."""
        plan, faults = copy.copy(self), Faults()
        plan.stage, plan._group = stage, None
        plan._read_sections(self._document, stage.sections, faults)
        plan._fill(self._next_recipes(stage, winners, faults), faults)
        settings = {canonical([run.group, run.tuned]) for run in plan.runs if plan.sampler}
        if not plan.distributions and len(settings) <= len({canonical(r.group) for r in plan.runs}):
            plan.sampler = None  # it would have nothing to choose from
        return plan

    def dump(self, run: PlannedRun, **saved: Any) -> dict[str, Any]:
        """The content of a run's config.json, which `load_plan` turns back into that run."""
        content: dict[str, Any] = {"root": run.root, "_focus": self.focus}
        if self.plugins:
            content["_plugins"] = [plugin.target for plugin in self.plugins]
        if self.requirement:
            content["_require"] = self.requirement.text
        content["_run"] = run.saved() | saved
        return content

    def _read_top_level(self, document: Node, faults: Faults) -> None:
        self._saved, self._roles = None, Roles(Node({}, document.place), None)
        self.plugins: list[Plugin] = []
        self._variants: list[Overlay] = []
        self.stages: list[Stage] = []
        with faults.gather():
            self.launcher = read_section(document, "_launcher")
        with faults.gather():
            self._saved = read_saved(document)
        with faults.gather():
            self._roles = Roles(document, self._saved)
        with faults.gather():
            self._variants = read_variants(document)
        with faults.gather():
            self.stages = read_stages(document)
        with faults.gather():
            self.plugins = read_plugins(document, self.source.parent if self.source else Path())
        self.saved: dict[str, Any] = self._saved.node.plain if self._saved else {}
        self.stage = self.stages[0] if self.stages else None
        first = self.stage.sections if self.stage else []
        self._read_sections(document, [*first, *self._typed.sections], faults)

    def _read_sections(
        self, document: Node, changes: Sequence[tuple[str, Node]], faults: Faults
    ) -> None:
        """Read the sections that a stage may change, and passes on to those that follow it."""
        for key, value in changes:
            with faults.gather():
                document = override_top_level(document, key, value)
        self._document = document
        self.sampler = self.pruner = self.race_margin = self.requirement = None
        self._focus = Node({}, document.place)
        with faults.gather():
            self.sampler = read_section(document, "_sampler")
        with faults.gather():
            self.pruner = read_section(document, "_pruner")
        with faults.gather():
            self.race_margin = read_race_margin(document)
        with faults.gather():
            self.requirement = read_requirement(document)
        with faults.gather():
            self._focus = read_focus(document)
        self.focus: dict[str, str] = self._focus.plain

    def _first_recipes(self, faults: Faults) -> dict[str | None, Recipe]:
        """A variant wins over the first stage, and the command line over both."""
        setup = self._setup
        recipes: dict[str | None, Recipe] = {}
        variants = self._variants
        with faults.gather():
            variants = pick(variants, self.stage.picks if self.stage else None)
            variants = pick(variants, self._typed.picks)
        chosen: Sequence[Overlay | None] = [*variants] or [None]
        for variant in chosen:
            axes = Axes()
            overlays = [overlay for overlay in (self.stage, variant) if overlay]
            layers = [overlay.edits(axes, faults) for overlay in overlays]
            layers.append(self._typed.edits(axes, faults))
            if variant:
                self._warn_if_replaced(layers[-2], variant, layers[-1], "the command line")
            labels = [variant.label] if variant else setup.saved.labels if setup.saved else []
            recipes[variant.name if variant else None] = Recipe(
                setup, axes, layers, overlays, labels
            )
            axes.read_all(setup.body, (), setup.presets)
        return recipes

    def _next_recipes(
        self, stage: Stage, winners: Iterable[Sequence[PlannedRun]], faults: Faults
    ) -> list[Recipe]:
        """A later stage wins over all that it takes from the earlier ones."""
        wanted = {variant.name for variant in pick(self._variants, stage.picks)}
        recipes = []
        for winner in winners:
            name = winner[0].params[VARIANT] if self._variants else None
            if name is None or name in wanted:
                first = self._first[name]
                edits = stage.edits(first.axes, faults)
                self._warn_if_replaced(first.layers[-1], "the command line", edits, stage)
                if name:
                    self._warn_if_replaced(first.layers[-2], first.overlays[-1], edits, stage)
                labels = [c for c in winner[0].linked.choices if c.column.source == "label"]
                recipes.append(Recipe(self._setup, first.axes, [edits], [stage], labels, winner))
        return recipes

    def _warn_if_replaced(
        self, earlier: Iterable[Axis], loser: object, later: Sequence[Axis], winner: object
    ) -> None:
        """A variant's axes are there to be replaced, but its fixed values are what it is."""
        for old in earlier:
            is_meant = old[0].is_plain_override or not old[0].is_written
            if is_meant and (new := next((edit for edit in later if overlaps(old, edit)), None)):
                message = f"{winner} replaces the {quote(old[0].key)} of {loser}."
                place = (new if new[0].is_written else old)[0].place
                self._setup.warnings.append(Diagnostic(message, place))

    def _fill(self, recipes: Sequence[Recipe], faults: Faults) -> None:
        self._grids: list[Grid] = []
        self.runs: list[PlannedRun] = []
        self.distributions: dict[str, Distribution] = {}
        for recipe in recipes:
            with faults.gather():
                grid = Grid(recipe, self._focus, self.stage, self.sampler is not None)
                self._grids.append(grid)
                self.runs += grid.runs
                self.distributions |= grid.distributions
                check_runs(len(self.runs), self._setup.body.place)
        faults.raise_any()
        if len(self._grids) > 1:
            names, linked = [run.name for run in self.runs], [run.linked for run in self.runs]
            self._grids[0].namer.check_distinct(names, linked)

    def _check_not_empty(self) -> None:
        if self._grids and not self.runs:
            place = next(self._grids[0].example.shape.entries("_exclude"))[1].place
            raise error(
                f"_exclude drops every run{f' of {self.stage}' if self.stage else ''}.", place
            )

    def _look_ahead(self) -> None:
        """Plan the later stages before their winners are known, to find their mistakes now."""
        if not self.stage:
            return
        plans, faults = {self.stage.name: self}, Faults()
        ahead: dict[str, tuple[list[list[PlannedRun]], list[PlannedRun]]] = {}
        for stage in self.stages[1:]:
            if stage.follows not in plans:
                continue
            before = plans[stage.follows]
            if stage.follows not in ahead:
                others = [run for grid in before._grids for run in possible_winners(grid.runs)]
                ahead[stage.follows] = stand_ins(before.runs), others
            first, others = ahead[stage.follows]
            with faults.gather():
                plans[stage.name] = self.previews[stage.name] = before.after(stage, first)
                plans[stage.name]._check_not_empty()
                if stage.picks and self._typed.picks is None:
                    self._check_picks(stage, before)
                others = others + self.probes.get(stage.follows, [])
                others = list({run.linked.digest: run for run in others}.values())
                self.probes[stage.name] = self._probe(stage, others, faults)
        faults.raise_any()
        folder = os.path.dirname(save_dir_of(self.runs[0].root))
        for name, plan in plans.items():
            own = os.path.join(folder, name)
            if stray := next((run for run in plan.runs if save_dir_of(run.root) != own), None):
                hint = "Each stage gets a folder of its own in it."
                place = stray.place(("config", "save_dir"))
                raise error("with _stages, all runs share one save_dir.", place, hint)

    def _check_picks(self, stage: Stage, before: Plan) -> None:
        there = {run.params[VARIANT] for run in before.runs}
        for variant in pick(self._variants, stage.picks):
            if variant.name not in there:
                assert stage.picks
                message = f"{stage} goes on from {before.stage}, which has no runs of {variant}."
                raise error(message, stage.picks.place, "Name another stage in _from.")

    def _probe(self, stage: Stage, winners: list[PlannedRun], faults: Faults) -> list[PlannedRun]:
        runs = []
        for recipe in self._next_recipes(stage, ([run] for run in winners), faults):
            edits = [tuple(c.taking(c.candidates[:1]) for c in edit) for edit in recipe.layers[0]]
            recipe.layers = [edits]
            runs += Grid(recipe, Node({}, stage.node.place), stage, is_sampled=True).runs
        return runs
