"""Pruning as a run meets it: its setting against the sweep's others, read from their folders."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import math
import os
from array import array
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dlk.config import Requirement
from dlk.errors import ConfigError
from dlk.files import file_lock, write_json
from dlk.hashing import hash_json
from dlk.report.noise import mean
from dlk.runs.context import RunContext
from dlk.runs.folder import Row, RunFolder
from dlk.runs.grouping import Grouping, bracket_key, group_key, stratum
from dlk.runs.identity import budget
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunResult, RunSpec
from dlk.runs.store import RunStore, StoredRun, read_run
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.base import Strategy
from dlk.sweep.search.pruners import Pruner, Rival, Rung, likely_budget

_DECISION = ".verdict.json"


class Decision(NamedTuple):
    """A run's latest verdict. A resume cuts the history back, so that cannot hold it."""

    rung: int = 0
    stop: bool = False
    reached: Mapping[str, int] = {}
    """After how many validations the run met each share of its budget."""


class Curve(NamedTuple):
    """A run's progress, as its folder tells it."""

    state: str
    best: Sequence[float]
    """The best loss so far, after each validation."""
    decision: Decision

    @classmethod
    def of(cls, folder: RunFolder, record: Record, history: Iterable[Row]) -> Curve:
        monitor, loss = record.monitor, record.objective.loss
        losses = (loss(row[monitor]) for row in history if monitor in row)
        return cls(
            record.state, array("d", itertools.accumulate(losses, min)), read_decision(folder)
        )

    def at(self, rung: Rung) -> float | None:
        """The loss at a rung. A run that was done before it stands with its result."""
        count, length = rung.validations, len(self.best)
        if self.state == "done":
            count = math.ceil(rung.share * length) if rung.share else min(count, length)
        count = self.decision.reached.get(str(rung.share), count)
        return self.best[count - 1] if 0 < count <= length else None


class Bracket:
    """Runs that can be compared. What has ended is read once, and travels with each job."""

    def __init__(self, save_dir: Path, pruner: Pruner, requirement: Requirement | None) -> None:
        self.store, self.pruner, self.requirement = RunStore(save_dir), pruner, requirement
        self.settings: dict[Hashable, list[str]] = defaultdict(list)
        """The names of each setting's runs, one for each replicate."""
        self._budgets: dict[str, list[int | None]] = {}
        self._strata: dict[str, Hashable] = {}
        self._ended: dict[str, Curve] = {}
        self._done: list[tuple[Mapping[str, Any], int]] = []
        self._feasible: set[str] = set()

    def enter(self, job: Job, setting: Hashable) -> ShouldPrune:
        seeds = self.settings[setting]
        seeds.append(job.name)
        self._budgets[job.name] = budget(job.spec)
        self._strata[job.name] = stratum(job.spec)
        return ShouldPrune(self, seeds)

    def curve(self, name: str) -> Curve | None:
        """None for a run that has not begun, has failed or is stale: it must crowd out none."""
        if name in self._ended:
            return self._ended[name]
        folder = self.store.folder(name)
        try:
            run = read_run(folder)
            if run is None or run.record.state == "failed" or run.record.stale:
                return None
            curve = Curve.of(folder, run.record, folder.read_history())
        except (ConfigError, OSError, ValueError):  # another run's damage is not this one's end
            return None
        if run.state == "done" and budget(run.record) != self._budgets[name]:
            return curve._replace(state="running")  # it is about to be continued
        if run.state in FINISHED:
            self._ended[name] = curve
            if self.requirement and _is_known_to_meet(self.requirement, run):
                self._feasible.add(name)
        if run.state == "done" and curve.best:
            self._done.append((run.record.params, len(curve.best)))
        return curve

    def curves(self) -> Iterator[tuple[list[str], dict[str, Curve]]]:
        """The names of each setting's runs, and the curves of those that have begun."""
        begun = set(os.listdir(self.store.save_dir))
        for names in self.settings.values():
            yield names, {n: curve for n in names if n in begun and (curve := self.curve(n))}

    def likely_budget(self, params: Mapping[str, Any]) -> float:
        list(self.curves())  # some may have ended since this job was handed out
        return likely_budget(params, self._done)

    def losses(self, curves: Mapping[str, Curve], rung: Rung) -> dict[Hashable, float]:
        """The mean over the seeds that have reached the rung, for each fold or data set."""
        found = defaultdict(list)
        for name, curve in curves.items():
            if (loss := curve.at(rung)) is not None:
                found[self._strata[name]].append(loss)
        return {key: mean(losses) for key, losses in found.items()}

    def rivals(self, rung: Rung, own: list[str], strata: Collection[Hashable]) -> list[Rival]:
        """Each other setting's mean at this rung; none, unless one of them can still win.

        One fold may be harder than another, so a rival counts on the same `strata` or not at all.
        Under `_require`, it counts only once it is known to meet that.
        """
        rivals, has_contender = [], False
        for names, curves in self.curves():
            if names is own or (self.requirement and self._feasible.isdisjoint(names)):
                continue
            losses = self.losses(curves, rung)
            if all(key in losses for key in strata):
                states = {curve.state for curve in curves.values()}
                rivals.append(Rival(mean([losses[key] for key in strata]), "done" in states))
                has_contender = has_contender or "done" in states or "pruned" not in states
        return rivals if has_contender else []


