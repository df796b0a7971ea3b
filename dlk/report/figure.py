"""What `dlk plot` shows: learning curves, or a score against a searched value or a cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from dlk.config import VARIANT
from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.report import cautions, curves, wording
from dlk.report.columns import ValueColumn, matching
from dlk.report.leaderboard import Leaderboard, check_metric, test_metric_for
from dlk.report.noise import Stat
from dlk.report.ranking import Setting
from dlk.runs.grouping import DATA, token
from dlk.runs.record import Objective

_MOST_CURVES = 5
_MOST_NAMED = 6
_INFEASIBLE = "breaks _require"


@dataclass
class Series:
    """Points that are drawn alike, with one entry in the legend if they have a label."""

    kind: Literal["curve", "line", "points", "faint", "crosses", "front"]
    label: str
    x: list[Any]
    y: list[Stat]


@dataclass
class Panel:
    """One pair of axes. Scores of different data sets never share one."""

    title: str
    x: str
    y: str
    series: list[Series] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What it leaves out or takes for granted, for the command to say."""


@dataclass
class _Entry:
    """One ranking of one group, which a figure shows as one line or one kind of mark."""

    group: Leaderboard
    settings: list[Setting]
    """The finished ones, best first. Those that lack a replicate count only if the best does."""
    label: str


def panels(
    boards: Sequence[Leaderboard], x: str | None, y: str | None, x_mode: str | None = None
) -> list[Panel]:
    """The panels of a figure, from the last stage that has something to show along `x`."""
    boards = [board for board in boards if any(s.state == "done" for s in board.settings)]
    if not boards:
        raise ConfigError("There is nothing to plot, as no run is done.")
    if x is None or x in ("step", "epoch"):
        return _fill(boards[-1], "", y, partial(_curves, x))
    if y:
        check_metric(boards, "--y", y)
    # The stage that tuned a value goes before a later one, whose groups only inherit their own.
    for board in sorted(boards, key=lambda b: any(_column(group, x) for group in b.groups))[::-1]:
        if column := _column(board, x):
            return _fill(board, column.label, y, partial(_by_value, column))
    for board in reversed(boards):
        if x in board.metrics + board.costs and board.settings[1:]:
            return _fill(board, "", y, partial(_pareto, x, x_mode))
    names = ["step", "epoch"]
    for board in (board for board in boards if board.settings[1:]):
        names += [c.label for c in board.setting_columns if _column(board, c.label)]
        names += board.metrics + board.costs
    hint = f"{did_you_mean(x, names)}It can be: {', '.join(dict.fromkeys(names))}."
    message = f'--x: "{x}" does not name one value or metric in which settings differ.'
    raise ConfigError(Diagnostic(message, hint=hint))


def _column(board: Leaderboard, typed: str) -> ValueColumn | None:
    """The one column that a user means by `typed`, if the settings differ in it."""
    columns = {column.label: column for column in board.setting_columns}
    label = matching(typed, {label: column.path for label, column in columns.items()})
    values = {token(setting.cells.get(label or "")) for setting in board.settings}
    return columns[label] if label and len(values) > 1 else None


def _fill(
    board: Leaderboard, along: str, y: str | None, fill: Callable[[Panel, list[_Entry]], None]
) -> list[Panel]:
    """A panel for each compared data set and monitor, unless the data set is `along` the axis."""
    found: dict[tuple[str, str], list[_Entry]] = defaultdict(list)
    left_out = 0
    for group in board.groups:
        paths = group.settings[0].first.record.paths
        values = {key: value for key, value in group.group.items() if key != along}
        data = [wording.value_text(values.pop(k)) for k in list(values) if paths.get(k) == DATA]
        named = [wording.value_text(values.pop(VARIANT))] if VARIANT in values else []
        named += [wording.group_text(values, board.short)] if values else []
        for ranking in group.rivals:
            done = [setting for setting in ranking if setting.state == "done"]
            words = list(named)
            if group.rivals[1:] and along not in (c.label for c in group.tuned_columns):
                words.append(wording.comparison_text(group, ranking[0].comparison))
            label = ", ".join(words + ["stale"] * ranking[0].is_stale)
            shown = [setting for setting in done if done[0].missing or not setting.missing]
            left_out += len(ranking) - len(shown)
            if shown:
                key = "".join(data), y or ranking[0].comparison.monitor
                found[key].append(_Entry(group, shown, label))
    notes = [f"Left out as pruned, failed or unfinished: {wording.counted(left_out, 'setting')}."]
    result = [Panel(title, "", metric, notes=notes * bool(left_out)) for title, metric in found]
    for panel, entries in zip(result, found.values(), strict=True):
        fill(panel, entries)
        panel.series = [series for series in panel.series if series.x]
    if not any(panel.series for panel in result):
        raise ConfigError(f"There is nothing to plot, as no finished setting has {result[0].y}.")
    return [panel for panel in result if panel.series]


