"""`load_plan`: a config, with the command line's changes, becomes an ordered list of runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.config.axes import Axes, Axis, DrawKey, Variant
from dlk.config.count import RunCounter
from dlk.config.edits import apply_edits, last_wins
from dlk.config.exclude import exclude
from dlk.config.expand import Expander
from dlk.config.expressions import Distribution
from dlk.config.faults import Faults, error, quote
from dlk.config.labels import param_keys
from dlk.config.naming import Namer
from dlk.config.node import Node, from_python
from dlk.config.overrides import read_override, read_search
from dlk.config.paths import MODULE_KINDS, dotted
from dlk.config.presets import Presets
from dlk.config.read import read_file
from dlk.config.runs import Linked, PlannedRun, link_all
from dlk.config.saved import dump_links, read_saved
from dlk.config.sections import (
    EXPANDED_KEYS,
    Plugin,
    check_top_level,
    is_top_level,
    override_top_level,
    read_focus,
    read_plugins,
    read_section,
)
from dlk.errors import ConfigError, Fault, Place

PluginKinds = Callable[[list[Plugin]], Collection[str]]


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
    Without it nothing is imported, and a config that has plugins may use any kind.
    """
    warnings: list[Fault] = []
    source = None if isinstance(config, Mapping) else Path(config)
    place = Place(str(source or "config dict"))
    try:
        document = read_file(source, warnings) if source else from_python(config, place)
        for folder in presets:
            if not os.path.isdir(folder):
                raise error("there is no such folder of presets.", Place(str(folder)))
        beside = [source.parent / "presets"] if source else []
        library = Presets([*presets, *beside], warnings)
        return Plan(document, source, overrides, searches, library, plugin_kinds, warnings)
    except RecursionError:
        raise error("this config and its presets are nested too deeply.", place) from None
    except ConfigError as problem:
        # A warning, such as for a comment that became part of a value, often names the cause.
        notes = [note._replace(message=f"warning: {note.message}") for note in warnings]
        raise type(problem)(*problem.faults, *notes) from None


