"""One run's folder, `save_dir/<name>/`."""

from __future__ import annotations

import contextlib
import errno
import itertools
import json
import os
import shutil
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.credentials import hide, redact
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import link_or_copy, replacing, to_json, write_json
from dlk.hashing import hash_text
from dlk.runs import migrate
from dlk.runs.record import FINISHED, FORMAT, Record
from dlk.usercode.modules import SourceFile
from dlk.usercode.store import StoredCode, keep

Row = dict[str, Any]

REPLACED, _FINISHED = ".replaced", ".finished"
_NEIGHBOURS = 16
"""How many other runs are looked at for a copy of the same code."""


class Locked(Exception):
    """A live process owns the run."""


class RunFolder:
    """Reads are safe at any time. Writes belong inside `locked()`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def config_file(self) -> Path:
        return self.path / "config.json"

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    @property
    def output_dir(self) -> Path:
        """Where a trainer that is not dlk's may write what it likes."""
        return self.path / "output"

    def plain_output_dir(self) -> Path:
        """A link to it, whose path holds nothing of the run's name."""
        link = self.path.parent / ".outputs" / hash_text([self.name])[:16]
        link.parent.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            link.symlink_to(Path("..", self.name, self.output_dir.name))
        return link

    @property
    def checkpoints_dir(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, name: str) -> Path:
        return self.checkpoints_dir / f"{name}.ckpt"

    @property
    def sources_dir(self) -> Path:
        return self.path / "plugins"

    def code(self, record: Record, *, accepted: bool = False) -> StoredCode:
        """The code that the run trained with, or else the `accepted` code if it has any."""
        home, digests, is_listed = self.sources_dir, record.code, record.state in FINISHED
        if accepted and record.accepted_code is not None:
            home, digests, is_listed = self.path / "accepted", record.accepted_code, True
        return StoredCode(home, digests, record.defined_in, record.import_dirs, is_listed)

    def keep_code(self, sources: Collection[SourceFile], part: str = "plugins") -> list[SourceFile]:
        """Store these files, and return those that could not be shared with another run."""
        if not sources:
            return []
        with os.scandir(self.save_dir) as listing:
            names = sorted(entry.name for entry in itertools.islice(listing, _NEIGHBOURS))
        others = [self.save_dir / name / part for name in names if name != self.name]
        return keep(self.path / part, sources, others)

    @property
    def start_file(self) -> Path:
        """A fine-tune's starting weights, whatever becomes of the run that made them."""
        return self.path / "start.ckpt"

    @property
    def branches_dir(self) -> Path:
        """Checkpoints from which other runs can start, where they begin as this one does."""
        return self.path / ".branches"

    @property
    def save_dir(self) -> Path:
        return self.path.parents[2 if self.path.parent.name == _FINISHED else 0]

    def shared_start(self, record: Record) -> Path:
        """The save_dir's one copy of starting weights that came from another disk."""
        return self.save_dir / ".shared" / record.hashes["weights"]

    @property
    def finished(self) -> RunFolder:
        """The run as it was at a smaller budget, for as long as the larger one is unfinished."""
        return RunFolder(self.path / _FINISHED / self.name)

    @property
    def finished_copies(self) -> tuple[Path, Path]:
        """Where that lies, and where it is made. A kill can leave either in a finished run."""
        return self.path / _FINISHED, self.path / f"{_FINISHED}.partial"

    def keep_finished(self) -> None:
        _, partial = self.finished_copies
        shutil.rmtree(partial, ignore_errors=True)
        self.drop_finished()
        for entry in (e for e in self.path.iterdir() if not e.name.startswith(".")):
            is_linked = entry.name in ("checkpoints", "plugins", "accepted", "start.ckpt")
            for file in [entry] if entry.is_file() else entry.rglob("*") if is_linked else ():
                if file.is_file():
                    copy = partial / self.name / file.relative_to(self.path)
                    copy.parent.mkdir(parents=True, exist_ok=True)
                    (link_or_copy if is_linked else shutil.copy2)(file, copy)
        partial.rename(self.path / _FINISHED)

    def drop_finished(self) -> None:
        if (self.path / _FINISHED).exists():
            (self.finished.path / "run.json").unlink(missing_ok=True)
            shutil.rmtree(self.path / _FINISHED)

    @property
    def _stop_file(self) -> Path:
        """Not in the folder, which a queued run lacks."""
        return self.path.parent / ".stopped" / self.name

    @property
    def is_stopped(self) -> bool:
        """By `dlk stop`: the run saves and ends, or does not start, until the next command."""
        return os.path.exists(self._stop_file)

    @property
    def is_forced_to_stop(self) -> bool:
        """Whether `dlk stop` has waited in vain, and wants the run's process killed."""
        with contextlib.suppress(OSError):
            return self._stop_file.read_bytes() == b"now"
        return False

    def request_stop(self, *, force: bool = False) -> None:
        self._stop_file.parent.mkdir(exist_ok=True)
        self._stop_file.write_bytes(b"now" if force else b"")

    def forget_stop(self) -> None:
        with contextlib.suppress(OSError):
            self._stop_file.unlink()
            self._stop_file.parent.rmdir()

    def why_no_checkpoint(self) -> str | None:
        """If `dlk clean` has dropped them."""
        record = self.read_record()
        when = record and record.cleaned[:10]
        return f"`dlk clean` dropped the checkpoints of {self.name} on {when}" if when else None

    def lasting_id(self) -> str:
        """The run's name in a dashboard: the same in each attempt, and another after --restart."""
        if not (file := self.path / ".id").exists():
            with replacing(file) as new:
                new.write(os.urandom(8).hex().encode())
        return file.read_text()

    def is_run(self) -> bool:
        return (self.path / "run.json").is_file()

    def is_finished(self, record: Record) -> bool:
        """A run whose metrics have been lost is not, and gets them back from its checkpoints."""
        with contextlib.suppress(ConfigError):
            return record.state in FINISHED and self._read_json("metrics.json") is not None
        return False

    def read_record(self) -> Record | None:
        stored = self._read_json("run.json")
        if stored is None:
            return None
        version = stored.get("format")
        if not isinstance(version, int) or version > FORMAT:
            message = f"has format {version!r}, and this dlk reads formats up to {FORMAT}."
            hint = "Upgrade dlk, or move this folder out of its save_dir."
            raise ConfigError(Diagnostic(message, Place(str(self.path / "run.json")), hint))
        return Record.from_json(migrate.read_record(stored, self.path))

    def log(self, text: str) -> None:
        with open(self.log_file, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {redact(text)}\n")

    def redact_log(self) -> None:
        """Take out the credentials that the run's own code, or a program of it, has printed."""
        with contextlib.suppress(OSError), open(self.log_file, "r+b") as file:
            text = file.read().decode(errors="surrogateescape")
            if (clean := redact(text)) != text:
                file.seek(0)
                file.write(clean.encode(errors="surrogateescape"))
                file.truncate()

    def read_config(self) -> dict[str, Any] | None:
        config = self._read_json("config.json")
        return config and migrate.read_config(config, self.path)

    def write_config(self, config: Mapping[str, Any]) -> None:
        """It keeps a credential that the study writes out, and is then for its owner alone."""
        write_json(self.config_file, config, mode=0o666 if hide(config) == config else 0o600)

    def read_metrics(self) -> dict[str, float | None]:
        return self._read_json("metrics.json") or {}

    def write_metrics(self, metrics: Mapping[str, Any]) -> None:
        write_json(self.path / "metrics.json", metrics)

    def read_history(self) -> list[Row]:
        try:
            text = (self.path / "history.jsonl").read_text(encoding="utf-8")
        except FileNotFoundError:
            return []
        # What follows the last line break is a row that is still being written.
        return [json.loads(line) for line in text.split("\n")[:-1] if line]

    def write_history(self, rows: Sequence[Row]) -> None:
        with replacing(self.path / "history.jsonl", sync=bool(rows)) as file:
            file.write("".join(f"{to_json(row)}\n" for row in rows).encode())

    def append_history(self, row: Row) -> None:
        """For readers of a live run. Checkpoints hold the rows too, and a resume rewrites them."""
        with open(self.path / "history.jsonl", "a", encoding="utf-8") as file:
            file.write(f"{to_json(row)}\n")

    def read_progress(self) -> dict[str, Any]:
        """A live run's `step`, `fraction` (None without a known end), `metric` and `notices`."""
        with contextlib.suppress(ConfigError):  # never synced, so a power cut can empty it
            return self._read_json(".progress.json") or {}
        return {}

    def write_progress(self, progress: Mapping[str, Any] | None) -> None:
        if progress is None:
            (self.path / ".progress.json").unlink(missing_ok=True)
        else:
            write_json(self.path / ".progress.json", progress, sync=False)

    @contextlib.contextmanager
    def locked(self, patience: float = 0.1) -> Iterator[None]:
        """Own the run, or raise `Locked`. The system frees the lock when its owner dies.

        The default patience outlasts another process's `is_live`.
        """
        import filelock

        self.path.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.path / ".lock")
        try:
            lock.acquire(timeout=patience, poll_interval=0.02)
        except filelock.Timeout:
            raise Locked(self.name) from None
        except NotImplementedError:  # a newer filelock puts a marker file there instead
            message = "this file system has no locks: choose another save_dir, or upgrade filelock"
            raise OSError(errno.ENOSYS, message, str(self.path)) from None
        try:
            yield
        finally:
            lock.release()

    def lock_marker(self) -> Path | None:
        """Without locks in the file system, the lock is a file that names its owner.

        From another machine, nothing can tell whether that owner has died.
        """
        with contextlib.suppress(OSError):
            if (self.path / ".lock").stat().st_size:
                return self.path / ".lock"
        return None

    def is_live(self) -> bool:
        """Whether a process is training this run now; a killed one still says "running"."""
        if not self.path.is_dir():
            return False
        try:
            with self.locked(patience=0):
                return False
        except Locked:
            return True
        except OSError:  # a colleague's folder, or a read-only copy
            return _is_held(self.path / ".lock")

    def _read_json(self, name: str) -> dict[str, Any] | None:
        path = os.path.join(self.path, name)
        try:
            with open(path, "rb") as file:
                value = json.loads(file.read())
            if not isinstance(value, dict):
                raise ValueError("it holds no JSON object")
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            hint = "Restore it, move the folder away, or train the run anew with --restart."
            raise ConfigError(Diagnostic(f"cannot be read: {error}.", Place(path), hint)) from None
        return value


def _is_held(lock_file: Path) -> bool:
    """Without the right to write to it."""
    with contextlib.suppress(OSError, ImportError), open(lock_file, "rb") as file:
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def list_folders(save_dir: Path) -> list[RunFolder]:
    """The folders that may hold runs, by name. Those whose name starts with a dot are dlk's own."""
    try:
        entries = list(os.scandir(save_dir))
    except (FileNotFoundError, NotADirectoryError):
        return []
    names = sorted(e.name for e in entries if e.is_dir() and not e.name.startswith("."))
    return [RunFolder(save_dir / name) for name in names]


def set_aside(folders: Iterable[RunFolder]) -> None:
    """Move runs to `save_dir/.replaced/<time>/`, where nothing counts them."""
    stamp = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    for folder in folders:
        aside = folder.path.parent / REPLACED / stamp
        aside.mkdir(parents=True, exist_ok=True)
        folder.path.rename(aside / folder.name)
