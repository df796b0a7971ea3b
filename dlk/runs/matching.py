"""Running again: match each run with what its save_dir already holds."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from dlk.config import leaves, with_suffix
from dlk.credentials import MissingSecret, fill_secrets, secrets_in
from dlk.errors import ConfigError, Diagnostic, some
from dlk.files import file_lock
from dlk.runs import identity, migrate, recorder, roles
from dlk.runs.folder import RunFolder, set_aside
from dlk.runs.grouping import disagree, group
from dlk.runs.identity import Relation
from dlk.runs.record import FORMAT, Record
from dlk.runs.rescoring import Rescoring
from dlk.runs.spec import Job, RunSpec
from dlk.runs.staleness import Staleness
from dlk.runs.store import RunStore, state_of

_RESTART = "Pass --restart to set the old folder aside and train anew, or choose another save_dir."


class Matcher:
    """`match` decides without writing, so that a refusal or a dry run leaves no trace."""

    def __init__(
        self,
        *,
        restart: bool = False,
        restart_stale: bool = False,
        supersedes: Callable[[Record], bool] = lambda record: False,
    ) -> None:
        """The stored runs that it `supersedes` match nothing, and are set aside."""
        self.restart, self.restart_stale, self.supersedes = restart, restart_stale, supersedes
        self.claimed: set[Path] = set()
        """The folders that it has given to jobs."""
        self.warnings: list[Diagnostic] = []
        self._stores: dict[Path, RunStore] = {}
        self._to_set_aside: list[RunFolder] = []
        self._new_roles: dict[Path, roles.Changes] = {}
        self._to_upgrade: dict[Job, Record] = {}
        self._staleness = Staleness()
        self._rescoring = Rescoring()

    def store(self, spec: RunSpec) -> RunStore:
        if spec.save_dir not in self._stores:
            self._stores[spec.save_dir] = RunStore(spec.save_dir, self.supersedes)
            self._stores[spec.save_dir].read_new()
            self._staleness.survey(self._stores[spec.save_dir], spec)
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
        self, specs: Sequence[RunSpec], selected: Collection[RunSpec] | None = None
    ) -> dict[RunSpec, Job]:
        """Each spec's job, in order. Only `selected` ones can be refused or restarted."""
        found: dict[RunSpec, Job] = {}
        self._restate(specs)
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
                self._to_upgrade[job] = stored
        for spec in specs if not self.restart else ():
            if spec not in found and (job := self._finished_before(spec)):
                found[spec] = job
        stale = {
            spec for spec, job in found.items() if self._staleness.check(job, self._stored(job))
        }
        jobs = {spec: found.get(spec) or Job.new(spec) for spec in specs}
        conflicts: dict[Diagnostic, list[str]] = defaultdict(list)
        for spec in specs if selected is None else selected:
            job, faults = (found[spec], []) if spec in found else self._make_room(spec)
            if (self.restart and (faults or spec in found)) or (
                self.restart_stale and spec in stale
            ):
                job = self._start_over(job)
            else:
                for fault in faults:
                    conflicts[fault].append(job.name)
                job = self._rescoring.of_job(job, self._stored(job)) if spec in found else job
            jobs[spec] = job
        if conflicts:
            raise _refusal(conflicts)
        if live := [folder.name for folder in self._to_set_aside if folder.is_live()]:
            raise ConfigError(
                f"--restart: another command is training {some(live)}. Stop it first."
            )
        if live := [folder.name for folder in self.superseded if folder.is_live()]:
            raise ConfigError(
                f"another command is training {some(live)} from an older winner. Stop it first."
            )
        _require_secrets([jobs[spec] for spec in (specs if selected is None else selected)])
        self.warnings += self._staleness.warnings()
        return jobs

    def share_roles(self, specs: Sequence[RunSpec]) -> None:
        """Give their roles to the stored runs that no job has, so that all are ranked alike."""
        for save_dir, example in {spec.save_dir: spec for spec in specs}.items():
            self._rescoring.beside(self.store(example).records, specs)
            for name, changes in roles.beside(self.store(example).records, specs).items():
                self._new_roles.setdefault(save_dir / name, changes)

    def sets_aside(self, folder: RunFolder) -> bool:
        return any(each.path == folder.path for each in self._to_set_aside)

    def commit(self) -> None:
        """Make the changes that `match` decided on."""
        set_aside_if(self.superseded, self.supersedes)
        for store in self._stores.values():
            store.hidden.clear()
        for path, changes in self._new_roles.items():
            if changes:
                recorder.update_roles(RunFolder(path), changes)
        self._new_roles = {}
        for job, record in self._to_upgrade.items():
            recorder.upgrade(job, record)
        self._to_upgrade = {}
        self._rescoring.commit()
        set_aside(self._to_set_aside)
        self._staleness.commit()
        self._to_set_aside = []

    def _restate(self, specs: Sequence[RunSpec]) -> None:
        """Have the records that await a migration say what they are by today's rules."""
        for store in dict.fromkeys(map(self.store, specs)):
            if waiting := [name for name, each in store.records.items() if each.pending_migrations]:
                inputs = {path: digest for spec in specs for path, digest in spec.inputs.items()}
                upgrade = migrate.ValuesUpgrade([spec.values for spec in specs], inputs)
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

    def _start_over(self, job: Job) -> Job:
        folder, own = self.store(job.spec).folder(job.name), Job.new(job.spec).folder
        self._to_set_aside.append(folder)
        self._staleness.dismiss(job.folder, folder)
        return Job(job.spec, folder if own.path.exists() else own, trial=job.trial)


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


def _refusal(conflicts: dict[Diagnostic, list[str]]) -> ConfigError:
    faults = [
        fault._replace(message=f"{fault.message.removesuffix('.')}, in {some(names)}.")
        for fault, names in conflicts.items()
    ]
    return ConfigError(*faults, Diagnostic("A different run already has this name.", hint=_RESTART))


def _require_secrets(jobs: Sequence[Job]) -> None:
    """Only a run that will train needs the variables of its `{secret:NAME}`."""
    for spec in (job.spec for job in jobs if not job.is_finished and secrets_in(job.spec.root)):
        for path, value in leaves(spec.root, ()):
            try:
                fill_secrets(value)
            except MissingSecret as error:
                raise ConfigError(Diagnostic(str(error), spec.place(*path))) from None
