"""The table for a paper: each group's winner, chosen on `monitor` and shown by another metric."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from dlk.config import is_lineage
from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.report import cautions
from dlk.report.columns import short_path
from dlk.report.leaderboard import Leaderboard, Setting, load, test_metric_for
from dlk.report.noise import Stat, weigh
from dlk.report.wording import counted, counts_text, stat_text, value_text
from dlk.runs.grouping import MISSING, disagree, token
from dlk.runs.plan import study_dir
from dlk.runs.record import usual_mode


@dataclass
class Cell:
    """One group's winner, shown by one metric."""

    board: Leaderboard
    """The leaderboard of its group."""
    metric: str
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


class PaperRow(NamedTuple):
    labels: list[str]
    cells: list[Cell | None]
    """A cell is None for a group without runs."""


class PaperTable(NamedTuple):
    stage: str | None
    header: list[str]
    rows: list[PaperRow]
    caption: str
    mixes_metrics: bool

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells if cell]


def tabulate(
    boards: Sequence[Leaderboard],
    rows: str | None = None,
    columns: str | None = None,
    metric: str | None = None,
    mode: str | None = None,
) -> list[PaperTable]:
    """A table for each stage that has runs. An axis or the metric need not be in them all."""
    boards = [board for board in boards if board.settings]
    down, across = _find_axis(boards, "--rows", rows), _find_axis(boards, "--columns", columns)
    if down and down == across:
        raise ConfigError(Diagnostic(f'"{down}" cannot be both the rows and the columns.'))
    metrics = list(dict.fromkeys(name for board in boards for name in board.metrics))
    if metric is not None and metric not in metrics:
        hint = f"{did_you_mean(metric, metrics)}They report: {', '.join(metrics)}."
        raise ConfigError(Diagnostic(f'--metric: no run reports "{metric}".', hint=hint))
    tables = []
    for board in boards:
        header, body = _arrange(board, *_lay_out(board, down, across), metric)
        earlier = _earlier(board, boards)
        caption = [*_finish(board, earlier, body, mode), *_absences(board, earlier)]
        shown = {cell.metric for row in body for cell in row.cells if cell}
        tables.append(PaperTable(board.stage, header, body, " ".join(caption), len(shown) > 1))
    return tables


def _earlier(board: Leaderboard, boards: Sequence[Leaderboard]) -> list[Leaderboard]:
    """The stages that a board went on from, nearest first, even if only its folder was named."""
    lineage, folder = board.settings[0].first.record.follows, board.save_dir.resolve()
    if not is_lineage(lineage) or (study := study_dir(folder)) == folder:
        return []
    known = {each.stage: each for each in boards}
    names = [each["stage"] for each in reversed(lineage)]
    found = (known.get(name) or replace(load(study / name), stage=name) for name in names)
    return list(itertools.takewhile(lambda each: each.settings, found))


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
    raise ConfigError(Diagnostic(f'{flag}: "{typed}" does not name one compared axis.', hint=hint))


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


def _arrange(
    board: Leaderboard, down: list[str], across: list[str], metric: str | None
) -> tuple[list[str], list[PaperRow]]:
    labels: dict[Hashable, list[str]] = {}
    titles: dict[Hashable, str] = {}
    grid: dict[tuple[Hashable, Hashable], Cell] = {}
    for each in board.groups:
        row, column = (
            tuple(token(each.group.get(a, MISSING)) for a in axes) for axes in (down, across)
        )
        labels[row] = [_label(each.group, axis) for axis in down]
        monitor = each.comparisons[0].monitor
        shown = metric or (
            test_metric_for(monitor) if test_metric_for(monitor) in board.metrics else monitor
        )
        titles[column] = ", ".join(_title(each.group, axis) for axis in across)
        grid[row, column] = _cell(each, shown)
    rows = [PaperRow(labels[row], [grid.get((row, column)) for column in titles]) for row in labels]
    return [*down, *(titles.values() if across else [_metrics(grid.values())])], rows


def _finish(
    board: Leaderboard, earlier: list[Leaderboard], rows: list[PaperRow], mode: str | None
) -> list[str]:
    """Mark the cells, and return the sentences that explain them."""
    columns = [list(filter(None, each)) for each in zip(*(row.cells for row in rows), strict=True)]
    cells = [cell for column in columns for cell in column]
    sizes = {cell.stat.n for cell in cells if cell.stat and not cell.lack}
    for cell in cells:
        cell.shows_n = len(sizes) > 1 and not cell.lack
    sizes = sizes or {cell.stat.n for cell in cells if cell.stat}
    caption = _how_chosen(board, earlier, cells, sizes)
    for column in columns if rows[1:] else ():
        caption += _embolden(board, column, mode)
    if any(cell.lack for cell in cells):
        caption.append(
            "An incomplete cell lacks some of its runs, so it may change, and is never bold."
        )
    if any(cell.is_stale for cell in cells):
        caption.append("A stale cell rests on runs whose code or data has since changed.")
    if len(cells) < len(rows) * len(columns):
        caption.append("A dash is a group without runs.")
    return list(dict.fromkeys(caption))


def _absences(board: Leaderboard, earlier: list[Leaderboard]) -> Iterator[str]:
    """What might have changed the table, and has no cell to say so."""
    if absent := board.planned.keys() - {setting.group_key for setting in board.settings}:
        yield f"The table is incomplete, with {counted(len(absent), 'group')} not started."
    lineages = (each.settings[0].first.record.follows for each in board.groups)
    origins = [origin for each in lineages if is_lineage(each) for origin in each]
    for before in earlier:
        ours = [origin["group"] for origin in origins if origin["stage"] == before.stage]
        followed = [e for e in before.groups if not all(disagree(e.group, g) for g in ours)]
        if before is earlier[0] and (left := len(before.groups) - len(followed)) > len(absent):
            yield f"It has no runs for {counted(left, 'group')} of stage {before.stage}."
        if count := sum(bool(each.to_go) for each in followed):
            yield (
                f"The table may change, as stage {before.stage} has runs to go in"
                f" {counted(count, 'group')}."
            )
    losers = (s for each in board.groups if each.best for s in each.settings if s is not each.best)
    if failed := sum(run.state == "failed" for setting in losers for run in setting.runs):
        yield f"Among the settings that did not win, {counted(failed, 'run')} failed."


