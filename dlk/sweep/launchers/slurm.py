"""Runs as Slurm job arrays, which go on when the command has gone."""

from __future__ import annotations

import contextlib
import io
import os
import re
import shlex
import shutil
import signal
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from pydantic import NonNegativeInt, PositiveInt

from dlk import extras
from dlk.credentials import hide, masked_line
from dlk.errors import ConfigError, Diagnostic
from dlk.hashing import hash_json
from dlk.process.trees import hiding_variables
from dlk.report.wording import counted
from dlk.runs.identity import digest
from dlk.runs.spec import Job
from dlk.sweep.launchers import slurm_queue
from dlk.sweep.launchers.base import Ended, Launcher, Task, Work
from dlk.sweep.launchers.bundle import Bundle
from dlk.sweep.launchers.child import FORKABLE
from dlk.sweep.launchers.slurm_jobs import Array, arrays_in, home, run_job
from dlk.sweep.launchers.slurm_queue import Queue, SbatchOptions, SlurmError
from dlk.sweep.launchers.slurm_watch import JobWatcher

_OURS = ("array", "job-name", "output", "error", "signal", "dependency", "wrap", "no-requeue")
_RETRY_SECONDS = 30
_VARIABLES = {
    "time": "TIMELIMIT",
    "mem": "MEM_PER_NODE",
    "array": "ARRAY_INX",
    "requeue": "NO_REQUEUE",
    "switches": "REQ_SWITCH",
}
"""The options that sbatch also takes from a variable of another name, after `SBATCH_`."""


