"""What the checks say of a protocol as a whole: its variants, and its folds across stages."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dlk.config import VARIANT, PlannedRun
from dlk.config.roles import split_settings
from dlk.errors import Diagnostic, Place
from dlk.report.columns import short_path
from dlk.report.ranking import LOSS_BLOCK, loss_shapers
from dlk.runs.grouping import group_key
from dlk.runs.spec import RunSpec

Root = Mapping[str, Any]


def leaks(run: PlannedRun, sources: Sequence[Root]) -> Iterator[Diagnostic]:
    """Its starting weights come from one of `sources`: that with its own folds, if one has them."""
    if sources and all(_has_seen(source, run.root) for source in sources):
        yield Diagnostic(
            "the starting weights were trained on rows that these runs validate on, as their folds"
            " differ. Validation scores will be too good.",
            run.place(("task", "datamodule", "config", "fold" if _folds(run.root)[1] else "folds")),
            "Keep the folds as they were, or train from scratch: in a stage, with _weights: false.",
        )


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


def _has_seen(source: Root, root: Root) -> bool:
    theirs, ours = _folds(source), _folds(root)
    if theirs == ours or _data_path(source) != _data_path(root):
        return False
    # In time, a later fold validates on rows that no earlier one has seen.
    is_later = theirs[0] == ours[0] and theirs[1] < ours[1]
    return not (is_later and split_settings(root).get("order_by"))


def _folds(root: Root) -> tuple[Any, Any]:
    settings = split_settings(root)
    return settings.get("folds"), settings.get("fold", 0)


def _data_path(root: Root) -> Any:
    return root.get("config", {}).get("data_path")
