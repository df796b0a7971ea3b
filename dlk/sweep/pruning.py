"""Pruning as a run meets it: its setting against the sweep's others, read from their folders."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dlk.errors import ConfigError
from dlk.runs.context import RunContext
from dlk.runs.files import write_json
from dlk.runs.folder import Row, RunFolder
from dlk.runs.identity import BUDGET_PATHS
from dlk.runs.record import FINISHED, Record
from dlk.runs.spec import Job, RunResult
from dlk.sweep.launchers.base import Task
from dlk.sweep.pruners import Pruner, Rival
from dlk.sweep.source import Source
from dlk.sweep.space import listed_values

_CADENCE = [f"task.manager.config.{k}" for k in ("check_val_every_n_epoch", "val_check_interval")]
_VERDICT = ".verdict.json"


class Curve(NamedTuple):
    state: str
    at_rungs: dict[int, float]
    """The best loss up to each rung."""
    best: float

    def at(self, rung: int) -> float | None:
        """A run that ended before this rung, as by early stopping, stands with its result."""
        ended = self.state == "done" and math.isfinite(self.best)
        return self.at_rungs.get(rung, self.best if ended else None)


class Verdict(NamedTuple):
    """A run's latest. A resume cuts the history back, so the history cannot hold it."""

    rung: int = 0
    stop: bool = False


class Field:
    """Runs that can be compared. What has ended is read once, and travels with each job."""

    def __init__(self, save_dir: Path, pruner: Pruner) -> None:
        self.save_dir, self.pruner = save_dir, pruner
        self.settings: dict[str, list[str]] = defaultdict(list)
        """The names of each setting's runs, one for each seed."""
        self._budgets: dict[str, str] = {}
        self._ended: dict[str, Curve] = {}

    def enter(self, job: Job) -> Judge:
        seeds = self.settings[_setting(job.record)]
        seeds.append(job.name)
        self._budgets[job.name] = _budget(job.record)
        return Judge(self, seeds)

    def curve(self, name: str) -> Curve | None:
        """None for a run that has not begun, or has failed: it must not crowd out a sound one."""
        if name in self._ended:
            return self._ended[name]
        folder = RunFolder(self.save_dir / name)
        try:
            record = folder.read_record()
            if record is None or record.state == "failed":
                return None
            curve = self.trace(folder.read_history(), record)
        except (ConfigError, OSError, ValueError):  # another run's damage is not this one's end
            return None
        if record.state == "done" and _budget(record) != self._budgets[name]:
            return curve._replace(state="running")  # it is about to be continued
        if record.state in FINISHED:
            self._ended[name] = curve
        return curve

    def trace(self, history: Iterable[Row], record: Record) -> Curve:
        best, at_rungs = math.inf, {}
        values = (row[record.monitor] for row in history if record.monitor in row)
        for count, value in enumerate(values, 1):
            if value is not None:
                best = min(best, value if record.mode == "min" else -value)
            if self.pruner.is_rung(count):
                at_rungs[count] = best
        return Curve(record.state, at_rungs, best)

    def rivals(self, rung: int, own: list[str]) -> list[Rival]:
        """Each other setting's mean at this rung; none, unless one of them can still win."""
        begun = set(os.listdir(self.save_dir))
        rivals, has_contender = [], False
        for names in self.settings.values():
            if names is own:
                continue
            curves = [curve for name in names if name in begun and (curve := self.curve(name))]
            if losses := [loss for curve in curves if (loss := curve.at(rung)) is not None]:
                states = {curve.state for curve in curves}
                rivals.append(Rival(statistics.fmean(losses), "done" in states))
                has_contender = has_contender or "done" in states or "pruned" not in states
        return rivals if has_contender else []


