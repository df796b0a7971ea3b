"""The report: one HTML file that holds its data, its styles and its chart library."""

from __future__ import annotations

import datetime
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from importlib.resources import files

import jinja2
from markupsafe import Markup

from dlk.credentials import redact
from dlk.files import to_json
from dlk.report import cautions, commands, noise, verdict, wording
from dlk.report.curves import read_curves
from dlk.report.digits import COUNTERS
from dlk.report.leaderboard import Leaderboard, count_states
from dlk.report.page_data import exact, page_data
from dlk.report.table import tabulate
from dlk.runs.store import StoredRun, is_number
from dlk.version import __version__

_SCRIPTS = "common state filter table charts curves effects grid compare"
_LOG_BYTES = 4000


def render(boards: Sequence[Leaderboard]) -> str:
    """The page for these stages, as HTML."""

    def asset(name: str) -> str:
        return (files("dlk.report") / "assets" / name).read_text(encoding="utf-8")

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(
        cautions=cautions, commands=commands, verdict=verdict, wording=wording
    )
    environment.filters.update(exact=exact, log_end=_log_end)
    damaged = [fault for board in boards for fault in board.damaged]
    stages = [page_data(board, read_curves(board, damaged)) for board in boards if board.settings]
    runs = [run for board in boards for run, _ in board.runs]
    seconds = (run.record.elapsed for run in runs)
    root = boards[0].save_dir.parent if boards[0].stage else boards[0].save_dir
    library = files("plotly") / "package_data" / "plotly.min.js"
    return environment.from_string(asset("page.html")).render(
        title=root.resolve().name,
        root=root,
        boards=boards,
        tables={table.stage: table for table in tabulate(boards)},
        settings=sum(len(board.settings) for board in boards),
        states=count_states(runs),
        trained=datetime.timedelta(seconds=round(sum(filter(is_number, seconds)))),
        failures=_failures(runs),
        damaged=damaged,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
        version=__version__,
        level=noise.LEVEL_TEXT,
        counters=COUNTERS,
        # With no "<" left in it, nothing that a user wrote can end the script element.
        data=Markup(to_json({"written": time.time(), "stages": stages}).replace("<", "\\u003c")),
        style=Markup(asset("page.css")),
        library=Markup(library.read_text(encoding="utf-8")),
        scripts=Markup("\n".join(asset(f"{name}.js") for name in _SCRIPTS.split())),
    )


def _failures(runs: list[StoredRun]) -> dict[str, list[StoredRun]]:
    by_error = defaultdict(list)
    for run in runs:
        if run.state in ("failed", "diverged"):
            by_error[str(run.record.error or "The run left no message.")].append(run)
    return by_error


def _log_end(run: StoredRun) -> str:
    try:
        with open(run.folder.log_file, "rb") as file:
            start = file.seek(max(0, file.seek(0, os.SEEK_END) - _LOG_BYTES))
            text: str = redact(file.read().decode(errors="replace"))
    except OSError:
        return ""
    return (text.partition("\n")[2] or text if start else text).rstrip()
