"""What a command has yet to train, for other shells: a run that is queued has no folder yet.

Each command holds the lock of a folder in `save_dir/.commands/`. If it ends with runs unstarted,
that folder moves into one of its runs', as a plain save_dir holds only runs. Nothing trains by it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dlk.files import write_json
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.grouping import tuned_key
from dlk.runs.spec import Job

_HOME, _FILE, _STOP = ".commands", "roster.json", "stop"


@dataclass
class ActiveSweep:
    """One command's runs in one save_dir. The command lives while it holds `folder`'s lock."""

    folder: RunFolder = field(repr=False)
    host: str = ""
    pid: int = 0
    launcher: str = ""
    runs: dict[str, int] = field(default_factory=dict)
    """The name of each run to train, with the attempts that it had before this command."""
    settings: dict[str, str] = field(default_factory=dict)
    """The `tuned_key` of each of those runs, which tells whose replicate it is."""
    to_propose: int = 0
    """How many runs a sampler has yet to propose."""

    def request_stop(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # the command has just ended
            (self.folder.path / _STOP).touch()

    def write(self) -> None:
        with contextlib.suppress(OSError):  # such a folder fails its runs, with the cause
            content = {key: value for key, value in vars(self).items() if key != "folder"}
            write_json(self.folder.path / _FILE, content, sync=False)


def read(save_dir: Path) -> list[ActiveSweep]:
    """The sweeps of the commands that are training, and of the last if it left runs unstarted."""
    sweeps = []
    for folder in [*list_folders(save_dir / _HOME), *map(RunFolder, save_dir.glob(f"*/{_HOME}"))]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            sweeps.append(ActiveSweep(folder, **json.loads((folder.path / _FILE).read_bytes())))
    return sweeps


class ActiveSweepWriter(contextlib.ExitStack):
    """Keeps an `ActiveSweep` in each save_dir that this command trains in, locked until exit."""

    def __init__(self, launcher: str) -> None:
        super().__init__()
        self._process = socket.gethostname(), os.getpid(), launcher
        self._sweeps: dict[Path, ActiveSweep] = {}
        self._seen, self._written_at, self._is_behind = 0, 0.0, False

    @property
    def stop_requested(self) -> bool:
        return any(os.path.exists(each.folder.path / _STOP) for each in self._sweeps.values())

    def update(self, jobs: Sequence[Job], wanted: int) -> None:
        """List the new jobs, before any starts. `wanted` is how many this command trains in all."""
        for save_dir in () if self._seen else {job.folder.save_dir for job in jobs}:
            for old in (old for old in read(save_dir) if not old.folder.is_live()):
                shutil.rmtree(old.folder.path, ignore_errors=True)
        for job in (job for job in jobs[self._seen :] if not job.is_finished):
            job.folder.forget_stop()
            self._sweep_in(job.folder.save_dir).runs[job.name] = job.seen_attempts
            self._sweep_in(job.folder.save_dir).settings[job.name] = tuned_key(job.spec)
            self._is_behind = True
        self._seen = len(jobs)
        if self._is_behind and time.monotonic() - self._written_at > len(jobs) / 10_000:
            named = sum(len(sweep.runs) for sweep in self._sweeps.values())
            for sweep in self._sweeps.values():
                sweep.to_propose = max(wanted - named, 0)
                sweep.write()
            self._written_at, self._is_behind = time.monotonic(), False

    def withdraw(self, *, is_complete: bool) -> None:
        """Remove the lists as the command ends, but keep one that has unstarted runs."""
        self.close()
        for save_dir, sweep in self._sweeps.items():
            hosts = (save_dir / name for name in sweep.runs if (save_dir / name).is_dir())
            with contextlib.suppress(OSError):
                if not is_complete and (host := next(hosts, None)):
                    sweep.write()
                    sweep.folder.path.rename(host / _HOME)
            shutil.rmtree(sweep.folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # another command's is there
                (save_dir / _HOME).rmdir()

    def _sweep_in(self, save_dir: Path) -> ActiveSweep:
        if save_dir not in self._sweeps:
            folder = RunFolder(save_dir / _HOME / os.urandom(6).hex())
            with contextlib.suppress(OSError):
                self.enter_context(folder.locked())
            self._sweeps[save_dir] = ActiveSweep(folder, *self._process)
        return self._sweeps[save_dir]
