"""The answer for one group: which setting won, and whether its lead can be believed."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Iterator

from dlk.report import ranking, wording
from dlk.report.columns import short_path
from dlk.report.leaderboard import Leaderboard, test_metric_for
from dlk.report.ranking import Setting, Standing
from dlk.report.wording import counted, setting_text, stat_text


def title(board: Leaderboard) -> str:
    is_running = any(run.state == "running" for run, _ in board.runs)
    return "Best so far" if is_running else "Winner" if board.settings[1:] else "Result"


def answer(board: Leaderboard) -> list[str]:
    """The winner in a sentence, its lead in another, and who was ruled out."""
    if not board.settings:
        return ["There are no runs."]
    best, monitor = board.best, board.comparisons[0].monitor
    if best is None:
        reason, cure = why_no_winner(board)
        return [f"No winner: {reason}. {cure}".rstrip()]
    if best.score is None:
        return [f"Finished: {setting_text(board, best)}. It reports no {monitor} to rank by."]
    scores = f"{monitor} {stat_text(board, best, monitor)}"
    if best.missing:
        scores += f" over {best.n} of {counted(best.n + len(best.missing), board.replicate_noun)}"
    elif best.n > 1:
        scores += f" over {counted(best.n, board.replicate_noun)}"
    if (test := test_metric_for(monitor)) != monitor and best.stat(test):
        scores += f" ({test} {stat_text(board, best, test)})"
    result = f"{title(board)}: {setting_text(board, best)}, with {scores}."
    has_runner_up = any(each.tier == best.tier for each in board.leads)
    return [result, *([_margin(board)] if has_runner_up else []), *_ruled_out(board)]


def why_no_winner(board: Leaderboard) -> tuple[str, str]:
    """Why a group has no winner, and what would give it one."""
    kinds, top = [each[0].comparison for each in board.rivals], board.settings[0]
    if len({kind.study for kind in kinds}) > 1:
        return "these runs are of different studies", "Give each study its own save_dir."
    if kinds[1:]:
        paths = {path for kind in kinds for path, _ in {*kind.measure} ^ {*kinds[0].measure}}
        what = ", ".join(sorted(map(short_path, paths))) or "their data or monitor"
        cure = "List that axis in _compare, or monitor a metric that they share."
        return f"these runs differ in {what}, so their scores are not comparable", cure
    if top.is_infeasible:
        return f"no setting meets {_required(board)}", f"The best has {why_out(board, top)}."
    if top.state == "done":
        return f"no finished run reports {top.comparison.monitor}", "Is there a valid split?"
    return f"no run is done ({wording.counts_text(run for run, _ in board.runs)})", ""


def why_out(board: Leaderboard, setting: Setting) -> str:
    """The numbers that keep a setting from winning although it has a score, or ""."""
    peers, noun = board.rankings[setting.comparison], board.replicate_noun
    if setting.is_infeasible and (required := ranking.requirement(peers)):
        stats = {name: setting.stat(name) for name in sorted(required.names)}
        return ", ".join(f"{n} {s.mean:.6g}" if s else f"no {n}" for n, s in stats.items())
    if setting.standing is Standing.DROPPED:
        monitor = setting.comparison.monitor
        ours, theirs = (each.losses(monitor, each.comparison.mode) for each in (setting, peers[0]))
        if gaps := [ours[replicate] - theirs[replicate] for replicate in ours.keys() & theirs]:
            gap = statistics.fmean(gaps)
            side = "behind" if gap >= 0 else "ahead of"
            return f"{_size(abs(gap))} {side} the leader on its {counted(len(gaps), noun)}"
    fates = Counter("without a score" if r.state == "done" else r.state for r in setting.missing)
    return ", ".join(f"{counted(count, noun)} {fate}" for fate, count in fates.items())


def _ruled_out(board: Leaderboard) -> Iterator[str]:
    if dropped := sum(setting.left_race for setting in board.ranked):
        yield (
            f"{counted(dropped, 'setting')} dropped out of the race, too far behind."
            " The winner was tested against the finalists only."
        )
    if count := sum(setting.is_infeasible for setting in board.rivals[0]):
        yield f"{_required(board)} rules out {counted(count, 'setting')}."


def _required(board: Leaderboard) -> str:
    required = ranking.requirement(board.rivals[0])
    return f'_require "{required and required.text}"'


def _margin(board: Leaderboard) -> str:
    best = board.ranked[0]
    (second, lead), *rest = board.leads.items()
    further = [each for _, each in rest]
    close = sum(each.is_close for each in further)
    more = f" The test cannot rule out {counted(close, 'more setting')} either." if close else ""
    noun, other = board.replicate_noun, f"the runner-up ({setting_text(board, second)})"
    gap = second.loss - best.loss
    is_on_fewer = 0 < lead.pairs < max(best.n, second.n)
    if lead.finding == "tie" and not is_on_fewer:
        return f"It ties with {other}.{more}"
    opening = f"It leads {other} by {_size(gap)}"
    if is_on_fewer:
        shared = f"the {counted(lead.pairs, noun)} that they share"
        if lead.finding == "tie" or lead.size < 0:
            outcome = "ties" if lead.finding == "tie" else f"trails by {_size(-lead.size)}"
            return f"{opening}, but {outcome} on {shared}."
        opening += f" (by {_size(lead.size)} on {shared})"
    if lead.finding == "single":
        return f"{opening}; with one {noun}, that may be chance. Search over seed to find out."
    if lead.finding == "flat":
        return f"{opening}. No {noun} changes either score, so chance cannot be ruled out."
    corrected = f", corrected for {len(board.leads):,} comparisons" if further else ""
    test = f"({lead.test}{corrected})"
    if lead.is_close:
        return f"{opening}, which is within {noun} noise {test}.{more}"
    if close:
        return f"{opening}, but is within {noun} noise of {counted(close, 'setting')} further down."
    if best.missing:
        return f"{opening}, but only on the {noun}s for which it has a score."
    if best.is_stale:
        return f"{opening}, but these runs are stale, and may differ in their code or data."
    untested = sum(each.finding != "clear" for each in further)
    unknown = f" It could not be tested against {counted(untested, 'other setting')}."
    return f"{opening}, more than the {noun}s explain {test}.{unknown if untested else ''}"


def _size(gap: float) -> str:
    return f"{gap:.2g}" if gap < 0.001 else wording.number_text(gap)
