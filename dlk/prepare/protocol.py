"""What the checks say of a protocol as a whole: its variants, and its folds across stages."""

from __future__ import annotations

import itertools
import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dlk.config import INCIDENTAL_KEYS, VARIANT, Plan, PlannedRun, Stage
from dlk.config.roles import split_settings
from dlk.config.runs import leaves
from dlk.errors import Diagnostic, Place
from dlk.registry import catalog
from dlk.report.columns import short_path
from dlk.report.ranking import LOSS_BLOCK, loss_shapers
from dlk.runs.grouping import DATA, SEED, group_key, touches
from dlk.runs.record import REPEATS, Record
from dlk.runs.spec import RunSpec

Root = Mapping[str, Any]

_SPLIT = {"fold": 0, "folds": None, "split_column": None, "split_by": None, "order_by": None}
"""The parameters of the built-in datamodules that choose the validation rows, with defaults."""


def leaks(run: PlannedRun, sources: Sequence[Root]) -> Iterator[Diagnostic]:
    """A fault if the run would start from weights that were trained on its validation rows.

    They come from the one of `sources` that has the run's own split, or else from any.
    """
    ours = _split(run.root)
    related = [_split(each) for each in sources if _data_path(each) == _data_path(run.root)]
    if ours not in related and (seen := [each for each in related if _has_seen(each, ours)]):
        key = next(key for key in _SPLIT if seen[0][key] != ours[key])
        yield Diagnostic(
            "the starting weights were trained on rows that these runs validate on, as their folds"
            f" or splits differ: {key} was {json.dumps(seen[0][key])}.",
            run.place(("task", "datamodule", "config", key)),
            "Keep the split as it was, or train from scratch: in a stage, with _weights: false.",
        )


def with_stored_split(root: dict[str, Any], stored: Callable[[], Iterable[Record]]) -> Any:
    """The root of a run that keeps the split of these stored runs, unless it states `repeats`."""
    task = root.get("task", {})
    block = task.get("datamodule", {"_name": "basic"} if "imodel" in task else {})
    if not catalog.is_builtin("datamodule", name := block.get("_name")):
        return root
    alike = (each.values for each in stored() if each.values.get("task.datamodule._name") == name)
    if {values.get(REPEATS) for values in alike} != {"allow"}:
        return root
    block = block | {"config": {"repeats": "allow"} | block.get("config", {})}
    return root | {"task": task | {"datamodule": block}}


def unstated_weights(plan: Plan, stage: Stage) -> list[Diagnostic]:
    """A fault if a stage only makes new replicates of a winner, and `_weights` is left open.

    From the winner's weights, such runs would pass for fresh ones that confirm it.
    """
    runs, probes = plan.previews[stage.name].runs, plan.probes[stage.name]
    if stage.states_weights or not all(map(_is_replicate, [*runs, *probes])):
        return []
    adds_runs = any(all(_changed_paths(old.root, run.root) for old in run.follows) for run in runs)
    if not (adds_runs or stage.only_reseeds):
        return []
    message = f"{stage} only changes seeds or folds, and does not say where its weights come from."
    hint = "To confirm the winner on fresh runs, add _weights: false; to train on, _weights: true."
    return [Diagnostic(message, stage.node.place, hint)]


def _is_replicate(run: PlannedRun) -> bool:
    """Whether a run differs from the winner that it follows in pooled values alone."""
    changed = _changed_paths(run.follows[0].root, run.root)
    return DATA not in changed and all(touches(path, [SEED, *run.pooled]) for path in changed)


def _changed_paths(before: Root, after: Root) -> set[str]:
    old, new = dict(leaves(before, ())), dict(leaves(after, ()))
    changed = (path for path in old.keys() | new.keys() if old.get(path) != new.get(path))
    return {".".join(path) for path in changed if path[-1] not in INCIDENTAL_KEYS}


def idle_variants(runs: Sequence[PlannedRun], specs: Sequence[RunSpec]) -> Iterator[Diagnostic]:
    """A warning for each variant that trains another's runs, and so would seem to be no help."""
    trained: dict[tuple[str, Place], list[object]] = defaultdict(list)
    for run, spec in zip(runs, specs, strict=True):
        if variant := _variant(run):
            trained[variant].append((spec.values, spec.hashes))
    for ((first, _), theirs), ((second, place), ours) in itertools.combinations(trained.items(), 2):
        if theirs == ours:
            message = f'the variant "{second}" trains the same runs as "{first}".'
            yield Diagnostic(message, place, "Does it set a value to what that is already?")


def different_losses(specs: Sequence[RunSpec]) -> Iterator[Diagnostic]:
    """Refuse to choose by a loss between settings that each define it in their own way."""
    groups = defaultdict(list)
    for spec in specs:
        groups[spec.save_dir, spec.objective, group_key(spec)].append(spec)
    for (_, (monitor, _), _), ours in groups.items():
        if not (paths := loss_shapers(ours, monitor)):
            continue
        hint = "Set monitor to a metric that they share, such as an accuracy or an error."
        if monitor == "val_loss" and any(path.startswith(LOSS_BLOCK) for path in paths):
            hint += " Or list that axis in _compare."
        elif "monitor" not in ours[0].root.get("config", {}):
            hint += f' If {monitor} is computed alike in all, say so with monitor: "{monitor}".'
        else:
            continue
        message = (
            f"the settings differ in {', '.join(map(short_path, paths))}, which shapes their loss,"
            f" so they cannot be compared by {monitor}."
        )
        yield Diagnostic(message, ours[0].place(*paths[0].split(".")), hint)


def variants_at_fault(runs: Sequence[PlannedRun], faulty: Sequence[PlannedRun]) -> list[Diagnostic]:
    """Notes that name the faulty variants, where a shared line is wrong for only some."""
    found = dict.fromkeys(filter(None, map(_variant, faulty)))
    if len(found) == len(set(map(_variant, runs))):
        return []
    return [Diagnostic(f'That is in the variant "{name}".', place) for name, place in found]


def _variant(run: PlannedRun) -> tuple[str, Place] | None:
    labels = (choice for choice in run.linked.choices if choice.column.source == "label")
    return next(((c.shown, c.column.place) for c in labels if c.column.key == VARIANT), None)


def _has_seen(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> bool:
    """In time, a later fold validates on rows that no earlier one has trained on."""
    is_later = theirs["fold"] < ours["fold"] and {**theirs, "fold": ours["fold"]} == ours
    return not (is_later and ours["order_by"])


def _split(root: Root) -> dict[str, Any]:
    return {key: split_settings(root).get(key, usual) for key, usual in _SPLIT.items()}


def _data_path(root: Root) -> Any:
    written = root.get("config", {}).get("data_path")
    return os.path.realpath(os.path.expanduser(written)) if isinstance(written, str) else written
