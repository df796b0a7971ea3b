"""Which finished runs' checkpoints can go, and why the others stay."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

from dlk.report import leaderboard
from dlk.report.leaderboard import Leaderboard, Setting
from dlk.runs.folder import RunFolder
from dlk.runs.record import FINISHED
from dlk.runs.store import StoredRun, stages
from dlk.sweep import status

_File = tuple[int, int]
"""Its device and inode, which its hard links share."""


@dataclass
class Verdict:
    run: StoredRun
    files: list[os.stat_result]
    kept_for: str = ""
    """Why its checkpoints stay, if they do."""


def verdicts(path: Path, keep: int) -> list[Verdict]:
    """For each finished run with checkpoints below a save_dir, or a stage's folder."""
    boards = leaderboard.load_or_refuse(path)
    home = path.resolve()
    # A stage's folder alone does not show what the later ones need.
    chain = stages(home.parent) if home in stages(home.parent) else stages(home)
    ours = {board.save_dir.resolve() for board in boards}
    others = [leaderboard.load(folder) for folder in chain if folder not in ours]
    every = [run for board in (*boards, *others) for run, _ in board.runs]
    sources = {source for run in every for source in _sources(run)}
    found = [
        each
        for b in boards
        for each in _judge(b, keep, sources, b.save_dir.resolve() in chain[:-1])
    ]
    # A fine-tune in any save_dir holds a hard link to its starting weights.
    links = Counter(_identity(file) for run in every for file in _files(run.folder))
    for each in (each for each in found if not each.kept_for):
        best = each.run.folder.checkpoint("best")
        if best.exists() and best.stat().st_nlink > links[_identity(best.stat())]:
            each.kept_for = "a fine-tune started from it, or something else links to it"
    return found


def size(chosen: Collection[Verdict]) -> int:
    """The bytes that dropping these frees."""
    files = [file for each in chosen for file in each.files]
    links = Counter(map(_identity, files))
    return sum(
        {_identity(f): f.st_size for f in files if links[_identity(f)] >= f.st_nlink}.values()
    )


def _judge(
    board: Leaderboard, keep: int, sources: Collection[tuple[str, str]], is_followed: bool
) -> Iterator[Verdict]:
    now = status.read(board.save_dir)
    pending = {run.name for run in now.runs if run.state in (*status.ACTIVE, "waiting")}
    for group in board.groups:
        most = max((len(setting.runs) for setting in group.settings), default=0)
        for setting in group.settings:
            is_open = any(
                r.state in leaderboard.UNFINISHED or r.name in pending for r in setting.runs
            )
            is_open |= bool(pending) and len(setting.runs) < most
            reason = _reason(setting, keep, is_open, is_followed)
            for run in setting.runs:
                is_own = run.folder.path.parent == board.save_dir  # not the copy in `.finished`
                if run.state in FINISHED and is_own and (files := _files(run.folder)):
                    is_source = (board.save_dir.resolve().name, run.name) in sources
                    yield Verdict(run, files, reason or "another run started from it" * is_source)


def _reason(setting: Setting, keep: int, is_open: bool, is_followed: bool) -> str:
    if setting.rank and setting.rank <= keep:
        return "among the best"
    if setting.rank == 1 and is_followed:
        return "a later stage goes on from it"
    if is_open:
        return "its setting has runs to finish"
    return "it has no score to be ranked by" if setting.state == "done" and not setting.rank else ""


def _sources(run: StoredRun) -> Iterator[tuple[str, str]]:
    """The save_dir's name and the name of the run that it started from. That may have moved."""
    if run.source:
        yield run.folder.save_dir.resolve().name, run.source
        parents = Path(str(run.record.started_from)).parents
        yield from ((up.parent.name, run.source) for up in parents if up.name == run.source)


def _files(folder: RunFolder) -> list[os.stat_result]:
    return [file.lstat() for file in folder.checkpoints_dir.rglob("*") if not file.is_dir()]


def _identity(file: os.stat_result) -> _File:
    return file.st_dev, file.st_ino
