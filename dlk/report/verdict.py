"""The answer: which setting won, by how much, and what to be wary of."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from dlk.report.columns import MISSING, token
from dlk.report.leaderboard import Leaderboard, Setting, Stat, twin
from dlk.report.wording import (
    counted,
    counts_text,
    number_text,
    setting_text,
    stat_text,
    value_text,
)
from dlk.runs.store import is_number

_MANY_VALUES = 12
_T_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


def critical_t(freedom: int) -> float:
    """Student's two-sided 95% bound, to 0.002. Importing scipy would double a command's time."""
    if freedom <= len(_T_975):
        return _T_975[freedom - 1]
    return 1.96 + 2.372 / freedom + 3.05 / freedom**2


def within_noise(a: Stat, b: Stat) -> bool:
    """Whether a two-sample t-test with pooled variance fails to tell the means apart at 95%."""
    freedom = a.n + b.n - 2
    if not freedom:
        return False
    sd = math.hypot(*((s.sd or 0) * math.sqrt((s.n - 1) / freedom) for s in (a, b)))
    return abs(a.mean - b.mean) <= critical_t(freedom) * sd * math.sqrt(1 / a.n + 1 / b.n)


def rivals(board: Leaderboard) -> list[Setting]:
    """The settings that are within seed noise of the winner."""
    top = board.best.score if board.best else None
    return [s for s in board.ranked[1:] if top and s.score and within_noise(top, s.score)]


def is_running(board: Leaderboard) -> bool:
    return any(run.state == "running" for run, _ in board.runs)


def answer(board: Leaderboard) -> list[str]:
    """The winner in a sentence, and its lead in another."""
    best = board.best
    if not board.settings:
        return ["There are no runs."]
    monitor = board.comparisons[0].monitor
    if best is None:
        if any(setting.state == "done" for setting in board.settings):
            return [f"No winner: no finished run reports {monitor}. Is there a valid split?"]
        return [f"No winner: no run is done ({counts_text(run for run, _ in board.runs)})."]
    if best.score is None:
        return [f"Finished: {setting_text(board, best)}. It reports no {monitor} to rank by."]
    title = "Best so far" if is_running(board) else "Winner" if board.settings[1:] else "Result"
    scores = f"{monitor} {stat_text(best.score)}"
    if best.score.n > 1:
        scores += f" over {best.score.n} seeds"
    if twin(monitor) != monitor and (test := best.stat(twin(monitor))):
        scores += f" ({twin(monitor)} {stat_text(test)})"
    return [f"{title}: {setting_text(board, best)}, with {scores}.", *margin(board)]


def margin(board: Leaderboard) -> list[str]:
    if len(board.ranked) < 2:
        return []
    best, second = board.ranked[:2]
    assert best.score and second.score
    gap = abs(best.score.mean - second.score.mean)
    changes = ", ".join(
        f"{label}={value_text(second.cells[label]) if label in second.cells else '-'}"
        for label in (column.label for column in board.setting_columns)
        if token(best.cells.get(label, MISSING)) != token(second.cells.get(label, MISSING))
    )
    other = f"the runner-up ({changes or second.first.name})"
    size = f"{gap:.2g}" if gap < 0.001 else number_text(gap)
    lead = f"It leads {other} by {size}" if gap else f"It ties with {other}"
    close = rivals(board)
    if best.score.n == second.score.n == 1:
        return [f"{lead}; with one seed each, that may be chance. Search over seed to find out."]
    if second in close:
        more = (
            f" The same holds for {counted(len(close) - 1, 'more setting')}." if close[1:] else ""
        )
        return [f"{lead}, which is within seed noise (t-test, 95%).{more}"]
    if close:
        noisy = f"{counted(len(close), 'setting')} further down cannot be told from it"
        return [f"{lead}, a clear gap, but {noisy}: within seed noise (t-test, 95%)."]
    return [f"{lead}, more than the seeds explain (t-test, 95%)."]


def cautions(board: Leaderboard) -> list[str]:
    notes = [*_edges(board), *incomparable(board)]
    if board.best and (left := [run for run in board.best.runs if run.state != "done"]):
        notes.append(f"The winner's mean leaves out some of its seeds: {counts_text(left)}.")
    if stale := sum(bool(run.record.stale) for run, _ in board.runs):
        notes.append(
            f"Stale: {counted(stale, 'run')} trained with code that has since changed."
            " --restart trains anew."
        )
    return notes


def left_out(board: Leaderboard) -> list[str]:
    return [f"Left out: {fault.place}: {fault.message}" for fault in board.damaged]


def _edges(board: Leaderboard) -> Iterator[str]:
    if not board.ranked[1:]:
        return
    best = board.ranked[0]
    peers = [setting for setting in board.settings if setting.comparison == best.comparison]
    for column in board.setting_columns:
        value = _magnitude(best.cells.get(column.label))
        tried = {x for s in peers if (x := _magnitude(s.cells.get(column.label))) is not None}
        # Of two values, either is an edge; and below a smallest value of 0 there is little to try.
        if not (column.searched and value and len(tried) > 2):
            continue
        low, high = min(tried), max(tried)
        scale = math.log if low > 0 and high > 20 * low else float
        place = (scale(value) - scale(low)) / (scale(high) - scale(low))
        # A sampler seldom draws the very end of its range.
        reach = 0.05 if len(tried) > _MANY_VALUES else 0
        if min(place, 1 - place) <= reach:
            yield (
                f"{column.label}={value_text(best.cells[column.label])} is at the edge of its range"
                f" ({value_text(low)} to {value_text(high)}):"
                f" try {'smaller' if place < 0.5 else 'larger'} values."
            )


def _magnitude(value: Any) -> float | None:
    """A number, or the one number of a list such as `hidden: [64]`."""
    number = value[0] if isinstance(value, list) and len(value) == 1 else value
    return number if is_number(number) else None


def incomparable(board: Leaderboard) -> Iterator[str]:
    goals = list(dict.fromkeys(f"{c.monitor} ({c.mode})" for c in board.comparisons))
    data = {str(run.record.hashes.get("data")) for run, _ in board.runs}
    causes = ["used different data"] if len(data) > 1 else []
    if len(goals) > 1:
        causes.append(f"monitor {' or '.join(goals)}")
    if causes:
        note = f"These runs {' and '.join(causes)}, so their scores are not comparable."
        if len(board.comparisons) > 1:
            note += " Each group is ranked apart; the winner is from the group trained last."
        yield note
