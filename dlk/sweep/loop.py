"""The sweep's loop: hand tasks to a launcher, and read from the folders how they ended."""

from __future__ import annotations

import contextlib
import dataclasses
import signal
import time

from dlk.errors import ConfigError
from dlk.process import signals
from dlk.runs import recorder
from dlk.runs.active import ActiveSweepWriter
from dlk.runs.folder import Locked
from dlk.runs.record import FINISHED
from dlk.runs.spec import Job, RunResult
from dlk.runs.store import record_of
from dlk.sweep.launchers.base import Launcher, Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.view import View

_POLL_SECONDS = 0.2


class Loop:
    def __init__(self, queue: JobQueue, launcher: Launcher, view: View, *, fail_fast: bool) -> None:
        self.queue, self.launcher, self.view = queue, launcher, view
        self.fail_fast = fail_fast
        self._running: set[Task] = set()
        self._results: dict[Job, RunResult] = {}
        self._halted = False
        self._active = ActiveSweepWriter(type(launcher).__name__.lower())

    def run(self) -> list[RunResult]:
        """Train the queue's runs. After a signal, raises KeyboardInterrupt or SystemExit(143)."""
        with signals.catching(repeat_raises=True), self.view.showing(self.queue), self._active:
            try:
                self._loop()
            except signals.Interrupted:
                pass
            finally:
                self.launcher.close()
            for task in self._running:
                self._settle(task, "")
            is_cut = any(r.state in ("interrupted", "waiting") for r in self._results.values())
            signum = signals.received() or signal.SIGINT * is_cut  # by `dlk stop --only`
            self._active.withdraw(is_complete=not signum and not self._halted)
        if signum:
            self.view.say("Stopped. The same command goes on from here.")
            raise KeyboardInterrupt if signum == signal.SIGINT else SystemExit(128 + signum)
        return [_final(job, self._results.get(job)) for job in self.queue.jobs]

    def _loop(self) -> None:
        is_stopping = False
        while True:
            self._heed_stop()
            if signals.received() and not is_stopping:
                is_stopping = self._halted = True
                self.launcher.interrupt(signals.received())
                if self._running:
                    self.view.say(
                        "Saving the runs in progress; Ctrl-C or SIGTERM again stops at once."
                    )
            if self._halted:
                self._running.difference_update(self.launcher.withdraw())
            else:
                self._fill()
            if self._running:
                ended = self.launcher.collect(_POLL_SECONDS)
                self._heed_stop()  # which may be why they ended
                for task, cause in ended:
                    self._running.remove(task)
                    self._settle(task, cause)
            elif self.queue.waiting and not self._halted:
                time.sleep(_POLL_SECONDS)  # for runs that another command is training
            else:
                return
            self.view.refresh(self.launcher.under_way())

    def _heed_stop(self) -> None:
        if self._active.stop_requested:
            signals.request(signal.SIGINT)

    def _fill(self) -> None:
        tasks = []
        while len(self._running) < self.launcher.slots and (task := self.queue.take()):
            tasks.append(task)
            self._running.add(task)
            self.view.started(task)
        in_hand = len(self._results) + sum(map(len, self._running))
        self._active.update(self.queue.jobs, in_hand + self.queue.waiting)
        if tasks:
            self.launcher.submit(tasks)

    def _settle(self, task: Task, cause: str) -> None:
        for job in task:
            if not self._halted and self.queue.takes_back(job):
                continue
            result, notices = _outcome(job, cause)
            self._results[job] = result
            self.queue.tell(job, result)
            self.view.ended(job, result, notices)
            self._halted |= self.fail_fast and result.state == "failed"


def _outcome(job: Job, cause: str) -> tuple[RunResult, list[str]]:
    try:
        record = record_of(job)
        if not (record and record.state in FINISHED):
            record = recorder.abandon(job, cause)
        metrics = job.folder.read_metrics() if record and record.state in FINISHED else {}
    except Locked:
        return _result(job, "running"), []
    except (OSError, ConfigError) as error:
        return _result(job, "failed", cause or str(error)), []
    if job.folder.is_stopped and (record is None or record.attempts <= job.seen_attempts):
        return _result(job, "waiting"), []
    if record is None:
        if signals.received():
            return _result(job, "waiting"), []
        return _result(job, "failed", cause or "a different run took this name meanwhile"), []
    is_asked = signals.received() or job.folder.is_stopped
    if record.state == "interrupted" and not is_asked:  # as when Slurm cancels its job
        return _result(job, "failed", cause or "a signal stopped its process"), record.notices
    return _result(job, record.state, record.error, metrics), record.notices


def _result(
    job: Job, state: str, error: str | None = None, metrics: dict[str, float | None] | None = None
) -> RunResult:
    trained = state not in ("running", "waiting")
    params, path = job.spec.params, job.folder.path
    return RunResult(job.name, state, params, metrics or {}, path, error, trained)


def _final(job: Job, result: RunResult | None) -> RunResult:
    """A run's result, also if another command finished it, before or meanwhile."""
    if result and result.trained:
        return result
    with contextlib.suppress(ConfigError):
        if (record := record_of(job)) and job.folder.is_finished(record):
            result = _result(job, record.state, metrics=job.folder.read_metrics())
            return dataclasses.replace(result, trained=False)
    return result or _result(job, "waiting")