class Slurm(Launcher):
    """Slurm jobs of `runs_per_job` runs each, at most `max_parallel` (or `--workers`) at a time.

    `minutes`, `cpus`, `gpus` and `memory` are one job's. At its time limit a job saves and queues
    again, up to `requeues` times. `sbatch` holds further options, and `setup` shell lines.
    """

    queues = True
    slots = sys.maxsize  # all is queued at once, or the command could not be left

    def __init__(
        self,
        partition: str | None = None,
        minutes: PositiveInt = 60,
        cpus: PositiveInt | None = None,
        gpus: NonNegativeInt = 0,
        memory: str | None = None,
        runs_per_job: PositiveInt = 1,
        max_parallel: PositiveInt = 64,
        requeues: NonNegativeInt = 20,
        sbatch: Mapping[str, str | int | bool] | None = None,
        setup: Sequence[str] = (),
    ) -> None:
        self.cpus, self.runs_per_job, self.max_parallel = cpus, runs_per_job, max_parallel
        self.minutes, self.requeues, self.setup = minutes, requeues, [*map(masked_line, setup)]
        more = {key.lstrip("-").replace("_", "-"): value for key, value in (sbatch or {}).items()}
        if taken := [key for key in more if key in _OURS]:
            raise ValueError(f"dlk sets --{taken[0]} itself; remove it from sbatch.")
        if "time" in more:
            raise ValueError("give the time limit as minutes, not in sbatch.")
        named = {"partition": partition, "gres": gpus and f"gpu:{gpus}", "mem": memory}
        self._options: SbatchOptions = {
            "nodes": 1,
            "time": minutes,
            "requeue": True,
            **{key: value for key, value in named.items() if value},
            **{key: value for key, value in more.items() if value is not False},
        }
        for key, value in self._options.items():  # each becomes a line of the job's script
            if not re.fullmatch(r"[\w-]+", key) or not str(value).isprintable():
                raise ValueError(f"sbatch option {key!r} must be a name with a one-line value.")
            if hide(value, key, references=True) != value:
                raise ValueError(
                    f"sbatch option {key!r} would put a credential into the job's script. "
                    "Export it in your shell or in setup instead."
                )
        self._watch = JobWatcher()
        self._backlog: list[Task] = []
        """The tasks that Slurm's submit limit has had no room for."""
        self._retry_time, self._retry_size = 0.0, 0
        self._is_tidy = self._is_left = self._is_halted = False

    @property
    def side_by_side(self) -> int:
        return self.max_parallel

    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        self._submitit = extras.require("submitit", "--launcher slurm")
        self._bundle, self.max_parallel = Bundle(work), workers or self.max_parallel
        cpus = self.cpus or max(job.spec.threads for job in jobs)
        self._options = {"cpus-per-task": cpus, **self._options}
        save_dirs = {job.folder.path.parent for job in jobs}
        if odd := [p for p in map(str, save_dirs) if {*p} & {*"%\\"} or not p.isprintable()]:
            hint = 'Choose a save_dir without "%", "\\" and line breaks.'
            raise ConfigError(Diagnostic(f"Slurm cannot log under {odd[0]!r}.", hint=hint))
        try:
            slurm_queue.try_out(self._options)
            self._largest = slurm_queue.largest_array()
            queue = slurm_queue.read_queue(a for path in save_dirs for a in arrays_in(path))
        except SlurmError as error:
            asked = ", ".join(f"{key}={value}" for key, value in self._options.items())
            hint = f"Each job asks for {asked}. See `dlk list launcher slurm`."
            raise ConfigError(Diagnostic(f"Slurm takes no job: {error}.", hint=hint)) from None
        held = _held_runs(queue)
        for job in jobs:
            if (holder := held.get(job.folder.path)) and holder[1] != _fingerprint(job):
                message = f"Slurm job {queue[holder[0]].id} holds a different run named {job.name}."
                hint = f"Let it end, or run: scancel --name={holder[0][0].name}"
                raise ConfigError(Diagnostic(message, hint=hint))
        if any(job.spec.gpus for job in jobs):
            self._warn_of_idle_gpus()

    def pace(self) -> None:
        self.slots, self.runs_per_job = self.max_parallel, 1

    def submit(self, tasks: Sequence[Task]) -> None:
        for task in tasks:
            self._watch.expect(task)
        if self._backlog:
            self._backlog += tasks
            return
        self._submit(tasks)
        if self._backlog:
            print(
                f"Slurm limits your submitted jobs, so {self._unsubmitted()} must wait for room."
                " Keep this command running to submit them, or raise runs_per_job.",
                file=sys.stderr,
            )

    def collect(self, timeout: float) -> list[Ended]:
        is_time = time.monotonic() >= self._retry_time and self._watch.size <= self._retry_size
        if self._backlog and is_time:
            tasks, self._backlog = self._backlog, []
            self._submit(tasks)
        return self._watch.collect(timeout)

    def under_way(self) -> list[Task]:
        return self._watch.under_way()

    def interrupt(self, signum: int) -> None:
        """Cancel the jobs on Ctrl-C only: a logout or a login node's reboot sends SIGTERM."""
        if signum == signal.SIGINT:
            self._halt(only_pending=False)
        else:
            self._is_left = True
            rest = f" Slurm has yet to get {self._unsubmitted()}." if self._backlog else ""
            print(f"The Slurm jobs go on.{rest}", file=sys.stderr)

    def withdraw(self) -> list[Task]:
        if self._is_left:
            return self._watch.leave()
        if not self._is_halted:
            self._halt(only_pending=True)
        return self._watch.take_unstarted()

    def close(self) -> None:
        """The jobs are Slurm's now, and outlive whatever has ended this command."""

    def _halt(self, *, only_pending: bool) -> None:
        self._is_halted = True
        self._watch.fail_unassigned(self._backlog, "")
        self._backlog = []
        for array in self._watch.halt():
            try:
                array.halt()
                slurm_queue.cancel(array, only_pending=only_pending)
            except (SlurmError, OSError) as error:
                print(f"warning: cannot cancel {array.name}: {error}", file=sys.stderr)

    def _warn_of_idle_gpus(self) -> None:
        """Warn if the jobs ask for none of a partition's GPUs, and so would train on the CPU."""
        variables = [name for name in os.environ if name.startswith("SBATCH_")]
        if any(re.search("gres|gpu", key, re.I) for key in [*self._options, *variables]):
            return
        partitions = self._options.get("partition") or os.environ.get("SBATCH_PARTITION")
        with contextlib.suppress(SlurmError):
            if slurm_queue.has_gpus(str(partitions or "")):
                print(
                    "warning: the partition has GPUs, but the jobs ask for none and so get none."
                    ' Set _launcher.gpus, or give the manager accelerator: "cpu" or gpus: 0.',
                    file=sys.stderr,
                )

    def _unsubmitted(self) -> str:
        return counted(sum(map(len, self._backlog)), "run")

    def _submit(self, tasks: Sequence[Task]) -> None:
        import filelock

        by_save_dir = defaultdict(list)
        for task in tasks:
            by_save_dir[task[0].folder.path.parent].append(task)
        for save_dir, some in by_save_dir.items():
            try:
                home(save_dir).mkdir(parents=True, exist_ok=True)
                # Two commands at once must not both find the same runs missing.
                with _ignoring_hang_up(), filelock.FileLock(home(save_dir) / "lock"):
                    self._submit_missing(save_dir, some)
            except (SlurmError, OSError) as error:
                self._watch.fail_unassigned(some, f"it could not be submitted: {error}")
        # Room for a job at a time would make small arrays, each waiting for the one before.
        self._retry_size = self._watch.size // 2
        self._retry_time = time.monotonic() + _RETRY_SECONDS

    def _submit_missing(self, save_dir: Path, tasks: Sequence[Task]) -> None:
        arrays = arrays_in(save_dir)
        queue = slurm_queue.read_queue(arrays)
        if not self._is_tidy:
            self._is_tidy = True
            _remove_old(set(arrays) - {array for array, _ in queue})
        held, missing, attached = _held_runs(queue), [], 0
        for task in tasks:
            for job in task:
                if holder := held.get(job.folder.path):
                    self._watch.assign(job, holder[0], queue[holder[0]].id)
                    attached += 1
            if rest := tuple(job for job in task if job.folder.path not in held):
                missing.append(rest)
        if attached:
            print(f"Attached to the Slurm jobs of {attached} of them.", file=sys.stderr)
        size = self.runs_per_job
        shares = [missing[start : start + size] for start in range(0, len(missing), size)]
        # Slurm caps each array by itself, so one that would pass the cap waits for the others.
        sizes = Counter(array for array, _ in {slot for slot, _ in held.values()})
        busy = sum(min(count, array.read()[1]) for array, count in sizes.items())
        ahead = {queued.array_id for queued in queue.values()}
        largest = self._largest
        while some := shares[:largest]:
            would_be = busy + min(len(some), self.max_parallel)
            after = ahead if would_be > self.max_parallel else ()
            try:
                ahead.add(self._submit_array(save_dir, some, after))
            except SlurmError as error:
                if not slurm_queue.is_full(error) or not (some[1:] or slurm_queue.has_jobs()):
                    raise
                largest = len(some) // 2  # only accounting knows the limit, and how much is taken
                continue
            busy, shares = would_be, shares[len(some) :]
            if largest < self._largest:
                break
        self._backlog += (task for share in shares for task in share)

    def _submit_array(
        self, save_dir: Path, shares: Sequence[Sequence[Task]], after: set[str] | tuple[()]
    ) -> str:
        manifest = [{job.name: _fingerprint(job) for task in s for job in task} for s in shares]
        array = Array.create(save_dir, self._bundle, shares, manifest, self.max_parallel)
        # With `exec` and no `srun`, Slurm's signals reach the process that can act on them.
        executor = self._submitit.SlurmExecutor(
            array.path, python=f"exec {shlex.quote(sys.executable)}"
        )
        options = {"signal": f"B:USR2@{min(self.minutes * 15, 120)}"} | dict(self._options)
        executor.update_parameters(
            job_name=array.name,
            array_parallelism=self.max_parallel,
            dependency=f"afterany:{':'.join(sorted(after))}" if after else None,
            setup=[*self.setup, *(f"export {key}={value}" for key, value in FORKABLE.items())],
            use_srun=False,
            wckey=None,  # some clusters refuse the one that submitit makes up
            stderr_to_stdout=True,
            additional_parameters={key.replace("-", "_"): value for key, value in options.items()},
        )
        try:
            # submitit prints a refusal besides raising it.
            with _outranking(options), contextlib.redirect_stderr(io.StringIO()), executor.batch():
                submitted = [
                    executor.submit(run_job, array, index, self.requeues)
                    for index in range(len(shares))
                ]
        except self._submitit.core.utils.FailedJobError as error:
            shutil.rmtree(array.path)
            raise SlurmError(str(error).strip().replace("\n", "; ")) from None
        for index, share in enumerate(shares):
            for job in (job for task in share for job in task):
                self._watch.assign(job, (array, index), submitted[index].job_id)
        array_id: str = submitted[0].job_id.partition("_")[0]
        count = counted(len(shares), "job")
        print(f"Submitted {count} as {array_id}. Logging out leaves them queued.", file=sys.stderr)
        return array_id


