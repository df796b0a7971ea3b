"""Whether a stored run is stale: what it read, against what it would read today."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from dlk.runs import migrate, recorder
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunSpec
from dlk.usercode.compare import changed_since
from dlk.usercode.workspace import Reads, Workspace, shown


@dataclass
class Finding:
    """A stored run, held against today's code and surroundings."""

    job: Job
    """The job that has the run; or else the run's folder, with any spec of the command."""
    record: Record
    is_ours: bool
    changed: list[str]
    upgraded: list[str]
    """The packages in other versions, which matter only to a command that trains."""

    def reasons(self, *, trains: bool) -> list[str]:
        return [*self.changed, *self.record.changed_mid_run, *(self.upgraded if trains else ())]


class Staleness:
    """One command's comparisons, each of which is made once."""

    def __init__(self) -> None:
        self._code: dict[object, list[str]] = {}
        self._now = functools.cache(Workspace.now)

    def judge(self, job: Job, stored: Record, is_ours: bool) -> Finding | None:
        """None for a run that has neither a result nor progress to go on from."""
        if stored.state not in FINISHED and not (is_ours and recorder.has_progress(job)):
            return None
        finding = Finding(job, stored, is_ours, self._changed_code(job, stored, is_ours), [])
        for kind, today in self._today(job.spec, stored, is_ours).items():
            was = stored.reads[kind]
            names = [shown(kind, n, was[n], now) for n, now in today.items() if now != was[n]]
            (finding.upgraded if kind == "packages" else finding.changed).extend(names)
        finding.changed = list(dict.fromkeys(finding.changed))
        return finding

    def accept(self, finding: Finding, also: Sequence[str] = ()) -> None:
        """Make the record, in memory, that of a result of today's files."""
        spec, record = finding.job.spec, finding.record
        time = recorder.timestamp()
        record.accepted.append({"time": time, "changed": [*also, *finding.reasons(trains=True)]})
        for kind, today in self._today(spec, record, is_ours=False).items():
            record.reads[kind] |= today
        if self._changed_code(finding.job, record, finding.is_ours):
            stored = finding.job.folder.code(record, accepted=True)
            record.accepted_code = {
                key: each.digest for key, each in spec.code.like(stored).items()
            }
            record.defined_in = dict(spec.code.defined_in) if spec.code.is_like(stored) else {}
        finding.changed, record.changed, record.changed_mid_run = [], [], []

    def _changed_code(self, job: Job, stored: Record, is_ours: bool) -> list[str]:
        if not is_ours and not migrate.has_all_code(stored):
            return list(stored.changed)
        code = job.folder.code(stored, accepted=True)
        if (key := (code.version, job.spec.code, is_ours)) not in self._code:
            self._code[key] = changed_since(code, job.spec.code, is_same_run=is_ours)
        return list(self._code[key])

    def _today(self, spec: RunSpec, stored: Record, is_ours: bool) -> Reads:
        """Today's digests under the names that a run recorded. A matched run has today's data."""
        now_of = functools.partial(self._now, spec.workspace, workdir=stored.workdir)
        return {
            kind: {n: now for n in names if (now := now_of(kind, n)) is not None}
            for kind, names in stored.reads.items()
            if spec.workspace and not (is_ours and kind == "inputs")
        }
