"""The leaderboard for programs: JSON, CSV and a DataFrame."""

from __future__ import annotations

import csv
import io
import json
import os
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlk.report.leaderboard import Leaderboard, Setting, load_or_refuse
from dlk.report.verdict import incomparable
from dlk.runs.files import to_json
from dlk.runs.store import StoredRun

if TYPE_CHECKING:
    import pandas as pd


def results(save_dir: str | os.PathLike[str], *, per_run: bool = False) -> pd.DataFrame:
    """The leaderboard of `save_dir`, best first: a row per setting, or with `per_run` per run.

    A setting's row holds each metric's mean over seeds under the metric's name, and its standard
    deviation under that name plus `_sd`.
    """
    import pandas as pd

    board = load_or_refuse(Path(save_dir).expanduser())
    for problem in (*board.damaged, *incomparable(board)):
        warnings.warn(str(problem), stacklevel=2)
    header, rows = _flat(board, per_run)
    frame = pd.DataFrame(rows, columns=header)
    return frame if per_run else frame.astype({"rank": "Int64"})


def as_json(board: Leaderboard, *, per_run: bool) -> str:
    """An array with an object on each line."""
    if per_run:
        items = [_run_item(board, run) for run, _ in board.runs]
    else:
        items = [_setting_item(board, setting) for setting in board.settings]
    return "[\n" + ",\n".join(map(to_json, items)) + "\n]\n"


def as_csv(board: Leaderboard, *, per_run: bool) -> str:
    header, rows = _flat(board, per_run)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(csv_cell, row) for row in (header, *rows))
    return text.getvalue()


def _run_item(board: Leaderboard, run: StoredRun) -> dict[str, Any]:
    params = dict(run.record.params)
    own = list(run.record.paths.values())
    for column in board.columns:
        if column.searched and column.path not in own and column.label in run.cells:
            params.setdefault(column.label, run.cells[column.label])
    diverged = run.state == "diverged"
    state = "failed" if diverged else run.state
    flags = {"diverged": diverged, "stale": run.record.stale}
    item = {"name": run.name, "state": state, "params": params, "metrics": run.metrics}
    return item | {flag: True for flag, is_set in flags.items() if is_set}


def _setting_item(board: Leaderboard, setting: Setting) -> dict[str, Any]:
    labels = (column.label for column in board.setting_columns)
    stats = ((name, setting.stat(name)) for name in board.metrics)
    diverged = setting.state == "diverged"
    flags = {"diverged": diverged, "stale": any(run.record.stale for run in setting.runs)}
    return {
        "rank": setting.rank,
        "state": "failed" if diverged else setting.state,
        "params": {label: setting.cells[label] for label in labels if label in setting.cells},
        "n": len(setting.counted),
        "metrics": {name: stat._asdict() for name, stat in stats if stat},
        "runs": [run.name for run in setting.runs],
    } | {flag: True for flag, is_set in flags.items() if is_set}


def _flat(board: Leaderboard, per_run: bool) -> tuple[list[str], list[list[Any]]]:
    labels = [column.label for column in (board.columns if per_run else board.setting_columns)]
    rows = []
    if per_run:
        own, metrics = ["name", "state", "stale"], board.metrics
        for run, _ in board.runs:
            values = [*map(run.cells.get, labels), *map(run.metrics.get, metrics)]
            rows.append([run.name, run.state, *values, bool(run.record.stale)])
    else:
        own = ["rank", "state", "n", "name", "stale"]
        metrics = [f"{name}{suffix}" for name in board.metrics for suffix in ("", "_sd")]
        for setting in board.settings:
            stats = [setting.stat(name) or (None, None) for name in board.metrics]
            values = [*map(setting.cells.get, labels), *(x for stat in stats for x in stat[:2])]
            first = setting.first
            stale = any(run.record.stale for run in setting.runs)
            rows.append(
                [setting.rank, setting.state, *values, len(setting.counted), first.name, stale]
            )

    # Users may call a parameter "n" or a metric "state".
    taken = set(own)

    def distinct(name: str, prefix: str) -> str:
        while name in taken:
            name = f"{prefix}.{name}"
        taken.add(name)
        return name

    metrics = [distinct(name, "metrics") for name in metrics]
    labels = [distinct(label, "params") for label in labels]
    return [*own[:2], *labels, *metrics, *own[2:]], rows


def csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
