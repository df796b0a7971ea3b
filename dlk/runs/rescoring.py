"""Bringing stored runs of a script or a function in line with a study's `score`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from dlk.errors import ConfigError, Diagnostic
from dlk.runs import recorder
from dlk.runs.folder import Locked, RunFolder
from dlk.runs.record import FINISHED, Record
from dlk.runs.scoring import NoScore, rescored
from dlk.runs.spec import Job, RunSpec

_MANAGER = "task.manager._name"


class Rescoring:
    """Decides without writing, until `commit`."""

    def __init__(self) -> None:
        self.pending: dict[str, tuple[RunFolder, Any]] = {}

    def of_job(self, job: Job, stored: Record) -> Job:
        """The job of a stored run. One that lacked only a score needs no training."""
        if stored.score == job.spec.score:
            return job
        try:
            if not rescored(job.folder, stored, job.spec.score):
                return job
        except NoScore as error:
            place = job.spec.place("task", "manager", "config", "score")
            raise ConfigError(Diagnostic(f"{job.name} has no score: {error}", place)) from None
        self.pending[str(job.folder.path)] = job.folder, job.spec.score
        return dataclasses.replace(job, action="skip")

    def beside(self, records: Mapping[str, Record], specs: Sequence[RunSpec]) -> None:
        """The stored runs that no job has are ranked with these specs, and so take their score."""
        spec = specs[0]
        if any(each.score != spec.score for each in specs):
            return
        for name, record in records.items():
            is_alike = record.values.get(_MANAGER) == spec.values.get(_MANAGER)
            if is_alike and record.score != spec.score and record.objective == spec.objective:
                folder = RunFolder(spec.save_dir / name)
                self.pending.setdefault(str(folder.path), (folder, spec.score))

    def commit(self) -> None:
        for folder, score in self.pending.values():
            if folder.is_run():  # it may have been set aside
                with contextlib.suppress(Locked), folder.locked():
                    _rescore(folder, score)
        self.pending = {}


def _rescore(folder: RunFolder, score: Any) -> None:
    """The record goes last, so that a kill leaves the work to the next command."""
    if not (record := folder.read_record()):
        return
    try:
        if not (found := rescored(folder, record, score)):
            return
        metrics, notes = found
        notes.write(folder)
        folder.write_metrics(metrics)
        record.state, record.error = record.state if record.state in FINISHED else "done", None
    except NoScore as error:
        record.state, record.error = "failed", str(error)
    folder.log(f"scored anew, by {score}")
    recorder.write(folder, dataclasses.replace(record, score=score))
