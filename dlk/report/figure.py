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
from dlk.report import curves, wording
from dlk.report.columns import ValueColumn, matching
from dlk.report.leaderboard import Leaderboard, check_metric, test_metric_for
from dlk.report.noise import Stat
from dlk.report.ranking import Setting, Standing
from dlk.runs.grouping import DATA, token
from dlk.runs.record import Objective

_MOST_CURVES = 5
_MOST_NAMED = 6


@dataclass
class Series:
    """Points that are drawn alike, with one entry in the legend if they have a label."""

    kind: Literal["curve", "line", "points", "faint", "front"]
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


@dataclass
class _Entry:
    """One ranking of one group, which a figure shows as one line or one kind of mark."""

    group: Leaderboard
    settings: list[Setting]
    """The finished ones, best first. Those that lack a replicate count only if all do."""
    label: str


def panels(
    boards: Sequence[Leaderboard], x: str | None, y: str | None, faults: list[Diagnostic]
) -> list[Panel]:
    """The panels of a figure, from the last stage that has something to show along `x`."""
    boards = [board for board in boards if any(s.state == "done" for s in board.settings)]
    if not boards:
        raise ConfigError("There is nothing to plot, as no run is done.")
    if x is None or x in ("step", "epoch"):
        return _fill(boards[-1], "", y, partial(_curves, x, faults))
    if y:
        check_metric(boards, "--y", y)
    for board in reversed(boards):
        if x in board.metrics + board.costs and board.settings[1:]:
            return _fill(board, "", y, partial(_pareto, x))
        if column := _column(board, x):
            return _fill(board, column.label, y, partial(_by_value, column))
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
            if done:
                entry = _Entry(group, [s for s in done if not s.missing] or done, label)
                found["".join(data), y or ranking[0].comparison.monitor].append(entry)
    result = [Panel(title, "", metric) for title, metric in found]
    for panel, entries in zip(result, found.values(), strict=True):
        fill(panel, entries)
        panel.series = [series for series in panel.series if series.x]
    if not any(panel.series for panel in result):
        raise ConfigError(f"There is nothing to plot, as no finished setting has {result[0].y}.")
    return [panel for panel in result if panel.series]


def _curves(x: str | None, faults: list[Diagnostic], panel: Panel, entries: list[_Entry]) -> None:
    """Each group's winner, or without groups the best settings."""
    found = []
    for entry in entries:
        for setting in entry.settings[: 1 if entries[1:] else _MOST_CURVES]:
            histories = [curves.read_history(run, faults) for run in curves.averaged(setting)]
            pooled = curves.pool(histories, curves.MOST_POINTS, while_all_last=True)
            label = entry.label if entries[1:] else wording.full_text(entry.group, setting)
            found.append((label, pooled))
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
        stats = [Stat(mean, sd, 0) for mean, sd in zip(curve["mean"], sds, strict=True)]
        panel.series.append(Series("curve", label, curve[panel.x], stats))


def _by_value(column: ValueColumn, panel: Panel, entries: list[_Entry]) -> None:
    """At each value the setting that ranks best there, with the others faint behind it."""
    panel.x = entries[0].group.short[column.label]
    best: dict[str, dict[object, tuple[Any, Stat]]] = defaultdict(dict)
    others = Series("faint", "other settings", [], [])
    for entry in entries:
        for setting in (each for each in entry.settings if column.label in each.cells):
            value, stat = setting.cells[column.label], setting.stat(panel.y)
            if stat and best[entry.label].setdefault(token(value), (value, stat))[1] is not stat:
                others.x.append(value)
                others.y.append(stat)
    # Each of a sampler's values is one trial, and a line through those would show only noise.
    is_sampled = any(entry.settings[0].first.record.trial is not None for entry in entries)
    for label, points in best.items():
        label = label or ("best at each value" if others.x else "")
        x, y = map(list, zip(*points.values(), strict=True))
        panel.series.append(Series("points" if is_sampled else "line", label, x, y))
    panel.series += [] if len(best) > 1 else [others]


def _pareto(cost: str, panel: Panel, entries: list[_Entry]) -> None:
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
    goals = [Objective(name, board.mode(name) or "min") for name in (cost, chooser)]
    losses = {
        setting: [goal.loss((stat := setting.stat(goal.monitor)) and stat.mean) for goal in goals]
        for setting in [each for each in points if not each.is_stale] or points
    }
    front: list[Setting] = []
    for setting in sorted(losses, key=losses.__getitem__) if board.mode(chooser) else ():
        loss, bar = losses[setting][1], losses[front[-1]][1] if front else math.inf
        if loss < bar and not math.isclose(loss, bar, rel_tol=1e-6):  # a float32's rounding
            front.append(setting)
    panel.series.append(series("front", "Pareto front", front))
    if entries[1:] or not 0 < len(front) <= _MOST_NAMED:
        for entry in entries:
            own = [setting for setting in entry.settings if setting in points]
            panel.series.append(series("points", entry.label, own))
        return
    for setting in front:
        mark = " (breaks _require)" * (setting.standing is Standing.INFEASIBLE)
        panel.series.append(series("points", wording.full_text(board, setting) + mark, [setting]))
    panel.series.append(series("faint", "other settings", [s for s in points if s not in front]))
