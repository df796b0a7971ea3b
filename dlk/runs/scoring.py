"""The result of a script or a function, from its history and the manager's `score`."""

from __future__ import annotations

import bisect
import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from dlk.files import write_json
from dlk.runs.folder import Row, RunFolder
from dlk.runs.record import Objective, Record

POSITIONS = ("epoch", "step")
_FILE = ".reports.json"


class NoScore(ValueError):
    """A history does not settle the score. The message says what would."""


@dataclass
class Notes:
    """What is known of a run's reports besides their rows. It outlasts an attempt."""

    positions: list[str] = field(default_factory=list)
    """Those of `epoch` and `step` that the trainer gives itself."""
    repeat: str = ""
    """The first position at which the monitor was reported anew, as in "epoch 0"."""
    doubtful: int = 0
    """How many rows are from an attempt that the next one may or may not have resumed."""
    is_cut: bool = False
    """The pruner has ended the run."""
    refusals: list[Any] = field(default_factory=list)
    """The path, message and hint of each value that the script would not get."""
    final: dict[str, float] | None = None
    """Once the trainer has ended: the result that it gave itself, if any."""

    @classmethod
    def read(cls, folder: RunFolder) -> Notes | None:
        try:
            return cls(**json.loads((folder.path / _FILE).read_bytes()))
        except (FileNotFoundError, NotADirectoryError, ValueError):  # it is never synced
            return None

    def write(self, folder: RunFolder) -> None:
        write_json(folder.path / _FILE, vars(self), sync=False)


def result(rows: Sequence[Row], notes: Notes, objective: Objective, score: Any) -> Row:
    """A run's metrics. Without a report of the monitor, they are only the trainer's own."""
    monitor, final = objective.monitor, notes.final or {}
    if monitor in final:
        return dict(final)
    if notes.repeat and score == "best":
        raise NoScore(
            f"it reports {monitor} more than once for {notes.repeat}, or goes back to it, as "
            "folds and ranks do. The best of those would be the luckiest. Give the manager "
            'score: "last", "mean" or {last: N}; the same command then trains nothing anew.'
        )
    found = _scored(rows, notes, objective, score)
    alone = notes.doubtful and _scored(rows[notes.doubtful :], notes, objective, score)
    if alone and alone[monitor] != found[monitor]:
        raise NoScore(
            f"its {monitor} is {found[monitor]:g} if it resumed after an interruption, and "
            f"{alone[monitor]:g} if it started over. Its reports have no step or epoch to tell. "
            'Give the manager score: "last", or train it in one piece with --restart.'
        )
    return found | final


def _scored(rows: Sequence[Row], notes: Notes, objective: Objective, score: Any) -> Row:
    """The mean of the reports that the score takes, each with what was reported beside it."""
    places = defaultdict(list)
    for index, row in enumerate(rows):
        for key in row.keys() - POSITIONS:
            places[key].append(index)
    if not (scored := places.get(objective.monitor)):
        return {}
    turns = range(len(scored))
    if score == "best":
        best = min(turns, key=lambda turn: objective.loss(rows[scored[turn]][objective.monitor]))
        turns = turns[best : best + 1]
    elif score != "mean":
        turns = turns[-1 if score == "last" else -score["last"] :]
    last = rows[scored[turns[-1]]]
    found = {key: last[key] for key in last if key in notes.positions}
    for key in [*(key for key in last if key in places), *sorted(places.keys() - last.keys())]:
        taken = {_beside(turn, scored, places[key], rows, notes) for turn in turns}
        if values := [rows[place][key] for place in taken if place is not None]:
            are_finite = all(each is not None and math.isfinite(each) for each in values)
            found[key] = math.fsum(values) / len(values) if are_finite else math.nan
    return found


def _beside(
    turn: int, scored: list[int], places: list[int], rows: Sequence[Row], notes: Notes
) -> int | None:
    """Which of a metric's rows goes with one report of the monitor."""
    own, before = scored[turn], bisect.bisect_right(places, scored[turn])
    if before and places[before - 1] == own:
        return own
    if len(places) == len(scored) or (notes.is_cut and len(places) == len(scored) - 1):
        return places[turn] if turn < len(places) else None
    if len(places) == 1:  # a closing test, and not the settings that a script prints as it starts
        return places[0] if places[0] > scored[0] else None
    if "step" in notes.positions and before < len(places):
        is_level = rows[places[before]]["step"] == rows[own]["step"]
        before += is_level
    return places[before - 1] if before else None


def rescored(folder: RunFolder, record: Record, score: Any) -> tuple[Row, Notes] | None:
    """A stored run's metrics under another score, if its trainer has ended. Raises `NoScore`."""
    notes, rows = Notes.read(folder), folder.read_history()
    if notes is None and folder.is_finished(record):  # its metrics still show what they would say
        stored: Row = folder.read_metrics()
        notes = Notes([key for key in POSITIONS if key in stored], is_cut=record.state == "pruned")
        derived = _scored(rows, notes, record.objective, record.score)
        is_own = stored.get(record.monitor) != derived.get(record.monitor)
        notes.final = {key: value for key, value in stored.items() if is_own or key not in derived}
    if notes is None or (notes.final is None and record.state != "pruned"):
        return None
    metrics = result(rows, notes, record.objective, score)
    return (metrics, notes) if record.monitor in metrics else None
