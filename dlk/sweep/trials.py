"""A study's trials, as its run folders tell them. There is no other record."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from dlk.errors import ConfigError, Fault
from dlk.prepare.checker import Preflight
from dlk.runs import identity
from dlk.runs.folder import Locked, RunFolder, set_aside
from dlk.runs.identity import Relation
from dlk.runs.matching import Reconciler
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job
from dlk.sweep.samplers import Outcome, Sampler
from dlk.sweep.selection import select
from dlk.sweep.space import Point, Space


@dataclass(eq=False)
class Trial:
    """One point, with a job for each seed."""

    number: int
    point: Point
    jobs: list[Job]
    _final: Outcome | None = None

    def __post_init__(self) -> None:
        for job in self.jobs:
            job.record.trial = self.number

    def outcome(self) -> Outcome:
        if self._final:
            return self._final
        states = [stored_state(job) for job in self.jobs]
        if "failed" in states:  # a mean of the seeds that were lucky would flatter it
            return Outcome(self.point, "failed")
        if any(state not in FINISHED for state in states):
            return Outcome(self.point, "running")
        monitor, mode = self.jobs[0].record.monitor, self.jobs[0].record.mode
        scores = [job.folder.read_metrics().get(monitor) for job in self.jobs]
        losses = [score if mode == "min" else -score for score in scores if score is not None]
        if len(losses) < len(scores):
            self._final = Outcome(self.point, "failed")
        elif "pruned" in states:
            rows = self.jobs[states.index("pruned")].folder.read_history()
            validations = sum(monitor in row for row in rows)
            self._final = Outcome(self.point, "pruned", statistics.fmean(losses), validations)
        else:
            self._final = Outcome(self.point, "done", statistics.fmean(losses))
        return self._final

    def write_down(self) -> None:
        """One run's record is enough to find the trial again: the plan gives its other seeds."""
        job = self.jobs[0]
        # A folder that cannot be written fails its run, with the cause.
        with contextlib.suppress(Locked, OSError), job.folder.locked():
            record = job.folder.read_record()
            if record is None:
                now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
                record = dataclasses.replace(job.record, name=job.name, started=now)
                job.folder.write_config(job.config_json(job.root, record))
            job.folder.write_record(dataclasses.replace(record, trial=self.number))


