"""A sampled search. Its trials are read from the run folders: there is no other record."""

from __future__ import annotations

import bisect
import contextlib
import dataclasses
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlk.config import Requirement
from dlk.errors import ConfigError, Diagnostic
from dlk.files import file_lock
from dlk.prepare.checker import Checker
from dlk.report import leaderboard
from dlk.report.ranking import Standing
from dlk.runs import identity, recorder
from dlk.runs.folder import set_aside
from dlk.runs.grouping import disagree, group_key
from dlk.runs.identity import Relation
from dlk.runs.matching import Matcher
from dlk.runs.plan import PlannedGroup, write_groups
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunResult, RunSpec
from dlk.runs.store import state_of
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.base import Candidates, Say, Schedule, Strategy, as_setting, stored_run
from dlk.sweep.search.pruning import read_decision
from dlk.sweep.search.space import Space, TrialOutcome, TrialPoint
from dlk.sweep.selection import select

if TYPE_CHECKING:  # it imports Optuna, which a grid does not need
    from dlk.sweep.search.samplers import Sampler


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

    def outcome(self, replicates: int | None, requirement: Requirement | None) -> TrialOutcome:
        """How the trial's first `replicates` went, by the rule for who may win."""
        if self._final:
            return self._final
        jobs = self.jobs[:replicates]
        states = {state_of(job) for job in jobs}
        if not states <= {*FINISHED}:  # a failed one is retried, so that is not final either
            return TrialOutcome(self.point, "failed" if "failed" in states else "running")
        setting = as_setting({job: stored_run(job) for job in jobs})
        gap = setting.shortfall(requirement) if setting else None
        if not setting or not setting.score or setting.standing is Standing.LOST:
            self._final = TrialOutcome(self.point, "failed")
        elif gap is not None and (setting.state == "done" or math.isfinite(gap)):
            self._final = TrialOutcome(self.point, "infeasible", gap)
        else:
            decision = read_decision(setting.first.folder)
            state: Any = setting.state
            depth = len(decision.reached) or decision.rung or 1
            self._final = TrialOutcome(self.point, state, setting.loss, depth * (state == "pruned"))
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
        self._trials: dict[Space, list[Trial]] = defaultdict(list)
        """Each group's trials by number, so that the order in which they were found has no say."""
        self.replicates = None if checker.plan.race_margin is None else 1
        """How many of a trial's runs the sampler waits for: all, or in a race the first."""
        self._starts = {space: self._start_points(space) for space in self.spaces}
        self.spared: set[Job] = set()
        self.spent = 0.0
        """The seconds that count against `hours`, as of the last run that ended."""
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
        is_short = self._starts_over or self.lacking()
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
            self.by_point, self.spent = {}, 0.0
            self._trials.clear()
        self.jobs, self.every_job = [], []
        self._adopt(self.by_point.values())
        if only is not None:
            wanted = set(chosen)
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
        lacking = self.lacking()
        counts = {space: len(self._trials[space]) + lacking.get(space, 0) for space in self.spaces}
        if self.is_sequential:
            planned = [PlannedGroup(s.group, [], count, s.ranges()) for s, count in counts.items()]
            write_groups(self.store, planned)

    @property
    def is_out_of_time(self) -> bool:
        return self.spent >= 3600 * (self.sampler.hours or math.inf)

    def lacking(self) -> dict[Space, int]:
        """How many trials each group has yet to get. Those of `start` are tried in any case."""
        counts = {}
        for space, wanted in self._wanted.items():
            left = 0 if self.is_out_of_time else wanted - len(self._trials[space])
            if count := max(left, sum(map(self._is_new, self._starts[space]))):
                counts[space] = count
        return counts

    def add_trial(self, say: Say) -> list[Job]:
        """Propose a trial if one is lacking, and return its jobs. Hold the lock on the trials."""
        if not (lacking := self.lacking()):
            return []
        # The groups take turns, so that a worker's last result is in when its group is next.
        space = max(lacking, key=lacking.__getitem__)
        trial = self._propose(space, say)
        if trial is None:
            self._wanted[space] = len(self._trials[space])
            self._say_if_exhausted(space, say)
            self.write_plan()
            return []
        # One run's record is enough to find the trial again: the plan gives its other seeds.
        recorder.reserve(trial.jobs[0], "running")
        self.matcher.commit()
        self._count_in(trial)
        for warning in [*self.checker.warnings, *self.matcher.warnings]:
            say(str(warning.as_warning()))
        return self._adopt([trial])

    def _propose(self, space: Space, say: Say) -> Trial | None:
        """The next trial, checked and given its folders; None if no new point can train."""
        known, requirement = self._trials[space], self.checker.plan.requirement
        taken = {trial.number for trial in known}
        number = next(n for n in itertools.count() if n not in taken)
        history = [trial.outcome(self.replicates, requirement) for trial in known]
        if len(known) + 1 == self.sampler.trials and (caution := self.sampler.caution(history)):
            say(caution)
        points = itertools.chain(
            self._starts[space], self.sampler.proposals(space, number, history)
        )
        for point in filter(self._is_new, points):
            runs = []
            try:
                if specs := self.checker.specs(runs := space.runs(point)):
                    trial = Trial(space, number, point, specs)
                    trial.take_jobs(self.matcher.match(specs))
                    return trial
            except ConfigError as error:
                shown = runs[0].group | runs[0].tuned if runs else dict(point.listed + point.drawn)
                values = ", ".join(f"{key}={value}" for key, value in shown.items())
                say(f"warning: passing over {values}: {error.faults[0]}")
            self._refused.add(point)
        return None

    def _is_new(self, point: TrialPoint) -> bool:
        return point not in self.by_point and point not in self._refused

    def _start_points(self, space: Space) -> list[TrialPoint]:
        section, points = self.checker.plan.sampler, []
        assert section
        for start in self.sampler.start:
            try:
                points += [self._own_point(space)] if start == "config" else _winners(space, start)
            except ConfigError as error:
                cause = Diagnostic(f'That is for start: "{start}".', section.place("start"))
                raise ConfigError(*error.faults, cause) from None
        return list(dict.fromkeys(points))

    def _own_point(self, space: Space) -> TrialPoint:
        own = self.checker.specs(space.plan.untuned())[0]
        with contextlib.suppress(ConfigError):
            point = space.point_of(own)
            specs = self.checker.specs(space.runs(point)) if point else []
            if point and specs and specs[0].values == own.values:
                return point
        return TrialPoint(next(iter(space.settings)), (), is_own=True)

    def _count_in(self, trial: Trial) -> None:
        self.by_point[trial.point] = trial
        bisect.insort(self._trials[trial.space], trial, key=lambda each: each.number)

    def _adopt(self, trials: Iterable[Trial]) -> list[Job]:
        """List these trials' jobs, and return the jobs that the sampler waits for."""
        known = len(self.jobs)
        for trial in trials:
            self.jobs += trial.jobs[: self.replicates]
            self.every_job += trial.jobs
            if trial.point in self._starts[trial.space]:  # or the search could end below it
                self.spared.update(trial.jobs)
        return self.jobs[known:]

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
            point = space.point_of(record)
            for each in [*([point] if point and space.holds(point) else ()), *self._starts[space]]:
                if each not in self.by_point:
                    stored[space, each][name] = record
        found = []
        for (space, point), records in stored.items():
            try:
                specs = self.checker.specs(space.runs(point))
            except ConfigError:
                continue  # this config cannot make that point, so another one did
            ours = [r for name, r in records.items() if any(_concerns(s, name, r) for s in specs)]
            if numbers := [record.trial for record in ours if record.trial is not None]:
                found.append(Trial(space, min(numbers), point, specs))
                self.spent = max(self.spent, *(record.searched for record in ours))
            elif ours:
                self._bystanders += specs
        found.sort(key=lambda trial: trial.number)
        for trial in found:
            self._count_in(trial)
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
        firsts: dict[Hashable, RunSpec] = {}
        for spec in self.probes:
            first = firsts.setdefault(group_key(spec), spec)
            expected = {"save_dir": self.probes[0].save_dir, **first.objective._asdict()}
            for key, value in {"save_dir": spec.save_dir, **spec.objective._asdict()}.items():
                if value != expected[key]:
                    message = f"the trials of a _sampler must share one {key}."
                    hint = "Run one study for each."
                    raise ConfigError(Diagnostic(message, spec.place("config", key), hint))


