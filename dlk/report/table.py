"""The table for a paper: each group's winner, chosen on `monitor` and shown by another metric."""

from __future__ import annotations

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dlk.config import VARIANT
from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.report.columns import matching, short_path
from dlk.report.digits import COUNTERS, Digits
from dlk.report.leaderboard import Leaderboard, check_metric, load, test_metric_for
from dlk.report.noise import Stat, weigh
from dlk.report.ranking import UNFINISHED, Setting, loss_shapers
from dlk.report.wording import counted, counts_text, value_text
from dlk.runs.grouping import DATA, MISSING, disagree, token
from dlk.runs.plan import study_dir
from dlk.runs.store import COSTS


@dataclass
class Cell:
    """One group's winner, shown by one metric."""

    board: Leaderboard
    """The leaderboard of its group."""
    metric: str
    stat: Stat | None
    lack: str
    """Why the number is not final, or "" if it is."""
    tried: int
    """How many settings the winner was chosen from, through all its stages."""
    digits: Digits = field(default_factory=Digits)
    bold: bool = False
    shows_n: bool = False

    @property
    def winner(self) -> Setting:
        assert self.board.best
        return self.board.best

    @property
    def is_stale(self) -> bool:
        return self.board.settings[0].is_stale

    @property
    def text(self) -> str:
        if not self.stat:
            return f"incomplete: {self.lack}"
        marks = [f"incomplete: {self.lack}"] if self.lack else []
        marks += [f"n={self.stat.n}"] if self.shows_n else []
        marks += ["stale"] if self.is_stale else []
        return self.digits.stat(self.stat) + (f" ({'; '.join(marks)})" if marks else "")


class PaperRow(NamedTuple):
    labels: list[str]
    cells: list[Cell | None]
    """A cell is None for a group without runs."""


class PaperTable(NamedTuple):
    stage: str | None
    header: list[str]
    rows: list[PaperRow]
    caption: str

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows for cell in row.cells if cell]


class TableOptions(NamedTuple):
    """The flags of `dlk table`."""

    rows: str | None = None
    columns: str | None = None
    metrics: Sequence[str] = ()
    modes: Sequence[str] = ()
    digits: int | None = None
    percent: bool = False


def tabulate(
    boards: Sequence[Leaderboard], options: TableOptions | None = None
) -> list[PaperTable]:
    """A table for each stage that has runs. An axis or a metric need not be in them all."""
    boards, options = [board for board in boards if board.settings], options or TableOptions()
    down = _find_axis(boards, "--rows", options.rows)
    across = _find_axis(boards, "--columns", options.columns)
    if down and down == across:
        raise ConfigError(Diagnostic(f'"{down}" cannot be both the rows and the columns.'))
    for metric in options.metrics:
        check_metric(boards, "--metric", metric)
    if options.modes[1:] and len(options.modes) != len(options.metrics):
        raise ConfigError("Give --mode once, or once for each --metric.")
    tables = []
    for board in boards:
        earlier = _earlier(board, boards)
        axes = _lay_out(board, down, across)
        header, body = _arrange(board, *axes, earlier, options)
        caption = _finish(board, earlier, body, options)
        # The variants are what is compared, also where they lie along the top.
        for way in [axes, axes[::-1]] if VARIANT in axes[1] else [axes]:
            caption += _unequal_tuning(board, body, *way)
        caption += _absences(board, earlier)
        tables.append(PaperTable(board.stage, header, body, " ".join(caption)))
    return tables


def _earlier(board: Leaderboard, boards: Sequence[Leaderboard]) -> list[Leaderboard]:
    """The stages that a board went on from, nearest first, even if only its folder was named."""
    lineage, folder = board.settings[0].first.record.follows, board.save_dir.resolve()
    if (study := study_dir(folder)) == folder:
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
    if found := matching(typed, paths):
        return found
    axes = ", ".join(paths) or "none, as the study has no _variants or _compare"
    hint = f"{did_you_mean(typed, paths)}The compared axes are: {axes}."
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
    data = [axis for axis in axes if paths.get(axis) == DATA]
    return ([axis for axis in axes if axis not in data], data) if data else (axes[:1], axes[1:])


