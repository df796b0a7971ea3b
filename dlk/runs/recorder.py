"""The only writer of `run.json`: the states that a run passes through, whatever trains it."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import os
import shutil
import socket
import time
import traceback
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from dlk.credentials import remember, remember_environment
from dlk.errors import ConfigError, describe
from dlk.files import file_lock, link, link_or_copy, write_json
from dlk.process import devices, signals
from dlk.process.seeds import seed_run
from dlk.runs import identity, output, roles
from dlk.runs.code_recorder import CodeRecorder
from dlk.runs.context import Diverged, Pruned, RunContext
from dlk.runs.folder import Locked, RunFolder
from dlk.runs.identity import Relation
from dlk.runs.read_recorder import Leak, ReadRecorder
from dlk.runs.record import FINISHED, FORMAT, Record, State
from dlk.runs.spec import Job
from dlk.runs.store import record_of
from dlk.usercode.compare import changed_since

_SHARED_LOCK = ".shared.lock"


def write(folder: RunFolder, record: Record) -> None:
    write_json(folder.path / "run.json", vars(record) | {"format": FORMAT, "stale": record.stale})


@contextlib.contextmanager
def claim(job: Job) -> Iterator[bool]:
    """Hold the run's lock. False if another command has it, or has had it since the job's match."""
    with contextlib.ExitStack() as lock:
        is_ours = False
        with contextlib.suppress(Locked):
            if not signals.received() and not job.folder.is_stopped:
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
    remember(job.spec.root)  # this may be another process than the one that read the study
    remember_environment()
    folder, stored = job.folder, job.folder.read_record()
    record = job.new_record(host=socket.gethostname(), started=timestamp(), fused=fused)
    goes_on = has_progress(job)
    if stored:
        record.started, record.elapsed = stored.started, stored.elapsed
        record.attempts = stored.attempts
        if stored.state == "done" and folder.is_finished(stored):
            folder.keep_finished()
    if stored and goes_on:
        record.threads, record.depends_on_budget = stored.threads, stored.depends_on_budget
        record.fused, record.shared_steps = fused or stored.fused, stored.shared_steps
        record.shared_seconds = stored.shared_seconds
    elif stored and (why := folder.why_no_checkpoint()):
        record.notices.append(f"{job.name} starts over, as {why}.")
        shutil.rmtree(folder.checkpoints_dir, ignore_errors=True)  # if that was cut short
    elif stored and folder.checkpoint("best").exists():
        record.notices.append(f"{job.name} starts over, as its checkpoints/last.ckpt is gone.")
        folder.checkpoint("best").unlink()  # these weights must not win over the new ones
    elif stored and stored.state in FINISHED:
        record.notices.append(f"{job.name} starts over, as it has no checkpoint to go on from.")
    record.attempts += 1
    # Without progress in its folder, it may still go on from a file of its own elsewhere.
    if stored and (goes_on or not _has_other_code(job, stored)):
        record.run_id = stored.run_id
    if stored and goes_on:
        record.reads, record.accepted = stored.reads, stored.accepted
        record.changed_mid_run = stored.changed_mid_run
    record.run_id = record.run_id or os.urandom(8).hex()
    code = CodeRecorder(job, record, stored if goes_on else None)
    write(folder, record)
    _keep_start(job, record)
    code.begin(lambda: write(folder, record))
    context = RunContext(
        folder, record, job.spec.seed, debug=job.debug, should_prune=job.should_prune, write=write
    )
    context.hooks += job.hooks
    context.log(f"attempt {record.attempts} at {job.name}, on {record.threads} thread(s)")
    for notice in record.notices:
        context.log(notice)
    workspace = job.spec.workspace
    context.trackers = [code]
    if workspace and not job.debug:
        context.trackers.append(ReadRecorder(job, record, workspace, context.track))
    return context


def _has_other_code(job: Job, stored: Record) -> bool:
    code = job.folder.code(stored, accepted=True)
    return bool(changed_since(code, job.spec.code, is_same_run=True))


def has_progress(job: Job) -> bool:
    folder = job.folder
    if job.spec.resumes_from_last:
        return folder.checkpoint("last").exists()
    places = (folder.output_dir, folder.checkpoint("last").parent)
    return any(any(place.glob("*")) for place in places)


def _keep_start(job: Job, record: Record) -> None:
    source, target = job.spec.start_file, job.folder.start_file
    if source and source.exists() and not target.exists():
        try:
            link(source, target)
        except OSError:  # from another disk, which costs one copy for all the runs
            with file_lock(job.folder.save_dir / _SHARED_LOCK):
                if not (shared := job.folder.shared_start(record)).exists():
                    shared.parent.mkdir(exist_ok=True)
                    link_or_copy(source, shared)
                link_or_copy(shared, target)


def end(context: RunContext, error: BaseException | None) -> None:
    """Record how the attempt ended."""
    record, folder = context.record, context.folder
    trackers, context.trackers = context.trackers, []
    for tracker in trackers:
        try:
            tracker.end()
        except Leak as leak:
            error = leak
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
        context.end_loggers()
        if record.state == "failed":
            context.log("".join(traceback.format_exception(error)).rstrip())
        context.log(f"{record.state} after {record.elapsed:.1f} s: {context.metrics}")
    folder.redact_log()
    folder.write_progress(None)
    write(folder, record)
    if record.state in FINISHED:
        folder.drop_finished()


@contextlib.contextmanager
def recording(job: Job) -> Iterator[RunContext]:
    """Train inside this, under the lock. An error is recorded, and then raised again."""
    context = begin(job)
    try:
        output.redirect_to(job.folder)
        with output.capturing_logs(job.folder), devices.threads(context.record.threads):
            seed_run(job.spec.seed)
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
            record = job.new_record(state=state, started=timestamp())
            job.write_config(job.spec.root, record)
        write(job.folder, dataclasses.replace(record, trial=job.trial))


def amend(job: Job, judged: Record, fields: Collection[str]) -> None:
    """Store these fields of a record, unless the run has been taken up since it was read."""
    folder = job.folder
    with contextlib.suppress(Locked, ConfigError, OSError), folder.locked():
        if (record := folder.read_record()) and record.attempts == judged.attempts:
            if "accepted_code" in fields and (accepted := judged.accepted_code):
                today = job.spec.code.like(folder.code(judged, accepted=True))
                kept = [each for key, each in today.items() if accepted.get(key) == each.digest]
                folder.keep_code(kept, "accepted")
            write(folder, dataclasses.replace(record, **{f: getattr(judged, f) for f in fields}))


def update_roles(folder: RunFolder, changes: roles.Changes) -> None:
    """Change the roles of a stored run, also for whoever runs its config.json."""
    with contextlib.suppress(Locked, ConfigError), folder.locked():
        if record := folder.read_record():
            record = dataclasses.replace(record, **changes)
            if (config := folder.read_config()) and "_run" in config:
                if "require" in changes:
                    config["_require"] = record.require or None
                folder.write_config(config | {"_run": roles.saved_roles(config["_run"], record)})
            write(folder, record)


def clean(folder: RunFolder, judged: Record, places: Sequence[Path], *, is_own: bool) -> bool:
    """Drop a finished run's weights, unless it has been taken up since it was judged."""
    with contextlib.suppress(Locked), folder.locked():
        record = folder.read_record()
        if not (record and record.state in FINISHED and record.attempts == judged.attempts):
            return False
        if is_own:
            write(folder, dataclasses.replace(record, cleaned=timestamp()))
        for place in places:
            (shutil.rmtree if place.is_dir() and not place.is_symlink() else Path.unlink)(place)
        if folder.start_file in places and (shared := folder.shared_start(record)).exists():
            with file_lock(folder.save_dir / _SHARED_LOCK):
                if shared.stat().st_nlink == 1:
                    shared.unlink()
        return True
    return False


def abandon(job: Job, cause: str) -> Record | None:
    """The run's record, once it says what became of a process that could not say so itself."""
    with job.folder.locked():
        record = record_of(job)
        if record and record.state == "running":
            was_lost = cause and not signals.received()
            record.state, record.error = ("failed", cause) if was_lost else ("interrupted", None)
            job.folder.redact_log()
            with contextlib.suppress(OSError):  # the disk may be what failed
                job.folder.write_progress(None)
                write(job.folder, record)
                job.folder.log(f"{record.state}: {cause or 'stopped before it could save'}")
        return record


def timestamp() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
