"""The only writer of `run.json`: the states that a run passes through, whatever trains it."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import shutil
import socket
import time
import traceback
from collections.abc import Callable, Iterator

from dlk.errors import ConfigError, describe
from dlk.process import code as snapshots
from dlk.process import devices, signals
from dlk.process.seeds import seed_run
from dlk.runs import code, identity, output, recasting
from dlk.runs.context import Diverged, Pruned, RunContext
from dlk.runs.files import link, link_or_copy, taking_turns, write_json
from dlk.runs.folder import Locked, RunFolder
from dlk.runs.identity import Relation
from dlk.runs.record import FINISHED, RULES, Record, State
from dlk.runs.spec import Job, RunSpec
from dlk.runs.store import record_of

_following_imports: dict[RunContext, Callable[[], None]] = {}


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
    sources, goes_on = job.spec.code.sources(), has_progress(job)
    if stored:
        record.started, record.elapsed = stored.started, stored.elapsed
        record.attempts = stored.attempts
        if stored.state == "done" and folder.is_finished(stored):
            folder.keep_finished()
    if stored and goes_on:
        record.threads, record.depends_on_budget = stored.threads, stored.depends_on_budget
        record.fused, record.shared_steps = fused or stored.fused, stored.shared_steps
        record.stale = record.mixed = stored.mixed or bool(job.spec.changed_since(folder, stored))
        if stored.code is not None:  # what it imported earlier, and may not import again
            earlier = filter(None, map(job.spec.code.find, code.copies(folder, stored)))
            sources = {source.key: source for source in earlier} | sources
    elif stored and folder.checkpoint("best").exists():
        record.notices.append(f"{job.name} starts over, as its checkpoints/last.ckpt is gone.")
        folder.checkpoint("best").unlink()  # these weights must not win over the new ones
    elif stored and stored.state in FINISHED:
        record.notices.append(f"{job.name} starts over, as it has no checkpoint to go on from.")
    record.attempts += 1
    record.code = {key: source.digest for key, source in sources.items()}
    record.defined_in, record.coded = dict(job.spec.code.defined_in), snapshots.active().taken
    if stored and not (goes_on and stored.code is not None):
        shutil.rmtree(folder.sources_dir, ignore_errors=True)
    write(folder, record)
    code.keep(folder, sources.values())
    _keep_start(job)
    context = RunContext(
        folder, record, job.spec.seed, debug=job.debug, should_prune=job.should_prune, write=write
    )
    context.branching = job.branching
    context.log(f"attempt {record.attempts} at {job.name}, on {record.threads} thread(s)")
    for notice in record.notices:
        context.log(notice)

    def keep_new_imports() -> None:
        """Also in a loader's worker, so the files tell `end` of them."""
        new = {key: each for key, each in job.spec.code.sources().items() if key not in sources}
        sources.update(new)
        with contextlib.suppress(OSError):
            code.keep(folder, new.values())

    _following_imports[context] = keep_new_imports
    snapshots.active().listeners.append(keep_new_imports)
    return context


def has_progress(job: Job) -> bool:
    """dlk's own trainers go on from `last.ckpt`. Any other may use whatever it has left."""
    folder = job.folder
    if job.spec.values.get("task.manager._name") in ("lightning", "steps"):
        return folder.checkpoint("last").exists()
    places = (folder.output_dir, folder.checkpoint("last").parent)
    return any(any(place.glob("*")) for place in places)


def _keep_start(job: Job) -> None:
    source, target = job.spec.start_file, job.folder.start_file
    if source and source.exists() and not target.exists():
        try:
            link(source, target)
        except OSError:  # from another disk, which costs one copy for all the runs
            with taking_turns(job.folder.save_dir / ".shared.lock"):
                if not (shared := job.folder.shared_dir / job.spec.hashes["weights"]).exists():
                    shared.parent.mkdir(exist_ok=True)
                    link_or_copy(source, shared)
            link_or_copy(shared, target)


def end(context: RunContext, error: BaseException | None) -> None:
    """Record how the attempt ended."""
    record, folder = context.record, context.folder
    with contextlib.suppress(KeyError, ValueError):
        snapshots.active().listeners.remove(_following_imports.pop(context))
    record.code = (record.code or {}) | code.kept_digests(folder, besides=record.code or ())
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
            record = job.new_record(state=state, started=_now())
            job.write_config(job.spec.root, record)
        write(job.folder, dataclasses.replace(record, trial=job.trial))


def amend(folder: RunFolder, spec: RunSpec | None, *, stale: bool) -> None:
    """Mark a stored run. Its `spec` brings it to today's rules, so that it pools with new ones."""
    with contextlib.suppress(Locked, ConfigError, OSError), folder.locked():
        if record := folder.read_record():
            amended = dataclasses.replace(record, stale=stale or record.mixed)
            if spec and identity.compare(record, spec) is not Relation.DIFFERENT:
                budget = {p: v for p, v in record.values.items() if p in identity.BUDGET_PATHS}
                amended.values, amended.rules = spec.values | budget, RULES
                amended.hashes = record.hashes | {
                    k: v for k, v in spec.hashes.items() if k == "data"
                }
            if amended != record:
                write(folder, amended)


def recast(folder: RunFolder, changes: recasting.Changes) -> None:
    """Change the roles of a stored run, also for whoever runs its config.json."""
    with contextlib.suppress(Locked, ConfigError), folder.locked():
        if record := folder.read_record():
            record = dataclasses.replace(record, **changes)
            if (config := folder.read_config()) and "_run" in config:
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
