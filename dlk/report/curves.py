"""Learning curves: each setting's histories, pooled over seeds and thinned for a page."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from dlk.errors import Diagnostic, Place
from dlk.report.leaderboard import Leaderboard, Setting
from dlk.report.noise import Stat
from dlk.runs.store import is_number

Curve = dict[str, list[Any]]

MOST_POINTS = 300
FEWEST_POINTS = 20
POINTS_PER_METRIC = 40_000
LEADERS = 20


def read_curves(board: Leaderboard) -> tuple[list[dict[str, Curve]], list[Diagnostic]]:
    """For each setting, a curve by metric. Beyond the leaders, all share a budget of points."""
    share = max(FEWEST_POINTS, min(MOST_POINTS, POINTS_PER_METRIC // len(board.settings)))
    each = max(1, LEADERS // len(board.groups))
    leaders = {setting for group in board.groups for setting in group.settings[:each]}
    faults: list[Diagnostic] = []
    curves = [
        _pool(setting, MOST_POINTS if setting in leaders else share, faults)
        for setting in board.settings
    ]
    return curves, faults


def _pool(setting: Setting, points: int, faults: list[Diagnostic]) -> dict[str, Curve]:
    by_seed: dict[str, dict[float, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    epochs = {}
    for seed, run in enumerate(setting.counted.values() or setting.runs):
        try:
            rows = run.folder.read_history()
        except (OSError, ValueError) as error:
            faults.append(Diagnostic(f"its history cannot be read: {error}.", Place(run.name)))
            continue
        for row in rows:
            if not (isinstance(row, dict) and is_number(step := row.pop("step", None))):
                continue
            if is_number(epoch := row.pop("epoch", None)):
                epochs[step] = epoch
            for metric, value in row.items():
                if is_number(value):
                    by_seed[metric][step][seed] = value
    curves: dict[str, Curve] = {}
    for metric, at in by_seed.items():
        steps = _thin({step: sum(v.values()) / len(v) for step, v in sorted(at.items())}, points)
        stats = [Stat.of(list(at[step].values())) for step in steps]
        curves[metric] = {
            "step": steps,
            "epoch": [epochs.get(step) for step in steps],
            "mean": [float(f"{stat.mean:.5g}") for stat in stats],
        }
        if any(stat.sd for stat in stats):
            curves[metric]["sd"] = [float(f"{stat.sd or 0:.3g}") for stat in stats]
    return curves


def _thin(means: dict[float, float], points: int) -> list[float]:
    """Evenly spaced steps, with the ends and the extremes among them."""
    steps = list(means)
    if len(steps) <= points:
        return steps
    even = {steps[round(i * (len(steps) - 1) / (points - 1))] for i in range(points)}
    return sorted({*even, min(steps, key=means.__getitem__), max(steps, key=means.__getitem__)})
