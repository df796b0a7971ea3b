"""The report: one HTML file that holds its data, its styles and its chart library."""

from __future__ import annotations

import json
import os
import time
from collections import defaultdict
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from dlk import __version__
from dlk.errors import ConfigError, Fault, Place
from dlk.report import commands, verdict, wording
from dlk.report.columns import Column
from dlk.report.curves import read_curves
from dlk.report.leaderboard import Leaderboard, count_states
from dlk.runs.files import to_json
from dlk.runs.grouping import Grouping
from dlk.runs.store import StoredRun, is_number

_SCRIPTS = ("common.js", "table.js", "curves.js", "effects.js", "grid.js", "compare.js")
_LOG_BYTES = 4000


class _Failure(NamedTuple):
    error: str
    runs: list[StoredRun]
    log: str


def write_page(board: Leaderboard, file: Path) -> None:
    page = render(board).encode(errors="backslashreplace")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(page)
    except OSError as error:
        message = f"cannot be written: {error.strerror}."
        raise ConfigError(Fault(message, Place(str(file)), "Name another file with -o.")) from None


def render(board: Leaderboard) -> str:
    assets = files("dlk.report") / "assets"
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals["wording"] = wording
    environment.filters["exact"] = _exact
    curves, unreadable = read_curves(board)
    runs = [run for run, _ in board.runs]
    monitor = board.comparisons[0].monitor
    winner = board.best_run
    library = files("plotly") / "package_data" / "plotly.min.js"
    scripts = "\n".join((assets / name).read_text(encoding="utf-8") for name in _SCRIPTS)
    return environment.from_string((assets / "page.html").read_text(encoding="utf-8")).render(
        title=board.save_dir.resolve().name,
        board=board,
        states=count_states(runs),
        trained=_duration(sum(run.record.elapsed for run in runs if is_number(run.record.elapsed))),
        running=verdict.is_running(board),
        answer=verdict.answer(board),
        cautions=verdict.cautions(board),
        headline=[n for n in board.metrics if board.best and board.best.stat(n)][:4],
        monitor=monitor,
        winner=winner,
        reproduce=winner and commands.reproduce(winner),
        fine_tune=winner and commands.fine_tune(winner),
        failures=_failures(runs),
        damaged=[*board.damaged, *unreadable],
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        version=__version__,
        # With no "<" left in it, nothing that a user wrote can end the script element.
        data=Markup(to_json(_data(board) | {"curves": curves}).replace("<", "\\u003c")),
        style=Markup((assets / "page.css").read_text(encoding="utf-8")),
        library=Markup(library.read_text(encoding="utf-8")),
        scripts=Markup(scripts),
    )


def _data(board: Leaderboard) -> dict[str, Any]:
    """What the page's scripts read. A cell is its text, then its number if it has one."""
    places = {setting: index for index, setting in enumerate(board.settings)}
    rivals = set(verdict.rivals(board))
    paths = Grouping([run.record for run, _ in board.runs]).varying

    def cells(values: dict[str, Any], columns: list[Column]) -> list[list[Any]]:
        labels = (column.label for column in columns)
        return [
            _cell(wording.value_text(values[k]), values[k]) if k in values else ["-"]
            for k in labels
        ]

    settings = [
        {
            "label": wording.setting_text(board, setting),
            "first": setting.first.name,
            "rank": setting.rank,
            "group": board.comparisons.index(setting.comparison),
            "state": setting.state,
            "states": wording.states_text(setting.runs),
            "n": len(setting.counted),
            "wins": setting is board.best,
            "rival": setting in rivals,
            "cells": cells(setting.cells, board.setting_columns),
            "metrics": [
                _cell(wording.stat_text(stat), stat and stat.mean)
                for stat in map(setting.stat, board.metrics)
            ],
        }
        for setting in board.settings
    ]
    runs = [
        {
            "name": run.name,
            "setting": places[setting],
            "state": run.state,
            "states": wording.states_text([run]),
            "wins": run is board.best_run,
            "cells": cells(run.cells, board.columns),
            "metrics": [
                _cell(wording.number_text(x), x) for x in map(run.metrics.get, board.metrics)
            ],
            "values": [
                _exact(run.record.values[p]) if p in run.record.values else None for p in paths
            ],
            "facts": _facts(run),
        }
        for run, setting in board.runs
    ]
    return {
        "monitor": board.comparisons[0].monitor,
        "groups": [{"monitor": c.monitor, "mode": c.mode} for c in board.comparisons],
        "columns": [column.label for column in board.setting_columns],
        "runColumns": [column.label for column in board.columns],
        "sampled": any(run.record.trial is not None for run, _ in board.runs),
        "metrics": board.metrics,
        "paths": paths,
        "settings": settings,
        "runs": runs,
    }


def _cell(text: str, value: Any) -> list[Any]:
    return [text, value] if is_number(value) else [text]


def _exact(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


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


def _failures(runs: list[StoredRun]) -> list[_Failure]:
    by_error = defaultdict(list)
    for run in runs:
        if run.state in ("failed", "diverged"):
            by_error[str(run.record.error or f"The run {run.state} and left no message.")].append(
                run
            )
    return [_Failure(error, same, _log_end(same[0])) for error, same in by_error.items()]


def _log_end(run: StoredRun) -> str:
    try:
        with open(run.folder.log_file, "rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            text = file.read().decode(errors="replace")
    except OSError:
        return ""
    return (text.partition("\n")[2] or text if start else text).rstrip()


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"
