"""What the report's scripts read of one stage. A cell is its text, then its number if any."""

from __future__ import annotations

import json
import statistics
from typing import Any

from dlk.report import verdict, wording
from dlk.report.columns import ValueColumn, short_names, spans_decades
from dlk.report.curves import PageCurves
from dlk.report.leaderboard import Leaderboard
from dlk.report.ranking import Setting
from dlk.runs.grouping import Comparison
from dlk.runs.store import StoredRun, is_number


def page_data(board: Leaderboard, curves: PageCurves) -> dict[str, Any]:
    rankings: list[dict[str, Any]] = []
    settings: list[dict[str, Any]] = []
    for group in board.groups:
        places = {each: len(rankings) + index for index, each in enumerate(group.comparisons)}
        rankings += (_ranking(group, comparison) for comparison in group.comparisons)
        settings += (
            _setting(board, group, setting) | {"ranking": places[setting.comparison]}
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
        _run(board, run, setting, apart)
        | {"setting": indices[setting], "wins": run in winners}
        | ({"curves": curves.of_runs[run]} if run in curves.of_runs else {})
        for run, setting in board.runs
    ]
    sampled = any(run.record.trial is not None for run, _ in board.runs)
    paths = [*apart, *board.grouping.varying]
    short = short_names(dict.fromkeys(paths))
    return {
        "name": board.stage,
        "rankings": rankings,
        "rankedApart": len(rankings) > len(board.groups),
        "scoreNote": wording.score_note(board),
        "short": board.short,
        "columns": [column.label for column in board.setting_columns],
        "scales": [_scale(board, column, sampled) for column in board.setting_columns],
        "runColumns": [column.label for column in board.columns],
        "sampled": sampled,
        "metrics": list(board.digits),
        "modes": list(map(board.mode, board.digits)),
        "paths": [short[path] for path in paths],
        "settings": settings,
        "runs": runs,
        "curves": curves.of_settings,
    }


def exact(value: Any) -> str:
    if type(value) is float and float(short := wording.value_text(value)) == value:
        return short
    return json.dumps(value, ensure_ascii=False)


def _ranking(group: Leaderboard, comparison: Comparison) -> dict[str, Any]:
    words = [wording.group_text(group.group, group.short)] if group.compared else []
    if group.comparisons[1:] or comparison.stale or not words:
        words.append(wording.comparison_text(group, comparison))
    return {
        "label": ": ".join(words),
        "group": {key: exact(value) for key, value in group.group.items()},
        "monitor": comparison.monitor,
        "better": "higher" if comparison.mode == "max" else "lower",
        "stale": comparison.stale,
    }


def _setting(board: Leaderboard, group: Leaderboard, setting: Setting) -> dict[str, Any]:
    stats = {name: setting.stat(name) for name in board.digits}
    return {
        "label": wording.full_text(group, setting),
        "first": setting.first.name,
        "rank": setting.rank,
        "state": setting.state,
        "states": wording.standing_text(group, setting),
        "why": verdict.why_out(group, setting),
        "whole": setting.state == "done" and not setting.missing,
        "infeasible": setting.is_infeasible,
        "n": setting.n,
        "wins": setting is group.best,
        "rival": setting in group.leads and group.leads[setting].is_close,
        "cells": _cells(setting.cells, group.setting_columns),
        "metrics": [
            _cell(group.digits.get(name, board.digits[name]).stat(stat), stat and stat.mean)
            for name, stat in stats.items()
        ],
    }


def _run(
    board: Leaderboard, run: StoredRun, setting: Setting, apart: dict[str, str]
) -> dict[str, Any]:
    values = {path: run.cells[label] for path, label in apart.items() if label in run.cells}
    values |= run.record.values
    paths = [*apart, *board.grouping.varying]
    return {
        "name": run.name,
        "state": run.state,
        "states": wording.standing_text(board, setting, run),
        "cells": _cells(run.cells, board.columns),
        "metrics": [
            _cell(wording.number_text(value := run.value(name), digits), value)
            for name, digits in board.digits.items()
        ],
        "values": [exact(values[p]) if p in values else None for p in paths],
        "facts": _facts(run),
        **({"error": str(run.record.error)} if run.record.error else {}),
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
    # Evenly spaced values, such as 1 to 30, span decades too.
    is_skewed = statistics.median(numbers) < max(numbers) / 4
    return "log" if spans_decades(numbers) and is_skewed else "linear"


def _facts(run: StoredRun) -> dict[str, str]:
    """What can set two runs apart besides their configs."""
    record = run.record
    versions = record.versions if isinstance(record.versions, dict) else {}
    facts = {
        **{f"{name} hash": str(digest)[:12] for name, digest in record.hashes.items()},
        "stale through": ", ".join(map(str, [*record.changed, *record.changed_mid_run])),
        "started from": record.started_from,
        "git commit": record.git_commit and str(record.git_commit)[:12],
        "threads": record.threads,
        "fused": record.fused and "yes",
        **versions,
    }
    return {name: str(value) for name, value in facts.items() if value}