class ShouldPrune:
    """A job's `should_prune`. The first seed to reach a rung decides it for all of its setting."""

    def __init__(self, bracket: Bracket, seeds: list[str]) -> None:
        self.bracket, self.seeds = bracket, seeds
        self._rows: list[Row] = []
        self._seen = self._validations = 0
        self._budget = self._spent = 0.0

    def __call__(self, context: RunContext) -> bool:
        if not (rung := self._rung(context)):
            return False
        count, earlier = rung.validations, read_decision(context.folder)
        if earlier.rung >= count:
            return earlier.stop and earlier.rung == count
        # Two seeds that arrive together must not decide differently, nor wait on a hung one.
        lock = file_lock(self.bracket.store.save_dir / ".verdicts.lock", patience=10)
        with lock if len(self.seeds) > 1 else contextlib.nullcontext():
            reason = self._reason_to_stop(context, rung)
            reached = {**earlier.reached, str(rung.share): count} if rung.share else {}
            decision = Decision(count, bool(reason), reached)
            write_json(context.folder.path / _DECISION, decision._asdict())
        if reason:
            context.log(f"pruned after {count} validations: {reason}")
        return bool(reason)

    def _reason_to_stop(self, context: RunContext, rung: Rung) -> str:
        bracket, folder = self.bracket, context.folder
        mates = {n: c for n in self.seeds if n != folder.name and (c := bracket.curve(n))}
        # A seed that went all the way would otherwise stand for the setting alone.
        if any(curve.state == "done" for curve in mates.values()):
            return ""
        for name, curve in mates.items():
            if curve.decision.stop and curve.decision.rung <= rung.validations:
                return f"so was {name}, another seed of this setting"
        if any(curve.decision.rung >= rung.validations for curve in mates.values()):
            return ""
        own = Curve.of(folder, context.record, context.history)._replace(decision=Decision())
        losses = bracket.losses({folder.name: own, **mates}, rung)
        loss = mean([*losses.values()])
        rivals = bracket.rivals(rung, self.seeds, losses)
        if not rivals or not bracket.pruner.loses(loss, rivals, rung):
            return ""
        ahead = sum(rival.loss < loss for rival in rivals)
        return f"{ahead} of {len(rivals)} other settings had a better {context.record.monitor} here"

    def _rung(self, context: RunContext) -> Rung | None:
        """The rung that the latest validation has reached, if any."""
        if is_first := context.history is not self._rows:
            self._rows, self._seen, self._validations, self._spent = context.history, 0, 0, 0.0
        # Only the new rows are counted, as a run may have one for each of a million steps.
        self._validations += sum(context.record.monitor in row for row in self._rows[self._seen :])
        self._seen, count, spent = len(self._rows), self._validations, context.budget_spent
        if not count:
            return None
        if spent is None and not self.bracket.pruner.grace:
            # Until a run is done, look ever more rarely: each look reads the others' folders.
            if not self._budget and (is_first or count.bit_count() == 1):
                self._budget = self.bracket.likely_budget(context.record.params)
            spent = self._budget and count / self._budget
        spent = spent or 0.0
        before, self._spent = self._spent or spent * (count - 1) / count, spent
        return self.bracket.pruner.rung(count, before, spent)


