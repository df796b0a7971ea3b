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

from dlk.runs.files import write_json
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.spec import Job

_HOME, _FILE, _STOP = ".commands", "roster.json", "stop"


@dataclass
class Roster:
    folder: RunFolder = field(repr=False)
    """It is locked as a run's is."""
    host: str = ""
    pid: int = 0
    launcher: str = ""
    runs: dict[str, int] = field(default_factory=dict)
    """Each with the attempts that it had before this command."""
    to_propose: int = 0
    """A sampler's runs that have no name yet."""

    def request_stop(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            (self.folder.path / _STOP).touch()

    @property
    def stop_requested(self) -> bool:
        return os.path.exists(self.folder.path / _STOP)

    def write(self) -> None:
        with contextlib.suppress(OSError):  # such a folder fails its runs, with the cause
            content = {key: value for key, value in vars(self).items() if key != "folder"}
            write_json(self.folder.path / _FILE, content, sync=False)


def read(save_dir: Path) -> list[Roster]:
    """Of the commands that are training, and of the last one if that left runs unstarted."""
    rosters = []
    for folder in [*list_folders(save_dir / _HOME), *map(RunFolder, save_dir.glob(f"*/{_HOME}"))]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            rosters.append(Roster(folder, **json.loads((folder.path / _FILE).read_bytes())))
    return rosters


class Announcer:
    """The command's side: a roster in each save_dir that it trains in."""

    def __init__(self, launcher: str) -> None:
        self._launcher = launcher
        self._rosters: dict[Path, Roster] = {}
        self._locks = contextlib.ExitStack()
        self._seen, self._written_at, self._is_behind = 0, 0.0, False

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        self._locks.close()

    @property
    def stop_requested(self) -> bool:
        return any(roster.stop_requested for roster in self._rosters.values())

    def update(self, jobs: Sequence[Job], wanted: int) -> None:
        """Call before any new job starts. `wanted` is how many this command trains in all."""
        for save_dir in () if self._seen else {job.folder.save_dir for job in jobs}:
            for old in (old for old in read(save_dir) if not old.folder.is_live()):
                shutil.rmtree(old.folder.path, ignore_errors=True)
        for job in (job for job in jobs[self._seen :] if not job.is_finished):
            job.folder.forget_stop()
            self._roster(job.folder.save_dir).runs[job.name] = job.seen_attempts
            self._is_behind = True
        self._seen = len(jobs)
        if self._is_behind and time.monotonic() - self._written_at > len(jobs) / 10_000:
            named = sum(len(roster.runs) for roster in self._rosters.values())
            for roster in self._rosters.values():
                roster.to_propose = max(wanted - named, 0)
                roster.write()
            self._written_at, self._is_behind = time.monotonic(), False

    def withdraw(self, *, is_complete: bool) -> None:
        self._locks.close()
        for save_dir, roster in self._rosters.items():
            hosts = (save_dir / name for name in roster.runs if (save_dir / name).is_dir())
            with contextlib.suppress(OSError):
                if not is_complete and (host := next(hosts, None)):
                    roster.write()
                    roster.folder.path.rename(host / _HOME)
            shutil.rmtree(roster.folder.path, ignore_errors=True)
            with contextlib.suppress(OSError):  # another command's is there
                (save_dir / _HOME).rmdir()

    def _roster(self, save_dir: Path) -> Roster:
        if save_dir not in self._rosters:
            folder = RunFolder(save_dir / _HOME / os.urandom(6).hex())
            with contextlib.suppress(OSError):
                self._locks.enter_context(folder.locked())
            self._rosters[save_dir] = Roster(
                folder, socket.gethostname(), os.getpid(), self._launcher
            )
        return self._rosters[save_dir]
