"""Pruning as a run meets it: its setting against the sweep's others, read from their folders."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dlk.errors import ConfigError
from dlk.files import file_lock, write_json
from dlk.hashing import hash_json
from dlk.runs.context import RunContext
from dlk.runs.folder import Row, RunFolder
from dlk.runs.grouping import Grouping, bracket_key, group_key, stratum
from dlk.runs.identity import budget
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunResult, RunSpec
from dlk.runs.store import RunStore
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.search.pruners import Pruner, Rival

_DECISION = ".verdict.json"


class Curve(NamedTuple):
    state: str
    at_rungs: dict[int, float]
    """The best loss up to each rung."""
    best: float

    def at(self, rung: int) -> float | None:
        """A run that ended before this rung, as by early stopping, stands with its result."""
        ended = self.state == "done" and math.isfinite(self.best)
        return self.at_rungs.get(rung, self.best if ended else None)


class Decision(NamedTuple):
    """A run's latest verdict. A resume cuts the history back, so that cannot hold it."""

    rung: int = 0
    stop: bool = False


class Bracket:
    """Runs that can be compared. What has ended is read once, and travels with each job."""

    def __init__(self, save_dir: Path, pruner: Pruner) -> None:
        self.store, self.pruner = RunStore(save_dir), pruner
        self.settings: dict[Hashable, list[str]] = defaultdict(list)
        """The names of each setting's runs, one for each replicate."""
        self._budgets: dict[str, list[int | None]] = {}
        self._strata: dict[str, Hashable] = {}
        self._ended: dict[str, Curve] = {}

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
            record = folder.read_record()
            if record is None or record.state == "failed" or record.stale:
                return None
            curve = self.trace(folder.read_history(), record)
        except (ConfigError, OSError, ValueError):  # another run's damage is not this one's end
            return None
        if record.state == "done" and budget(record) != self._budgets[name]:
            return curve._replace(state="running")  # it is about to be continued
        if record.state in FINISHED:
            self._ended[name] = curve
        return curve

    def trace(self, history: Iterable[Row], record: Record) -> Curve:
        best, at_rungs = math.inf, {}
        values = (row[record.monitor] for row in history if record.monitor in row)
        for count, value in enumerate(values, 1):
            best = min(best, record.objective.loss(value))
            if self.pruner.is_rung(count):
                at_rungs[count] = best
        return Curve(record.state, at_rungs, best)

    def losses(self, curves: Mapping[str, Curve], rung: int) -> dict[Hashable, float]:
        """The mean over the seeds that have reached the rung, for each fold or data set."""
        found = defaultdict(list)
        for name, curve in curves.items():
            if (loss := curve.at(rung)) is not None:
                found[self._strata[name]].append(loss)
        return {key: statistics.fmean(losses) for key, losses in found.items()}

    def rivals(self, rung: int, own: list[str], strata: Collection[Hashable]) -> list[Rival]:
        """Each other setting's mean at this rung; none, unless one of them can still win.

        One fold may be harder than another, so a rival counts on the same `strata` or not at all.
        """
        begun = set(os.listdir(self.store.save_dir))
        rivals, has_contender = [], False
        for names in self.settings.values():
            if names is own:
                continue
            curves = {
                name: curve for name in names if name in begun and (curve := self.curve(name))
            }
            losses = self.losses(curves, rung)
            if all(key in losses for key in strata):
                states = {curve.state for curve in curves.values()}
                rivals.append(Rival(statistics.fmean(losses[k] for k in strata), "done" in states))
                has_contender = has_contender or "done" in states or "pruned" not in states
        return rivals if has_contender else []