def _curves(x: str | None, panel: Panel, entries: list[_Entry]) -> None:
    """Each group's winner, or without groups the best settings."""
    found, faults = [], list[Diagnostic]()
    for entry in entries:
        for setting in entry.settings[: 1 if entries[1:] else _MOST_CURVES]:
            histories = [curves.read_history(run, faults) for run in curves.averaged(setting)]
            pooled = curves.pool(histories, curves.MOST_POINTS, while_all_last=True)
            label = entry.label if entries[1:] else wording.full_text(entry.group, setting)
            found.append((label + f" ({_INFEASIBLE})" * setting.is_infeasible, pooled))
    panel.notes += cautions.left_out(faults)
    if not any(panel.y in pooled for _, pooled in found):
        names = list(dict.fromkeys(name for _, pooled in found for name in pooled))
        hint = f"{did_you_mean(panel.y, names)}With --y, name one of: {', '.join(names)}."
        hint = hint if names else "With --x, name a searched value or a cost."
        raise ConfigError(Diagnostic(f'no history has "{panel.y}".', hint=hint))
    shown = [(label, pooled[panel.y]) for label, pooled in found if panel.y in pooled]
    epochs = [curve["epoch"] for _, curve in shown]
    if x == "epoch" and any(None in each for each in epochs):
        raise ConfigError(Diagnostic("--x: some reports have no epoch.", hint="Use --x step."))
    panel.x = x or ("epoch" if all(len({*e} - {None}) == len(e) for e in epochs) else "step")
    for label, curve in shown:
        sds = curve.get("sd", [None] * len(curve["mean"]))
        # Of several reports in one epoch, the last stands for it.
        at = {
            x: Stat(m, sd, 0) for x, m, sd in zip(curve[panel.x], curve["mean"], sds, strict=True)
        }
        panel.series.append(Series("curve", label, [*at], [*at.values()]))


def _by_value(column: ValueColumn, panel: Panel, entries: list[_Entry]) -> None:
    """At each value the setting that ranks best there, with the others faint behind it."""
    panel.x = entries[0].group.short[column.label]
    best: dict[str, dict[object, tuple[Any, Stat]]] = defaultdict(dict)
    others, out = Series("faint", "other settings", [], []), Series("crosses", _INFEASIBLE, [], [])
    for entry in entries:
        for setting in entry.settings:
            if column.label not in setting.cells or not (stat := setting.stat(panel.y)):
                continue
            value = setting.cells[column.label]
            if setting.is_infeasible or token(value) in best[entry.label]:
                behind = out if setting.is_infeasible else others
                behind.x.append(value)
                behind.y.append(stat)
            else:
                best[entry.label][token(value)] = value, stat
    # Where each of a sampler's values is one trial, a line through them would show only noise.
    is_sampled = not others.x and entries[0].settings[0].first.record.trial is not None
    for label, points in best.items():
        label = label or ("best at each value" if others.x else "")
        x, y = map(list, zip(*points.values(), strict=True))
        panel.series.append(Series("points" if is_sampled else "line", label, x, y))
    panel.series += [out] if len(best) > 1 else [others, out]


def _pareto(cost: str, mode: str | None, panel: Panel, entries: list[_Entry]) -> None:
    """Every setting, and a line through those that no other beats in both score and cost."""
    board, panel.x = entries[0].group, cost
    points = {
        setting: (x.mean, y)
        for entry in entries
        for setting in entry.settings
        if (x := setting.stat(cost)) and (y := setting.stat(panel.y))
    }

    def series(kind: Any, label: str, settings: list[Setting]) -> Series:
        return Series(
            kind, label, [points[s][0] for s in settings], [points[s][1] for s in settings]
        )

    # Test metrics never choose, so their front is that of their validation metric.
    chooser = next((name for name in board.metrics if test_metric_for(name) == panel.y), panel.y)
    mode, score_mode = mode or board.mode(cost), board.mode(chooser)
    if not score_mode:
        panel.notes.append(f"There is no front, as dlk does not know if more {chooser} is better.")
    elif not mode:
        panel.notes.append(f"The front takes {cost} for a cost. If more is better: --x-mode max.")
    goals = [Objective(cost, mode or "min"), Objective(chooser, score_mode or "min")]
    losses = {
        setting: [goal.loss((stat := setting.stat(goal.monitor)) and stat.mean) for goal in goals]
        for setting in [each for each in points if not each.is_stale] or points
    }
    front: list[Setting] = []
    for setting in sorted(losses, key=losses.__getitem__) if score_mode else ():
        loss, bar = losses[setting][1], losses[front[-1]][1] if front else math.inf
        if loss < bar and not math.isclose(loss, bar, rel_tol=1e-6):  # a float32's rounding
            front.append(setting)
    panel.series.append(series("front", "Pareto front", front))
    if entries[1:] or not 0 < len(front) <= _MOST_NAMED:
        for entry in entries:
            own = [s for s in entry.settings if s in points and not s.is_infeasible]
            panel.series.append(series("points", entry.label, own))
    else:
        named = (setting for setting in front if not setting.is_infeasible)
        panel.series += (series("points", wording.full_text(board, s), [s]) for s in named)
        others = [s for s in points if s not in front and not s.is_infeasible]
        panel.series.append(series("faint", "other settings", others))
    panel.series.append(series("crosses", _INFEASIBLE, [s for s in points if s.is_infeasible]))
