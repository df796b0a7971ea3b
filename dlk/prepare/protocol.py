"""Warnings for a study that would train without a fault, and still mislead."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dlk.config import VARIANT, PlannedRun
from dlk.errors import Fault
from dlk.runs.spec import RunSpec

Root = Mapping[str, Any]


def leaks(run: PlannedRun, sources: Sequence[Root]) -> Iterator[Fault]:
    """Its starting weights come from one of `sources`: that with its own folds, if one has them."""
    if sources and all(_has_seen(source, run.root) for source in sources):
        yield Fault(
            "the starting weights were trained on rows that these runs validate on, as their folds"
            " differ. Validation scores will be too good.",
            run.place(("task", "datamodule", "config", "fold" if _folds(run.root)[1] else "folds")),
            "Keep the folds as they were, or train from scratch: in a stage, with _weights: false.",
        )


def idle_variants(runs: Sequence[PlannedRun], specs: Sequence[RunSpec]) -> Iterator[Fault]:
    """An ablation that sets a value to what it already is would show that the value is no help."""
    by_name: dict[str, list[tuple[PlannedRun, RunSpec]]] = defaultdict(list)
    for run, spec in zip(runs, specs, strict=True):
        if run.linked.choices and run.linked.choices[0].column.source == "label":
            by_name[run.group.get(VARIANT, "")].append((run, spec))
    for (first, theirs), (second, ours) in itertools.combinations(by_name.items(), 2):
        if len(theirs) == len(ours) and all(
            (a.values, a.hashes) == (b.values, b.hashes)
            for (_, a), (_, b) in zip(theirs, ours, strict=True)
        ):
            message = f'the variant "{second}" trains the same runs as "{first}".'
            place = ours[0][0].linked.choices[0].column.place
            yield Fault(message, place, "Does it set a value to what that is already?")


def _has_seen(source: Root, root: Root) -> bool:
    theirs, ours = _folds(source), _folds(root)
    if theirs == ours or _data_path(source) != _data_path(root):
        return False
    # In time, a later fold validates on rows that no earlier one has seen.
    is_later = theirs[0] == ours[0] and theirs[1] < ours[1]
    return not (is_later and _settings(root).get("order_by"))


def _folds(root: Root) -> tuple[Any, Any]:
    settings = _settings(root)
    return settings.get("folds"), settings.get("fold", 0)


def _settings(root: Root) -> Mapping[str, Any]:
    datamodule = root.get("task", {}).get("datamodule") or {}
    return datamodule.get("config", {}) if datamodule.get("_name") in ("basic", "text") else {}


def _data_path(root: Root) -> Any:
    return root.get("config", {}).get("data_path")
