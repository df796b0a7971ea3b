"""Each run of a save_dir, as the leaderboard sees it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, TypeGuard

from dlk.errors import ConfigError, Fault, Place
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.record import Record

SEED = "config.seed"
# In the order of the leaderboard.
STATES = ("done", "pruned", "running", "interrupted", "diverged", "failed")

_SHAPE = {
    **dict.fromkeys(("params", "paths", "values", "hashes"), dict),
    **dict.fromkeys(("state", "monitor", "mode", "started"), str),
}


@dataclass(eq=False, slots=True)
class StoredRun:
    folder: RunFolder
    name: str
    record: Record
    state: str
    """One of `STATES`: the record's, with a killed run as interrupted and divergence named."""
    metrics: dict[str, Any]
    cells: dict[str, Any] = field(default_factory=dict)
    """By column label. A value that the run does not have is left out."""

    @property
    def seed(self) -> Any:
        return self.record.values.get(SEED, 0)

    @property
    def score(self) -> float | None:
        value = self.metrics.get(self.record.monitor)
        return value if is_number(value) else None

    @property
    def source(self) -> str | None:
        """The name of the run whose checkpoint gave the starting weights, if a run's did."""
        if not isinstance(self.record.started_from, str):
            return None
        file = Path(self.record.started_from)
        owners = (up for up in file.parents if RunFolder(up).checkpoint(file.stem) == file)
        return next((owner.name for owner in owners), None)

    @property
    def origin(self) -> str:
        """The starting weights, in a word."""
        return self.source or PurePath(str(self.record.started_from or "scratch")).name


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def read_entries(
    save_dir: Path, names: Collection[str] | None = None
) -> tuple[list[StoredRun], list[Fault]]:
    """The runs that can be read, by name, and a fault for each that cannot."""
    wanted = None if names is None else set(names)
    entries, faults = [], []
    for folder in list_folders(save_dir):
        if wanted is None or folder.name in wanted:
            try:
                if entry := _read(folder):
                    entries.append(entry)
            except ConfigError as error:
                faults += error.faults
    return entries, faults


def without_descendants(entries: list[StoredRun]) -> list[StoredRun]:
    """Leave out the runs that were fine-tuned from another of these runs."""
    by_name = {entry.name: entry for entry in entries}

    def descends(entry: StoredRun) -> bool:
        parent = by_name.get(entry.source or "")
        # A namesake that started from the very same file is a sibling: the source lies elsewhere.
        return parent is not None and parent.record.started_from != entry.record.started_from

    return [entry for entry in entries if not descends(entry)]


def _read(folder: RunFolder) -> StoredRun | None:
    record = folder.read_record()
    killed = False
    if record is not None and record.state == "running" and not folder.is_live():
        record = folder.read_record()  # it may have ended since the first read
        killed = record is not None and record.state == "running"
    if record is None:
        return None
    wrong = [key for key, kind in _SHAPE.items() if not isinstance(getattr(record, key), kind)]
    if wrong or record.state not in STATES:
        message = f'has a record whose "{(wrong or ["state"])[0]}" is not what dlk writes.'
        hint = "Restore it, move the folder away, or train the run anew with --restart."
        raise ConfigError(Fault(message, Place(str(folder.path)), hint))
    state = "interrupted" if killed else record.state
    diverged = state == "failed" and record.diverged
    # A run that is being continued to a larger budget still holds the smaller budget's metrics.
    metrics = {} if state in ("running", "interrupted") else folder.read_metrics()
    return StoredRun(folder, folder.name, record, "diverged" if diverged else state, metrics)
