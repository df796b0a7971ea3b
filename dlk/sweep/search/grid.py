"""A grid search: every planned run is trained."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from dlk.config import PlannedRun
from dlk.errors import Diagnostic
from dlk.prepare.checker import Checker
from dlk.runs.grouping import token
from dlk.runs.matching import Matcher
from dlk.runs.plan import write_grid
from dlk.runs.spec import RunSpec
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.base import Candidates, Say, Schedule, Strategy
from dlk.sweep.selection import select


class GridSearch(Strategy):
    def __init__(
        self,
        checker: Checker,
        matcher: Matcher,
        runs: Sequence[PlannedRun],
        faults: Sequence[Diagnostic],
    ) -> None:
        self.plan, self.matcher = checker.plan, matcher
        self.runs, self.specs = runs, checker.specs(runs, faults)

    def open(self, only: str | None) -> None:
        chosen = select(self.specs, only, may_miss=bool(self.plan.stage))
        jobs = self.matcher.match(self.specs, chosen)
        self.jobs = self.examples = [jobs[spec] for spec in chosen]
        self.every_job = list(jobs.values())
        self.matcher.share_roles(self.specs)

    def to_debug(self, only: str | None) -> Sequence[RunSpec]:
        return select(self.specs, only)

    def candidates(self) -> list[Candidates]:
        groups: dict[Hashable, Candidates] = {}
        for job, run in zip(self.every_job, self.runs, strict=True):
            groups.setdefault(token(run.group), Candidates(run.group, {})).planned[job] = run
        return list(groups.values())

    def queue(self, schedule: Schedule, say: Say) -> JobQueue:
        return schedule(self.jobs)

    def write_plan(self) -> None:
        write_grid(self.every_job, self.matcher.store)