def _fingerprint(job: Job) -> str:
    return hash_json([digest(job.spec, job.spec.values), job.spec.values])[:16]


def _held_runs(queue: Queue) -> dict[Path, tuple[tuple[Array, int], str]]:
    """The folders that a job has yet to get through, each with that job and its run's hash."""
    manifests = {array: array.read()[0] for array in {a for a, _ in queue} if not array.is_halted}
    held = {}
    for (array, index), queued in queue.items():
        if array in manifests and queued.state != "COMPLETING":
            ended = array.ended(index)
            for name, fingerprint in manifests[array][index].items():
                if name not in ended:
                    held[array.path.parent.parent / name] = (array, index), fingerprint
    return held


def _remove_old(arrays: set[Array]) -> None:
    """Delete the folders of ended arrays after a day, when nobody is likely to be reading them."""
    for array in arrays:
        if time.time() - os.path.getmtime(array.path) > 24 * 3600:
            shutil.rmtree(array.path, ignore_errors=True)


def _outranking(options: SbatchOptions) -> contextlib.AbstractContextManager[None]:
    """Hide the SBATCH_ variables that would win over these options in a job's script."""
    keys = [*options, *_OURS]
    names = [f"SBATCH_{name}".upper().replace("-", "_") for name in keys]
    names += [f"SBATCH_{_VARIABLES[key]}" for key in keys if key in _VARIABLES]
    return hiding_variables(*names)


@contextlib.contextmanager
def _ignoring_hang_up() -> Iterator[None]:
    """Ignore SIGHUP, as someone may log out before the last array has been submitted."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ValueError):  # not the main thread
            before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
            stack.callback(signal.signal, signal.SIGHUP, before)
        yield