class Pruning(JobQueue):
    """Wraps a queue, so that its runs are pruned against all the search's, which may grow."""

    def __init__(
        self, queue: JobQueue, pruner: Pruner, search: Strategy, requirement: Requirement | None
    ) -> None:
        self.queue, self.pruner, self.jobs = queue, pruner, queue.jobs
        self.search, self.requirement, self._entered = search, requirement, 0
        self._brackets: dict[Hashable, Bracket] = {}
        self._should_prune: dict[Job, ShouldPrune | None] = {}

    @property
    def waiting(self) -> int:
        return self.queue.waiting

    def take(self) -> Task | None:
        if not (task := self.queue.take()):
            return None
        # A setting's seeds always come together: all of a grid's at once, or one trial's.
        new = self.search.every_job[self._entered :]
        grouping = Grouping([job.spec for job in new])
        for job in new:
            setting = self._entered, grouping.keys(job.spec).setting
            should_prune = self._bracket(job).enter(job, setting)
            self._should_prune[job] = None if job in self.search.spared else should_prune
            if job.is_finished:
                self._bracket(job).curve(job.name)
        self._entered += len(new)
        return tuple(dataclasses.replace(job, should_prune=self._should_prune[job]) for job in task)

    def takes_back(self, job: Job) -> bool:
        return self.queue.takes_back(job)

    def tell(self, job: Job, result: RunResult) -> None:
        self._bracket(job).curve(job.name)  # now, or every later run would read it for itself
        self.queue.tell(job, result)

    def _bracket(self, job: Job) -> Bracket:
        if (key := bracket_key(job.spec)) not in self._brackets:
            self._brackets[key] = Bracket(job.spec.save_dir, self.pruner, self.requirement)
        return self._brackets[key]


def shuffled(jobs: Sequence[Job], seed: int) -> list[Job]:
    """The jobs in a random order, with each setting's seeds together.

    Grids tend to improve as written, and then little is pruned.
    Sorting by a hash keeps the order of the old points when new ones are added.
    """
    tuned = {job: _tuned(job.spec) for job in jobs}
    shared: dict[Hashable, set[tuple[str, str]]] = {}  # an override is no reason for another order
    for job, values in tuned.items():
        shared[group_key(job.spec)] = shared.get(group_key(job.spec), values) & values
    return sorted(
        jobs, key=lambda job: hash_json([seed, sorted(tuned[job] - shared[group_key(job.spec)])])
    )


def _tuned(spec: RunSpec) -> set[tuple[str, str]]:
    params = spec.params.items()
    return {
        (key, json.dumps(value, sort_keys=True)) for key, value in params if key not in spec.roles
    }


def _is_known_to_meet(requirement: Requirement, run: StoredRun) -> bool:
    """Whether a finished run meets `_require`. A pruned one's seconds would flatter it."""
    is_cut_short = run.state == "pruned" and "seconds" in requirement.names
    return not is_cut_short and requirement.holds({n: run.value(n) for n in requirement.names})


def read_decision(folder: RunFolder) -> Decision:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Decision(**json.loads((folder.path / _DECISION).read_bytes()))
    return Decision()
