"""Running again: match each run with what its save_dir already holds."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from dlk.config import leaves, with_suffix
from dlk.credentials import MissingSecret, fill_secrets, secrets_in
from dlk.errors import ConfigError, Diagnostic, some
from dlk.files import file_lock
from dlk.runs import identity, migrate, recorder, roles, studies
from dlk.runs.folder import RunFolder, set_aside
from dlk.runs.grouping import disagree, group
from dlk.runs.identity import Relation
from dlk.runs.pending import PendingChanges
from dlk.runs.record import FORMAT, Record
from dlk.runs.rescoring import Rescoring
from dlk.runs.spec import Job, RunSpec
from dlk.runs.stale_runs import WAYS_ON, StaleRuns, changed_data
from dlk.runs.store import RunStore, state_of
from dlk.usercode.ledger import Write
from dlk.usercode.workspace import Workspace

_RESTART = "Pass --restart to set the old folder aside and train anew, or choose another save_dir."
_OF_UPGRADE = ("values", "hashes", "accepted_code", "defined_in", "pending_migrations")


class Matcher:
    """`match` decides without writing, so that a refusal or a dry run leaves no trace."""

    def __init__(
        self,
        *,
        restart: bool = False,
        restart_stale: bool = False,
        accept_stale: bool = False,
        supersedes: Callable[[Record], bool] = lambda record: False,
    ) -> None:
        """The stored runs that it `supersedes` match nothing, and are set aside."""
        self.restart, self.restart_stale, self.supersedes = restart, restart_stale, supersedes
        self.accept_stale = accept_stale
        self.claimed: set[Path] = set()
        """The folders that it has given to jobs."""
        self.warnings: list[Diagnostic] = []
        self.notes: list[str] = []
        self._stores: dict[Path, RunStore] = {}
        self._new_roles: dict[Path, roles.Changes] = {}
        self._pending, self._rescoring = PendingChanges(), Rescoring()
        self._workspaces: set[Workspace] = set()
        self._surveyed: set[Path] = set()
        """The save_dirs in which it has judged the runs that are not the command's."""
        self._stale = StaleRuns(self._pending, self.notes)

    def store(self, spec: RunSpec) -> RunStore:
        if spec.save_dir not in self._stores:
            self._stores[spec.save_dir] = RunStore(spec.save_dir, self.supersedes)
            self._stores[spec.save_dir].read_new()
            self._workspaces.update(filter(None, [spec.workspace]))
        return self._stores[spec.save_dir]

    @property
    def superseded(self) -> list[RunFolder]:
        return [
            store.folder(name) for store in self._stores.values() for name in sorted(store.hidden)
        ]

    @property
    def changes_roles(self) -> bool:
        """Whether `commit` will change stored runs' roles, and so perhaps how they are ranked."""
        return any(self._new_roles.values()) or bool(self._rescoring.pending)

    def match(
        self,
        specs: Sequence[RunSpec],
        selected: Collection[RunSpec] | None = None,
        *,
        proposing: Sequence[RunSpec] = (),
    ) -> dict[RunSpec, Job]:
        """Each spec's job, in order. Only `selected` ones can be refused or restarted.

        `proposing` stand for the runs that a sampler has yet to propose.
        """
        found: dict[RunSpec, Job] = {}
        self._restate(specs)
        for spec in specs if self.accept_stale else ():
            self._stale.accept_data(self.store(spec), spec)
        for anywhere in (False, True):
            for relation in (Relation.SAME, Relation.LARGER_BUDGET):
                for spec in specs:
                    if spec not in found and (job := self._claim(spec, relation, anywhere)):
                        found[spec] = job
        for spec, job in found.items():
            stored = self.store(spec).records[job.name]
            self._new_roles[job.folder.path] = roles.as_planned(stored, spec)
            # A parameter that is new since the run trained is at its default.
            new = spec.values.keys() - {*stored.values, *identity.BUDGET_PATHS}
            if new or stored.pending_migrations or stored.format < FORMAT:
                migrate.upgrade(stored, job.folder.sources_dir, spec.code)
                stored.values = {k: v for k, v in spec.values.items() if k in new} | stored.values
                self._pending.amend(job, stored, _OF_UPGRADE)
        for spec in specs if not self.restart else ():
            if spec not in found and (job := self._finished_before(spec)):
                found[spec] = job
        jobs = {spec: found.get(spec) or Job.new(spec) for spec in specs}
        conflicts: dict[Diagnostic, list[str]] = defaultdict(list)
        chosen = specs if selected is None else selected
        has_other_data = False
        for spec in chosen:
            job, faults = (found[spec], []) if spec in found else self._make_room(spec)
            is_stale = bool(faults and changed_data(self.store(spec), spec))
            if (self.restart and (faults or spec in found)) or (self.restart_stale and is_stale):
                studies.spare_original(self.store(spec).records.get(job.name), spec)
                job = self._pending.start_over(job)
            else:
                has_other_data |= is_stale
                for fault in faults:
                    conflicts[fault].append(job.name)
                job = self._rescoring.of_job(job, self._stored(job)) if spec in found else job
            jobs[spec] = job
        if conflicts:
            raise _refusal(conflicts, has_other_data)
        trains = bool(proposing) or not all(jobs[spec].is_finished for spec in chosen)
        trains |= self.restart_stale
        matched = [(job, self._stored(job), True) for job in found.values()]
        findings = self._stale.judge([*matched, *self._beside([*specs, *proposing], trains)])
        if self.accept_stale:
            self._stale.accept(findings)
        elif self.restart or self.restart_stale:
            jobs |= self._stale.restart(findings, specs, set(chosen), trains)
        else:
            self._stale.refuse(findings, set(chosen), trains)
        if live := [
            folder.name for folder in self._pending.to_set_aside.values() if folder.is_live()
        ]:
            raise ConfigError(
                f"--restart: another command is training {some(live)}. Stop it first."
            )
        if live := [folder.name for folder in self.superseded if folder.is_live()]:
            raise ConfigError(
                f"another command is training {some(live)} from an older winner. Stop it first."
            )
        _require_secrets([jobs[spec] for spec in chosen])
        return jobs

    def share_roles(self, specs: Sequence[RunSpec]) -> None:
        """Give their roles to the stored runs that no job has, so that all are ranked alike."""
        for save_dir, example in {spec.save_dir: spec for spec in specs}.items():
            self._rescoring.beside(self.store(example).records, specs)
            for name, changes in roles.beside(self.store(example).records, specs).items():
                self._new_roles.setdefault(save_dir / name, changes)

    def sets_aside(self, folder: RunFolder) -> bool:
        return self._pending.sets_aside(folder)

    def commit(self) -> None:
        """Make the changes that `match` decided on."""
        set_aside_if(self.superseded, self.supersedes)
        for store in self._stores.values():
            store.hidden.clear()
        for path, changes in self._new_roles.items():
            if changes:
                recorder.update_roles(RunFolder(path), changes)
        self._new_roles = {}
        self.close_writes()
        self._rescoring.commit()
        self._pending.commit()

    def close_writes(self) -> None:
        """Have the ledgers say what the runs that were killed have left."""
        for inputs in {each.inputs for each in self._workspaces}:

            def is_over(write: Write, home: Path = inputs.save_dir) -> bool:
                folder = RunFolder(home / write.run.partition(" ")[2])
                return not (folder.is_run() and folder.is_live())

            inputs.ledger.close(is_over)
            migrate.drop_notes(inputs.save_dir)

    def _beside(self, specs: Sequence[RunSpec], trains: bool) -> Iterator[tuple[Job, Record, bool]]:
        """The study's runs that no job has. All of its runs take on the name of its file."""
        for save_dir, spec in {spec.save_dir: spec for spec in specs}.items():
            if save_dir in self._surveyed:
                continue
            self._surveyed.update([save_dir] * trains)
            records = self.store(spec).records
            matched = {name for name in records if save_dir / name in self.claimed}
            for name, record in studies.own_runs(records, matched, spec, trains).items():
                if spec.study not in ("", record.study) and not studies.original(record, spec):
                    record.study = spec.study
                    self._pending.amend(Job.new(spec, name), record, ["study"])
                if name not in matched:
                    yield Job.new(spec, name), record, False

    def _restate(self, specs: Sequence[RunSpec]) -> None:
        """Have the records that await a migration say what they are by today's rules."""
        for store, workspace in {self.store(spec): spec.workspace for spec in specs}.items():
            waiting = [name for name, each in store.records.items() if each.pending_migrations]
            if waiting and workspace:
                data = {path: digest for spec in specs for path, digest in spec.inputs.items()}
                upgrade = migrate.ValuesUpgrade([s.values for s in specs], data, workspace.inputs)
                for name in waiting:
                    upgrade(store.records[name], store.folder(name).read_config)
                    store.index(name)

    def _claim(self, spec: RunSpec, relation: Relation, anywhere: bool) -> Job | None:
        """The job of a stored run that stands in this relation to the spec, if one is free."""
        store = self.store(spec)
        for name in store.twins(spec) if anywhere else [spec.name]:
            stored = store.records.get(name)
            if stored is None or spec.save_dir / name in self.claimed:
                continue
            if anywhere and disagree(group(spec), stored.params):  # two variants can share a run
                continue
            # Only a run that a new axis has renamed may grow in another folder. Any other
            # name may stand for the old budget, or belong to another study.
            is_renamed = all(spec.params.get(k, ...) == v for k, v in stored.params.items()) and (
                len(stored.params) < len(spec.params) or name == _suffixed(spec, _tag(spec))
            )
            if anywhere and relation is Relation.LARGER_BUDGET and not is_renamed:
                continue
            if identity.compare(stored, spec) is relation:
                folder = RunFolder(spec.save_dir / name)
                self.claimed.add(folder.path)
                job = Job(spec, folder, seen_attempts=stored.attempts, trial=stored.trial)
                if relation is Relation.SAME and folder.is_finished(stored):
                    return dataclasses.replace(job, action="skip")
                return dataclasses.replace(job, action="resume") if stored.attempts else job
        return None

    def _finished_before(self, spec: RunSpec) -> Job | None:
        """The run's result, in a folder that has since been given a larger budget in vain."""
        store = self.store(spec)
        for name in dict.fromkeys([spec.name, *store.twins(spec)]):
            job = Job(spec, store.folder(name).finished, "skip")
            stored = store.records.get(name)
            if stored and not disagree(group(spec), stored.params) and state_of(job) == "done":
                return job
        return None

    def _stored(self, job: Job) -> Record:
        is_earlier = job.folder.path.parent != job.spec.save_dir
        return (is_earlier and job.folder.read_record()) or self.store(job.spec).records[job.name]

    def _make_room(self, spec: RunSpec) -> tuple[Job, list[Diagnostic]]:
        job = Job.new(spec)
        faults = self._obstacle(job)
        stored = self.store(spec).records.get(spec.name)
        is_same_file = stored and spec.started_from and stored.started_from == spec.started_from
        if stored and is_same_file and stored.hashes.get("weights") != spec.hashes["weights"]:
            message = f"{spec.started_from} has changed since earlier runs started from it."
            hint = "Those are kept, and new ones train beside them."
            self.warnings.append(Diagnostic(message, hint=hint))
        # The name may belong to the run that a fine-tune starts from, or to another job's run.
        if faults or job.folder.path in self.claimed:
            budget = [str(n) for n in identity.budget(spec) if n and n > 0]
            for tag in (_tag(spec), "-".join([_tag(spec), *budget])):
                if (faults and spec.is_fine_tune) or job.folder.path in self.claimed:
                    job = Job.new(spec, _suffixed(spec, tag))
                    faults = self._obstacle(job)
        self.claimed.add(job.folder.path)
        return job, faults

    def _obstacle(self, job: Job) -> list[Diagnostic]:
        """Why a job that matches no stored run cannot have the folder of its name."""
        store = self.store(job.spec)
        if job.name in store.unreadable:
            return store.unreadable[job.name]
        if stored := store.records.get(job.name):
            found = identity.differences(stored, job.spec)
            return [
                Diagnostic(text, job.spec.place(*path.split("."))) for path, text in found.items()
            ]
        with contextlib.suppress(OSError):
            names = {name for name in os.listdir(job.folder.path) if not name.startswith(".")}
            if names - {"config.json", "log.txt"} and not job.folder.is_run():
                return [Diagnostic("the folder holds files, and no run.json to say what they are")]
        return []


