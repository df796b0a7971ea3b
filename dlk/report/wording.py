"""Values and numbers as people read them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from dlk.report.leaderboard import Leaderboard, Setting, count_states
from dlk.report.noise import Stat
from dlk.runs.grouping import Comparison
from dlk.runs.store import StoredRun, is_number


def value_text(value: Any) -> str:
    """A config value: a word bare, anything else as JSON, and a sampled float to six digits."""
    if isinstance(value, dict) and list(value) in (["_base"], ["_name"]):
        (value,) = value.values()
    if isinstance(value, str):
        return value or '""'
    if is_number(value) and 1e9 <= abs(value) < 1e300:
        short = f"{value:.6g}"
        if type(value) is float or float(short) == value:
            return short.replace("e+0", "e").replace("e+", "e")
    if type(value) is float:
        return repr(value if len(repr(value)) <= 12 else float(f"{value:.6g}"))
    return str(value) if type(value) is int else json.dumps(value, ensure_ascii=False)


def number_text(value: Any) -> str:
    if not is_number(value):
        return "-" if value is None else value_text(value)
    if type(value) is int and abs(value) < 10**9:
        return str(value)
    size = abs(value)
    if size and not 0.001 <= size < 1e6:
        return f"{value:.2e}"
    return f"{value:.4f}" if size < 100 else f"{value:.2f}"


def stat_text(stat: Stat | None) -> str:
    if stat is None:
        return "-"
    mean = number_text(stat.mean)
    if stat.sd is None:
        return mean
    decimals = len(mean.partition(".")[2])
    plain = decimals and "e" not in mean
    return f"{mean} ± {f'{stat.sd:.{decimals}f}' if plain else number_text(stat.sd)}"


def setting_text(board: Leaderboard, setting: Setting) -> str:
    labels = (column.label for column in board.tuned_columns if column.label in setting.cells)
    pairs = [f"{label}={value_text(setting.cells[label])}" for label in labels]
    return ", ".join(pairs) or setting.first.name


def group_text(group: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in group.items()) or "no group"


def comparison_text(comparison: Comparison) -> str:
    data = f", data {comparison.data[:8]}" if comparison.data not in ("", "None") else ""
    return f"By {comparison.monitor} ({comparison.mode}){data}"


def score_note(board: Leaderboard) -> str:
    managers = {run.record.values.get("task.manager._name") for run, _ in board.runs}
    if managers <= {"lightning", None}:
        monitors = " or ".join(dict.fromkeys(each.monitor for each in board.comparisons))
        return f"A run's scores are those of its best epoch by {monitors}, not of its last."
    if managers <= {"command", "function"}:
        return "A run's scores are the result that it gave, or else those of its best report."
    return "A run's scores are what its manager returned: its best epoch's only if that keeps it."


def states_text(runs: Iterable[StoredRun]) -> str:
    """One state if the runs agree, or else a count of each."""
    runs = list(runs)
    stale = " (stale)" if any(run.record.stale for run in runs) else ""
    if all(run.state == runs[0].state for run in runs):
        return runs[0].state + stale
    return counts_text(runs) + stale


def counts_text(runs: Iterable[StoredRun]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in count_states(runs).items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
