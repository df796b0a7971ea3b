"""Which stored runs were trained with other code than this command has."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from dlk.errors import Diagnostic, some
from dlk.runs import recorder
from dlk.runs.folder import RunFolder
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import RunStore
from dlk.usercode.compare import changed_since


class _Finding(NamedTuple):
    record: Record
    is_ours: bool


class Staleness:
    def __init__(self) -> None:
        self._changes: dict[object, list[str]] = {}
        self._found: dict[Path, _Finding] = {}
        self._told: set[Path] = set()

    def survey(self, store: RunStore, example: RunSpec) -> None:
        """Runs that this command does not name will be ranked beside its own all the same."""
        for name, stored in store.records.items():
            is_known = stored.code and not stored.pending_migrations
            if is_known and not stored.changed_mid_run and stored.state in FINISHED:
                changed = self._changed(store.folder(name), stored, example)
                is_like = example.code.is_like(store.folder(name).code(stored))
                if (stored.changed and not changed and is_like) or (changed and not stored.changed):
                    stored.changed = changed
                    self._found[store.save_dir / name] = _Finding(stored, False)

    def check(self, job: Job, stored: Record) -> bool:
        """Whether the job's result is stale, or will be if it goes on."""
        is_marked = self._found.pop(job.folder.path, None) or stored.stale
        if stored.state not in FINISHED and not recorder.has_progress(job):
            return False
        stored.changed = self._changed(job.folder, stored, job.spec)
        if is_marked or stored.stale:
            self._found[job.folder.path] = _Finding(stored, True)
        return stored.stale

    def dismiss(self, *folders: RunFolder) -> None:
        for folder in folders:
            self._found.pop(folder.path, None)

    def warnings(self) -> list[Diagnostic]:
        """Warnings about the findings that are new since the last call."""
        new = {path: each for path, each in self._found.items() if path not in self._told}
        self._told.update(new)
        hint = "The results are kept, and marked as stale. --restart-stale trains them anew."
        faults, usual = [], hint
        if names := [path.name for path, each in new.items() if each.record.changed]:
            files = list(dict.fromkeys(k for each in new.values() for k in each.record.changed))
            has = "has" if len(files) == 1 else "have"
            if not any(each.is_ours for each in new.values() if each.record.changed):
                hint = "They are kept, and marked as stale. They are not runs of this command."
            faults.append(
                Diagnostic(f"{some(files)} {has} changed since {some(names)} trained.", hint=hint)
            )
        if names := [p.name for p, (r, _) in new.items() if r.changed_mid_run and not r.changed]:
            faults.append(
                Diagnostic(f"{some(names)} trained partly with other code or data.", hint=usual)
            )
        return faults

    def commit(self) -> None:
        for path, finding in self._found.items():
            recorder.amend(RunFolder(path), finding.record, ["changed"])
        self._found = {}

    def _changed(self, folder: RunFolder, stored: Record, spec: RunSpec) -> list[str]:
        code = folder.code(stored, accepted=True)
        if (key := (code.version, spec.code)) not in self._changes:
            self._changes[key] = changed_since(code, spec.code)
        return self._changes[key]
