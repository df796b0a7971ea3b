"""A Slurm job array's folder, `save_dir/.slurm/<job name>/`, and what each of its jobs does."""

from __future__ import annotations

import json
import os
import pickle
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlk.credentials import masked, unmasked
from dlk.files import write_json
from dlk.runs.store import state_of
from dlk.sweep.launchers.base import Task
from dlk.sweep.launchers.bundle import Bundle, pack
from dlk.sweep.launchers.child import NodeChildren

Manifest = list[dict[str, str]]
"""For each job of an array, the names of its runs, each with a hash of what the run is."""


@dataclass(frozen=True)
class Array:
    """A job array's folder. It is written before `sbatch` runs, so no job is ever unknown."""

    path: Path

    @classmethod
    def create(
        cls,
        save_dir: Path,
        bundle: Bundle,
        shares: Sequence[Sequence[Task]],
        manifest: Manifest,
        parallel: int,
    ) -> Array:
        array = cls(home(save_dir) / f"dlk-{os.urandom(6).hex()}")
        array.path.mkdir(parents=True)
        # All in one pickle, which then holds once what the tasks share, such as a pruner's lists.
        (array.path / "work.pkl").touch(mode=0o600)  # it holds the user's code
        (array.path / "work.pkl").write_bytes(masked(pickle.dumps((bundle, pack(shares)))))
        write_json(array.path / "runs.json", {"parallel": parallel, "jobs": manifest})
        return array

    @property
    def name(self) -> str:
        return self.path.name

    def read(self) -> tuple[Manifest, int]:
        """The array's runs, and how many of its jobs may run at once."""
        stored = json.loads((self.path / "runs.json").read_bytes())
        return stored["jobs"], stored["parallel"]

    def ended(self, index: int) -> dict[str, str]:
        """The runs that this job is through with, each with its cause."""
        try:
            causes: dict[str, str] = json.loads((self.path / f"ended-{index}.json").read_bytes())
        except (OSError, ValueError):
            return {}
        return causes

    def write_ended(self, index: int, causes: dict[str, str]) -> None:
        write_json(self.path / f"ended-{index}.json", causes, sync=False)

    def halt(self) -> None:
        """Have the array's jobs start no further run."""
        (self.path / "halted").touch()

    @property
    def is_halted(self) -> bool:
        return (self.path / "halted").exists()

    def log(self, job_id: str) -> Path:
        return self.path / f"{job_id}_0_log.out"


def home(save_dir: Path) -> Path:
    return save_dir / ".slurm"


def arrays_in(save_dir: Path) -> list[Array]:
    return [Array(file.parent) for file in home(save_dir).glob("dlk-*/runs.json")]


def run_job(array: Array, index: int, requeues: int) -> None:
    """Train one job's tasks in turn. A requeued job comes here again, and goes on where it was."""
    import submitit

    # submitit's handlers would ignore SIGTERM, and requeue before the run has saved.
    signals: set[int] = set()
    for signum in (signal.SIGTERM, signal.SIGUSR2):
        signal.signal(signum, lambda received, frame: signals.add(received))
    bundle, shares = pickle.loads(unmasked((array.path / "work.pkl").read_bytes()))
    children, ended = NodeChildren(bundle), array.ended(index)
    for task in bundle.load(shares)[index]:
        if task[0].name in ended:
            continue
        if array.is_halted:
            return
        if signals:
            break
        children.start(task)
        while not (results := children.collect(0.2)):
            if signals:
                children.stop(signal.SIGTERM)
        cause = results[0].cause
        # Slurm signals a job's processes one by one, so the run may know before this one does.
        unasked = (job for job in task if not job.folder.is_stopped)
        if signals or (not cause and "interrupted" in map(state_of, unasked)):
            break
        ended |= {job.name: cause for job in task}
        array.write_ended(index, ended)
    else:
        return
    # SIGTERM alone is a cancellation, or a pre-emption after which Slurm requeues by itself.
    if signal.SIGUSR2 in signals and int(os.environ.get("SLURM_RESTART_COUNT", 0)) < requeues:
        subprocess.run(["scontrol", "requeue", submitit.JobEnvironment().job_id], check=True)
