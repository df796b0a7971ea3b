"""The run that a sweep's folder stands for, as in `--ckpt SWEEP`."""

from __future__ import annotations

from collections.abc import Iterator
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
    if board.winner:
        doubts = [*cautions.doubts(board), *_unseen(board), *cautions.left_out(board.damaged)]
        which = [Diagnostic(f"stands for its last stage, {folder.name}.", Place(str(save_dir)))]
        notes = [Diagnostic(doubt, place).as_warning() for doubt in doubts]
        if board.best_run and (fold := pooled_values(board.best_run.record)):
            replicate = group_text({short_path(path): value for path, value in fold.items()})
            notes.insert(0, Diagnostic(f"stands for its winner's run with {replicate}.", place))
        return board.winner, notes if folder == save_dir else which + notes
    if board.settings:
        message, hint = _why_none(board)
        raise ConfigError(Diagnostic(message, place, hint), *damaged)
    if folder != save_dir and not damaged:
        hint = "Finish the study, or name an earlier stage's folder."
        raise ConfigError(Diagnostic("is the last stage, and holds no runs.", place, hint))
    raise ConfigError(*damaged or [leaderboard.no_runs(folder)])


def _unseen(board: Leaderboard) -> Iterator[str]:
    """What a reader of the leaderboard would have found in its state column."""
    if unfinished := [run for run, _ in board.runs if run.state in UNFINISHED]:
        yield f"The winner may yet change, as the sweep is not over ({counts_text(unfinished)})."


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
