"""The run that a sweep's folder stands for, as in `--ckpt SWEEP`."""

from __future__ import annotations

from pathlib import Path

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.report import cautions, leaderboard, verdict
from dlk.report.columns import short_path
from dlk.report.leaderboard import Leaderboard
from dlk.report.ranking import UNFINISHED
from dlk.report.wording import comparison_text, counts_text, group_text
from dlk.runs.folder import RunFolder
from dlk.runs.grouping import pooled_values
from dlk.runs.plan import stages
from dlk.runs.store import RunStore, without_descendants

_MOST_LISTED = 20


def find_winner(
    save_dir: Path, *, skip_descendants: bool = False
) -> tuple[RunFolder, list[Diagnostic]]:
    """The winner's folder, of the last stage if there are stages, and what to say of it.

    `skip_descendants` ignores runs fine-tuned from this save_dir's own.
    """
    folder = [save_dir, *stages(save_dir)][-1]
    place = Place(str(folder))
    runs, damaged = RunStore(folder).runs()
    board = leaderboard.rank(
        folder, without_descendants(runs) if skip_descendants else runs, damaged
    )
    if best := board.best_run:
        doubts = [*cautions.doubts(board), *cautions.left_out(board.damaged)]
        if unfinished := counts_text(run for run, _ in board.runs if run.state in UNFINISHED):
            doubts.append(f"The winner may yet change, as the sweep is not over ({unfinished}).")
        fold = {short_path(path): value for path, value in pooled_values(best.record).items()}
        which = [f"its last stage, {folder.name}"] if folder != save_dir else []
        which += [f"its winner's run with {group_text(fold)}"] if fold else []
        notes = [Diagnostic(f"stands for {each}.", Place(str(save_dir))) for each in which]
        return best.folder, notes + [Diagnostic(doubt, place).as_warning() for doubt in doubts]
    if board.settings:
        message, hint = _why_none(board)
        raise ConfigError(Diagnostic(message, place, hint), *damaged)
    if folder != save_dir and not damaged:
        hint = "Finish the study, or name an earlier stage's folder."
        raise ConfigError(Diagnostic("is the last stage, and holds no runs.", place, hint))
    raise ConfigError(*damaged or [leaderboard.no_runs(folder)])


def _why_none(board: Leaderboard) -> tuple[str, str]:
    """The message and the hint for a leaderboard without a winner."""
    if board.groups[1:]:
        message = f"has {len(board.groups)} groups, each with its own winner."
        winners = [
            f"{group_text(each.group)}: {each.winner.path if each.winner else 'none yet'}"
            for each in board.groups
        ]
    else:
        message = f"has no winner: {verdict.why_no_winner(board)[0]}."
        winners = [
            f"{comparison_text(board, best.comparison)}: {best.first.folder.path}"
            for best, *_ in board.rivals
        ]
    if not winners[1:]:
        return message, "Finish the sweep, or name one run's folder or a checkpoint file."
    more = ["and more, which `dlk results` lists"] if winners[_MOST_LISTED:] else []
    return message, "\n    ".join(["Name one of these runs:", *winners[:_MOST_LISTED], *more])