class Plan:
    """The runs of a config, and the settings beside them. `load_plan` makes one."""

    def __init__(
        self,
        document: Node,
        source: Path | None,
        overrides: Sequence[str],
        searches: Sequence[str],
        presets: Presets,
        plugin_kinds: PluginKinds | None,
        warnings: list[Fault],
    ) -> None:
        self.source = source
        self._presets = presets
        self._axes = Axes()
        self._edits: list[Axis] = []
        self._draw_keys: dict[DrawKey, str] = {}
        self.distributions: dict[str, Distribution] = {}

        faults = Faults()
        check_top_level(document, faults)
        document = self._read_command_line(document, overrides, searches, faults)
        self._read_top_level(document, faults)
        self.plugins: list[Plugin] = []
        with faults.gather():
            self.plugins = read_plugins(document, source.parent if source else Path())
        self._kinds = MODULE_KINDS.union(plugin_kinds(self.plugins) if plugin_kinds else ())
        self._any_kind = plugin_kinds is None and bool(self.plugins)
        body = {key: node for key, node in document.value.items() if key in EXPANDED_KEYS}
        self._body = Node(body, document.place)
        RunCounter(self._axes, presets).check(self._body, self._edits)
        with faults.gather():
            variants = self._variants({}, warnings)
        faults.raise_any()

        self._keys = param_keys(choice for variant in variants for choice in variant.choices)
        self._find_distributions(variants)
        kept = exclude(variants, self._kinds, [] if self.distributions else warnings)
        if not kept and not self.distributions:
            place = next(variants[0].node.shape.entries("_exclude"))[1].place
            raise error("_exclude drops every run.", place)
        self.runs = self._runs(kept or variants)
        self.warnings = list(dict.fromkeys(warnings))

    def trial(self, values: Mapping[str, float | int]) -> list[PlannedRun]:
        """The runs of the listed grid with each distribution at its value; none if excluded."""
        drawn = {draw: values[key] for draw, key in self._draw_keys.items()}
        return self._runs(exclude(self._variants(drawn, []), self._kinds, []))

    def dump(self, run: PlannedRun, **saved: Any) -> dict[str, Any]:
        """The content of a run's config.json, which `load_plan` turns back into that run."""
        content: dict[str, Any] = {"root": run.root, "_focus": self.focus}
        if self.plugins:
            content["_plugins"] = [plugin.target for plugin in self.plugins]
        content["_run"] = {
            "name": run.name,
            "params": run.params,
            "paths": run.paths,
            "variables": sorted(run.variables),
            "links": dump_links(run.linked.links),
            **saved,
        }
        return content

    def _read_command_line(
        self, document: Node, overrides: Sequence[str], searches: Sequence[str], faults: Faults
    ) -> Node:
        edits = []
        for text in overrides:
            with faults.gather():
                if is_top_level(text):
                    document = override_top_level(document, text)
                else:
                    edits.append(read_override(text, self._axes))
        for text in searches:
            with faults.gather():
                edits.append(read_search(text, self._axes))
        with faults.gather():
            self._edits = last_wins(edits)
        return document

    def _read_top_level(self, document: Node, faults: Faults) -> None:
        self._saved = None
        with faults.gather():
            self.sampler = read_section(document, "_sampler")
        with faults.gather():
            self.pruner = read_section(document, "_pruner")
        with faults.gather():
            self.launcher = read_section(document, "_launcher")
        with faults.gather():
            self._focus = read_focus(document)
            self.focus: dict[str, str] = self._focus.plain
        with faults.gather():
            self._saved = read_saved(document)
        self.saved: dict[str, Any] = self._saved.node.plain if self._saved else {}

    def _variants(self, drawn: Mapping[DrawKey, float], warnings: list[Fault]) -> list[Variant]:
        expander = Expander(
            self._axes, self._presets, self._kinds, self._any_kind, self._edits, drawn
        )
        variants = expander.block(self._body, ())
        if self._saved:
            variants = [self._saved.restore(v, self._kinds, warnings) for v in variants]
        return apply_edits(expander, variants)

    def _find_distributions(self, variants: Sequence[Variant]) -> None:
        sampled = {
            choice.draw: (choice, choice.column.distribution)
            for variant in variants
            for choice in variant.choices
            if choice.draw and choice.column.distribution
        }
        for draw in sorted(sampled, key=lambda draw: sampled[draw][0].column.order):
            choice, distribution = sampled[draw]
            key = self._keys[choice.owner, choice.column.key]
            if key in self.distributions:  # two candidates of one block each sample this key
                key = f"{key}#{len(self.distributions) + 1}"
            self._draw_keys[draw] = key
            self.distributions[key] = distribution
        if self.distributions and self.sampler is None:
            key, first = next(iter(self.distributions.items()))
            hint = 'Add _sampler: {_name: "tpe", config: {trials: 40}} beside root.'
            raise error(f"the distribution for {quote(key)} needs a _sampler.", first.place, hint)

    def _runs(self, variants: Sequence[Variant]) -> list[PlannedRun]:
        linked = link_all(variants, self._kinds, self._saved)
        fallback = self.source.stem if self.source else "run"
        names = Namer(self._focus, self._kinds, self._saved, fallback).names(linked)
        return [self._planned(name, run) for name, run in zip(names, linked, strict=True)]

    def _planned(self, name: str, run: Linked) -> PlannedRun:
        params, paths = {}, {}
        for choice in run.choices:
            written = self._keys[choice.owner, choice.column.key]
            key = self._draw_keys[choice.draw] if choice.draw else written
            params[key], paths[key] = choice.shown, dotted(choice.path)
        variables = run.links.variables
        if self._saved:
            variables |= self._saved.variables
        return PlannedRun(name, run.document["root"], params, paths, variables, run)