class ShouldPrune:
    """A job's `should_prune`. The first seed to reach a rung decides it for all of its setting."""

    def __init__(self, bracket: Bracket, seeds: list[str]) -> None:
        self.bracket, self.seeds = bracket, seeds
        self._rows: list[Row] = []
        self._seen = self._validations = 0

    def __call__(self, context: RunContext) -> bool:
        rung = self._count(context)
        if not self.bracket.pruner.is_rung(rung):
            return False
        earlier = _read_decision(context.folder)
        if earlier.rung >= rung:
            return earlier.stop and earlier.rung == rung
        # Two seeds that arrive together must not decide differently, nor wait on a hung one.
        lock = file_lock(self.bracket.store.save_dir / ".verdicts.lock", patience=10)
        with lock if len(self.seeds) > 1 else contextlib.nullcontext():
            reason = self._reason_to_stop(context, rung)
            write_json(context.folder.path / _DECISION, Decision(rung, bool(reason))._asdict())
        if reason:
            context.log(f"pruned after {rung} validations: {reason}")
        return bool(reason)

    def _reason_to_stop(self, context: RunContext, rung: int) -> str:
        bracket = self.bracket
        mates = {n: c for n in self.seeds if n != context.folder.name and (c := bracket.curve(n))}
        # A seed that went all the way would otherwise stand for the setting alone.
        if any(curve.state == "done" for curve in mates.values()):
            return ""
        decisions = {name: _read_decision(bracket.store.folder(name)) for name in mates}
        for name, decision in decisions.items():
            if decision.stop and decision.rung <= rung:
                return f"so was {name}, another seed of this setting"
        if any(decision.rung >= rung for decision in decisions.values()):
            return ""
        own = bracket.trace(context.history, context.record)
        losses = bracket.losses({context.folder.name: own, **mates}, rung)
        loss = statistics.fmean(losses.values())
        rivals = bracket.rivals(rung, self.seeds, losses)
        if not rivals or not bracket.pruner.loses(loss, rivals):
            return ""
        ahead = sum(rival.loss < loss for rival in rivals)
        return f"{ahead} of {len(rivals)} other settings had a better {context.record.monitor} here"

    def _count(self, context: RunContext) -> int:
        """The validations so far. A run may have a row for each of a million steps."""
        if context.history is not self._rows:
            self._rows, self._seen, self._validations = context.history, 0, 0
        self._validations += sum(context.record.monitor in row for row in self._rows[self._seen :])
        self._seen = len(self._rows)
        return self._validations


class Pruning(JobQueue):
    """Wraps a queue, so that its runs are pruned against all of `every_job`, which may grow."""

    def __init__(self, queue: JobQueue, pruner: Pruner, every_job: Sequence[Job]) -> None:
        self.queue, self.pruner, self.jobs = queue, pruner, queue.jobs
        self._every_job, self._entered = every_job, 0
        self._brackets: dict[Hashable, Bracket] = {}
        self._should_prune: dict[Job, ShouldPrune] = {}

    @property
    def waiting(self) -> int:
        return self.queue.waiting

    def take(self) -> Task | None:
        if not (task := self.queue.take()):
            return None
        # A setting's seeds always come together: all of a grid's at once, or one trial's.
        new = self._every_job[self._entered :]
        grouping = Grouping([job.spec for job in new])
        for job in new:
            setting = self._entered, grouping.keys(job.spec).setting
            self._should_prune[job] = self._bracket(job).enter(job, setting)
            if job.is_finished:
                self._bracket(job).curve(job.name)
        self._entered += len(new)
        return tuple(dataclasses.replace(job, should_prune=self._should_prune[job]) for job in task)

    def tell(self, job: Job, result: RunResult) -> None:
        self._bracket(job).curve(job.name)  # now, or every later run would read it for itself
        self.queue.tell(job, result)

    def _bracket(self, job: Job) -> Bracket:
        if (key := bracket_key(job.spec)) not in self._brackets:
            self._brackets[key] = Bracket(job.spec.save_dir, self.pruner)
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


def _read_decision(folder: RunFolder) -> Decision:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Decision(**json.loads((folder.path / _DECISION).read_bytes()))
    return Decision()
