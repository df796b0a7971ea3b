"""Which stored runs were trained with other code than this command has."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from dlk.errors import Fault, some
from dlk.runs import recorder
from dlk.runs.code import version
from dlk.runs.folder import RunFolder
from dlk.runs.record import FINISHED, RULES, Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import RunStore


class _Finding(NamedTuple):
    spec: RunSpec | None
    """None for a run that is not one of this command's."""
    changed: list[str]
    is_mixed: bool = False


class Staleness:
    def __init__(self) -> None:
        self._changes: dict[object, list[str]] = {}
        self._found: dict[Path, _Finding] = {}
        self._told: set[Path] = set()

    def survey(self, store: RunStore, example: RunSpec) -> None:
        """Runs that this command does not name will be ranked beside its own all the same."""
        for name, stored in store.records.items():
            is_open = stored.code and not stored.stale and stored.state in FINISHED
            if is_open and (changed := self._changed(store.folder(name), stored, example)):
                self._found[store.save_dir / name] = _Finding(None, changed)

    def check(self, job: Job, stored: Record) -> bool:
        """Whether the job's result is stale, or will be if it goes on."""
        folder = job.folder
        self._found.pop(folder.path, None)
        if stored.state not in FINISHED and not recorder.has_progress(job):
            return False
        changed = self._changed(folder, stored, job.spec)
        is_dated = stored.rules != RULES or job.spec.values.keys() - stored.values.keys()
        if changed or stored.stale or is_dated:
            self._found[folder.path] = _Finding(job.spec, changed, stored.mixed)
        return bool(changed or stored.mixed)

    def dismiss(self, *folders: RunFolder) -> None:
        for folder in folders:
            self._found.pop(folder.path, None)

    def warnings(self) -> list[Fault]:
        """About the findings that are new since the last call."""
        new = {path: each for path, each in self._found.items() if path not in self._told}
        self._told.update(new)
        hint = "The results are kept, and marked as stale. --restart-stale trains them anew."
        faults = []
        if names := [path.name for path, each in new.items() if each.changed]:
            files = list(dict.fromkeys(key for each in new.values() for key in each.changed))
            has = "has" if len(files) == 1 else "have"
            faults.append(
                Fault(f"{some(files)} {has} changed since {some(names)} trained.", hint=hint)
            )
        if names := [path.name for path, each in new.items() if each.is_mixed and not each.changed]:
            faults.append(Fault(f"{some(names)} trained partly with other code.", hint=hint))
        return faults

    def commit(self) -> None:
        for path, finding in self._found.items():
            recorder.amend(RunFolder(path), finding.spec, stale=bool(finding.changed))
        self._found = {}

    def _changed(self, folder: RunFolder, stored: Record, spec: RunSpec) -> list[str]:
        if (key := (version(stored), spec.code)) not in self._changes:
            self._changes[key] = spec.changed_since(folder, stored)
        return self._changes[key]
