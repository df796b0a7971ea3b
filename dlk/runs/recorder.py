"""The only writer of `run.json`: the states that a run passes through, whatever trains it."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import socket
import time
import traceback
from collections.abc import Iterator

from dlk.errors import ConfigError, describe
from dlk.process import devices, signals
from dlk.process.seeds import reseed
from dlk.runs import identity, output, recasting
from dlk.runs.context import Diverged, Pruned, RunContext
from dlk.runs.files import write_json
from dlk.runs.folder import Locked, RunFolder
from dlk.runs.identity import Relation
from dlk.runs.record import Record, State
from dlk.runs.spec import Job
from dlk.runs.store import record_of


def write(folder: RunFolder, record: Record) -> None:
    write_json(folder.path / "run.json", vars(record))


@contextlib.contextmanager
def claim(job: Job) -> Iterator[bool]:
    """Hold the run's lock. False if another command has it, or has had it since the job's match."""
    with contextlib.ExitStack() as lock:
        is_ours = False
        with contextlib.suppress(Locked):
            if not signals.received():
                lock.enter_context(job.folder.locked())
                is_ours = _is_still_wanted(job)
        if not is_ours:
            lock.close()
        yield is_ours


def _is_still_wanted(job: Job) -> bool:
    stored = job.folder.read_record()
    if stored is None:
        return True
    relation = identity.compare(stored, job.spec)
    if relation is not Relation.SAME:
        return relation is Relation.LARGER_BUDGET
    has_just_failed = stored.state == "failed" and stored.attempts > job.seen_attempts
    return not job.folder.is_finished(stored) and not has_just_failed


def begin(job: Job, *, fused: bool = False) -> RunContext:
    """Mark the run as running. The caller holds its lock, and must call `end`."""
    folder, stored = job.folder, job.folder.read_record()
    record = job.new_record(host=socket.gethostname(), started=_now(), fused=fused)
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
    write(folder, record)
    folder.keep_sources(job.spec.sources)
    context = RunContext(
        folder, record, job.spec.seed, debug=job.debug, should_prune=job.should_prune, write=write
    )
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
    write(folder, record)


@contextlib.contextmanager
def recording(job: Job) -> Iterator[RunContext]:
    """Train inside this, under the lock. An error is recorded, and then raised again."""
    context = begin(job)
    try:
        output.redirect_to(job.folder)
        with output.capturing_logs(job.folder), devices.threads(context.record.threads):
            reseed(job.spec.seed)
            yield context
    except Pruned as pruned:
        end(context, pruned)
    except BaseException as error:
        with contextlib.suppress(OSError):
            end(context, error)
        raise
    else:
        end(context, None)


def reserve(job: Job, state: State) -> None:
    """Give the run a folder that a later command can take up, and its trial's number."""
    # A folder that cannot be written fails its run, with the cause.
    with contextlib.suppress(Locked, OSError), job.folder.locked():
        record = job.folder.read_record()
        if record is None:
            record = job.new_record(state=state, started=_now())
            job.write_config(job.spec.root, record)
        write(job.folder, dataclasses.replace(record, trial=job.trial))


def amend(job: Job, *, stale: bool) -> None:
    """Add the defaults of newer parameters, so that an old run pools with new ones."""
    with contextlib.suppress(Locked), job.folder.locked():
        if record := job.folder.read_record():
            amended = dataclasses.replace(
                record, stale=stale, values=job.spec.values | record.values
            )
            if amended != record:
                write(job.folder, amended)


def recast(folder: RunFolder, changes: recasting.Changes) -> None:
    """Change the roles of a stored run, also for whoever runs its config.json."""
    with contextlib.suppress(Locked, ConfigError), folder.locked():
        if record := folder.read_record():
            record = dataclasses.replace(record, **changes)
            if "roles" in changes and (config := folder.read_config()) and "_run" in config:
                folder.write_config(
                    config | {"_run": recasting.saved_roles(config["_run"], record)}
                )
            write(folder, record)


def abandon(job: Job, cause: str) -> Record | None:
    """The run's record, once it says what became of a process that could not say so itself."""
    with job.folder.locked():
        record = record_of(job)
        if record and record.state == "running":
            was_lost = cause and not signals.received()
            record.state, record.error = ("failed", cause) if was_lost else ("interrupted", None)
            with contextlib.suppress(OSError):  # the disk may be what failed
                job.folder.write_progress(None)
                write(job.folder, record)
                job.folder.log(f"{record.state}: {cause or 'stopped before it could save'}")
        return record


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