def set_aside_if(folders: Sequence[RunFolder], condition: Callable[[Record], bool]) -> int:
    """Of folders in one save_dir, each is judged as it is now: another command may have acted."""
    if not folders:
        return 0
    with file_lock(folders[0].path.parent / ".replaced.lock"):
        found = [f for f in folders if (r := f.read_record()) and condition(r) and not f.is_live()]
        set_aside(found)
    return len(found)


def _tag(spec: RunSpec) -> str:
    return identity.digest(spec, spec.values)[:8]


def _suffixed(spec: RunSpec, tag: str) -> str:
    return with_suffix(spec.name, f"_{'ft-' if spec.started_from else ''}{tag}")


def _refusal(conflicts: dict[Diagnostic, list[str]], has_other_data: bool) -> ConfigError:
    faults = [
        fault._replace(message=f"{fault.message.removesuffix('.')}, in {some(names)}.")
        for fault, names in conflicts.items()
    ]
    if has_other_data:
        return ConfigError(*faults, Diagnostic("Results of other data are stale.", hint=WAYS_ON))
    return ConfigError(*faults, Diagnostic("A different run already has this name.", hint=_RESTART))


def _require_secrets(jobs: Sequence[Job]) -> None:
    """Only a run that will train needs the variables of its `{secret:NAME}`."""
    for spec in (job.spec for job in jobs if not job.is_finished and secrets_in(job.spec.root)):
        for path, value in leaves(spec.root, ()):
            try:
                fill_secrets(value)
            except MissingSecret as error:
                raise ConfigError(Diagnostic(str(error), spec.place(*path))) from None