class TrialQueue(JobQueue):
    """A sampler's runs: the unfinished ones first, then a new trial whenever a worker is free."""

    def __init__(self, search: SampledSearch, say: Say) -> None:
        super().__init__((), [(job,) for job in search.jobs if not job.is_finished])
        self.search, self.say, self.jobs = search, say, search.jobs
        self._began = time.monotonic() - search.spent

    @property
    def waiting(self) -> int:
        lacking, first = self.search.lacking().items(), self.search.replicates
        return super().waiting + sum(n * (first or space.runs_per_trial) for space, n in lacking)

    def take(self) -> Task | None:
        search = self.search
        while not self._tasks and search.lacking():
            with file_lock(search.store.save_dir / ".trials.lock"):
                self._put_off |= dict.fromkeys(search.catch_up())
                self._tasks += [(job,) for job in search.add_trial(self.say) if not job.is_finished]
        return super().take()

    def tell(self, job: Job, result: RunResult) -> None:
        super().tell(job, result)
        search = self.search
        if search.sampler.hours and result.trained and (run := stored_run(job)):
            was_lacking, search.spent = search.lacking(), time.monotonic() - self._began
            run.record.searched = search.spent
            recorder.amend(job, run.record, ["searched"])  # for the next command
            if was_lacking and search.is_out_of_time and not search.lacking():
                self.say(f"No more trials start, as {search.sampler.hours:g} hours have passed.")
                search.write_plan()


def _winners(space: Space, save_dir: str) -> list[TrialPoint]:
    """The points of the winners in a save_dir, or in its last stage that has any."""
    boards = leaderboard.load_or_refuse(Path(save_dir).expanduser())
    by_stage = [[each.best_run for each in board.groups if each.best_run] for board in boards]
    winners = next(filter(None, reversed(by_stage)), None)
    if not winners:
        raise ConfigError(f"{save_dir} has no winner.")
    points = []
    for run in (run for run in winners if not disagree(space.group, run.record.params)):
        if not (point := space.point_of(run.record)):
            message = f"{run.folder.path} has won with a value that this search does not offer."
            raise ConfigError(Diagnostic(message, hint="Add its values to the lists in _search."))
        points.append(point)
    return points


def _concerns(spec: RunSpec, name: str, stored: Record) -> bool:
    """Whether a stored run is this one, or stands in its way. A fine-tune steps aside."""
    if name == spec.name and not spec.is_fine_tune:
        return True
    return identity.compare(stored, spec) is not Relation.DIFFERENT
