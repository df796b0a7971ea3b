"""Running again: match each job with what its save_dir already holds."""

from __future__ import annotations

import contextlib
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from dlk.config import with_suffix
from dlk.errors import ConfigError, Fault
from dlk.runs import identity
from dlk.runs.folder import Locked, RunFolder, list_folders, set_aside
from dlk.runs.identity import BUDGET_PATHS, Relation
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job

_RESTART = "Pass --restart to set the old folder aside and train anew, or choose another save_dir."


class Shelf:
    """The runs stored in one save_dir, found by name or by what they are."""

    def __init__(self, save_dir: Path) -> None:
        self.save_dir = save_dir
        self.records: dict[str, Record] = {}
        self.unreadable: dict[str, list[Fault]] = {}
        self.claimed: set[str] = set()
        # Runs stored by other releases have other keys, so there is an index per set of keys.
        self._indexes: dict[frozenset[str], dict[str, list[str]]] = {}
        self.read_new()

    def read_new(self) -> list[str]:
        """Read the runs that have appeared since the last time, and return their names."""
        known = len(self.records)
        for folder in list_folders(self.save_dir):
            if folder.name in self.records:
                continue
            try:
                record = folder.read_record()
            except ConfigError as error:
                self.unreadable[folder.name] = error.faults
                continue
            if record:
                self.records[folder.name] = record
                index = self._indexes.setdefault(frozenset(record.values), defaultdict(list))
                index[identity.digest(record, record.values)].append(folder.name)
        return list(self.records)[known:]

    def claim(self, job: Job, relation: Relation, *, anywhere: bool) -> bool:
        """Point the job at a stored run that stands in this relation to it, if one is free."""
        for name in self._twins(job) if anywhere else [job.name]:
            stored = self.records.get(name)
            if name in self.claimed or stored is None:
                continue
            # Only a run that a new axis has renamed may grow in another folder. Any other
            # name may stand for the old budget, or belong to another study.
            old, new = stored.params, job.record.params
            is_renamed = all(new.get(k, ...) == v for k, v in old.items()) and (
                len(old) < len(new) or name == _suffixed(job, _tag(job))
            )
            if anywhere and relation is Relation.LARGER_BUDGET and not is_renamed:
                continue
            if identity.compare(stored, job.record, job.defaults) is relation:
                self.claimed.add(name)
                job.folder = RunFolder(self.save_dir / name)
                job.is_finished = relation is Relation.SAME and job.folder.is_finished(stored)
                job.seen_attempts = stored.attempts
                if job.record.trial is None:  # as when a trial is resumed from its config.json
                    job.record.trial = stored.trial
                return True
        return False

    def _twins(self, job: Job) -> list[str]:
        return [
            name
            for keys, index in self._indexes.items()
            if keys <= job.record.values.keys()
            for name in index.get(identity.digest(job.record, keys), ())
        ]

    def obstacle(self, job: Job) -> list[Fault]:
        """Why a job that matches no stored run cannot have the folder of its name."""
        if job.name in self.unreadable:
            return self.unreadable[job.name]
        if stored := self.records.get(job.name):
            found = identity.differences(stored, job.record, job.defaults)
            return [
                Fault(text, job.place(path.split(".")) if job.place else None)
                for path, text in found.items()
            ]
        with contextlib.suppress(OSError):
            names = {name for name in os.listdir(job.folder.path) if not name.startswith(".")}
            if names - {"config.json", "log.txt"} and not job.folder.is_run():
                return [Fault("the folder holds files, and no run.json to say what they are")]
        return []


