"""What a command does about stale runs: it refuses, sets them aside, or accepts them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence

from dlk.errors import ConfigError, Diagnostic, some
from dlk.runs import identity, studies
from dlk.runs.pending import PendingChanges
from dlk.runs.record import Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.staleness import Finding, Staleness
from dlk.runs.store import RunStore

WAYS_ON = (
    "--restart-stale sets the stale runs aside and trains anew. If the change is harmless, "
    "--accept-stale takes them as they are."
)
_OF_ACCEPTING = ("accepted", "accepted_code", "defined_in", "reads", "changed", "changed_mid_run")
_MOST_NAMED = 5


class StaleRuns:
    def __init__(self, pending: PendingChanges, notes: list[str]) -> None:
        self._pending, self._notes = pending, notes
        self._staleness = Staleness()
        self._new_data: dict[RunSpec, list[str]] = {}

    def judge(self, runs: Iterable[tuple[Job, Record, bool]]) -> list[Finding]:
        """The findings on stored runs, each with its job and whether it is the command's own."""
        kept = (run for run in runs if not self._pending.sets_aside(run[0].folder))
        return list(filter(None, (self._staleness.judge(*run) for run in kept)))

    def refuse(
        self, findings: Sequence[Finding], chosen: Collection[RunSpec], trains: bool
    ) -> None:
        """Raise if the command would use a stale run, or train beside one."""
        stale = [each for each in findings if each.reasons(trains=trains)]
        if (stale and trains) or any(each.is_ours and each.job.spec in chosen for each in stale):
            spec = stale[0].job.spec
            originals = filter(None, (studies.original(each.record, spec) for each in stale))
            raise ConfigError(
                _refusal(stale, trains), *(studies.copied(f, spec) for f in originals)
            )
        self._mark(findings)

    def restart(
        self,
        findings: Sequence[Finding],
        specs: Sequence[RunSpec],
        chosen: Collection[RunSpec],
        trains: bool,
    ) -> dict[RunSpec, Job]:
        """Set stale runs aside, and return the new jobs. Under `--only`, the others stay."""
        jobs: dict[RunSpec, Job] = {}
        others: list[str] = []
        starts = {spec.start_file for spec in specs if spec.start_file}
        for each in (each for each in findings if each.reasons(trains=trains)):
            is_start = any(start.is_relative_to(each.job.folder.path) for start in starts)
            is_chosen = each.is_ours and each.job.spec in chosen
            if is_chosen or (len(chosen) >= len(specs) and not is_start):
                studies.spare_original(each.record, each.job.spec)
                job = self._pending.start_over(each.job)
                jobs |= {job.spec: job} if is_chosen else {}
                others += [] if is_chosen else [each.job.name]
        if others:
            self._notes.append(f"Set aside as stale, and no part of this command: {some(others)}.")
        self._mark(findings)
        return jobs

    def accept_data(self, store: RunStore, spec: RunSpec) -> None:
        """Before matching: give the run of the spec's name the digests of today's data."""
        if changed := changed_data(store, spec):
            self._new_data[spec], stored = changed, store.records[spec.name]
            stored.values |= {key: spec.values[key] for key in changed if key in spec.values}
            stored.hashes = dict(spec.hashes)
            self._pending.amend(Job.new(spec), stored, ["values", "hashes"])

    def accept(self, findings: Sequence[Finding]) -> None:
        names = []
        for each in findings:
            data = self._new_data.get(each.job.spec, []) if each.is_ours else []
            if data or each.reasons(trains=True):
                names.append(each.job.name)
                self._staleness.accept(each, data)
                self._pending.amend(each.job, each.record, _OF_ACCEPTING)
        if names:
            self._notes.append(f"Accepted as results of today's files: {some(names)}.")
        self._mark(findings)

    def _mark(self, findings: Iterable[Finding]) -> None:
        """Have the records say what was found, for the commands that only read them."""
        for each in findings:
            if each.record.changed != each.changed and not self._pending.sets_aside(
                each.job.folder
            ):
                each.record.changed = each.changed
                self._pending.amend(each.job, each.record, ["changed"])


def changed_data(store: RunStore, spec: RunSpec) -> list[str]:
    """What has changed, if the run of this name differs only in the content of its data."""
    changed = (stored := store.records.get(spec.name)) and identity.changed_data(stored, spec)
    root = ((changed and store.folder(spec.name).read_config()) or {}).get("root", {})
    was, now = (each.get("config", {}).get("data_path") for each in (root, spec.root))
    return changed if changed and was == now else []


def _refusal(stale: Sequence[Finding], trains: bool) -> Diagnostic:
    causes = []
    if edited := [each for each in stale if each.changed or (trains and each.upgraded)]:
        names = [
            *dict.fromkeys(n for each in edited for n in each.changed + each.upgraded * trains)
        ]
        more = f" and {len(names) - _MOST_NAMED:,} more" if names[_MOST_NAMED:] else ""
        what = f"{', '.join(names[:_MOST_NAMED])}{more} {'have' if names[1:] else 'has'}"
        causes.append(f"{what} changed since {some([f.job.name for f in edited])} trained")
    if mixed := [each for each in stale if each.record.changed_mid_run]:
        names = [*dict.fromkeys(name for each in mixed for name in each.record.changed_mid_run)]
        causes.append(f"{some(names)} changed while {some([f.job.name for f in mixed])} trained")
    spec, hint = stale[0].job.spec, WAYS_ON
    if spec.study and any(each.changed for each in stale):
        study, save_dir = map(os.path.relpath, (spec.save_dir / spec.study, spec.save_dir))
        hint += f"\n  To ask whether the edit helped: dlk-train {study} --against {save_dir}"
    which = "those runs are" if stale[1:] else "that run is"
    return Diagnostic(f"{', and '.join(causes)}, so {which} stale.", hint=hint)
