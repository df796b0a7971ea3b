"""Which finished runs' checkpoints can go, and why the others stay."""

from __future__ import annotations

import contextlib
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dlk.report import leaderboard
from dlk.report.leaderboard import Leaderboard
from dlk.report.ranking import UNFINISHED, Setting, Standing
from dlk.runs import active, recorder
from dlk.runs.folder import REPLACED
from dlk.runs.grouping import tuned_key
from dlk.runs.plan import stages, study_dir
from dlk.runs.record import FINISHED
from dlk.runs.store import StoredRun
from dlk.share.schedules import split
from dlk.sweep import status

_SAYS_CHECKPOINT = re.compile(
    r".*\.ckpt|.*(ckpt|checkpoint).*\.(pt|pth|pth\.tar|bin|safetensors)", re.IGNORECASE
)
"""Matches the paths of checkpoints in `output/`, where any other file may be a result."""


@dataclass
class Deletion:
    """Files and folders of one run, that go or stay together."""

    run: StoredRun
    places: list[Path]
    kept_for: str = ""
    """Why they stay, if they do."""
    is_own: bool = True
    """Whether these are the run's own checkpoints, and not points from which others branch."""


def deletions(path: Path, keep: int) -> list[Deletion]:
    """All the weights below a save_dir, or in a stage's folder."""
    boards = leaderboard.load_or_refuse(path)
    # A stage's folder alone does not show what the later ones need.
    chain = stages(study_dir(path.resolve()))
    ours = {board.save_dir.resolve() for board in boards}
    every = [*boards, *(leaderboard.load(folder) for folder in chain if folder not in ours)]
    sources = {source for board in every for run, _ in board.runs for source in _sources(run)}
    found = [item for b in boards for item in _judge(b, keep, b.save_dir.resolve() in chain[:-1])]
    # A fine-tune in any save_dir holds a hard link to its starting weights.
    dormant = _files(board.save_dir / REPLACED for board in every)
    for item in (item for item in found if item.is_own and not item.kept_for):
        folder = item.run.folder
        own = [place for place in item.places if place != folder.start_file]
        if (folder.save_dir.resolve().name, folder.name) in sources:
            item.kept_for = "another run started from it"
        elif _linked_elsewhere(_files(own), dormant):
            item.kept_for = "a fine-tune started from it, or something else links to it"
    return found


def drop(chosen: Iterable[Deletion]) -> list[Deletion]:
    """Delete these, and return those that have gone: a command may have taken a run up since."""
    return [
        item
        for item in chosen
        if recorder.clean(item.run.folder, item.run.record, item.places, is_own=item.is_own)
    ]


def size(chosen: Collection[Deletion]) -> int:
    """The bytes that dropping these frees."""
    places = {place for item in chosen for place in item.places}
    starters = (item.run for item in chosen if item.run.folder.start_file in item.places)
    places |= {run.folder.shared_start(run.record) for run in starters}
    files = _files(places)
    return sum(each.size for each, links in files.items() if links >= each.links)


def size_of(places: Iterable[Path]) -> int:
    return sum(each.size for each in _files(places))


def _judge(board: Leaderboard, keep: int, is_followed: bool) -> Iterator[Deletion]:
    now = status.read(board.save_dir)
    pending = {run.name for run in now.runs if run.state in (*status.ACTIVE, "waiting")}
    stored = [run for run, _ in board.runs if run.folder.path.parent == board.save_dir]
    unbegun = {
        split(run.record)[0]
        for run in stored
        if run.state not in FINISHED and not run.folder.checkpoint("last").exists()
    }
    waiting = {
        key
        for sweep in active.read(board.save_dir)
        for name, key in sweep.settings.items()
        if name in pending
    }

    def is_open(setting: Setting) -> bool:
        is_begun = any(run.state in UNFINISHED or run.name in pending for run in setting.runs)
        return is_begun or tuned_key(setting.first.record) in waiting

    for settings in (each for group in board.groups for each in group.rankings.values()):
        reasons = _reasons(settings, keep, is_open, is_followed)
        for setting in settings:
            reason = reasons.get(setting, "")
            for run in (r for r in setting.runs if r.folder.path.parent == board.save_dir):
                is_finished, points = run.state in FINISHED, run.folder.branches_dir
                if places := _weights(run):
                    yield Deletion(run, places, reason if is_finished else "unfinished")
                if is_finished and any(points.glob("*/*.ckpt")):
                    is_needed = pending or split(run.record)[0] in unbegun
                    why = "unfinished runs may branch from it" if is_needed else ""
                    yield Deletion(run, [points], why, is_own=False)


def _reasons(
    settings: list[Setting], keep: int, is_open: Callable[[Setting], bool], is_followed: bool
) -> dict[Setting, str]:
    """Why some of one ranking's settings keep their weights. They come best first."""
    reasons = {each: "its setting has runs to finish" for each in settings if is_open(each)}
    # Only a setting whose mean is final, and whose weights are there, takes one of the places.
    final = [s for s in settings if s not in reasons and not all(r.record.cleaned for r in s.runs)]
    ranked = [each for each in final if each.standing < Standing.INFEASIBLE]
    most = max((each.n for each in ranked), default=0)
    fullest = [each for each in ranked if each.n == most]
    for setting in settings:
        if setting.state == "done" and setting.standing is Standing.UNRANKED:
            reasons[setting] = "it has no score to be ranked by"
        has_failed = any(run.state == "failed" for run in setting.lost)
        if has_failed and keep and setting.loss < settings[0].loss:
            reasons[setting] = "it may win once its failed runs are trained again"
    if is_followed:
        reasons |= dict.fromkeys(ranked[:1], "a later stage goes on from it")
    best = (ranked or [each for each in final if each.state in FINISHED][:1])[:keep]
    return reasons | dict.fromkeys([*best, *fullest[:keep]], "among the best")


def _weights(run: StoredRun) -> list[Path]:
    folder, output = run.folder, run.folder.output_dir
    places = [folder.checkpoints_dir, *folder.finished_copies]
    if os.path.isfile(run.record.started_from or ""):  # or nothing could bring its start back
        places.append(folder.start_file)
    places += [
        file
        for file in sorted(output.rglob("*"))
        if _SAYS_CHECKPOINT.fullmatch(str(file.relative_to(output))) and file.is_file()
    ]
    return [place for place in places if _files([place])]


def _sources(run: StoredRun) -> Iterator[tuple[str, str]]:
    """The save_dir's name and the name of the run that it started from. That may have moved."""
    if run.source and run.source != run.name:
        yield run.folder.save_dir.resolve().name, run.source
    for up in Path(run.record.started_from or "").parents:
        yield up.parent.name, up.name


@dataclass(frozen=True)
class _Inode:
    """A file on disk, which is the same for all its hard links."""

    device: int
    inode: int
    size: int
    links: int


def _files(places: Iterable[Path]) -> Counter[_Inode]:
    """Each file in these places, with how many of its names lie there."""
    found: Counter[_Inode] = Counter()
    for place in places:
        below = (os.path.join(top, name) for top, _, names in os.walk(place) for name in names)
        for file in below if place.is_dir() and not place.is_symlink() else [place]:
            with contextlib.suppress(FileNotFoundError):  # a live run replaces its files
                stat = os.lstat(file)
                found[_Inode(stat.st_dev, stat.st_ino, stat.st_size, stat.st_nlink)] += 1
    return found


def _linked_elsewhere(files: Counter[_Inode], harmless: Counter[_Inode]) -> bool:
    return any(file.links > names + harmless[file] for file, names in files.items())
