"""Learning curves: runs' histories, pooled over replicates and thinned for a page or a figure."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.report.leaderboard import Leaderboard
from dlk.report.noise import Stat
from dlk.report.ranking import Setting
from dlk.runs.folder import Row
from dlk.runs.store import StoredRun, is_number

Curve = dict[str, list[Any]]
"""Lists of one length under "step", "epoch", "mean" and, if the runs differ anywhere, "sd"."""

MOST_POINTS = 300
FEWEST_POINTS = 20
POINTS_PER_METRIC = 40_000
LEADERS = 20
_FEW_RUNS = 1000


class PageCurves(NamedTuple):
    """The curves of one stage, each set by metric."""

    of_settings: list[dict[str, Curve]]
    of_runs: dict[StoredRun, dict[str, Curve]]
    """For the runs whose own curve is not their setting's, as far as a page has room."""


def read_history(run: StoredRun, faults: list[Diagnostic]) -> list[Row]:
    """A run's reports. If they cannot be read there are none, and `faults` gains the cause."""
    try:
        return [row for row in run.folder.read_history() if isinstance(row, dict)]
    except (ConfigError, OSError, ValueError) as error:
        faults.append(Diagnostic(f"its history cannot be read: {error}.", Place(run.name)))
        return []


def averaged(setting: Setting) -> list[StoredRun]:
    """The runs in a setting's curves: those in its means, or all if none has finished."""
    return list(setting.counted.values() or setting.runs)


def read_curves(board: Leaderboard, faults: list[Diagnostic]) -> PageCurves:
    """The curves for a page. Beyond the leaders, all settings share a budget of points."""
    share = max(FEWEST_POINTS, min(MOST_POINTS, POINTS_PER_METRIC // len(board.settings)))
    each = max(1, LEADERS // len(board.groups))
    leaders = {setting for group in board.groups for setting in group.settings[:each]}
    own_points = max(FEWEST_POINTS, min(MOST_POINTS, POINTS_PER_METRIC // len(board.runs)))
    found = PageCurves([], {})
    for setting in board.settings:
        histories = {run: read_history(run, faults) for run in setting.runs}
        inside, points = averaged(setting), MOST_POINTS if setting in leaders else share
        found.of_settings.append(pool([histories[run] for run in inside], points))
        has_room = setting in leaders or len(board.runs) <= _FEW_RUNS
        for run in setting.runs if setting.runs[1:] else ():
            if has_room or run.state != "done":
                found.of_runs[run] = pool([histories[run]], own_points)
    return found


def pool(
    histories: Iterable[list[Row]], points: int, *, while_all_last: bool = False
) -> dict[str, Curve]:
    """Each metric's mean and deviation over some runs, at about `points` steps.

    A run counts from its first report to its last, also at steps where only others reported.
    `while_all_last` keeps the stretch that all of them cover, so that no mean jumps as one ends.
    """
    by_run: dict[str, dict[int, dict[float, float]]] = defaultdict(lambda: defaultdict(dict))
    epochs = {}
    for index, rows in enumerate(histories):
        for row in rows:
            if not is_number(step := row.get("step")):
                continue
            for metric, value in row.items():
                if metric != "step" and is_number(value):
                    by_run[metric][index][step] = value
    for reports in by_run.pop("epoch", {}).values():
        epochs.update(reports)
    curves: dict[str, Curve] = {}
    for metric, runs in by_run.items():
        at = _at_each_step(list(runs.values()))
        if while_all_last:
            at = {step: values for step, values in at.items() if len(values) == len(runs)} or at
        steps = _thin(at, points)
        stats = [Stat.of(at[step]) for step in steps]
        curves[metric] = {
            "step": steps,
            "epoch": [epochs.get(step) for step in steps],
            "mean": [float(f"{stat.mean:.5g}") for stat in stats],
        }
        if any(stat.sd for stat in stats):
            curves[metric]["sd"] = [float(f"{stat.sd or 0:.3g}") for stat in stats]
    return curves


def _at_each_step(runs: Sequence[dict[float, float]]) -> dict[float, list[float]]:
    """The runs' values at every step that any has, on straight lines between a run's reports."""
    at: dict[float, list[float]] = {step: [] for step in sorted({s for run in runs for s in run})}
    for run in runs:
        own = sorted(run)
        for step, values in at.items():
            if step in run:
                values.append(run[step])
            elif own[0] < step < own[-1]:
                before, after = own[(place := bisect.bisect(own, step)) - 1], own[place]
                share = (step - before) / (after - before)
                values.append((1 - share) * run[before] + share * run[after])
    return at


def _thin(at: dict[float, list[float]], points: int) -> list[float]:
    """Evenly spaced steps, with the ends and the extremes among them."""
    steps = list(at)
    if len(steps) <= points:
        return steps
    means = {step: sum(values) / len(values) for step, values in at.items()}
    even = {steps[round(i * (len(steps) - 1) / (points - 1))] for i in range(points)}
    return sorted({*even, min(steps, key=means.__getitem__), max(steps, key=means.__getitem__)})
