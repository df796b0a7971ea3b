"""`_race`: the pooled values are a ceiling, and only settings that may still win get more of them.

A race is replayed from its results whenever a round ends. So it keeps no state, and trains the
same runs however many workers it has and however often it is killed.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from dlk.config import Plan
from dlk.report import noise
from dlk.report.ranking import Standing
from dlk.runs import recorder
from dlk.runs.grouping import Grouping, stratum
from dlk.runs.matching import Matcher
from dlk.runs.plan import write_grid
from dlk.runs.record import Record
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import StoredRun
from dlk.sweep.queue import JobQueue, Rounds
from dlk.sweep.search.base import Candidates, Say, Schedule, Strategy, as_setting, stored_run
from dlk.sweep.selection import select

_SMALLEST_FIELD = 16
"""Fewer settings get the places of this many, as few cost little to keep."""


class RaceProgress(NamedTuple):
    """How far the results take a race. Settings are known by their index."""

    wanted: list[int]
    """How many replicates each setting is to have by now."""
    racing: list[int]
    is_over: bool


def replay(
    count: int,
    ceiling: int,
    losses_of: Callable[[int, int], noise.Losses | None],
    margin: float = 0.0,
    *,
    least: int = 2,
    is_pruned: bool = False,
) -> RaceProgress:
    """Run a race of `count` settings, for `least` rounds or more, until a result is missing.

    `losses_of(setting, n)` gives the losses of its first n replicates: None until they have all
    ended, and no losses if the setting cannot win.
    """
    field = racing = list(range(count))
    wanted, n = [1] * count, 1
    while racing:
        losses = {each: found for each in racing if (found := losses_of(each, n)) is not None}
        for each in racing:
            wanted[each] = max(wanted[each], n)
        if len(losses) < len(racing):
            return RaceProgress(wanted, racing, False)
        if not all(losses.values()):  # those that it has crowded out get their turn
            field = racing = [each for each in field if losses.get(each, True)]
            n = 1
            continue
        means = {each: noise.mean(losses[each].values()) for each in racing}
        racing = sorted(racing, key=means.__getitem__)
        best, *others = (losses[each] for each in racing)
        if n == ceiling:
            break
        if others and n >= least and noise.is_settled(best, others, ceiling - 1, margin):
            break
        n += 1
        # A pruner has already done the work of the first rounds.
        places = 5 * (len(field) if is_pruned else max(count, _SMALLEST_FIELD)) // (4 * n)
        bar = means[racing[0]] + noise.reach([best, *others])
        racing = racing[:2] + [each for each in racing[2:places] if means[each] <= bar]
    return RaceProgress(wanted, racing, True)


class Race(Strategy):
    """Races the settings of a grid, or a sampler's trials once each has had its first replicate."""

    def __init__(self, entrants: Strategy, plan: Plan, matcher: Matcher) -> None:
        self.entrants, self.plan, self.matcher = entrants, plan, matcher
        self._ended: set[Job] = set()
        self._runs: dict[Job, StoredRun | None] = {}
        self._marks: dict[Job, dict[str, Any]] = {}
        """What each ended run's record should say of the race."""

    def open(self, only: str | None) -> None:
        entrants = self.entrants
        entrants.open(only)
        self.every_job, self.examples = entrants.every_job, entrants.examples
        self.is_sequential, self.spared, self._only = entrants.is_sequential, entrants.spared, only
        self.jobs = entrants.jobs if self.is_sequential else []
        self._replay()

    def to_debug(self, only: str | None) -> Sequence[RunSpec]:
        return self.entrants.to_debug(only)

    def candidates(self) -> list[Candidates]:
        is_marked = not any(self._unmarked())
        return [each._replace(is_complete=each.is_complete and is_marked) for each in self._groups]

    def queue(self, schedule: Schedule, say: Say) -> JobQueue:
        def next_round(ended: Collection[Job]) -> JobQueue | None:
            self._ended.update(ended)
            self._replay()
            for job, record in self._unmarked():
                vars(record).update(self._marks[job])
                recorder.amend(job, record, self._marks[job])
            self.write_plan()
            return schedule(due) if (due := self._due()) else None

        if not any("pooled" in run.roles.values() for run in self.plan.runs):
            say('_race has nothing to spare: no seeds are searched. Add seed: "range(10)".')
        first = self.entrants.queue(schedule, say) if self.is_sequential else schedule(self._due())
        return Rounds(self.jobs, first, next_round)

    def write_plan(self) -> None:
        if self.plan.sampler:
            self.entrants.write_plan()
        else:
            write_grid((job for group in self._groups for job in group.planned), self.matcher.store)

    def _due(self) -> list[Job]:
        return [job for job in self.jobs if job not in self._ended]

    def _replay(self) -> None:
        self._ended.update(job for job in self.every_job if job.is_finished)
        self._may_read = not self.matcher.changes_roles  # until then, the scores may change too
        self._groups = [self._race(group) for group in self.entrants.candidates()]
        known = set(self.jobs)
        new = {job.spec: job for group in self._groups for job in group.planned if job not in known}
        self.jobs += [new[spec] for spec in select([*new], self._only, may_miss=True)]

    def _race(self, group: Candidates) -> Candidates:
        """The runs that one group's race has asked for so far."""
        settings = _by_setting(group.planned)
        ceiling = max(map(len, settings), default=1)
        progress = RaceProgress([1] * len(settings), [*range(len(settings))], False)
        if group.is_complete and self._may_read:
            progress = replay(
                len(settings),
                ceiling,
                lambda index, n: self._losses_of(settings[index][:n]),
                self.plan.race_margin or 0.0,
                least=self._least(settings),
                is_pruned=self.plan.pruner is not None,
            )
        had = [[job for job in jobs if job in self._ended] for jobs in settings]
        fewest = min((max(len(had[i]), progress.wanted[i]) for i in progress.racing), default=0)
        wanted: set[Job] = set()
        for index, jobs in enumerate(settings):
            # What an earlier command has begun is finished too.
            wanted |= {*jobs[: progress.wanted[index]], *(job for job in jobs if job.seen_attempts)}
            is_out = index not in progress.racing and 0 < len(had[index]) < fewest
            is_out = is_out and getattr(self._run(had[index][0]), "state", "") != "pruned"
            self._marks |= {job: {"race": ceiling, "dropped_out": is_out} for job in had[index]}
        planned = {job: run for job, run in group.planned.items() if job in wanted}
        return Candidates(
            group.group, planned, progress.is_over, every_run=[*group.planned.values()]
        )

    def _least(self, settings: Sequence[Sequence[Job]]) -> int:
        """The rounds that the finalists go in any case: a later stage needs each of their folds."""
        stage = self.plan.stage
        is_followed = stage and any(each.follows == stage.name for each in self.plan.stages)
        return len({stratum(job.spec) for jobs in settings for job in jobs}) if is_followed else 2

    def _losses_of(self, jobs: Sequence[Job]) -> noise.Losses | None:
        if not self._ended.issuperset(jobs):
            return None
        setting = as_setting({job: self._run(job) for job in jobs})
        if not setting or setting.standing > Standing.DROPPED:
            return {}
        is_infeasible = setting.shortfall(self.plan.requirement) is not None
        return {} if is_infeasible else setting.losses(*jobs[0].spec.objective)

    def _run(self, job: Job) -> StoredRun | None:
        if self._may_read and job not in self._runs:
            self._runs[job] = stored_run(job)
        return self._runs.get(job)

    def _unmarked(self) -> Iterator[tuple[Job, Record]]:
        for job, marks in self._marks.items():
            if (run := self._run(job)) and not marks.items() <= vars(run.record).items():
                yield job, run.record


def _by_setting(jobs: Collection[Job]) -> list[list[Job]]:
    """Each setting's jobs in one order for all: every fold of the first seed, then of the next."""
    grouping = Grouping([job.spec for job in jobs])
    seeds = {seed: i for i, seed in enumerate(dict.fromkeys(job.spec.seed for job in jobs))}
    settings: dict[Hashable, list[Job]] = defaultdict(list)
    for job in jobs:
        settings[grouping.keys(job.spec).setting].append(job)
    return [sorted(each, key=lambda job: seeds[job.spec.seed]) for each in settings.values()]
