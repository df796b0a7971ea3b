"""A study's trials, as its run folders tell them. There is no other record."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from dlk.errors import ConfigError, Diagnostic
from dlk.prepare.checker import Checker
from dlk.runs import identity
from dlk.runs.folder import set_aside
from dlk.runs.grouping import disagree, group_key
from dlk.runs.identity import Relation
from dlk.runs.matching import Matcher
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import state_of
from dlk.sweep.samplers import Outcome, Sampler
from dlk.sweep.selection import select
from dlk.sweep.space import Point, Space


@dataclass(eq=False)
class Trial:
    """One point, with a job for each replicate."""

    space: Space
    number: int
    """Each group counts its own."""
    point: Point
    specs: list[RunSpec]
    jobs: list[Job] = dataclasses.field(default_factory=list)
    _final: Outcome | None = None

    def take_jobs(self, matched: Mapping[RunSpec, Job], **changes: int) -> None:
        jobs = (matched.get(spec) or Job.new(spec) for spec in self.specs)
        self.jobs = [dataclasses.replace(job, trial=self.number, **changes) for job in jobs]  # type: ignore[arg-type]

    def outcome(self) -> Outcome:
        if self._final:
            return self._final
        states = [state_of(job) for job in self.jobs]
        if "failed" in states:  # a mean of the seeds that were lucky would flatter it
            return Outcome(self.point, "failed")
        if any(state not in FINISHED for state in states):
            return Outcome(self.point, "running")
        objective = self.specs[0].objective
        scores = [job.folder.read_metrics().get(objective.monitor) for job in self.jobs]
        losses = [objective.loss(score) for score in scores if score is not None]
        if len(losses) < len(scores):
            self._final = Outcome(self.point, "failed")
        elif "pruned" in states:
            rows = self.jobs[states.index("pruned")].folder.read_history()
            validations = sum(objective.monitor in row for row in rows)
            self._final = Outcome(self.point, "pruned", statistics.fmean(losses), validations)
        else:
            self._final = Outcome(self.point, "done", statistics.fmean(losses))
        return self._final


class Trials:
    """Making one checks the ends of the search. Only `catch_up` writes."""

    def __init__(self, checker: Checker, matcher: Matcher, faults: Sequence[Diagnostic]) -> None:
        self.checker, self.matcher = checker, matcher
        self.spaces = [Space(plan) for plan in checker.plan.by_group()]
        faults = [*faults, *(fault for space in self.spaces for fault in space.faults())]
        self.probes = checker.specs([run for space in self.spaces for run in space.probes], faults)
        self._refuse_several_studies()
        self.store = matcher.store(self.probes[0])
        self.by_point: dict[Point, Trial] = {}
        self._bystanders: list[RunSpec] = []
        """The runs of points at which the save_dir holds runs that are no trials, as a grid's."""
        self._starts_over = False

    @property
    def jobs(self) -> list[Job]:
        return [job for trial in self.by_point.values() for job in trial.jobs]

    def of(self, space: Space) -> list[Trial]:
        return [trial for trial in self.by_point.values() if trial.space is space]

    def open(self, only: str | None) -> list[Job]:
        """The known trials' jobs that `--only` names. Refuses what the config contradicts."""
        store, matcher = self.store, self.matcher
        self._starts_over = matcher.restart and only is None
        if store.unreadable and only is None and not matcher.restart:  # it may be a trial
            raise ConfigError(*(fault for faults in store.unreadable.values() for fault in faults))
        chosen = self._select(only)
        bystanders = self._bystanders if only is None else []
        jobs = matcher.match(self._specs() + bystanders, chosen + bystanders)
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
        if self._starts_over:
            self.by_point = {}
            return []
        wanted = set(chosen)
        return [job for job in self.jobs if job.spec in wanted]

    def to_debug(self, sampler: Sampler, only: str | None) -> list[RunSpec]:
        """The runs that `--only` names, or else the first trial's."""
        if only is not None:
            return self._select(only)
        space = self.spaces[0]
        runs = filter(None, map(space.runs, sampler.proposals(space, 0, ())))
        return self.checker.specs(next(runs, space.probes))

    def _specs(self) -> list[RunSpec]:
        return [spec for trial in self.by_point.values() for spec in trial.specs]

    def _select(self, only: str | None) -> list[RunSpec]:
        self._recall(self.store.records)
        return select(self._specs(), only, may_miss=bool(self.checker.plan.stage))

    def _recall(self, names: Iterable[str]) -> list[Trial]:
        """Add the trials that these stored runs belong to. They have no jobs yet."""
        stored: dict[tuple[Space, Point], dict[str, Record]] = defaultdict(dict)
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

    def catch_up(self) -> list[Trial]:
        """The trials that other commands have proposed since the last look."""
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
        return found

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


def _concerns(spec: RunSpec, name: str, stored: Record) -> bool:
    """Whether a stored run is this one, or stands in its way. A fine-tune steps aside."""
    if name == spec.name and not spec.is_fine_tune:
        return True
    return identity.compare(stored, spec) is not Relation.DIFFERENT