class Reconciler:
    """Decides without writing, so that a refusal or a dry run leaves no trace."""

    def __init__(self, *, restart: bool = False) -> None:
        self.restart = restart
        self.shelves: dict[Path, Shelf] = {}
        self._to_set_aside: list[RunFolder] = []
        self._to_amend: list[tuple[Job, bool]] = []
        self.warnings: list[Fault] = []

    def shelf(self, job: Job) -> Shelf:
        save_dir = job.folder.path.parent
        if save_dir not in self.shelves:
            self.shelves[save_dir] = Shelf(save_dir)
        return self.shelves[save_dir]

    def match(self, jobs: Sequence[Job], selected: Sequence[Job] | None = None) -> None:
        """Give each job its folder. Only `selected` ones can be refused or restarted."""
        unmatched = list(jobs)
        for anywhere in (False, True):
            for relation in (Relation.SAME, Relation.LARGER_BUDGET):
                unmatched = [
                    job
                    for job in unmatched
                    if not self.shelf(job).claim(job, relation, anywhere=anywhere)
                ]
        new = set(unmatched)
        conflicts: dict[Fault, list[str]] = defaultdict(list)
        for job in jobs if selected is None else selected:
            faults = self._make_room(job) if job in new else []
            if self.restart and (faults or job not in new):
                self._start_over(job)
            else:
                for fault in faults:
                    conflicts[fault].append(job.name)
                self._note_changes(job)
        if conflicts:
            raise _refusal(conflicts)
        if live := [folder.name for folder in self._to_set_aside if folder.is_live()]:
            raise ConfigError(
                f"--restart: another command is training {_some(live)}. Stop it first."
            )
        if stale := [job.name for job, is_stale in self._to_amend if is_stale]:
            message = f"the plugin source has changed since {_some(stale)} trained."
            hint = "Their results are kept and marked as stale; --restart trains them anew."
            self.warnings.append(Fault(message, hint=hint))

    def _make_room(self, job: Job) -> list[Fault]:
        shelf = self.shelf(job)
        faults = shelf.obstacle(job)
        # The name may belong to the run that a fine-tune starts from, or to another job's run.
        budget = [job.record.values.get(path) for path in BUDGET_PATHS]
        for tag in (_tag(job), "-".join([_tag(job), *(str(n) for n in budget if n and n > 0)])):
            if (faults and job.record.started_from) or job.name in shelf.claimed:
                job.folder = RunFolder(shelf.save_dir / _suffixed(job, tag))
                faults = shelf.obstacle(job)
        shelf.claimed.add(job.name)
        return faults

    def _start_over(self, job: Job) -> None:
        self._to_set_aside.append(job.folder)
        job.is_finished, job.seen_attempts = False, 0
        if not job.folder.path.with_name(job.record.name).exists():
            job.folder = RunFolder(job.folder.path.with_name(job.record.name))

    def _note_changes(self, job: Job) -> None:
        stored = self.shelf(job).records.get(job.name)
        if stored and (stored.state in FINISHED or job.folder.checkpoint("last").exists()):
            is_stale = stored.hashes.get("plugins") != job.record.hashes.get("plugins")
            lacks_values = job.record.values.keys() - stored.values.keys()
            if is_stale or stored.stale or lacks_values:
                self._to_amend.append((job, is_stale))

    def apply(self) -> None:
        """Make the changes that `match` decided on."""
        set_aside(self._to_set_aside)
        for job, is_stale in self._to_amend:
            with contextlib.suppress(Locked), job.folder.locked():
                if record := job.folder.read_record():
                    # With the defaults of newer parameters, old runs pool with new ones.
                    values = job.record.values | record.values
                    if (record.stale, record.values) != (is_stale, values):
                        record.stale, record.values = is_stale, values
                        job.folder.write_record(record)
        self._to_set_aside, self._to_amend = [], []


def _tag(job: Job) -> str:
    return identity.digest(job.record, job.record.values)[:8]


def _suffixed(job: Job, tag: str) -> str:
    return with_suffix(job.record.name, f"_{'ft-' if job.record.started_from else ''}{tag}")


def _refusal(conflicts: dict[Fault, list[str]]) -> ConfigError:
    faults = [
        fault._replace(message=f"{fault.message.removesuffix('.')}, in {_some(names)}.")
        for fault, names in conflicts.items()
    ]
    return ConfigError(*faults, Fault("A different run already has this name.", hint=_RESTART))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 2} more" if len(names) > 2 else ""
    return f"{', '.join(names[:2])}{more}"
