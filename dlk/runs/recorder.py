"""One attempt at a run: the states that it passes through, whatever trains it."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import logging
import socket
import time
import traceback
from collections.abc import Iterator

from loguru import logger

from dlk.process import devices, signals
from dlk.process.seeds import reseed
from dlk.runs import identity, output
from dlk.runs.context import Diverged, Pruned, RunContext
from dlk.runs.folder import RunFolder
from dlk.runs.identity import Relation
from dlk.runs.spec import Job


def is_still_wanted(job: Job) -> bool:
    """Ask under the lock: another command may have been here since the job was made."""
    stored = job.folder.read_record()
    if stored is None:
        return True
    relation = identity.compare(stored, job.record, job.defaults)
    if relation is not Relation.SAME:
        return relation is Relation.LARGER_BUDGET
    has_just_failed = stored.state == "failed" and stored.attempts > job.seen_attempts
    return not job.folder.is_finished(stored) and not has_just_failed


def begin(job: Job, *, fused: bool = False) -> RunContext:
    """Mark the run as running. The caller holds its lock, and must call `end`."""
    folder, stored = job.folder, job.folder.read_record()
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    record = dataclasses.replace(
        job.record, name=job.name, host=socket.gethostname(), started=now, fused=fused, notices=[]
    )
    if stored:
        record.started, record.elapsed = stored.started, stored.elapsed
        record.attempts = stored.attempts
    if stored and folder.checkpoint("last").exists():
        record.threads, record.depends_on_budget = stored.threads, stored.depends_on_budget
        record.fused, record.stale = fused or stored.fused, stored.stale
        record.hashes = stored.hashes
    elif stored:
        # With nothing to resume from, weights that older code left must not win.
        folder.checkpoint("best").unlink(missing_ok=True)
    record.attempts += 1
    folder.write_record(record)
    folder.keep_sources(job.sources)
    context = RunContext(folder, record, job.seed, debug=job.debug, should_prune=job.should_prune)
    context.log(f"attempt {record.attempts} at {job.name}, on {record.threads} thread(s)")
    return context


def end(context: RunContext, error: BaseException | None) -> None:
    """Record how the attempt ended."""
    record, folder = context.record, context.folder
    if error is None or isinstance(error, Pruned):
        # State goes last: a kill between the two leaves a run to retry, never one that is
        # called done and has no metrics.
        try:
            folder.write_metrics(context.metrics)
        except OSError as cause:
            end(context, cause)
            raise
        record.state = "pruned" if error else "done"
    elif isinstance(error, signals.Interrupted | KeyboardInterrupt) or signals.received():
        record.state = "interrupted"  # the signal also ends loader workers, which raises
    else:
        record.state, record.diverged = "failed", isinstance(error, Diverged)
        record.error = describe(error)
    record.elapsed = round(record.elapsed + time.monotonic() - context.began, 3)
    with contextlib.suppress(OSError):  # on a full disk, the state matters more than the log
        if record.state == "failed":
            context.log("".join(traceback.format_exception(error)).rstrip())
        context.log(f"{record.state} after {record.elapsed:.1f} s: {context.metrics}")
    folder.write_progress(None)
    folder.write_record(record)


def describe(error: BaseException) -> str:
    is_ours = type(error).__module__.startswith("dlk.")
    return str(error) if is_ours else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def recording(job: Job) -> Iterator[RunContext]:
    """Train inside this, under the lock. An error is recorded, and then raised again."""
    context = begin(job)
    try:
        output.redirect_to(job.folder)
        with capturing_logs(job.folder), devices.threads(context.record.threads):
            reseed(job.seed)
            yield context
    except Pruned as pruned:
        end(context, pruned)
    except BaseException as error:
        with contextlib.suppress(OSError):
            end(context, error)
        raise
    else:
        end(context, None)


@contextlib.contextmanager
def capturing_logs(folder: RunFolder) -> Iterator[None]:
    """Send what users' code logs, with loguru or with `logging`, to this run's log."""
    handler = logging.FileHandler(folder.log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    sink = logger.add(handler, format="{message}", diagnose=False)
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        with contextlib.suppress(ValueError):  # their code may have removed every sink
            logger.remove(sink)
        handler.close()
