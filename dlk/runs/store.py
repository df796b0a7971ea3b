"""The runs of one save_dir. Reports, samplers, pruners and a repeated command all read here."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any, TypeGuard

from dlk.config import is_lineage
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.runs import identity
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.grouping import seed_of
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunSpec
from dlk.usercode.compare import NewestCode

# In the order of the leaderboard.
STATES = ("done", "pruned", "running", "interrupted", "diverged", "failed")
COSTS = ("parameters", "seconds")
"""What dlk itself measures of a run. These can be named wherever a metric can."""

_SHAPE: dict[str, Any] = {
    **dict.fromkeys(("params", "paths", "roles", "values", "hashes"), dict),
    **dict.fromkeys(("code", "defined_in", "reads"), dict),
    **dict.fromkeys(("pooled", "import_dirs", "changed", "changed_mid_run"), list),
    "coded": float | int,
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
        return seed_of(self.record)

    @property
    def score(self) -> float | None:
        value = self.value(self.record.monitor)
        return value if is_number(value) else None

    def value(self, name: str) -> Any:
        """A metric, or else one of `COSTS`. None if the run has no such number."""
        if name in self.metrics or name not in COSTS:
            return self.metrics.get(name)
        return getattr(self.record, name)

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


class RunStore:
    def __init__(self, save_dir: Path, hides: Callable[[Record], bool] | None = None) -> None:
        self.save_dir, self._hides = save_dir, hides
        self.hidden: set[str] = set()
        """The names of the runs that `read_new` has passed over, as `hides` asked."""
        self.records: dict[str, Record] = {}
        """By name, as `read_new` first found them."""
        self.unreadable: dict[str, list[Diagnostic]] = {}
        # Runs of other components have other keys, so there is an index per set of keys.
        self._indexes: dict[frozenset[str], dict[str, list[str]]] = {}

    def folder(self, name: str) -> RunFolder:
        return RunFolder(self.save_dir / name)

    def runs(
        self, names: Collection[str] | None = None
    ) -> tuple[list[StoredRun], list[Diagnostic]]:
        """The runs as they stand now, and a fault for each that cannot be read."""
        wanted = None if names is None else set(names)
        runs, faults = [], []
        for folder in list_folders(self.save_dir):
            if wanted is None or folder.name in wanted:
                try:
                    if run := read_run(folder):
                        runs.append(run)
                        if run.state not in FINISHED and (earlier := read_run(folder.finished)):
                            runs.append(earlier)
                except ConfigError as error:
                    faults += error.faults
        _compare_with_newest(runs)
        return runs, faults

    def read_new(self) -> list[str]:
        """Read the records that have appeared since the last time, and return their names."""
        known = len(self.records)
        for folder in list_folders(self.save_dir):
            try:
                record = None if folder.name in self.records else folder.read_record()
            except ConfigError as error:
                self.unreadable[folder.name] = error.faults
                continue
            if record and self._hides and self._hides(record):
                self.hidden.add(folder.name)
            elif record:
                self.records[folder.name] = record
                self.index(folder.name)
        return list(self.records)[known:]

    def index(self, name: str) -> None:
        """Let `twins` find a record by the values that it has now."""
        record = self.records[name]
        index = self._indexes.setdefault(frozenset(record.values), defaultdict(list))
        if name not in (names := index[identity.digest(record, record.values)]):
            names.append(name)

    def twins(self, spec: RunSpec) -> list[str]:
        """The names of the records that may be this run's, at some budget."""
        return [
            name
            for keys, index in self._indexes.items()
            if keys <= spec.values.keys()
            for name in index.get(identity.digest(spec, keys), ())
        ]


def record_of(job: Job) -> Record | None:
    """The record in the job's folder now, if that holds this very run."""
    record = job.folder.read_record()
    return (
        record if record and identity.compare(record, job.spec) is identity.Relation.SAME else None
    )


def state_of(job: Job) -> str | None:
    with contextlib.suppress(ConfigError):
        if record := record_of(job):
            return record.state
    return None


def without_descendants(runs: list[StoredRun]) -> list[StoredRun]:
    """Leave out the runs that were fine-tuned from another of these runs."""
    by_name = {run.name: run for run in runs}

    def descends(run: StoredRun) -> bool:
        parent = by_name.get(run.source or "")
        # A namesake that started from the very same file is a sibling: the source lies elsewhere.
        return parent is not None and parent.record.started_from != run.record.started_from

    return [run for run in runs if not descends(run)]


def _compare_with_newest(runs: list[StoredRun]) -> None:
    """Note in each record what has changed for the runs that were trained after it."""
    code: dict[str, NewestCode] = defaultdict(NewestCode)
    read: dict[tuple[str, str, str], str] = {}
    # A run without a result sets no standard: a typo since undone may have ended it.
    ordered = sorted(runs, key=lambda r: (r.state in FINISHED, r.record.coded, r.record.started))
    for run in reversed(ordered):
        if (record := run.record).stale:
            continue
        study = record.study
        own = {(study, k, n): v for k, each in record.reads.items() for n, v in each.items()}
        record.changed = [key[2] for key, digest in own.items() if read.get(key, digest) != digest]
        if record.code and not record.changed:
            record.changed = code[study].changed_since(run.folder.code(record, accepted=True))
        read.update({} if record.changed else own)


def read_run(folder: RunFolder) -> StoredRun | None:
    """The run in a folder as it stands now. Raises a ConfigError if it is damaged."""
    record = folder.read_record()
    killed = False
    if record is not None and record.state == "running" and not folder.is_live():
        record = folder.read_record()  # it may have ended since the first read
        killed = record is not None and record.state == "running"
    if record is None:
        return None
    wrong = [key for key, kind in _SHAPE.items() if not isinstance(getattr(record, key), kind)]
    wrong += [] if is_lineage(record.follows) else ["follows"]
    if wrong or record.state not in STATES:
        message = f'has a record whose "{(wrong or ["state"])[0]}" is not what dlk writes.'
        hint = "Restore it, move the folder away, or train the run anew with --restart."
        raise ConfigError(Diagnostic(message, Place(str(folder.path)), hint))
    state = "interrupted" if killed else record.state
    diverged = state == "failed" and record.diverged
    # A run that is being continued to a larger budget still holds the smaller budget's metrics.
    metrics = {} if state in ("running", "interrupted") else folder.read_metrics()
    return StoredRun(folder, folder.name, record, "diverged" if diverged else state, metrics)