class Judge:
    """A job's `should_prune`. The first seed to reach a rung decides it for all of its setting."""

    def __init__(self, field: Field, seeds: list[str]) -> None:
        self.field, self.seeds = field, seeds
        self._rows: list[Row] = []
        self._seen = self._validations = 0

    def __call__(self, context: RunContext) -> bool:
        import filelock

        rung = self._count(context)
        if not self.field.pruner.is_rung(rung):
            return False
        earlier = _read_verdict(context.folder)
        if earlier.rung >= rung:
            return earlier.stop and earlier.rung == rung
        with contextlib.ExitStack() as stack:
            if len(self.seeds) > 1:  # two that arrive together must not decide differently
                with contextlib.suppress(OSError):  # a timeout too: no run waits on a hung one
                    lock = filelock.FileLock(self.field.save_dir / ".verdicts.lock", timeout=10)
                    stack.enter_context(lock)
            reason = self._reason_to_stop(context, rung)
            write_json(context.folder.path / _VERDICT, Verdict(rung, bool(reason))._asdict())
        if reason:
            context.log(f"pruned after {rung} validations: {reason}")
        return bool(reason)

    def _reason_to_stop(self, context: RunContext, rung: int) -> str:
        field = self.field
        mates = {n: c for n in self.seeds if n != context.folder.name and (c := field.curve(n))}
        # A seed that went all the way would otherwise stand for the setting alone.
        if any(curve.state == "done" for curve in mates.values()):
            return ""
        verdicts = {name: _read_verdict(RunFolder(field.save_dir / name)) for name in mates}
        for name, verdict in verdicts.items():
            if verdict.stop and verdict.rung <= rung:
                return f"so was {name}, another seed of this setting"
        if any(verdict.rung >= rung for verdict in verdicts.values()):
            return ""
        curves = [field.trace(context.history, context.record), *mates.values()]
        loss = statistics.fmean(each for c in curves if (each := c.at(rung)) is not None)
        rivals = field.rivals(rung, self.seeds)
        if not rivals or not field.pruner.loses(loss, rivals):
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


class Judged:
    """A `Source` whose runs are pruned. `onlookers` are compared with, and not trained."""

    def __init__(self, source: Source, pruner: Pruner, onlookers: Iterable[Job] = ()) -> None:
        self.source, self.pruner = source, pruner
        self.jobs = source.jobs
        self._fields: dict[str, Field] = {}
        self._entered = 0
        self._onlookers = list(onlookers)

    @property
    def waiting(self) -> int:
        return self.source.waiting

    def take(self) -> Task | None:
        task = self.source.take()
        if task:
            for job in [*self._onlookers, *self.jobs[self._entered :]]:
                job.should_prune = self._field(job).enter(job)
                if job.is_finished:
                    self._field(job).curve(job.name)
            self._onlookers, self._entered = [], len(self.jobs)
        return task

    def tell(self, job: Job, result: RunResult) -> None:
        self._field(job).curve(job.name)  # now, or every later run would read it for itself
        self.source.tell(job, result)

    def _field(self, job: Job) -> Field:
        record, save_dir = job.record, job.folder.path.parent
        cadence = [record.values.get(path) for path in _CADENCE]
        key = repr([save_dir, record.monitor, record.mode, record.hashes.get("data"), cadence])
        if key not in self._fields:
            self._fields[key] = Field(save_dir, self.pruner)
        return self._fields[key]


def shuffled(jobs: Sequence[Job], seed: int) -> list[Job]:
    """Grids tend to improve as written, and then little is pruned. A setting's seeds stay together.

    Sorting by a hash keeps the order of the old points when new ones are added.
    """
    listed = {job: set(listed_values(job.record.params, job.record.paths, {})) for job in jobs}
    shared = set.intersection(*listed.values())  # an override is no reason for another order
    return sorted(jobs, key=lambda job: _hash([seed, sorted(listed[job] - shared)]))


def _setting(record: Record) -> str:
    """Its values but the seed, and the seeds of components that a link fills from that."""
    values = record.values.items()
    return _hash({k: v for k, v in values if not k.endswith((".seed", ".random_state"))})


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _budget(record: Record) -> str:
    return repr([record.values.get(path) for path in BUDGET_PATHS])


def _read_verdict(folder: RunFolder) -> Verdict:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return Verdict(**json.loads((folder.path / _VERDICT).read_bytes()))
    return Verdict()
