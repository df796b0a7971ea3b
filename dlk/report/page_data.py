"""What the report's scripts read of one stage. A cell is its text, then its number if any."""

from __future__ import annotations

import json
import math
import statistics
from typing import Any

from dlk.report import wording
from dlk.report.columns import ValueColumn
from dlk.report.leaderboard import Leaderboard, Setting
from dlk.runs.grouping import Comparison
from dlk.runs.store import StoredRun, is_number


def page_data(board: Leaderboard) -> dict[str, Any]:
    rankings: list[dict[str, str]] = []
    settings: list[dict[str, Any]] = []
    for group in board.groups:
        places = {each: len(rankings) + index for index, each in enumerate(group.comparisons)}
        rankings += (_ranking(group, comparison) for comparison in group.comparisons)
        settings += (
            _setting(group, setting, board.metrics) | {"ranking": places[setting.comparison]}
            for setting in group.settings
        )
    indices = {setting: index for index, setting in enumerate(board.settings)}
    winners = {group.best_run for group in board.groups}
    # What is searched but is no value of a run: its variant, and where its data lies.
    apart = {
        column.path: column.label
        for column in board.columns
        if column.searched
        and not any(f"{path}.".startswith(f"{column.path}.") for path in board.grouping.varying)
    }
    runs = [
        _run(board, run, apart) | {"setting": indices[setting], "wins": run in winners}
        for run, setting in board.runs
    ]
    sampled = any(run.record.trial is not None for run, _ in board.runs)
    return {
        "name": board.stage,
        "rankings": rankings,
        "rankedApart": len(rankings) > len(board.groups),
        "scoreNote": wording.score_note(board),
        "columns": [column.label for column in board.setting_columns],
        "scales": [_scale(board, column, sampled) for column in board.setting_columns],
        "runColumns": [column.label for column in board.columns],
        "sampled": sampled,
        "metrics": board.metrics,
        "paths": [*apart, *board.grouping.varying],
        "settings": settings,
        "runs": runs,
    }


def exact(value: Any) -> str:
    if type(value) is float and float(short := wording.value_text(value)) == value:
        return short
    return json.dumps(value, ensure_ascii=False)


def _ranking(group: Leaderboard, comparison: Comparison) -> dict[str, str]:
    words = [wording.group_text(group.group)] if group.compared else []
    if group.comparisons[1:] or not words:
        words.append(wording.comparison_text(comparison))
    better = "higher" if comparison.loss(1) < comparison.loss(0) else "lower"
    return {"label": ": ".join(words), "monitor": comparison.monitor, "better": better}


def _setting(group: Leaderboard, setting: Setting, metrics: list[str]) -> dict[str, Any]:
    label = wording.setting_text(group, setting)
    if group.compared:
        label = wording.group_text(group.group) + (f", {label}" if group.tuned_columns else "")
    return {
        "label": label,
        "first": setting.first.name,
        "rank": setting.rank,
        "state": setting.state,
        "states": wording.states_text(setting.runs),
        "doubtful": setting.state == "done" and bool(setting.missing or setting.is_stale),
        "n": setting.n,
        "wins": setting is group.best,
        "rival": setting in group.leads and group.leads[setting].is_very_close,
        "cells": _cells(setting.cells, group.setting_columns),
        "metrics": [
            _cell(wording.stat_text(stat), stat and stat.mean)
            for stat in map(setting.stat, metrics)
        ],
    }


def _run(board: Leaderboard, run: StoredRun, apart: dict[str, str]) -> dict[str, Any]:
    values = {path: run.cells[label] for path, label in apart.items() if label in run.cells}
    values |= run.record.values
    paths = [*apart, *board.grouping.varying]
    return {
        "name": run.name,
        "state": run.state,
        "states": wording.states_text([run]),
        "cells": _cells(run.cells, board.columns),
        "metrics": [_cell(wording.number_text(x), x) for x in map(run.metrics.get, board.metrics)],
        "values": [exact(values[p]) if p in values else None for p in paths],
        "facts": _facts(run),
    }


def _cells(values: dict[str, Any], columns: list[ValueColumn]) -> list[list[Any]]:
    labels = (column.label for column in columns)
    return [
        _cell(wording.value_text(values[k]), values[k]) if k in values else ["-"] for k in labels
    ]


def _cell(text: str, value: Any) -> list[Any]:
    return [text, value] if is_number(value) else [text]


def _scale(board: Leaderboard, column: ValueColumn, sampled: bool) -> str | None:
    """A column's axis: "log" or "linear" for a range of numbers, and None for a few values."""
    for group in board.groups:
        kind, *_ = group.plan.ranges.get(column.label, ["list"])
        if kind in ("uniform", "loguniform"):
            return "log" if kind == "loguniform" else "linear"
    numbers = {x for setting in board.settings if is_number(x := setting.cells.get(column.label))}
    if len(numbers) <= (5 if sampled else 12):
        return None
    low, middle, high = min(numbers), statistics.median(numbers), max(numbers)
    if low <= 0 or high <= 20 * low:
        return "linear"
    # Whichever scale puts the median nearer to the middle of the axis.
    on_log = math.log(middle / low) / math.log(high / low)
    return "log" if abs(on_log - 0.5) < abs((middle - low) / (high - low) - 0.5) else "linear"


def _facts(run: StoredRun) -> dict[str, str]:
    """What can set two runs apart besides their configs."""
    record = run.record
    versions = record.versions if isinstance(record.versions, dict) else {}
    facts = {
        **{f"{name} hash": str(digest)[:12] for name, digest in record.hashes.items()},
        "started from": record.started_from,
        "git commit": record.git_commit and str(record.git_commit)[:12],
        "threads": record.threads,
        "fused": record.fused and "yes",
        **versions,
    }
    return {name: str(value) for name, value in facts.items() if value}
