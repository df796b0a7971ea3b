"""The table for a paper: each group's winner, chosen on `monitor` and shown by another metric."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from dlk.errors import ConfigError, Fault, did_you_mean
from dlk.report import cautions
from dlk.report.columns import short_path
from dlk.report.leaderboard import UNFINISHED, Leaderboard, Setting, twin
from dlk.report.noise import Stat, weigh
from dlk.report.wording import counted, counts_text, stat_text, value_text
from dlk.runs.grouping import MISSING, token

_MODES = {
    "min": "loss nll error err mse rmse mae mape perplexity ppl wer cer ece fid time seconds",
    "max": "accuracy acc f1 precision recall auc auroc map mrr ndcg10 bleu rouge r2 iou reward",
}


@dataclass
class Cell:
    board: Leaderboard
    """Of its group."""
    stat: Stat | None
    lack: str
    """Why the number is not final, or "" if it is."""
    bold: bool = False
    shows_n: bool = False

    @property
    def winner(self) -> Setting:
        assert self.board.best
        return self.board.best

    @property
    def is_stale(self) -> bool:
        return any(setting.is_stale for setting in self.board.settings)

    @property
    def text(self) -> str:
        if not self.stat:
            return f"incomplete: {self.lack}"
        marks = [f"incomplete: {self.lack}"] if self.lack else []
        marks += [f"n={self.stat.n}"] if self.shows_n else []
        marks += ["stale"] if self.is_stale else []
        return stat_text(self.stat) + (f" ({'; '.join(marks)})" if marks else "")


class Row(NamedTuple):
    labels: list[str]
    cells: list[Cell | None]
    """None for a group without runs."""


class Table(NamedTuple):
    stage: str | None
    metric: str
    header: list[str]
    rows: list[Row]
    caption: str

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells if cell]


def tabulate(
    boards: Sequence[Leaderboard],
    rows: str | None = None,
    columns: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> list[Table]:
    """A table for each stage that has runs. An axis or the metric need not be in them all."""
    boards = [board for board in boards if board.settings]
    down, across = _find_axis(boards, "--rows", rows), _find_axis(boards, "--columns", columns)
    if down and down == across:
        raise ConfigError(Fault(f'"{down}" cannot be both the rows and the columns.'))
    metrics = list(dict.fromkeys(name for board in boards for name in board.metrics))
    if metric is not None and metric not in metrics:
        hint = f"{did_you_mean(metric, metrics)}They report: {', '.join(metrics)}."
        raise ConfigError(Fault(f'--metric: no run reports "{metric}".', hint=hint))
    return [_table(board, *_lay_out(board, down, across), metric, mode) for board in boards]


def _find_axis(boards: Sequence[Leaderboard], flag: str, typed: str | None) -> str | None:
    if typed is None:
        return None
    paths = {
        key: setting.first.record.paths.get(key, key)
        for board in boards
        for setting in board.settings
        for key in setting.group
    }
    found = [
        key
        for key, path in paths.items()
        if any(f".{name}".endswith(f".{typed}") for name in (key, f"root.{path}", short_path(path)))
    ]
    if typed in paths or len(found) == 1:
        return typed if typed in paths else found[0]
    hint = (
        f"{did_you_mean(typed, paths)}The compared axes are: {', '.join(paths)}."
        if paths
        else "This study has none. Add _variants, or list searched paths in _compare."
    )
    raise ConfigError(Fault(f'{flag}: "{typed}" does not name one compared axis.', hint=hint))


def _lay_out(
    board: Leaderboard, down: str | None, across: str | None
) -> tuple[list[str], list[str]]:
    """The axes of the rows and of the columns. Every compared axis is among them."""
    axes = sorted(board.compared, key=lambda axis: axis != down)
    if across in axes:
        return [axis for axis in axes if axis != across], [across]
    if down in axes:
        return axes[:1], axes[1:]
    # Bold compares the rows of a column, and it means nothing to compare data sets.
    paths = board.settings[0].first.record.paths
    data = [axis for axis in axes if paths.get(axis) == "config.data_path"]
    return ([axis for axis in axes if axis not in data], data) if data else (axes[:1], axes[1:])


def _table(
    board: Leaderboard, down: list[str], across: list[str], metric: str | None, mode: str | None
) -> Table:
    monitor = board.comparisons[0].monitor
    metric = metric or (twin(monitor) if twin(monitor) in board.metrics else monitor)
    labels: dict[Hashable, list[str]] = {}
    titles: dict[Hashable, str] = {}
    grid: dict[tuple[Hashable, Hashable], Cell] = {}
    for each in board.groups:
        row, column = (
            tuple(token(each.group.get(a, MISSING)) for a in axes) for axes in (down, across)
        )
        labels[row] = [_label(each.group, axis) for axis in down]
        titles[column] = ", ".join(_title(each.group, axis) for axis in across) or metric
        grid[row, column] = _cell(each, metric)
    rows = [Row(labels[row], [grid.get((row, column)) for column in titles]) for row in labels]

    sizes = {cell.stat.n for cell in grid.values() if cell.stat and not cell.lack}
    for cell in grid.values():
        cell.shows_n = len(sizes) > 1 and not cell.lack
    caption = _how_chosen(board, metric, sizes or {c.stat.n for c in grid.values() if c.stat})
    if rows[1:]:
        stacks = [[grid[row, c] for row in labels if (row, c) in grid] for c in titles]
        caption += _embolden(board, stacks, metric, mode or _mode(board, metric))
    if any(cell.lack for cell in grid.values()):
        caption.append(
            "An incomplete cell lacks some of its runs, so it may change, and is never bold."
        )
    if any(cell.is_stale for cell in grid.values()):
        caption.append("A stale cell rests on runs whose code has since changed.")
    if absent := board.planned.keys() - {setting.group_key for setting in board.settings}:
        caption.append(
            f"The table is incomplete, with {counted(len(absent), 'group')} not started."
        )
    if any(None in row.cells for row in rows):
        caption.append("A dash is a group without runs.")
    return Table(board.stage, metric, [*down, *titles.values()], rows, " ".join(caption))


def _label(group: dict[str, Any], axis: str) -> str:
    return value_text(group[axis]) if axis in group else "-"


def _title(group: dict[str, Any], axis: str) -> str:
    """A name speaks for itself, and a number does not."""
    label = _label(group, axis)
    return label if isinstance(group.get(axis), str | dict) else f"{axis}={label}"


def _cell(board: Leaderboard, metric: str) -> Cell:
    best, runs = board.best, [run for run, _ in board.runs]
    stat = best.stat(metric) if best else None
    unfinished = sum(run.state in UNFINISHED for run in runs)
    unstarted = len({*board.plan.runs} - {run.name for run in runs})
    unproposed = board.plan.trials - len({run.record.trial for run in runs} - {None})
    if best and stat:
        wanted = max(len(best.counted) + len(best.missing), *(s.n for s in board.ranked or [best]))
        if stat.n < wanted:
            return Cell(board, stat, f"{stat.n} of {counted(wanted, board.replicate_noun)}")
    if unproposed > 0:
        return Cell(board, stat, f"{counted(unproposed, 'trial')} to go")
    if unfinished or unstarted:
        return Cell(board, stat, f"{counted(unfinished + unstarted, 'run')} to go")
    if stat:
        return Cell(board, stat, "")
    if any(run.state == "done" for run in runs):
        return Cell(board, None, f"no {metric if best else board.comparisons[0].monitor}")
    return Cell(board, None, counts_text(runs))


def _how_chosen(board: Leaderboard, metric: str, sizes: set[int]) -> list[str]:
    monitors = list(dict.fromkeys(each.comparisons[0].monitor for each in board.groups))
    noun, low, high = board.replicate_noun, min(sizes, default=0), max(sizes, default=0)
    n = f"n = {counted(high, noun) if low == high else f'{low} to {high} {noun}s'}"
    sentences = [
        f"{f'Stage {board.stage}: ' if board.stage else ''}{metric},"
        f" {'mean ± sd over' if high > 1 else 'with'} {n}.",
        f"Each cell is its group's winner, chosen by mean {' or '.join(monitors)}.",
    ]
    if metric in monitors and any(each.ranked[1:] for each in board.groups):
        sentences.append("As the metric shown also chose, it flatters the winners.")
    return sentences


def _mode(board: Leaderboard, metric: str) -> str | None:
    for monitor, mode, *_ in board.comparisons:
        if twin(metric) == twin(monitor):
            return mode
    words = set(re.split("[^a-z0-9]+", metric.lower()))
    modes = [mode for mode, names in _MODES.items() if words & {*names.split()}]
    return modes[0] if modes else None


def _embolden(
    board: Leaderboard, columns: list[list[Cell]], metric: str, mode: str | None
) -> list[str]:
    """Mark the best of each column and its rivals, and return what the caption must say of it."""
    if mode is None:
        return [f"Nothing is bold, as dlk does not know if more {metric} is better: give --mode."]
    sign, findings, notes = -1 if mode == "max" else 1, set(), []
    for column in columns:
        cells = [cell for cell in column if not cell.lack]
        if not cells:
            continue
        best, *others = sorted(cells, key=lambda cell: sign * cell.stat.mean if cell.stat else 0)
        losses = [cell.winner.losses(metric, mode) for cell in (best, *others)]
        best.bold = True
        for cell, lead in zip(others, weigh(losses[0], losses[1:]), strict=True):
            cell.bold = lead.is_close
            findings.add(lead.finding)
        winners = [cell.winner for cell in cells]
        notes.append(cautions.different_losses(board, winners, metric))
        if cautions.use_different_data(winners):
            notes.append("The rows of a column used different data, so they are not comparable.")
    if findings & {"single", "flat"}:
        notes.append("Noise cannot be judged from one score, or from scores that never vary.")
    if any(cell.bold and cell.stat and cell.stat.n == 2 for column in columns for cell in column):
        notes.append(f"Two {board.replicate_noun}s can tell only a very wide gap from noise.")
    bold = (
        f"Bold is the {'highest' if mode == 'max' else 'lowest'} of a column, and whatever is"
        f" within noise of it (t-test paired by {board.replicate_noun}, Holm's correction, 95%)."
    )
    return [bold, *filter(None, dict.fromkeys(notes))]