class Ledger:
    """Making one checks the ends of the search. Only `catch_up` and `turn` write."""

    def __init__(
        self, preflight: Preflight, reconciler: Reconciler, faults: Sequence[Fault]
    ) -> None:
        self.preflight, self.reconciler = preflight, reconciler
        self.space = Space(preflight.plan)
        self.probes = preflight.jobs(self.space.probes, [*faults, *self.space.faults()])
        self._refuse_several_studies()
        self.shelf = reconciler.shelf(self.probes[0])
        self.trials: dict[Point, Trial] = {}
        self._bystanders: list[Job] = []
        """The jobs of points at which the save_dir holds runs that are no trials, as a grid's."""
        self._starts_over = False

    @property
    def jobs(self) -> list[Job]:
        return [job for trial in self.trials.values() for job in trial.jobs]

    def open(self, only: str | None) -> list[Job]:
        """The known trials' jobs that `--only` names. Refuses what the config contradicts."""
        shelf, reconciler = self.shelf, self.reconciler
        self._starts_over = reconciler.restart and only is None
        if shelf.unreadable and only is None and not reconciler.restart:  # it may be a trial
            raise ConfigError(*(fault for faults in shelf.unreadable.values() for fault in faults))
        chosen = self._select(only)
        bystanders = self._bystanders if only is None else []
        reconciler.match(self.jobs + bystanders, chosen + bystanders)
        shelf.claimed -= {job.name for job in bystanders}  # for the trial that lands on one
        others = [
            name
            for name, record in shelf.records.items()
            if record.trial is not None and name not in shelf.claimed
        ]
        if others:
            message = (
                f"{len(others):,} of the runs in {shelf.save_dir}, such as {others[0]}, came from"
                " other values, ranges or data, and do not count as trials of this study."
            )
            hint = "They are kept, and `dlk results` lists them."
            reconciler.warnings.append(Fault(message, hint=hint))
        if self._starts_over:
            self.trials = {}
            return []
        return chosen

    def to_debug(self, sampler: Sampler, only: str | None) -> list[Job]:
        """The jobs that `--only` names, or else the first trial's."""
        if only is not None:
            return self._select(only)
        runs = filter(None, map(self.space.runs, sampler.proposals(self.space, 0, ())))
        return self.preflight.jobs(next(runs, self.space.probes))

    def _select(self, only: str | None) -> list[Job]:
        self._recall(self.shelf.records)
        return select(self.jobs, only)

    def _recall(self, names: Iterable[str]) -> list[Trial]:
        """Add the trials that these stored runs belong to. Their jobs are not matched yet."""
        stored: dict[Point, dict[str, Record]] = defaultdict(dict)
        for name in names:
            record = self.shelf.records[name]
            if (point := self.space.point_of(record)) and point not in self.trials:
                stored[point][name] = record
        found = []
        for point, records in stored.items():
            try:
                jobs = self.preflight.jobs(self.space.runs(point))
            except ConfigError:
                continue  # this config cannot make that point, so another one did
            ours = [r for name, r in records.items() if any(_concerns(j, name, r) for j in jobs)]
            if numbers := [record.trial for record in ours if record.trial is not None]:
                found.append(Trial(min(numbers), point, jobs))
            elif ours:
                self._bystanders += jobs
        found.sort(key=lambda trial: trial.number)
        self.trials |= {trial.point: trial for trial in found}
        return found

    def catch_up(self) -> list[Trial]:
        """The trials that other commands have proposed since the last look."""
        if self._starts_over:  # the old trials have been set aside by now
            set_aside(RunFolder(self.shelf.save_dir / name) for name in self.shelf.unreadable)
            self._starts_over, self.reconciler = False, Reconciler()
            self.shelf = self.reconciler.shelf(self.probes[0])
            found = self._recall(self.shelf.records)
        else:
            found = self._recall(self.shelf.read_new())
        for trial in found:
            with contextlib.suppress(ConfigError):  # the run itself reports a name that is taken
                self.reconciler.match(trial.jobs)
            for job in trial.jobs:
                job.seen_attempts = 0  # so that one that has just failed is not tried again
        return found

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Commands that share a save_dir propose one at a time."""
        import filelock

        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):  # then the runs fail too, with the cause
                stack.enter_context(filelock.FileLock(self.shelf.save_dir / ".trials.lock"))
            yield

    def _refuse_several_studies(self) -> None:
        def shared(job: Job) -> dict[str, object]:
            record = job.record
            return {
                "save_dir": job.folder.path.parent,
                "monitor": record.monitor,
                "mode": record.mode,
            }

        first = shared(self.probes[0])
        for job in self.probes:
            for key, value in shared(job).items():
                if value != first[key]:
                    message = f"the trials of a _sampler must share one {key}."
                    place = job.place(("config", key)) if job.place else None
                    raise ConfigError(Fault(message, place, "Run one study for each."))


def stored_state(job: Job) -> str | None:
    """The state in the job's folder, if that holds this very run."""
    try:
        record = job.folder.read_record()
    except ConfigError:
        return None
    is_same = record and identity.compare(record, job.record, job.defaults) is Relation.SAME
    return record.state if record and is_same else None


def _concerns(job: Job, name: str, stored: Record) -> bool:
    """Whether a stored run is this job's, or stands in its way. A fine-tune steps aside."""
    if name == job.name and not job.record.started_from:
        return True
    return identity.compare(stored, job.record, job.defaults) is not Relation.DIFFERENT
