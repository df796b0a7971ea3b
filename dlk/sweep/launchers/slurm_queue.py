"""Slurm's commands. `sacct` is not among them: many clusters keep no accounts."""

from __future__ import annotations

import getpass
import re
import subprocess
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dlk.sweep.launchers.slurm_jobs import Array

SbatchOptions = Mapping[str, str | int | bool]


class SlurmError(Exception):
    """What one of Slurm's commands said when it failed."""


class Queued(NamedTuple):
    id: str
    state: str

    @property
    def array_id(self) -> str:
        return self.id.partition("_")[0]


Queue = dict[tuple[Array, int], Queued]
"""The jobs that have not ended, by their array and their index in it."""


def read_queue(arrays: Iterable[Array]) -> Queue:
    by_name = {array.name: array for array in arrays}
    if not by_name:
        return {}
    only = f"--name={','.join(by_name)}"
    queue = {}
    for line in _run("squeue", "--noheader", "--all", "--array", only, "-o", "%j %i %T"):
        name, job_id, state = line.split()
        queue[by_name[name], int(job_id.partition("_")[2] or 0)] = Queued(job_id, state)
    return queue


def try_out(options: SbatchOptions) -> None:
    """Raise what `sbatch` would say against such a job, and submit nothing."""
    flags = [f"--{key}" if value is True else f"--{key}={value}" for key, value in options.items()]
    try:
        _run("sbatch", "--test-only", *flags, "--wrap=true")
    except SlurmError as error:
        if not is_full(error) or not has_jobs():
            raise


def is_full(error: SlurmError) -> bool:
    """Whether the error is about the limit on submitted jobs, pending array jobs included."""
    return bool(re.search("(Max|Grp)SubmitJob", str(error)))


def has_jobs() -> bool:
    """Whether this user has jobs. Without any to end, a full queue will never have room."""
    return bool(_run("squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "-o", "%i"))


def has_gpus(partitions: str | None) -> bool:
    """Whether one of these partitions, or else the default one, has GPUs."""
    for line in _run("sinfo", "--noheader", "-o", "%P %G"):
        name, _, resources = line.partition(" ")
        is_asked = name.rstrip("*") in partitions.split(",") if partitions else name.endswith("*")
        if is_asked and "gpu" in resources:
            return True
    return False


def largest_array() -> int:
    settings = "\n".join(_run("scontrol", "show", "config"))
    found = re.findall(r"(?:MaxArraySize *= *|max_array_tasks=)(\d+)", settings)
    return max(min([*map(int, found), 1000]), 1)


def cancel(array: Array, *, only_pending: bool) -> None:
    _run("scancel", f"--name={array.name}", *["--state=PENDING"] * only_pending)


def _run(*command: str) -> list[str]:
    try:
        # In a session of its own, which a terminal's Ctrl-C and hang-up do not reach.
        done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    except FileNotFoundError:
        raise SlurmError(f"there is no {command[0]} command on this machine") from None
    if done.returncode:
        raise SlurmError("; ".join(done.stderr.strip().splitlines()))
    return done.stdout.splitlines()
