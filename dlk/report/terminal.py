"""The leaderboard as text: whole in a pipe, fitted to the width of a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style

from dlk.errors import printable
from dlk.report import cautions, verdict
from dlk.report.leaderboard import Comparison, Leaderboard, Setting, twin
from dlk.report.wording import (
    comparison_text,
    counted,
    counts_text,
    group_text,
    number_text,
    stat_text,
    states_text,
    value_text,
)
from dlk.runs.store import StoredRun

_GAP = "  "
_FEWEST_ROWS = 3
_STYLES = {"done": "", "running": "cyan", "failed": "red", "diverged": "red"}


class _Column(NamedTuple):
    title: str
    cells: list[str]
    role: str
    """Either "fixed", "value", "metric", "extra" (a metric that may be left out) or "name"."""
    width: int


class _Row(NamedTuple):
    setting: Setting
    run: StoredRun | None


def print_leaderboards(
    boards: Sequence[Leaderboard],
    console: Console,
    *,
    per_run: bool = False,
    limit: int | None = None,
) -> None:
    """Print each stage's and group's table and answer. A stage's groups share `limit` rows."""
    width = console.width if console.is_terminal else None
    lines: list[tuple[str, str]] = []
    for board in boards:
        if board.stage:
            lines += [("", "")] if lines else []
            lines.append((printable(f"== Stage {board.stage} =="), "bold"))
        for group in board.groups:
            if board.compared:
                lines += [("", "")] if lines else []
                lines.append((printable(group_text(group.group)), "bold underline"))
            share = (
                limit and max(_FEWEST_ROWS, limit // len(board.groups)) if board.compared else limit
            )
            lines += _group_lines(group, per_run, share, width)
        for note in cautions.left_out(board):
            lines += [(part, "red") for part in _wrap(printable(note), width)]
    encoding = console.encoding
    segments = []
    for text, style in lines:
        look = Style.parse(style) if style and console.is_terminal else None
        written = text.encode(encoding, "backslashreplace").decode(encoding)
        segments += [Segment(written, look), Segment.line()]
    console.print(Segments(segments), soft_wrap=True, end="")


def _group_lines(
    board: Leaderboard, per_run: bool, limit: int | None, width: int | None
) -> list[tuple[str, str]]:
    every = (
        [_Row(s, run) for run, s in board.runs]
        if per_run
        else [_Row(s, None) for s in board.settings]
    )
    rows = every[:limit]
    lines = _table(board, rows, per_run, width) if rows else []
    prose = []
    if hidden := every[len(rows) :]:
        runs = [run for row in hidden for run in ([row.run] if row.run else row.setting.runs)]
        more = counted(len(hidden), "more run" if per_run else "more setting")
        prose.append((f"... and {more} ({counts_text(runs)}); `dlk results` lists all.", "dim"))
    prose += [("", "")] if rows and not board.compared else []
    prose += [(line, "" if i else "bold") for i, line in enumerate(verdict.answer(board))]
    prose += [(note, "yellow") for note in cautions.every(board)]
    lines += [(part, style) for text, style in prose for part in _wrap(printable(text), width)]
    if board.winner:  # never wrapped, so that it can be copied
        lines.append((printable(f"Winning run: {board.winner.path}"), "dim"))
    return lines


def _table(
    board: Leaderboard, rows: list[_Row], per_run: bool, width: int | None
) -> list[tuple[str, str]]:
    whole = _columns(board, rows, per_run)
    columns, folded = (whole, []) if width is None else _fit(whole, width)
    header = _line(columns, [column.title for column in columns])
    lines: list[tuple[str, str]] = []
    previous = None
    for index, (setting, run) in enumerate(rows):
        if setting.comparison != previous:
            if len(board.comparisons) > 1:
                lines += [("", "")] if lines else []
                lines.append((printable(comparison_text(setting.comparison)), "underline"))
            lines.append((header, "bold"))
            previous = setting.comparison
        wins = setting is board.best and (run is None or run.state == "done")
        style = "green" if wins else _STYLES.get((run or setting).state, "dim")
        lines.append((_line(columns, [column.cells[index] for column in columns]), style))
        if folded:
            pairs = ", ".join(f"{column.title}={column.cells[index]}" for column in folded)
            lines += [(part, "dim") for part in _wrap(pairs, width, "    ")]
    if left_out := [c.title for c in whole if c.role == "extra" and c not in columns]:
        note = f"Too wide to show: {', '.join(left_out)}. A pipe or --csv has every column."
        lines += [(part, "dim") for part in _wrap(note, width)]
    return lines


def _columns(board: Leaderboard, rows: list[_Row], per_run: bool) -> list[_Column]:
    columns = []

    def add(title: str, role: str, texts: list[str]) -> None:
        cells = [printable(text) for text in texts]
        widest = max(map(cell_len, {printable(title), *cells}))
        columns.append(_Column(printable(title), cells, role, widest))

    runs = [row.run for row in rows if row.run]
    settings = [row.setting for row in rows]
    add("#", "fixed", _places(rows) if per_run else [str(s.rank or "") for s in settings])
    cells = [(row.run or row.setting).cells for row in rows]
    pooled = [column for column in board.columns if column not in board.setting_columns]
    for column in [*board.tuned_columns, *pooled] if per_run else board.tuned_columns:
        label = column.label
        add(label, "value", [value_text(c[label]) if label in c else "-" for c in cells])
    main = {name for c in board.comparisons for name in (c.monitor, twin(c.monitor))}
    for name in board.metrics:
        if per_run:
            texts = [number_text(run.metrics.get(name)) for run in runs]
        else:
            texts = [stat_text(setting.stat(name)) for setting in settings]
        add(name, "metric" if name in main else "extra", texts)
    if per_run:
        add("state", "fixed", [states_text([run]) for run in runs])
        add("name", "name", [run.name for run in runs])
    else:
        add("n", "metric", [str(setting.n) for setting in settings])
        add("state", "fixed", [states_text(setting.runs) for setting in settings])
    return columns


def _places(rows: list[_Row]) -> list[str]:
    seen: Counter[Comparison] = Counter()
    places = []
    for setting, run in rows:
        seen[setting.comparison] += 1
        ranks = run and run.state == "done" and run.score is not None
        places.append(str(seen[setting.comparison]) if ranks else "")
    return places


def _fit(columns: list[_Column], width: int) -> tuple[list[_Column], list[_Column]]:
    """The columns that fit in `width`, and those that go on a line below each row instead."""

    def fits(some: list[_Column]) -> bool:
        return sum(column.width + len(_GAP) for column in some) - len(_GAP) <= width

    def without_extras(some: list[_Column]) -> list[_Column]:
        some = list(some)
        for column in reversed([c for c in some if c.role == "extra"]):
            if not fits(some):
                some.remove(column)
        return some

    values = [column for column in columns if column.role == "value"]
    if fits(columns):
        return columns, []
    # The values already say what a name says.
    columns = [column for column in columns if column.role != "name" or not values]
    leaves = Counter(column.title.rpartition(".")[2] for column in values)
    brief = []
    for column in columns:
        leaf = column.title.rpartition(".")[2]
        if (
            column.role == "value"
            and leaves[leaf] == 1
            and not leaf.startswith("_")
            and leaf.isidentifier()
        ):
            column = column._replace(title=leaf, width=max(map(cell_len, {leaf, *column.cells})))
        brief.append(column)
    for option in (columns, without_extras(brief)):
        if fits(option):
            return option, []
    # One long value, as `started_from` is, must not take the short ones out of the table.
    widest = max(range(len(brief)), key=lambda i: brief[i].width * (brief[i].role == "value"))
    if values[1:] and fits(option := without_extras(brief[:widest] + brief[widest + 1 :])):
        return option, [columns[widest]]
    rest = without_extras([column for column in columns if column.role not in ("value", "name")])
    return rest, values or [column for column in columns if column.role == "name"]


def _line(columns: list[_Column], texts: list[str]) -> str:
    parts = []
    for column, text in zip(columns, texts, strict=True):
        padding = " " * (column.width - (len(text) if text.isascii() else cell_len(text)))
        parts.append(padding + text if column.title == "#" else text + padding)
    return _GAP.join(parts).rstrip()


def _wrap(text: str, width: int | None, indent: str = "") -> list[str]:
    if width is None or not text:
        return [text]
    return textwrap.wrap(
        text, width, initial_indent=indent, subsequent_indent=indent or "  ", break_on_hyphens=False
    )
