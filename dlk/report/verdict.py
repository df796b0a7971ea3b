"""The answer for one group: which setting won, and whether its lead can be believed."""

from __future__ import annotations

from dlk.report.leaderboard import Leaderboard, Setting, test_metric_for
from dlk.report.wording import (
    counted,
    counts_text,
    number_text,
    setting_text,
    stat_text,
    value_text,
)
from dlk.runs.grouping import MISSING, token


def title(board: Leaderboard) -> str:
    is_running = any(run.state == "running" for run, _ in board.runs)
    return "Best so far" if is_running else "Winner" if board.settings[1:] else "Result"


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
    scores = f"{monitor} {stat_text(best.score)}"
    if best.missing:
        scores += f" over {best.n} of {counted(best.n + len(best.missing), board.replicate_noun)}"
    elif best.n > 1:
        scores += f" over {counted(best.n, board.replicate_noun)}"
    if test_metric_for(monitor) != monitor and (test := best.stat(test_metric_for(monitor))):
        scores += f" ({test_metric_for(monitor)} {stat_text(test)})"
    result = f"{title(board)}: {setting_text(board, best)}, with {scores}."
    return [result, _margin(board)] if board.leads else [result]


def _margin(board: Leaderboard) -> str:
    best, second = board.ranked[:2]
    assert best.score and second.score
    lead, *further = board.leads.values()
    noun, other = board.replicate_noun, _runner_up(board, best, second)
    gap = abs(best.score.mean - second.score.mean)
    is_on_fewer = 0 < lead.pairs < max(best.n, second.n)
    if lead.finding == "tie" and not is_on_fewer:
        return f"It ties with {other}{', but for a rounding error' if gap else ''}."
    opening = f"It leads {other} by {_size(gap)}"
    if is_on_fewer:
        shared = f"the {counted(lead.pairs, noun)} that they share"
        if lead.finding == "tie" or lead.size < 0:
            outcome = "ties" if lead.finding == "tie" else f"trails by {_size(-lead.size)}"
            return f"{opening}, but {outcome} on {shared}."
        opening += f" (by {_size(lead.size)} on {shared})"
    if lead.finding == "single":
        side = "each" if best.n == second.n else "on one side"
        return (
            f"{opening}; with one {noun} {side}, that may be chance. Search over seed to find out."
        )
    if lead.finding == "flat":
        return f"{opening}. No {noun} changes either score, so chance cannot be ruled out."
    test = f"({'paired ' if lead.pairs else ''}t-test, 95%)"
    if lead.is_very_close:
        alike = sum(each.is_very_close for each in further)
        more = f" The same holds for {counted(alike, 'more setting')}." if alike else ""
        return f"{opening}, which is within {noun} noise {test}.{more}"
    if lead.is_close:
        return (
            f"{opening}, which is within {noun} noise for the best of {len(board.ranked):,} {test}."
        )
    close = sum(each.is_close for each in further)
    if close:
        return f"{opening}, but is within {noun} noise of {counted(close, 'setting')} further down."
    if best.missing:
        return f"{opening}, but only on the {noun}s for which it has a score."
    runs = [*best.counted.values(), *second.counted.values()]
    kinds = {r.folder.code(r.record).version if r.record.stale else None for r in runs}
    if len(kinds) > 1 or any(run.record.changed_mid_run for run in runs):
        return f"{opening}, but some of these runs are stale, which may be the cause."
    untested = sum(each.finding != "clear" for each in further)
    rest = (
        f" It could not be tested against {counted(untested, 'other setting')}." if untested else ""
    )
    return f"{opening}, more than the {noun}s explain {test}.{rest}"


def _runner_up(board: Leaderboard, best: Setting, second: Setting) -> str:
    changes = ", ".join(
        f"{label}={value_text(second.cells[label]) if label in second.cells else '-'}"
        for label in (column.label for column in board.setting_columns)
        if token(best.cells.get(label, MISSING)) != token(second.cells.get(label, MISSING))
    )
    return f"the runner-up ({changes or second.first.name})"


def _size(gap: float) -> str:
    return f"{gap:.2g}" if gap < 0.001 else number_text(gap)
