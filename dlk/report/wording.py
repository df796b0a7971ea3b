"""Values and numbers as people read them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from dlk.report.columns import short_path
from dlk.report.digits import Digits
from dlk.report.leaderboard import Leaderboard, count_states
from dlk.report.ranking import Setting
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


def number_text(value: Any, digits: Digits | None = None) -> str:
    """One run's metric, which may be missing or no number."""
    if not is_number(value):
        return "-" if value is None else value_text(value)
    return (digits or Digits()).number(value)


def stat_text(board: Leaderboard, setting: Setting, metric: str) -> str:
    """A setting's mean and standard deviation, with the digits that its leaderboard has."""
    return board.digits[metric].stat(setting.stat(metric))


def setting_text(board: Leaderboard, setting: Setting) -> str:
    """A setting by its tuned values, or by its runs if nothing is tuned."""
    labels = (column.label for column in board.tuned_columns if column.label in setting.cells)
    pairs = [f"{board.short[label]}={value_text(setting.cells[label])}" for label in labels]
    more = " and its replicates" if setting.runs[1:] else ""
    return ", ".join(pairs) or setting.first.name + more


def group_text(group: Mapping[str, Any], short: Mapping[str, str] | None = None) -> str:
    pairs = (f"{(short or {}).get(k, k)}={value_text(value)}" for k, value in group.items())
    return ", ".join(pairs) or "no group"


def full_text(group: Leaderboard, setting: Setting) -> str:
    """A setting with its group, for a chart that shows several groups."""
    words = [group_text(group.group, group.short)] if group.compared else []
    words += [setting_text(group, setting)] if group.tuned_columns or not words else []
    return ", ".join(words) + (" (stale)" if setting.is_stale else "")


def comparison_text(board: Leaderboard, comparison: Comparison) -> str:
    """The heading of one of a group's rankings, with what sets it apart from the others."""
    words = [f"By {comparison.monitor} ({comparison.mode})"]
    if len({each.study for each in board.comparisons}) > 1:
        words.append(f"study {comparison.study}")
    if len({each.data for each in board.comparisons}) > 1:
        words.append(f"data {comparison.data[:8]}")
    for path, value in comparison.measure:
        if value and any((path, value) not in each.measure for each in board.comparisons):
            words.append(f"{short_path(path)}={value}")
    return ", ".join(words + ["stale"] * comparison.stale)


def standing_text(board: Leaderboard, setting: Setting, run: StoredRun | None = None) -> str:
    """The state of a run, or the states of a setting's runs, and whether it is ruled out."""
    runs = [run] if run else setting.runs
    text = runs[0].state if all(each.state == runs[0].state for each in runs) else counts_text(runs)
    if setting.left_race:
        text = f"dropped out after {counted(setting.n, board.replicate_noun)}"
    return text + " (stale)" * setting.is_stale + ", breaks _require" * setting.is_infeasible


def score_note(board: Leaderboard) -> str:
    managers = {run.record.values.get("task.manager._name") for run, _ in board.runs}
    if managers <= {"lightning", None}:
        monitors = " or ".join(dict.fromkeys(each.monitor for each in board.comparisons))
        return f"A run's scores are those of its best epoch by {monitors}, not of its last."
    if managers <= {"command", "function"}:
        return "A run's scores are its result, or what the manager's score takes of its reports."
    return "A run's scores are what its manager returned: its best epoch's only if that keeps it."


def counts_text(runs: Iterable[StoredRun]) -> str:
    return ", ".join(f"{count:,} {state}" for state, count in count_states(runs).items())


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