def _arrange(
    board: Leaderboard,
    down: list[str],
    across: list[str],
    earlier: list[Leaderboard],
    options: TableOptions,
) -> tuple[list[str], list[PaperRow]]:
    """The header and the rows. Several metrics lie side by side, under each value along the top."""
    labels: dict[Hashable, list[str]] = {}
    titles: dict[Hashable, str] = {}
    grid: dict[tuple[Hashable, Hashable], Cell] = {}
    for each in board.groups:
        row, column = (
            tuple(token(each.group.get(a, MISSING)) for a in axes) for axes in (down, across)
        )
        labels[row] = [_label(each.group, axis) for axis in down]
        title = _title(board, each.group, across)
        monitor, tried = each.comparisons[0].monitor, _tried(each, earlier)
        usual = test_metric_for(monitor) if test_metric_for(monitor) in board.metrics else monitor
        for index, metric in enumerate(dict.fromkeys(options.metrics or [usual])):
            name = metric if options.metrics[1:] else ""
            titles[column, index] = ": ".join(filter(None, (title, name)))
            grid[row, (column, index)] = Cell(each, metric, *_score(each, metric), tried)
    rows = [PaperRow(labels[row], [grid.get((row, column)) for column in titles]) for row in labels]
    shown = " or ".join(dict.fromkeys(cell.metric for cell in grid.values()))
    heads = (title or shown for title in titles.values())
    return [*(board.short[axis] for axis in down), *heads], rows


def _tried(group: Leaderboard, earlier: list[Leaderboard]) -> int:
    """How many settings a group's winner was chosen from. A stage with only one chose nothing."""
    lineage = group.settings[0].first.record.follows
    origins = {each["stage"]: each["group"] for each in lineage}
    choosers = [group]
    for before in (board for board in earlier if board.stage in origins):
        choosers += [e for e in before.groups if not disagree(e.group, origins[before.stage])]
    counts = [sum(s.state not in UNFINISHED for s in each.rivals[0]) for each in choosers]
    return sum(count for count in counts if count > 1) or max(counts)


def _finish(
    board: Leaderboard, earlier: list[Leaderboard], rows: list[PaperRow], options: TableOptions
) -> list[str]:
    """Mark the cells, give them their digits, and return the sentences that explain them."""
    columns = [list(filter(None, each)) for each in zip(*(row.cells for row in rows), strict=True)]
    cells = [cell for column in columns for cell in column]
    sizes = {cell.stat.n for cell in cells if cell.stat and not cell.lack}
    for metric in {cell.metric for cell in cells}:
        alike = [cell for cell in cells if cell.metric == metric]
        digits = Digits.of(metric, (cell.stat for cell in alike), options.digits, options.percent)
        for cell in alike:
            cell.digits, cell.shows_n = digits, len(sizes) > 1 and not cell.lack
    sizes = sizes or {cell.stat.n for cell in cells if cell.stat}
    caption = _how_chosen(board, earlier, cells, sizes)
    for column in columns if rows[1:] else ():
        caption += _embolden(board, column, _mode(column[0], options))
    if any(cell.lack for cell in cells):
        caption.append("An incomplete cell lacks some runs, so it may change, and is never bold.")
    if any(cell.is_stale for cell in cells):
        caption.append("A stale cell rests on runs whose code or data has since changed.")
    if any(c.metric == "seconds" and c.stat and c.winner.first.record.fused for c in cells):
        caption.append("A fused run counts the seconds of all that trained with it.")
    return list(dict.fromkeys(caption))


def _unequal_tuning(
    board: Leaderboard, rows: list[PaperRow], rivals: list[str], shared: list[str]
) -> Iterator[str]:
    """Of the groups that differ only in the axes `rivals`, one that was tuned more has an edge."""
    contests: dict[str, dict[str, int]] = defaultdict(dict)
    for cell in (cell for row in rows for cell in row.cells if cell and cell.stat):
        name = "/".join(_label(cell.board.group, axis) for axis in rivals)
        contests[_title(board, cell.board.group, shared)][name] = cell.tried
    titles = defaultdict(list)
    for title, tried in contests.items():
        if len({*tried.values()}) > 1:
            titles[", ".join(f"{name} from {n:,}" for name, n in tried.items())].append(title)
    is_everywhere = [*map(len, titles.values())] == [len(contests)]
    counts = (text if is_everywhere else f"{text} ({', '.join(titles[text])})" for text in titles)
    if titles:
        yield (
            "The winners were chosen from different numbers of settings, which favours those with"
            f" more: {'; '.join(counts)}."
        )


def _absences(board: Leaderboard, earlier: list[Leaderboard]) -> Iterator[str]:
    """What might have changed the table, and has no cell to say so."""
    if absent := board.planned.keys() - {setting.group_key for setting in board.settings}:
        yield f"The table is incomplete, with {counted(len(absent), 'group')} not started."
    lineages = (each.settings[0].first.record.follows for each in board.groups)
    origins = [origin for each in lineages for origin in each]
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


