"""The leaderboard for programs: JSON, CSV and a DataFrame."""

from __future__ import annotations

import csv
import io
import json
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlk.files import to_json
from dlk.report import cautions
from dlk.report.leaderboard import Leaderboard, Setting, load_or_refuse
from dlk.report.wording import group_text
from dlk.runs.store import StoredRun

if TYPE_CHECKING:
    import pandas as pd


def results(save_dir: str | os.PathLike[str], *, per_run: bool = False) -> pd.DataFrame:
    """The leaderboard of `save_dir`, best first: a row per setting, or with `per_run` per run.

    A setting's row holds each metric's mean over replicates under the metric's name, and its
    standard deviation under that name plus `_sd`. Where the study has stages or compared axes,
    the columns `stage` and `group` name them, and `rank` counts within each.
    """
    import pandas as pd

    boards = load_or_refuse(Path(save_dir).expanduser())
    for note in cautions.for_programs(boards):
        warnings.warn(note, stacklevel=2)
    header, *rows = _flat(boards, per_run)
    frame = pd.DataFrame(rows, columns=header)
    return frame if per_run else frame.astype({"rank": "Int64"})


def as_json(boards: Sequence[Leaderboard], *, per_run: bool) -> str:
    if per_run:
        return json_array(_run_item(b, run, setting) for b in boards for run, setting in b.runs)
    return json_array(_setting_item(b, setting) for b in boards for setting in b.settings)


def as_csv(boards: Sequence[Leaderboard], *, per_run: bool) -> str:
    return csv_text(_flat(boards, per_run))


def json_array(items: Iterable[dict[str, Any]]) -> str:
    """A JSON array with an object on each line."""
    return "[\n" + ",\n".join(map(to_json, items)) + "\n]\n"


def csv_text(rows: Iterable[Iterable[Any]]) -> str:
    def line(row: Iterable[Any]) -> str:
        text = io.StringIO()
        # The writer quotes a carriage return only if its own line end has one.
        csv.writer(text, lineterminator="\r\n").writerow(map(csv_cell, row))
        return text.getvalue().removesuffix("\r\n") + "\n"

    return "".join(map(line, rows))


def distinct(names: Iterable[str], prefix: str, taken: set[str]) -> list[str]:
    """Column names that are not `taken`, and now are: users may call a parameter "n"."""
    chosen = []
    for name in names:
        while name in taken:
            name = f"{prefix}.{name}"
        taken.add(name)
        chosen.append(name)
    return chosen


def params(board: Leaderboard, setting: Setting) -> dict[str, Any]:
    labels = (column.label for column in board.setting_columns)
    return {label: setting.cells[label] for label in labels if label in setting.cells}


def flags(**marks: Any) -> dict[str, bool]:
    return {name: True for name, is_set in marks.items() if is_set}


def _where(board: Leaderboard, setting: Setting) -> dict[str, Any]:
    stage = {"stage": board.stage} if board.stage else {}
    return stage | ({"group": setting.group} if board.compared else {})


def _run_item(board: Leaderboard, run: StoredRun, setting: Setting) -> dict[str, Any]:
    searched = dict(run.record.params)
    own = list(run.record.paths.values())
    for column in board.columns:
        if column.searched and column.path not in own and column.label in run.cells:
            searched.setdefault(column.label, run.cells[column.label])
    diverged = run.state == "diverged"
    return {
        **_where(board, setting),
        "name": run.name,
        "state": "failed" if diverged else run.state,
        "params": searched,
        "metrics": run.metrics,
        **flags(diverged=diverged, stale=run.record.stale),
    }


def _setting_item(board: Leaderboard, setting: Setting) -> dict[str, Any]:
    stats = ((name, setting.stat(name)) for name in board.metrics)
    diverged = setting.state == "diverged"
    return {
        **_where(board, setting),
        "rank": setting.rank,
        "state": "failed" if diverged else setting.state,
        "params": params(board, setting),
        "n": setting.n,
        "metrics": {name: stat._asdict() for name, stat in stats if stat},
        "runs": [run.name for run in setting.runs],
        **flags(diverged=diverged, stale=setting.is_stale, incomplete=setting.missing),
    }


def _flat(boards: Sequence[Leaderboard], per_run: bool) -> list[list[Any]]:
    """The leaderboards as one flat table: a header, and a row for each setting or run."""
    columns = (c for b in boards for c in (b.columns if per_run else b.setting_columns))
    labels = list(dict.fromkeys(column.label for column in columns))
    metrics = list(dict.fromkeys(name for board in boards for name in board.metrics))
    first = ["stage"] if any(board.stage for board in boards) else []
    first += ["group"] if any(board.compared for board in boards) else []
    first += ["name" if per_run else "rank", "state"]
    last = ["stale"] if per_run else ["n", "name", "stale"]
    if not per_run and any(setting.missing for board in boards for setting in board.settings):
        last.append("incomplete")

    def row(board: Leaderboard, run: StoredRun | None, s: Setting) -> list[Any]:
        own: dict[str, Any] = {"stage": board.stage, "group": group_text(s.group), "n": s.n}
        if run:
            own |= {"name": run.name, "state": run.state, "stale": bool(run.record.stale)}
            values = [*map(run.cells.get, labels), *map(run.metrics.get, metrics)]
        else:
            own |= {"name": s.first.name, "state": s.state, "stale": s.is_stale}
            own |= {"rank": s.rank, "incomplete": bool(s.missing)}
            stats = (s.stat(name) or (None, None) for name in metrics)
            values = [*map(params(board, s).get, labels), *(x for each in stats for x in each[:2])]
        return [*(own[key] for key in first), *values, *(own[key] for key in last)]

    taken = {*first, *last}
    titles = metrics if per_run else [name + suffix for name in metrics for suffix in ("", "_sd")]
    titles = distinct(titles, "metrics", taken)
    header = [*first, *distinct(labels, "params", taken), *titles, *last]
    return [header, *(row(board, *pair) for board in boards for pair in board.rows(per_run))]


def csv_cell(value: Any) -> Any:
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{value}"  # or a spreadsheet would run it as a formula
    return value
