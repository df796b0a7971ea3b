"""A trunk's `.branches/` folder: how far it has come, and a checkpoint for each branch."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dlk.runs.folder import RunFolder
from dlk.share.schedules import Schedule, branch_step
from dlk.usercode import snapshot as snapshots


class TrunkStatus(NamedTuple):
    per_epoch: int = 0
    """Optimizer steps; 0 until the run has set its data up."""
    passed: list[str] | None = None
    """The runs that have nothing more to wait for; None if that is all of them."""


class BranchPoint(NamedTuple):
    path: Path
    schedule: Schedule
    compatibility_key: list[Any]
    """The family, the threads, the versions of the libraries, and where the code comes from."""
    step: int
    waited: int
    """The most validations in a row that brought no gain."""
    per_epoch: int
    code: dict[str, str]
    has_gpu: bool
    seconds: float = 0.0
    """How long the steps up to it took."""

    def serves(self, schedule: Schedule, compatibility_key: list[Any]) -> bool:
        if self.compatibility_key != compatibility_key or self.waited >= schedule.patience:
            return False
        # A script's definitions cannot be looked up, so they are part of `compatibility_key`.
        files = {k: digest for k, digest in self.code.items() if not k.startswith("__main__")}
        found = {key: snapshots.active().find(key) for key in files}
        is_same_code = all(source and source.digest == files[k] for k, source in found.items())
        return is_same_code and self.step <= branch_step(self.schedule, schedule, self.per_epoch)


def read_status(folder: RunFolder) -> TrunkStatus | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return TrunkStatus(**json.loads((folder.branches_dir / "status.json").read_bytes()))
    return None


def read_points(folders: Iterable[RunFolder]) -> list[BranchPoint]:
    """The branch points in these run folders, the latest first."""
    points = []
    for file in (
        file for folder in folders for file in folder.branches_dir.glob("[0-9]*/point.json")
    ):
        with contextlib.suppress(OSError, ValueError, TypeError, KeyError):
            about = json.loads(file.read_bytes())
            schedule, key = Schedule(*about.pop("timeline")), about.pop("kin")
            points.append(BranchPoint(file.parent, schedule, key, **about))
    return sorted(points, key=lambda point: -point.step)


def best_point(
    points: Iterable[BranchPoint], schedule: Schedule, compatibility_key: list[Any]
) -> BranchPoint | None:
    """The first point that a run with this schedule would pass through itself."""
    return next((point for point in points if point.serves(schedule, compatibility_key)), None)
