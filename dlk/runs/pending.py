"""What a command has decided to do to stored runs, and has not yet done."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from dlk.runs import recorder
from dlk.runs.folder import RunFolder, set_aside
from dlk.runs.record import Record
from dlk.runs.spec import Job


class PendingChanges:
    def __init__(self) -> None:
        self.to_set_aside: dict[Path, RunFolder] = {}
        self._amendments: dict[Path, tuple[Job, Record, set[str]]] = {}

    def amend(self, job: Job, record: Record, fields: Iterable[str]) -> None:
        """Store these fields as the record in memory will have them at the commit."""
        self._amendments.setdefault(job.folder.path, (job, record, set()))[2].update(fields)

    def start_over(self, job: Job) -> Job:
        """Set the job's folder aside, and return the job that trains its run anew."""
        folder, own = RunFolder(job.spec.save_dir / job.name), Job.new(job.spec).folder
        self.to_set_aside[folder.path] = folder
        return Job(job.spec, folder if own.path.exists() else own, trial=job.trial)

    def sets_aside(self, folder: RunFolder) -> bool:
        return folder.save_dir / folder.name in self.to_set_aside

    def commit(self) -> None:
        set_aside(self.to_set_aside.values())
        for job, record, fields in self._amendments.values():
            if job.folder.is_run():
                recorder.amend(job, record, fields)
        self.to_set_aside, self._amendments = {}, {}
