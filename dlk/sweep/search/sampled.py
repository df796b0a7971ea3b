"""A sampled search. Its trials are read from the run folders: there is no other record."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dlk.errors import ConfigError, Diagnostic
from dlk.files import file_lock
from dlk.prepare.checker import Checker
from dlk.runs import identity, recorder
from dlk.runs.folder import set_aside
from dlk.runs.grouping import disagree, group_key
from dlk.runs.identity import Relation
from dlk.runs.matching import Matcher
from dlk.runs.plan import PlannedGroup, write_groups
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import state_of
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.base import Candidates, Say, Schedule, Strategy
from dlk.sweep.search.samplers import Sampler, TrialOutcome
from dlk.sweep.search.space import Space, TrialPoint
from dlk.sweep.selection import select


@dataclass(eq=False)
class Trial:
    """A point that the sampler has proposed, with a job for each replicate."""

    space: Space
    number: int
    """Each group numbers its own trials."""
    point: TrialPoint
    specs: list[RunSpec]
    jobs: list[Job] = dataclasses.field(default_factory=list)
    _final: TrialOutcome | None = None

    def take_jobs(self, matched: Mapping[RunSpec, Job], **changes: int) -> None:
        jobs = (matched.get(spec) or Job.new(spec) for spec in self.specs)
        self.jobs = [dataclasses.replace(job, trial=self.number, **changes) for job in jobs]  # type: ignore[arg-type]

    def outcome(self) -> TrialOutcome:
        if self._final:
            return self._final
        states = [state_of(job) for job in self.jobs]
        if "failed" in states:  # a mean of the seeds that were lucky would flatter it
            return TrialOutcome(self.point, "failed")
        if any(state not in FINISHED for state in states):
            return TrialOutcome(self.point, "running")
        objective = self.specs[0].objective
        scores = [job.folder.read_metrics().get(objective.monitor) for job in self.jobs]
        losses = [objective.loss(score) for score in scores if score is not None]
        if len(losses) < len(scores):
            self._final = TrialOutcome(self.point, "failed")
        elif "pruned" in states:
            rows = self.jobs[states.index("pruned")].folder.read_history()
            validations = sum(objective.monitor in row for row in rows)
            self._final = TrialOutcome(self.point, "pruned", statistics.fmean(losses), validations)
        else:
            self._final = TrialOutcome(self.point, "done", statistics.fmean(losses))
        return self._final


class SampledSearch(Strategy):
    """Its constructor checks the ends of the ranges. Each trial is checked as it is proposed."""

    def __init__(
        self, checker: Checker, matcher: Matcher, sampler: Sampler, faults: Sequence[Diagnostic]
    ) -> None:
        self.checker, self.matcher, self.sampler = checker, matcher, sampler
        self.spaces = [Space(plan) for plan in checker.plan.by_group()]
        faults = [*faults, *(fault for space in self.spaces for fault in space.faults())]
        self.probes = checker.specs([run for space in self.spaces for run in space.probes], faults)
        self._refuse_several_studies()
        self.store = matcher.store(self.probes[0])
        self.examples = [*map(Job.new, self.probes)]
        self.by_point: dict[TrialPoint, Trial] = {}
        self._wanted = {space: int(min(sampler.trials, space.size)) for space in self.spaces}
        self._refused: set[TrialPoint] = set()
        self._bystanders: list[RunSpec] = []
        """The runs of points at which the save_dir holds runs that are no trials, as a grid's."""
        self._starts_over = False

    def open(self, only: str | None) -> None:
        self.is_sequential = only is None  # with --only, nothing is proposed
        store, matcher = self.store, self.matcher
        self._starts_over = matcher.restart and only is None
        if store.unreadable and only is None and not matcher.restart:  # it may be a trial
            raise ConfigError(*(fault for faults in store.unreadable.values() for fault in faults))
        chosen = self._select(only)
        bystanders = self._bystanders if only is None else []
        is_short = self._starts_over or len(self.by_point) < sum(self._wanted.values())
        proposing = self.probes if self.is_sequential and is_short else []
        jobs = matcher.match(self._specs() + bystanders, chosen + bystanders, proposing=proposing)
        for trial in self.by_point.values():
            trial.take_jobs(jobs)
        # For the trial that lands on one.
        matcher.claimed -= {jobs[spec].folder.path for spec in bystanders}
        others = [
            name
            for name, record in store.records.items()
            if record.trial is not None
            and store.save_dir / name not in matcher.claimed
            and not all(disagree(space.group, record.params) for space in self.spaces)
        ]
        if others:
            message = (
                f"{len(others):,} of the runs in {store.save_dir}, such as {others[0]}, came from"
                " other values, ranges or data, and do not count as trials of this study."
            )
            hint = "They are kept, and `dlk results` lists them."
            matcher.warnings.append(Diagnostic(message, hint=hint))
        matcher.share_roles(self.probes)
        if self._starts_over:
            self.by_point = {}
        wanted = set(chosen)
        self.every_job = [job for trial in self.by_point.values() for job in trial.jobs]
        self.jobs = [job for job in self.every_job if job.spec in wanted]

    def to_debug(self, only: str | None) -> Sequence[RunSpec]:
        if only is not None:
            return self._select(only)
        space = self.spaces[0]
        runs = filter(None, map(space.runs, self.sampler.proposals(space, 0, ())))
        return self.checker.specs(next(runs, space.probes))

    def candidates(self) -> list[Candidates]:
        lacking = self.lacking()
        groups = {s: Candidates(s.group, {}, s not in lacking) for s in self.spaces}
        for trial in self.by_point.values():
            runs = trial.space.runs(trial.point)
            groups[trial.space].planned.update(zip(trial.jobs, runs, strict=True))
        return list(groups.values())

    def queue(self, schedule: Schedule, say: Say) -> JobQueue:
        for space in self.spaces:
            self._say_if_exhausted(space, say)
        return TrialQueue(self, say) if self.is_sequential else schedule(self.jobs)

    def write_plan(self) -> None:
        planned = [PlannedGroup(s.group, [], n, s.ranges()) for s, n in self._wanted.items()]
        if self.is_sequential:
            write_groups(self.store, planned)

    def lacking(self) -> dict[Space, int]:
        """How many trials each group has yet to get."""
        known = Counter(trial.space for trial in self.by_point.values())
        return {s: count - known[s] for s, count in self._wanted.items() if count > known[s]}

    def add_trial(self, say: Say) -> list[Job]:
        """Propose a trial if one is lacking, and return its jobs. Hold the lock on the trials."""
        if not (lacking := self.lacking()):
            return []
        # The groups take turns, so that a worker's last result is in when its group is next.
        space = max(lacking, key=lacking.__getitem__)
        trial = self._propose(space, say)
        if trial is None:
            self._wanted[space] -= lacking[space]
            self._say_if_exhausted(space, say)
            self.write_plan()
            return []
        # One run's record is enough to find the trial again: the plan gives its other seeds.
        recorder.reserve(trial.jobs[0], "running")
        self.matcher.commit()
        self.by_point[trial.point] = trial
        for warning in [*self.checker.warnings, *self.matcher.warnings]:
            say(str(warning.as_warning()))
        return self._adopt([trial])

    def _propose(self, space: Space, say: Say) -> Trial | None:
        """The next trial, checked and given its folders; None if no new point can train."""
        # Sorted, so that the order in which the trials were found has no say.
        known = [trial for trial in self.by_point.values() if trial.space is space]
        known.sort(key=lambda trial: trial.number)
        taken = {trial.number for trial in known}
        number = next(n for n in itertools.count() if n not in taken)
        history = [trial.outcome() for trial in known]
        if len(known) + 1 == self.sampler.trials and (caution := self.sampler.caution(history)):
            say(caution)
        for point in self.sampler.proposals(space, number, history):
            if point in self.by_point or point in self._refused:
                continue
            try:
                if specs := self.checker.specs(space.runs(point)):
                    trial = Trial(space, number, point, specs)
                    trial.take_jobs(self.matcher.match(specs))
                    return trial
            except ConfigError as error:
                values = ", ".join(f"{key}={value}" for key, value in point.listed + point.drawn)
                say(f"warning: passing over {values}: {error.faults[0]}")
            self._refused.add(point)
        return None

    def _adopt(self, trials: Iterable[Trial]) -> list[Job]:
        jobs = [job for trial in trials for job in trial.jobs]
        self.jobs += jobs
        self.every_job += jobs
        return jobs

    def _say_if_exhausted(self, space: Space, say: Say) -> None:
        if self.is_sequential and self._wanted[space] < self.sampler.trials:
            where = "".join(f" for {key}={value}" for key, value in space.group.items())
            say(
                f"The search has no more than {self._wanted[space]:,} points to try{where},"
                f" so it ends short of {self.sampler.trials:,} trials."
            )

    def _specs(self) -> list[RunSpec]:
        return [spec for trial in self.by_point.values() for spec in trial.specs]

    def _select(self, only: str | None) -> list[RunSpec]:
        self._recall(self.store.records)
        return select(self._specs(), only, may_miss=bool(self.checker.plan.stage))

    def _recall(self, names: Iterable[str]) -> list[Trial]:
        """Add the trials that these stored runs belong to. They have no jobs yet."""
        stored: dict[tuple[Space, TrialPoint], dict[str, Record]] = defaultdict(dict)
        for name, space in itertools.product(names, self.spaces):
            record = self.store.records[name]
            if (point := space.point_of(record)) and point not in self.by_point:
                stored[space, point][name] = record
        found = []
        for (space, point), records in stored.items():
            try:
                specs = self.checker.specs(space.runs(point))
            except ConfigError:
                continue  # this config cannot make that point, so another one did
            ours = [r for name, r in records.items() if any(_concerns(s, name, r) for s in specs)]
            if numbers := [record.trial for record in ours if record.trial is not None]:
                found.append(Trial(space, min(numbers), point, specs))
            elif ours:
                self._bystanders += specs
        found.sort(key=lambda trial: trial.number)
        self.by_point |= {trial.point: trial for trial in found}
        return found

    def catch_up(self) -> list[Job]:
        """Take in the trials that other commands have proposed, and return their jobs."""
        if self._starts_over:  # the old trials have been set aside by now
            set_aside(map(self.store.folder, self.store.unreadable))
            self._starts_over, self.matcher = False, Matcher(supersedes=self.matcher.supersedes)
            self.store = self.matcher.store(self.probes[0])
            found = self._recall(self.store.records)
        else:
            found = self._recall(self.store.read_new())
        for trial in found:
            jobs = {}
            with contextlib.suppress(ConfigError):  # the run itself reports a name that is taken
                jobs = self.matcher.match(trial.specs)
            trial.take_jobs(jobs, seen_attempts=0)  # one that has just failed is not tried again
        return self._adopt(found)

    def _refuse_several_studies(self) -> None:
        def shared(spec: RunSpec) -> dict[str, object]:
            return {"save_dir": spec.save_dir, **spec.objective._asdict()}

        firsts: dict[Hashable, dict[str, object]] = {}
        for spec in self.probes:
            own = shared(spec) | {"save_dir": self.probes[0].save_dir}
            first = firsts.setdefault(group_key(spec), own)
            for key, value in shared(spec).items():
                if value != first[key]:
                    message = f"the trials of a _sampler must share one {key}."
                    hint = "Run one study for each."
                    raise ConfigError(Diagnostic(message, spec.place("config", key), hint))


class TrialQueue(JobQueue):
    """A sampler's runs: the unfinished ones first, then a new trial whenever a worker is free."""

    def __init__(self, search: SampledSearch, say: Say) -> None:
        super().__init__((), [(job,) for job in search.jobs if not job.is_finished])
        self.search, self.say, self.jobs = search, say, search.jobs

    @property
    def waiting(self) -> int:
        lacking = self.search.lacking().items()
        return super().waiting + sum(count * space.runs_per_trial for space, count in lacking)

    def take(self) -> Task | None:
        search = self.search
        while not self._tasks and search.lacking():
            with file_lock(search.store.save_dir / ".trials.lock"):
                self._put_off |= dict.fromkeys(search.catch_up())
                self._tasks += [(job,) for job in search.add_trial(self.say) if not job.is_finished]
        return super().take()


def _concerns(spec: RunSpec, name: str, stored: Record) -> bool:
    """Whether a stored run is this one, or stands in its way. A fine-tune steps aside."""
    if name == spec.name and not spec.is_fine_tune:
        return True
    return identity.compare(stored, spec) is not Relation.DIFFERENT
