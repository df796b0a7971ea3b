"""Where a sweep stands, and stopping it, for any process that sees its folder."""

from __future__ import annotations

import contextlib
import dataclasses
import statistics
import time
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from dlk.errors import ConfigError, Diagnostic
from dlk.report.leaderboard import no_runs
from dlk.runs.active import ActiveSweep
from dlk.runs.active import read as read_active
from dlk.runs.folder import RunFolder
from dlk.runs.plan import stages
from dlk.runs.record import FINISHED
from dlk.runs.store import RunStore, StoredRun
from dlk.sweep.launchers import slurm_queue
from dlk.sweep.launchers.slurm_jobs import Array, arrays_in
from dlk.sweep.selection import only_in, select

STATES = ("running", "queued", "dead", "interrupted", "waiting", "diverged", "failed", *FINISHED)
ACTIVE = ("running", "queued")


@dataclass
class RunStatus:
    name: str
    state: str
    """One of `STATES`. A killed run is dead, and one that no command will start is waiting."""
    stage: str | None = None
    host: str | None = None
    job: str | None = None
    """The id of its Slurm job."""
    step: int | None = None
    fraction: float | None = None
    monitor: str | None = None
    metric: float | None = None
    seconds: float | None = None
    """How long the run has trained."""
    seconds_left: float | None = None
    error: str | None = None
    full_name: ClassVar[None] = None


@dataclass
class SweepStatus:
    """The runs and live commands of a save_dir without stages, or of one stage."""

    save_dir: Path
    stage: str | None = None
    runs: list[RunStatus] = field(default_factory=list)
    commands: list[ActiveSweep] = field(default_factory=list)
    arrays: set[Array] = field(default_factory=set)
    """The Slurm job arrays that hold runs."""
    faults: list[Diagnostic] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(run.state for run in self.runs)
        counts["queued"] += max((command.to_propose for command in self.commands), default=0)
        return {state: counts[state] for state in STATES if counts[state]}

    @property
    def seconds_left(self) -> float | None:
        """The sweep's time left at today's number of workers; None until a run shows its pace."""
        lefts = [run.seconds_left for run in self.runs if run.state == "running"]
        known, usual = [left for left in lefts if left is not None], self.usual_seconds
        if not known or usual is None:
            return None
        to_go = sum(known) + usual * (len(lefts) - len(known) + self.counts.get("queued", 0))
        return round(max(to_go / len(lefts), *known), 1)

    @property
    def usual_seconds(self) -> float | None:
        times = [run.seconds or 0 for run in self.runs if run.state in FINISHED]
        times = times or [(r.seconds or 0) + r.seconds_left for r in self.runs if r.seconds_left]
        return statistics.fmean(times) if times else None

    def folder(self, run: RunStatus) -> RunFolder:
        return RunFolder(self.save_dir / run.name)


def read_or_refuse(path: Path) -> list[SweepStatus]:
    """The status of a path that a user typed: a save_dir, stage by stage, or one run."""
    if RunFolder(path).is_run():
        whole = read(path.resolve().parent)
        runs = [run for run in whole.runs if run.name == path.resolve().name]
        return [dataclasses.replace(whole, runs=runs, commands=[], arrays=set())]
    own, staged = read(path), [read(folder, folder.name) for folder in stages(path)]
    found = [own] * bool(own.runs or own.commands or own.faults) + staged
    if not any(each.runs or each.commands for each in found):
        raise ConfigError(*[fault for each in found for fault in each.faults] or [no_runs(path)])
    return found


def read(save_dir: Path, stage: str | None = None) -> SweepStatus:
    status = SweepStatus(save_dir, stage)
    # Before the runs, so that one which starts meanwhile is seen as running.
    sweeps, held = read_active(save_dir), _held_by_slurm(status)
    status.commands = [each for each in sweeps if each.folder.is_live()]
    stored, faults = RunStore(save_dir).runs()
    status.faults += faults
    runs = {run.name: run for run in stored if run.folder.path.parent == save_dir}
    for name in dict.fromkeys([*(name for each in sweeps for name in each.runs), *runs, *held]):
        run = _stored(runs[name]) if name in runs else RunStatus(name, "waiting")
        attempts = runs[name].record.attempts if name in runs else 0
        is_due = name in held or any(attempts <= c.runs.get(name, -1) for c in status.commands)
        is_over = name in held and run.state in FINISHED and _is_newer(runs[name], held[name][0])
        if is_due and run.state != "running" and not is_over and not status.folder(run).is_stopped:
            run = RunStatus(name, "queued")
        run.stage, run.job = stage, held[name][1] if name in held else None
        status.runs.append(run)
    usual = status.usual_seconds
    for run in (r for r in status.runs if r.state == "running" and r.seconds_left is None):
        if usual and run.seconds is not None and run.seconds < usual:
            run.seconds_left = round(usual - run.seconds, 1)
    return status


