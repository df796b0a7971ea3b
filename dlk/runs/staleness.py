"""Which stored runs were trained with other code than this command has."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from dlk.errors import Diagnostic, some
from dlk.runs import recorder
from dlk.runs.code import copies, version
from dlk.runs.folder import RunFolder
from dlk.runs.record import FINISHED, RULES, Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import RunStore


class _Finding(NamedTuple):
    spec: RunSpec | None
    """None for a run that is not one of this command's."""
    changed: list[str]
    is_mixed: bool = False
    unknown: Sequence[str] = ()
    """Files that have been saved since, and that the first release kept no copy of."""


class Staleness:
    def __init__(self) -> None:
        self._changes: dict[object, list[str]] = {}
        self._found: dict[Path, _Finding] = {}
        self._told: set[Path] = set()

    def survey(self, store: RunStore, example: RunSpec) -> None:
        """Runs that this command does not name will be ranked beside its own all the same."""
        for name, stored in store.records.items():
            if not stored.code or stored.mixed or stored.state not in FINISHED:
                continue
            changed = self._changed(store.folder(name), stored, example)
            is_cleared = stored.stale and not changed and example.code.is_like(stored)
            if is_cleared or (changed and not stored.stale):
                self._found[store.save_dir / name] = _Finding(None, changed)

    def check(self, job: Job, stored: Record) -> bool:
        """Whether the job's result is stale, or will be if it goes on."""
        folder = job.folder
        self._found.pop(folder.path, None)
        if stored.state not in FINISHED and not recorder.has_progress(job):
            return False
        changed = self._changed(folder, stored, job.spec)
        is_dated = stored.rules != RULES or job.spec.values.keys() - stored.values.keys()
        unknown = _unrecorded(job, stored) if stored.code is None and not changed else ()
        if changed or stored.stale or is_dated or unknown:
            self._found[folder.path] = _Finding(job.spec, changed, stored.mixed, unknown)
        return bool(changed or stored.mixed)

    def dismiss(self, *folders: RunFolder) -> None:
        for folder in folders:
            self._found.pop(folder.path, None)

    def warnings(self) -> list[Diagnostic]:
        """About the findings that are new since the last call."""
        new = {path: each for path, each in self._found.items() if path not in self._told}
        self._told.update(new)
        hint = "The results are kept, and marked as stale. --restart-stale trains them anew."
        faults, usual = [], hint
        if names := [path.name for path, each in new.items() if each.changed]:
            files = list(dict.fromkeys(key for each in new.values() for key in each.changed))
            has = "has" if len(files) == 1 else "have"
            if not any(each.spec for each in new.values() if each.changed):
                hint = "They are kept, and marked as stale. They are not runs of this command."
            faults.append(
                Diagnostic(f"{some(files)} {has} changed since {some(names)} trained.", hint=hint)
            )
        if names := [path.name for path, each in new.items() if each.is_mixed and not each.changed]:
            faults.append(
                Diagnostic(f"{some(names)} trained partly with other code or data.", hint=usual)
            )
        if names := [path.name for path, each in new.items() if each.unknown]:
            files = list(dict.fromkeys(key for each in new.values() for key in each.unknown))
            message = f"{some(files)} may have changed since {some(names)} trained."
            hint = "An earlier dlk trained them, and kept no copy. If so, pass --restart."
            faults.append(Diagnostic(message, hint=hint))
        return faults

    def commit(self) -> None:
        for path, finding in self._found.items():
            recorder.amend(RunFolder(path), finding.spec, stale=bool(finding.changed))
        self._found = {}

    def _changed(self, folder: RunFolder, stored: Record, spec: RunSpec) -> list[str]:
        if (key := (version(stored), spec.code)) not in self._changes:
            self._changes[key] = spec.changed_since(folder, stored)
        return self._changes[key]


def _unrecorded(job: Job, stored: Record) -> list[str]:
    began = os.path.getmtime(job.folder.config_file) if job.folder.config_file.exists() else 0
    kept = copies(job.folder, stored)
    others = (s for s in job.spec.code.sources().values() if os.path.basename(s.key) not in kept)
    return [s.key for s in others if os.path.isfile(s.file) and os.path.getmtime(s.file) > began]