def _title(board: Leaderboard, group: dict[str, Any], axes: list[str]) -> str:
    """A column's heading. A word speaks for itself, and a number gets its axis's name."""
    names = ("" if isinstance(group.get(a), str | dict) else f"{board.short[a]}=" for a in axes)
    return ", ".join(name + _label(group, axis) for name, axis in zip(names, axes, strict=True))


def _score(board: Leaderboard, metric: str) -> tuple[Stat | None, str]:
    """A group's number for its cell, and why that is not final, or ""."""
    best, top = board.best, board.rivals[0][0]
    stat = best.stat(metric) if best else None
    if best and stat:
        wanted = max(len(best.counted) + len(best.missing), *(s.n for s in board.ranked or [best]))
        if stat.n < wanted:
            return stat, f"{stat.n} of {counted(wanted, board.replicate_noun)}"
    if board.to_go or stat:
        return stat, f"{counted(*board.to_go)} to go" if board.to_go else ""
    if board.rivals[1:] or top.is_infeasible:
        return None, "no winner"
    if top.state == "done":
        return None, f"no {metric if best else top.comparison.monitor}"
    return None, counts_text(run for run, _ in board.runs)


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
    names = dict.fromkeys(c.metric + " in percent" * (c.digits.scale == 100) for c in cells)
    sentences = [
        f"{f'Stage {board.stage}: ' if board.stage else ''}{', '.join(names)},"
        f" {'mean ± sd over' if high > 1 else 'with'} {n}.",
        f"Each cell {winner}, chosen by mean {' or '.join(monitors)}.",
    ]
    if any(cell.metric in monitors and cell.board.ranked[1:] for cell in cells):
        sentences.append("As the metric shown also chose, it flatters the winners.")
    return sentences


def _mode(cell: Cell, options: TableOptions) -> str | None:
    """Which end of a cell's metric is best. One --mode for several serves those not known."""
    if options.modes[1:]:
        return options.modes[options.metrics.index(cell.metric)]
    known, given = cell.board.mode(cell.metric), next(iter(options.modes), None)
    return known or given if options.metrics[1:] else given or known


def _embolden(board: Leaderboard, column: list[Cell], mode: str | None) -> Iterator[str]:
    """Mark the best of a column's complete cells and its rivals, and say what that means."""
    column = [cell for cell in column if cell.stat and not cell.is_stale] or column
    cells = [cell for cell in column if not cell.lack]
    if not cells or cells[0].metric in COUNTERS:
        return
    metric, noun, winners = cells[0].metric, board.replicate_noun, [c.winner for c in cells]
    if any(cell.metric != metric for cell in cells):
        yield "Nothing is bold in a column that mixes metrics: give --metric."
        return
    if not mode:
        yield f"Nothing is bold, as dlk does not know if more {metric} is better: give --mode."
        return
    if metric not in COSTS and _use_different_data(winners):
        yield "Nothing is bold in a column whose rows used different data."
        return
    if names := loss_shapers([winner.first.record for winner in winners], metric):
        yield (
            f"Nothing is bold in a column whose rows differ in {', '.join(map(short_path, names))},"
            f" as {metric} may be a different loss for each: give --metric."
        )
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
    tests = " or ".join(dict.fromkeys(e.test for e in leads if e.finding in ("clear", "noise")))
    holm = ", with Holm's correction" if leads[1:] else ""
    rivals = f", and whatever is within noise of it ({tests}{holm})" if tests else ""
    yield f"Bold is the best of a column{rivals}."
    if metric != "parameters" and any(lead.finding in ("single", "flat") for lead in leads):
        yield "Noise cannot be judged from one score, or from scores that never vary."
    if any(lead.finding == "noise" and lead.pairs == 2 for lead in leads):
        yield f"Two {noun}s can tell only a very wide gap from noise."


def _use_different_data(winners: Sequence[Setting]) -> bool:
    """Whether the winners' data differs. Two datamodules hash a file apart, so its path decides."""
    hashes, paths = defaultdict(set), set()
    for winner in winners:
        reader = winner.first.record.values.get("task.datamodule._name")
        for replicate, run in winner.counted.items():  # a pooled data set has its own replicates
            key = reader, None if winner.comparison.data else replicate
            hashes[key].add(run.record.hashes.get("data"))
        with contextlib.suppress(ConfigError, KeyError):
            paths.add((winner.first.folder.read_config() or {})["root"]["config"]["data_path"])
    is_mixed = len({reader for reader, _ in hashes}) > 1 and len(paths - {None}) > 1
    return is_mixed or any(len(each) > 1 for each in hashes.values())
