"""The leaderboard as text: whole in a pipe, fitted to the width of a terminal."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dlk.errors import printable
from dlk.report import cautions, verdict, wording
from dlk.report.alignment import as_lines
from dlk.report.leaderboard import Leaderboard, Row, test_metric_for

_GAP = 2
_FEWEST_ROWS = 3
_NARROWEST_VALUE = 10
_STYLES = {"done": "", "running": "cyan", "failed": "red", "diverged": "red"}


class _TextColumn(NamedTuple):
    title: str
    cells: list[str]
    role: Literal["fixed", "value", "metric", "extra", "name"]
    """An "extra" is a metric that a narrow terminal may leave out."""


def print_leaderboards(
    boards: Sequence[Leaderboard],
    console: Console,
    *,
    per_run: bool = False,
    limit: int | None = None,
) -> None:
    """Print each stage's and group's table and answer. A stage's groups share `limit` rows."""
    for board in boards:
        if board.stage:
            say(console, *[""] * (board is not boards[0]), f"== Stage {board.stage} ==", style="b")
        share = limit and max(_FEWEST_ROWS, limit // len(board.groups)) if board.compared else limit
        for group in board.groups:
            if board.compared:
                say(console, *[""] * bool(board.stage or group is not board.groups[0]))
                say(console, wording.group_text(group.group, board.short), style="bold underline")
            _print_group(console, group, per_run, share)
        say(console, *cautions.left_out(board.damaged), style="red")


def say(console: Console, *lines: str, style: str = "", wrap: bool = True) -> None:
    """Print lines that may hold users' text. Only a terminal wraps them."""
    for line in lines:
        console.print(Text(printable(line), style), soft_wrap=not (wrap and console.is_terminal))


def _print_group(console: Console, board: Leaderboard, per_run: bool, limit: int | None) -> None:
    every = board.rows(per_run)
    shown = every[:limit]
    for comparison, rows in itertools.groupby(shown, lambda row: row[1].comparison):
        if board.comparisons[1:]:
            say(console, *[""] * (comparison != board.comparisons[0]))
            say(console, wording.comparison_text(board, comparison), style="underline")
        _print_rows(console, board, list(rows))
    if hidden := every[len(shown) :]:
        runs = [each for run, setting in hidden for each in ([run] if run else setting.runs)]
        more = wording.counted(len(hidden), "more run" if per_run else "more setting")
        note = f"... and {more} ({wording.counts_text(runs)}); `dlk results` lists all."
        say(console, note, style="dim")
    say(console, *[""] * bool(shown and not board.compared))
    result, *margin = verdict.answer(board)
    say(console, result, style="bold")
    say(console, *margin)
    say(console, *cautions.every(board), style="yellow")
    if board.winner:  # never wrapped, so that it can be copied
        say(console, f"Winning run: {board.winner.path}", style="dim", wrap=False)


def _print_rows(console: Console, board: Leaderboard, rows: Sequence[Row]) -> None:
    whole = _columns(board, rows)
    if not console.is_terminal:
        grid = zip(*([column.title, *column.cells] for column in whole), strict=True)
        console.file.write("".join(f"{line}\n" for line in as_lines(list(grid))))
        return
    columns, left_out = _fit(whole, console.width)
    table = Table(box=None, padding=(0, _GAP // 2), pad_edge=False, header_style="bold")
    for column in columns:
        is_whole = column.role == "metric" and console.width >= 70
        table.add_column(Text(column.title), overflow="fold", no_wrap=is_whole)
    for index, (run, setting) in enumerate(rows):
        wins = setting is board.best and (run is None or run.state == "done")
        style = "green" if wins else _STYLES.get((run or setting).state, "dim")
        table.add_row(*(Text(column.cells[index]) for column in columns), style=style)
    console.print(table)
    if left_out:
        note = f"Too wide to show: {', '.join(left_out)}. A pipe or --csv has every column."
        say(console, note, style="dim")


def _columns(board: Leaderboard, rows: Sequence[Row]) -> list[_TextColumn]:
    runs, settings = [run for run, _ in rows if run], [setting for _, setting in rows]
    count = itertools.count(1)
    places = [next(count) if s.rank and r in s.counted.values() else None for r, s in rows if r]
    ranks = [str(rank or "") for rank in places or [setting.rank for setting in settings]]
    digits = max(map(len, ranks))
    columns = [_TextColumn("#".rjust(digits), [rank.rjust(digits) for rank in ranks], "fixed")]
    pooled = [column for column in board.columns if runs and column not in board.setting_columns]
    values = [(run or setting).cells for run, setting in rows]
    for label in (column.label for column in (*board.tuned_columns, *pooled)):
        texts = [wording.value_text(each[label]) if label in each else "-" for each in values]
        columns.append(_TextColumn(board.short[label], texts, "value"))
    monitor = settings[0].comparison.monitor
    for name in board.metrics:
        texts = [wording.number_text(run.value(name), board.digits[name]) for run in runs]
        texts = texts or [wording.stat_text(board, setting, name) for setting in settings]
        is_main = name in (monitor, test_metric_for(monitor))
        columns.append(_TextColumn(name, texts, "metric" if is_main else "extra"))
    states = _TextColumn("state", [wording.standing_text(board, s, r) for r, s in rows], "fixed")
    if runs:
        columns += [states, _TextColumn("name", [run.name for run in runs], "name")]
    else:
        columns += [_TextColumn("n", [str(setting.n) for setting in settings], "metric"), states]
        for name in board.costs:
            means = (stat and stat.mean for stat in (setting.stat(name) for setting in settings))
            texts = [wording.number_text(mean, board.digits[name]) for mean in means]
            columns.append(_TextColumn(name, texts, "extra"))
    return [_TextColumn(printable(c.title), [*map(printable, c.cells)], c.role) for c in columns]


def _fit(columns: list[_TextColumn], width: int) -> tuple[list[_TextColumn], list[str]]:
    """The columns that a terminal shows, for rich to wrap, and the metrics that it leaves out."""

    def room(some: list[_TextColumn]) -> int:
        return width + _GAP - sum(max(map(cell_len, {c.title, *c.cells})) + _GAP for c in some)

    if room(columns) >= 0:
        return columns, []
    values = [column for column in columns if column.role == "value"]
    # The values already say what a name says.
    columns = [column for column in columns if column.role != "name" or not values]
    left_out = [column for column in columns if column.role == "extra"]
    for extra in list(left_out):
        if room([column for column in columns if column is extra or column not in left_out]) >= 0:
            left_out.remove(extra)
    columns = [column for column in columns if column not in left_out]
    rest = [column for column in columns if column.role != "value"]
    if values and room(columns) < 0 and room(rest) < _NARROWEST_VALUE * len(values):
        pairs = ([f"{column.title}={cell}" for cell in column.cells] for column in values)
        joined = [", ".join(row) for row in zip(*pairs, strict=True)]
        columns = [rest[0], _TextColumn("values", joined, "value"), *rest[1:]]
    return columns, [column.title for column in left_out]
