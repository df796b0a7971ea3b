"""What a sweep shows while it runs: one live view on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import datetime
import os
import sys
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from rich.cells import cell_len, set_cell_size
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from dlk.errors import ConfigError, printable
from dlk.report.wording import counted
from dlk.runs.grouping import group
from dlk.runs.spec import Job, RunResult
from dlk.runs.store import record_of
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue

_MOST_ROWS = 12
_BAR = 10
_PLAIN_STATUS_SECONDS = 60


class View:
    def __init__(self, *, may_animate: bool = False) -> None:
        self._console = Console(stderr=True, highlight=False, force_jupyter=False)
        self._animates = may_animate and sys.stderr.isatty() and not self._console.is_dumb_terminal
        self._live: Live | None = None
        self.said: set[str] = set()
        self._submitted: dict[Job, None] = {}
        self._running: dict[Job, dict[str, Any]] = {}
        """The progress of those submitted runs that are in no queue."""
        self._states: dict[Job, str] = {}
        self._states_before: Counter[str] = Counter()
        self._best: tuple[float, str] | None = None
        self._trained = 0
        self._began = self._polled = self._reported = time.monotonic()

    def say(self, text: str, style: str = "") -> None:
        text = "\n".join(map(printable, text.split("\n")))
        if self._live:
            self._console.print(Text(text, style), soft_wrap=True)
        else:
            with contextlib.suppress(OSError):  # nobody is reading, which must not cost the runs
                print(text, file=sys.stderr, flush=True)

    def say_once(self, texts: Iterable[str]) -> None:
        for text in texts:
            if text not in self.said:
                self.said.add(text)
                self.say(text)

    @contextlib.contextmanager
    def showing(self, source: JobQueue) -> Iterator[None]:
        self._source = source
        finished = [job for job in source.jobs if job.is_finished]
        before = len(finished)
        already = f"; {before} already finished" if before else ""
        self.say(f"{counted(source.waiting, 'run')} to train{already}")
        for job in finished if source.waiting else ():
            self._recall(job)
        self._began = time.monotonic()
        if not self._animates or not source.waiting:
            yield
            return
        # No refresh thread: a worker forked while it held a lock would inherit that lock.
        self._live = Live(
            console=self._console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        with self._live:
            yield
        self._live = None

    def started(self, task: Task) -> None:
        for job in task:
            self._submitted[job] = None
            self._states.pop(job, None)

    def withdraw(self, job: Job) -> None:
        self._submitted.pop(job, None)
        self._running.pop(job, None)

    def ended(self, job: Job, result: RunResult, notices: Iterable[str]) -> None:
        self.withdraw(job)
        self._states[job] = "elsewhere" if result.state == "running" else result.state
        self._trained += result.trained
        self.say_once(notices)
        if result.state == "done":
            self._consider(job, result.metrics)
        if result.state == "running":
            self.say_once([f"{job.name}: left to the other command that is training it"])
            if marker := job.folder.lock_marker():
                doubt = "This file system has no locks, so that command may have been killed."
                self.say_once([f"warning: {doubt} If so, delete {os.path.relpath(marker)}."])
        elif result.state == "failed":
            log = os.path.relpath(job.folder.log_file)
            see = f"\n  see {log}" if os.path.exists(log) else ""
            self.say(f"{self._counter()} {job.name}: failed: {result.error}{see}", "red")
        elif not self._live:
            monitor = _metric(job, result.metrics.get(job.spec.objective.monitor))
            self.say(f"{self._counter()} {job.name}: {result.state}  {monitor}".rstrip())

    def refresh(self, under_way: Iterable[Task] | None = None) -> None:
        now = time.monotonic()
        if now - self._polled < 0.2:
            return
        self._polled = now
        begun = self._submitted if under_way is None else (job for t in under_way for job in t)
        self._running = {job: {} for job in begun if job in self._submitted}
        if not self._running and not self._trained:
            self._began = now  # the wait for the first start says nothing of the pace
        for job in list(self._running)[: 4 * _MOST_ROWS]:
            self._running[job] = progress = job.folder.read_progress()
            self.say_once(progress.get("notices", ()))
        if self._live:
            self._live.update(self._render(), refresh=True)
        elif now - self._reported >= _PLAIN_STATUS_SECONDS:
            self._reported = now
            self.say(self._summary())
            for job, progress in list(self._running.items())[:_MOST_ROWS]:
                shown = f"{_position(progress)}  {_metric(job, progress.get('metric'))}".strip()
                self.say(f"  {job.name}: {shown or 'nothing reported yet'}")
            if self._best:
                self.say(f"  {self._best[1]}")

    def _recall(self, job: Job) -> None:
        with contextlib.suppress(ConfigError, OSError):  # the leaderboard names a damaged folder
            if record := record_of(job):
                self._states_before[record.state] += 1
                if record.state == "done":
                    self._consider(job, job.folder.read_metrics())

    def _consider(self, job: Job, metrics: dict[str, float | None]) -> None:
        # No group is better than another.
        if (value := metrics.get(job.spec.objective.monitor)) is not None and not group(job.spec):
            score = job.spec.objective.loss(value)
            if self._best is None or score < self._best[0]:
                self._best = score, f"best so far: {_metric(job, value)} ({job.name})"

    def _counter(self) -> str:
        total = len(self._states) + len(self._submitted) + self._source.waiting
        return f"[{len(self._states)}/{total}]"

    def _summary(self) -> str:
        counts = Counter(done=0, running=len(self._running), failed=0, waiting=self._source.waiting)
        if queued := len(self._submitted) - len(self._running):
            counts["queued"] = queued
        counts.update(self._states_before)
        counts.update(self._states.values())
        summary = ", ".join(f"{count} {state}" for state, count in counts.items())
        under_way = sum(progress.get("fraction") or 0 for progress in self._running.values())
        if spent := self._trained + under_way:
            to_go = self._source.waiting + len(self._submitted) - under_way
            seconds = round((time.monotonic() - self._began) * to_go / spent)
            summary += f"; about {datetime.timedelta(seconds=seconds)} left"
        return summary

    def _render(self) -> RenderableType:
        shown = list(self._running.items())[:_MOST_ROWS]
        metrics = [printable(_metric(job, progress.get("metric"))) for job, progress in shown]
        positions = [_position(progress) for _, progress in shown]
        taken = _BAR + sum(max(map(cell_len, texts), default=0) for texts in (metrics, positions))
        room = max(self._console.width - taken - 8, 12)
        rows = Table.grid(padding=(0, 2))
        for (job, progress), position, metric in zip(shown, positions, metrics, strict=True):
            bar = ProgressBar(1, progress.get("fraction") or 0, width=_BAR)
            name = Text(_shortened(printable(job.name), room), no_wrap=True)
            rows.add_row(name, bar, position, Text(metric, no_wrap=True))
        best = [Text(printable(self._best[1]), "green")] if self._best else []
        return Group(Text(self._summary(), "bold"), rows, *best)


def _shortened(name: str, width: int) -> str:
    """The name, cut in the middle to fit: the seeds of one setting differ only at the end."""
    if cell_len(name) <= width:
        return name
    end = set_cell_size(name[::-1], width // 3)[::-1]
    return f"{set_cell_size(name, width - width // 3 - 1)}…{end}"


def _position(progress: dict[str, Any]) -> str:
    if progress.get("fraction") is not None:
        return f"{progress['fraction']:4.0%}"
    return f"step {progress['step']}" if progress else ""


def _metric(job: Job, value: float | None) -> str:
    return "" if value is None else f"{job.spec.objective.monitor} {value:.4g}"