def _stored(run: StoredRun) -> RunStatus:
    record = run.record
    state = "dead" if run.state == "interrupted" and record.state == "running" else run.state
    if not record.attempts and state in ("dead", "interrupted"):  # only its name was reserved
        return RunStatus(run.name, "waiting")
    found = RunStatus(run.name, state, host=record.host, monitor=record.monitor, metric=run.score)
    found.seconds, found.error = record.elapsed, record.error
    if state in ("running", "dead", "interrupted"):
        progress = _latest(run) | run.folder.read_progress()
        found.step, found.fraction, found.metric = map(progress.get, ("step", "fraction", "metric"))
        if state == "running":
            found.seconds = round(record.elapsed + max(time.time() - _written(run), 0), 1)
            found.seconds_left = progress.get("seconds_left")
    return found


def _latest(run: StoredRun) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError, LookupError):
        rows, monitor = run.folder.read_history(), run.record.monitor
        metric = next((row[monitor] for row in reversed(rows) if monitor in row), None)
        return {"step": rows[-1]["step"], "metric": metric}
    return {}


def _written(run: StoredRun) -> float:
    """When the run's record was written, which for a running one is when the attempt began."""
    with contextlib.suppress(OSError):
        return (run.folder.path / "run.json").stat().st_mtime
    return time.time()


def _is_newer(run: StoredRun, array: Array) -> bool:
    return _written(run) > (array.path / "runs.json").stat().st_mtime


def _held_by_slurm(status: SweepStatus) -> dict[str, tuple[Array, str | None]]:
    arrays = [array for array in arrays_in(status.save_dir) if not array.is_halted]
    unended = {
        (array, index): names
        for array in arrays
        for index, share in enumerate(array.read()[0])
        if (names := share.keys() - array.ended(index).keys())
    }
    ids: dict[tuple[Array, int], str | None] = dict.fromkeys(unended)
    try:
        queue = slurm_queue.read_queue({array for array, _ in unended})
        ids = {slot: queue[slot].id for slot in unended if slot in queue}
    except slurm_queue.SlurmError as error:
        message = f"Slurm cannot be asked ({error}), so a cancelled job's runs show as queued."
        status.faults.append(Diagnostic(message))
    status.arrays = {array for array, _ in ids}
    return {name: (slot[0], job) for slot, job in ids.items() for name in sorted(unended[slot])}


def stop(
    statuses: Collection[SweepStatus], only: str | None
) -> list[tuple[SweepStatus, RunStatus]]:
    """Ask runs to save and end, or not to start. Without `only`, the commands stop too."""
    for status in statuses if only is None else ():
        for command in status.commands:
            command.request_stop()
        for array in status.arrays:
            array.halt()
            with contextlib.suppress(slurm_queue.SlurmError):  # then its jobs end as they start
                slurm_queue.cancel(array, only_pending=True)
    asked = [*active(statuses, only)]
    for status, run in asked:
        is_due = run.state == "running" or only is not None or not status.commands
        if is_due and not status.folder(run).is_stopped:
            status.folder(run).request_stop()
    return asked


def wait_for_stop(
    path: Path, commands: Collection[ActiveSweep], runs: Collection[RunFolder], seconds: float
) -> list[str]:
    """Wait for these commands and runs to end, and name those that have not."""
    deadline = time.monotonic() + seconds
    while True:
        alive = [f"process {c.pid} on {c.host}" for c in commands if c.folder.is_live()]
        if alive:
            with contextlib.suppress(ConfigError):  # it has just ended, and left no run
                stop(read_or_refuse(path), None)  # one may have just begun
        alive += [folder.name for folder in runs if folder.is_live()]
        if not alive or time.monotonic() >= deadline:
            return alive
        time.sleep(0.2)


def active(
    statuses: Collection[SweepStatus], only: str | None
) -> Iterator[tuple[SweepStatus, RunStatus]]:
    for status in statuses:
        glob = only_in(status.stage, only) if status.stage else only
        chosen = select(status.runs, glob, may_miss=True)
        yield from ((status, run) for run in chosen if run.state in ACTIVE)