def _label(group: dict[str, Any], axis: str) -> str:
    return value_text(group[axis]) if axis in group else "-"


def _title(group: dict[str, Any], axis: str) -> str:
    """A column's heading. A name speaks for itself, and a number gets its axis."""
    label = _label(group, axis)
    return label if isinstance(group.get(axis), str | dict) else f"{axis}={label}"


def _cell(board: Leaderboard, metric: str) -> Cell:
    best, runs = board.best, [run for run, _ in board.runs]
    stat = best.stat(metric) if best else None
    if best and stat:
        wanted = max(len(best.counted) + len(best.missing), *(s.n for s in board.ranked or [best]))
        if stat.n < wanted:
            return Cell(board, metric, stat, f"{stat.n} of {counted(wanted, board.replicate_noun)}")
    if board.to_go:
        return Cell(board, metric, stat, f"{counted(*board.to_go)} to go")
    if stat:
        return Cell(board, metric, stat, "")
    if any(run.state == "done" for run in runs):
        return Cell(board, metric, None, f"no {metric if best else board.comparisons[0].monitor}")
    return Cell(board, metric, None, counts_text(runs))


def _metrics(cells: Iterable[Cell]) -> str:
    return " or ".join(dict.fromkeys(cell.metric for cell in cells))


def _how_chosen(
    board: Leaderboard, earlier: list[Leaderboard], cells: list[Cell], sizes: set[int]
) -> list[str]:
    chooser = next((b for b in (board, *earlier) if len(b.settings) > len(b.groups)), board)
    monitors = list(dict.fromkeys(each.comparisons[0].monitor for each in chooser.groups))
    winner = "is its group's winner"
    if chooser is not board:
        winner = f"goes on from its group's winner in stage {chooser.stage}"
    noun, low, high = board.replicate_noun, min(sizes, default=0), max(sizes, default=0)
    n = f"n = {counted(high, noun) if low == high else f'{low} to {high} {noun}s'}"
    sentences = [
        f"{f'Stage {board.stage}: ' if board.stage else ''}{_metrics(cells)},"
        f" {'mean ± sd over' if high > 1 else 'with'} {n}.",
        f"Each cell {winner}, chosen by mean {' or '.join(monitors)}.",
    ]
    if any(cell.metric in monitors and cell.board.ranked[1:] for cell in cells):
        sentences.append("As the metric shown also chose, it flatters the winners.")
    return sentences


def _mode(board: Leaderboard, metric: str) -> str | None:
    for monitor, mode, *_ in board.comparisons:
        if test_metric_for(metric) == test_metric_for(monitor):
            return mode
    return usual_mode(metric)


def _embolden(board: Leaderboard, column: list[Cell], mode: str | None) -> Iterator[str]:
    """Mark the best of a column's complete cells and its rivals, and say what that means."""
    cells = [cell for cell in column if not cell.lack]
    if not cells:
        return
    metric, noun = cells[0].metric, board.replicate_noun
    if any(cell.metric != metric for cell in cells):
        yield "Nothing is bold in a column that mixes metrics: give --metric."
        return
    if not (mode := mode or _mode(cells[0].board, metric)):
        yield f"Nothing is bold, as dlk does not know if more {metric} is better: give --mode."
        return
    means = [
        (cell.stat.mean, bool(cell.lack)) for cell in column if cell.stat and cell.metric == metric
    ]
    if min((-mean if mode == "max" else mean, lacks) for mean, lacks in means)[1]:
        yield "Nothing is bold in a column that an incomplete cell leads."
        return
    losses = [cell.winner.losses(metric, mode) for cell in cells]
    best, *others = sorted(range(len(cells)), key=lambda i: Stat.of([*losses[i].values()]).mean)
    leads = weigh(losses[best], [losses[other] for other in others])
    cells[best].bold = True
    for other, lead in zip(others, leads, strict=True):
        cells[other].bold = lead.is_close
    yield (
        "Bold is the best of a column, and whatever is within noise of it"
        f" (t-test paired by {noun}, Holm's correction, 95%)."
    )
    if any(lead.finding in ("single", "flat") for lead in leads):
        yield "Noise cannot be judged from one score, or from scores that never vary."
    if any(lead.finding == "noise" and lead.pairs == 2 for lead in leads):
        yield f"Two {noun}s can tell only a very wide gap from noise."
    winners = [cell.winner for cell in cells]
    if note := cautions.different_losses(board, winners, metric):
        yield note
    if _use_different_data(winners):
        yield "The rows of a column used different data, so they are not comparable."


def _use_different_data(winners: Sequence[Setting]) -> bool:
    """Whether the winners' data differs. Two datamodules hash a file apart, so its path decides."""
    by_reader: dict[object, list[Setting]] = {}
    for winner in winners:
        reader = winner.first.record.values.get("task.datamodule._name")
        by_reader.setdefault(reader, []).append(winner)
    paths = set()
    for winner, *_ in by_reader.values():
        with contextlib.suppress(ConfigError, KeyError):
            paths.add((winner.first.folder.read_config() or {})["root"]["config"]["data_path"])
    return len(paths - {None}) > 1 or any(map(cautions.use_different_data, by_reader.values()))
