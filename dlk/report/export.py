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
from dlk.report.curves import read_history
from dlk.report.leaderboard import Leaderboard, load_or_refuse
from dlk.report.ranking import Setting
from dlk.report.wording import group_text
from dlk.runs.store import COSTS, StoredRun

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


def history(save_dir: str | os.PathLike[str]) -> pd.DataFrame:
    """Every run's history, with a row for each report.

    The columns are `name`, the run's values, `step`, `epoch` and the metrics. `stage` comes first
    in a study that has stages, and `stale` last if some run is.
    """
    import pandas as pd

    boards, rows = load_or_refuse(Path(save_dir).expanduser()), []
    faults = [fault for board in boards for fault in board.damaged]
    owners: list[tuple[Leaderboard, StoredRun]] = []
    for board in boards:
        for run, _ in board.runs:
            rows += (reports := read_history(run, faults))
            owners += [(board, run)] * len(reports)
    for note in cautions.left_out(faults):
        warnings.warn(note, stacklevel=2)
    metrics = list(dict.fromkeys(["step", "epoch", *(name for row in rows for name in row)]))
    labels = list(dict.fromkeys(column.label for board in boards for column in board.columns))
    taken = {"stage", "name", "stale"}
    titles = distinct(metrics, "metrics", taken)
    columns = {"stage": [board.stage for board, _ in owners]} if boards[-1].stage else {}
    columns["name"] = [run.name for _, run in owners]
    for label, title in zip(labels, distinct(labels, "params", taken), strict=True):
        columns[title] = [run.cells.get(label) for _, run in owners]
    columns |= {t: [row.get(name) for row in rows] for name, t in zip(metrics, titles, strict=True)}
    stale = [bool(run.record.stale) for _, run in owners]
    return pd.DataFrame({**columns, **({"stale": stale} if any(stale) else {})})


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
        **flags(diverged=diverged, stale=setting.is_stale, **_marks(setting)),
    }


def _marks(setting: Setting) -> dict[str, bool]:
    """What keeps a setting from ranking by its mean alone."""
    return {
        "incomplete": bool(setting.missing),
        "dropped_out": setting.dropped_out,
        "infeasible": setting.is_infeasible,
    }


def _flat(boards: Sequence[Leaderboard], per_run: bool) -> list[list[Any]]:
    """The leaderboards as one flat table: a header, and a row for each setting or run."""
    columns = (c for b in boards for c in (b.columns if per_run else b.setting_columns))
    labels = list(dict.fromkeys(column.label for column in columns))
    metrics = list(dict.fromkeys(name for board in boards for name in board.metrics))
    metrics += [n for n in COSTS if n not in metrics and any(n in board.costs for board in boards)]
    first = ["stage"] if any(board.stage for board in boards) else []
    first += ["group"] if any(board.compared for board in boards) else []
    first += ["name" if per_run else "rank", "state"]
    last = ["stale"] if per_run else ["n", "name", "stale"]
    settings = () if per_run else (setting for board in boards for setting in board.settings)
    last += sorted({mark for setting in settings for mark in flags(**_marks(setting))})

    def row(board: Leaderboard, run: StoredRun | None, s: Setting) -> list[Any]:
        own: dict[str, Any] = {"stage": board.stage, "group": group_text(s.group), "n": s.n}
        if run:
            own |= {"name": run.name, "state": run.state, "stale": bool(run.record.stale)}
            values = [*map(run.cells.get, labels), *map(run.value, metrics)]
        else:
            own |= {"name": s.first.name, "state": s.state, "stale": s.is_stale}
            own |= {"rank": s.rank, **_marks(s)}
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
