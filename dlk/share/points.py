"""A trunk's `.branches/` folder: how far it has come, and a checkpoint for each parting."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from dlk.runs.folder import RunFolder
from dlk.share.timelines import Timeline, parting
from dlk.usercode import snapshot as snapshots


class Status(NamedTuple):
    per_epoch: int = 0
    """Optimizer steps; 0 until the run has set its data up."""
    passed: list[str] | None = None
    """The runs that have nothing more to wait for; None if that is all of them."""


class Point(NamedTuple):
    path: Path
    step: int
    waited: int
    """The most validations in a row that brought no gain."""
    per_epoch: int
    timeline: Timeline
    kin: list[Any]
    """The family, the threads, the versions of the libraries, and where the code comes from."""
    code: dict[str, str]
    has_gpu: bool

    def serves(self, timeline: Timeline, kin: list[Any]) -> bool:
        if self.kin != kin or self.waited >= timeline.patience:
            return False
        # A script's definitions cannot be looked up, so they are part of `kin`.
        files = {k: digest for k, digest in self.code.items() if not k.startswith("__main__")}
        found = {key: snapshots.active().find(key) for key in files}
        is_same_code = all(source and source.digest == files[k] for k, source in found.items())
        return is_same_code and self.step <= parting(self.timeline, timeline, self.per_epoch)


def read_status(folder: RunFolder) -> Status | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Status(**json.loads((folder.branches_dir / "status.json").read_bytes()))
    return None


def read_points(folders: Iterable[RunFolder]) -> list[Point]:
    """The latest first."""
    points = []
    for file in (
        file for folder in folders for file in folder.branches_dir.glob("[0-9]*/point.json")
    ):
        with contextlib.suppress(OSError, ValueError, TypeError):
            point = Point(file.parent, **json.loads(file.read_bytes()))
            points.append(point._replace(timeline=Timeline(*point.timeline)))
    return sorted(points, key=lambda point: -point.step)


def best_point(points: Iterable[Point], timeline: Timeline, kin: list[Any]) -> Point | None:
    """The first that a run with this timeline would pass through itself."""
    return next((point for point in points if point.serves(timeline, kin)), None)
