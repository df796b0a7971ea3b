"""Files and folders that the user's own code reads, hashed without what its runs put there.

A file that appears while a sweep trains is taken for a cache or a download, for as long as it
stays as that sweep left it. `save_dir/.inputs.json` says which these are.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from dlk.errors import Diagnostic, some
from dlk.files import file_lock, write_json
from dlk.hashing import hash_file, hash_text
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.plan import read_or_empty
from dlk.usercode.modules import is_own

_MOST_BYTES_READ = 2**30
_LOCK = ".inputs.lock"
_CLUTTER = {"__pycache__", ".git", ".DS_Store", ".ipynb_checkpoints"}


class _File(NamedTuple):
    path: str
    size: int
    touched: int
    """When it was last written or moved, which no tool can set back."""


class Inputs:
    """Of the runs in one save_dir and its stages. Each input is read once, until `forget`."""

    def __init__(self, save_dir: Path) -> None:
        self.save_dir = save_dir
        self._hash_file = functools.cache(lambda file: hash_file(file.path))
        self.forget()

    def forget(self) -> None:
        self._files: dict[str, dict[str, _File]] = {}
        self._counted: dict[str, list[str]] = {}
        self._digests: dict[str, str] = {}
        vars(self).pop("_notes", None)

    def digest(self, written: str) -> str:
        """Of a file or a folder; one of over 1 GiB counts by its files' names and sizes."""
        if written not in self._digests:
            self._digests[written] = self._hash(written, self.counted(written))
        return self._digests[written]

    def counted(self, written: str) -> list[str]:
        """The names of the files that are data."""
        if written not in self._counted:
            if self.holds_save_dir(written):
                raise ValueError(
                    f'the input "{written}" holds save_dir, so each run would change it.'
                )
            files, note = self._listing(written), self._note_on(written)
            made = note.get("made", {})
            marks = self._marks(files, [name for name in files if name in made])
            ours = {name for name in marks if marks[name] == made[name]}
            if "before" in note:  # a sweep is training, or was killed
                before = set(note["before"])
                new = [name for name in files if name not in before and name not in ours]
                ours.update(name for name in new if files[name].touched <= self._trained_until)
            ours.update(_modules_among(files))
            self._counted[written] = [n for n in files if n not in ours and not _is_clutter(n)]
        return self._counted[written]

    def _note_on(self, written: str) -> dict[str, Any]:
        """An input that was moved, or is spelled anew, is known by the files that runs made."""
        made = {
            name: mark for n in self._notes.values() for name, mark in n.get("made", {}).items()
        }
        return dict(self._notes.get(written, {"made": made}))

    def holds_save_dir(self, written: str) -> bool:
        path = Path(written).expanduser()
        return os.path.isdir(path) and self.save_dir.resolve().is_relative_to(path.resolve())

    @contextlib.contextmanager
    def watching(
        self,
        inputs: Collection[str],
        warn: Callable[[Diagnostic], None],
        spoil: Callable[[int], None],
    ) -> Iterator[None]:
        """Train inside this. Afterwards it warns of what happened to the inputs meanwhile.

        `spoil` is given the time, in nanoseconds, from which the runs may have seen other data.
        """
        before = {w: (self.counted(w), self.digest(w), self._listing(w)) for w in inputs}
        known = {written: self._note_on(written).get("made", {}) for written in inputs}
        absent = [
            path for path in (self.save_dir, *self.save_dir.parents) if not os.path.exists(path)
        ]
        self._note({w: {"before": names, "made": {}} for w, (names, _, _) in before.items()})
        began = time.time_ns()
        try:
            yield
        finally:
            notes = {}
            self.forget()
            for written, (names, digest, listed) in before.items():
                files = self._listing(written)
                others = files.keys() - {*names, *_modules_among(files)}
                made = self._marks(files, [n for n in files if n in others and not _is_clutter(n)])
                notes[written], old = {"made": made}, known[written]
                if new := [name or written for name in made if name not in old]:
                    message = f"{some(new)} appeared in {written} while the runs trained."
                    hint = "dlk takes that for their own cache. If it is new data, pass --restart."
                    warn(Diagnostic(message, hint=hint))
                if anew := [n for n in made.keys() - listed if old.get(n, made[n]) != made[n]]:
                    message = (
                        f"{some(sorted(anew))} in {written} was made anew, with other content."
                    )
                    hint = "If that is other data, the earlier runs differ: pass --restart."
                    warn(Diagnostic(message, hint=hint))
                if self._hash(written, [name for name in names if name in files]) != digest:
                    message = f"{written} changed while the runs trained."
                    warn(
                        Diagnostic(message, hint="Those that ended after that are marked as stale.")
                    )
                    edited = (files.get(name) for name in names if files.get(name) != listed[name])
                    spoil(min((file.touched if file else began for file in edited), default=began))
            # Runs that outlast this command, as another's or on Slurm, may write more.
            if before and not any(folder.is_live() for folder in self._folders()):
                self._note(notes)
            self._remove_if_unused(absent)
            self.forget()

    def _remove_if_unused(self, folders: list[Path]) -> None:
        """A sweep that its launcher refused leaves nothing behind."""
        with contextlib.suppress(OSError):
            if folders and set(os.listdir(self.save_dir)) <= {_LOCK}:
                (self.save_dir / _LOCK).unlink(missing_ok=True)
                for folder in folders:
                    folder.rmdir()

    def _folders(self) -> list[RunFolder]:
        stages = [self.save_dir / name for name in read_or_empty(self.save_dir).stages]
        return [f for each in (self.save_dir, *stages) for f in list_folders(each)]

    def _note(self, changes: dict[str, dict[str, Any]]) -> None:
        if not changes:
            return
        with contextlib.suppress(OSError):  # then the runs fail too, with the cause
            self.save_dir.mkdir(parents=True, exist_ok=True)
            with file_lock(self.save_dir / _LOCK):
                notes = self._read_notes() | changes
                kept = {key: note for key, note in notes.items() if note != {"made": {}}}
                write_json(self.save_dir / ".inputs.json", kept)
                if not kept:
                    (self.save_dir / ".inputs.json").unlink()

    @functools.cached_property
    def _notes(self) -> dict[str, Any]:
        vars(self).pop("_trained_until", None)
        return self._read_notes()

    def _read_notes(self) -> dict[str, Any]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            return dict(json.loads((self.save_dir / ".inputs.json").read_bytes()))
        return {}

    @functools.cached_property
    def _trained_until(self) -> float:
        """The runs' last sign of life. One that has not got anywhere may have been downloading."""
        folders = [folder for folder in self._folders() if folder.is_run()]
        if any(folder.is_live() for folder in folders):
            return float("inf")
        if not any(f.checkpoint("last").exists() or f.read_history() for f in folders):
            return float("inf")
        return max(entry.stat().st_ctime_ns for f in folders for entry in os.scandir(f.path))

    def _listing(self, written: str) -> dict[str, _File]:
        if written not in self._files:
            found = dict(_walk(os.path.expanduser(written), "", frozenset()))
            self._files[written] = dict(sorted(found.items(), key=lambda item: item[0].split("/")))
        return self._files[written]

    def _hash(self, written: str, names: Collection[str]) -> str:
        files = self._listing(written)
        if "" in names:
            return str(self._hash_file(files[""]))
        return hash_text(f"{name} {mark}" for name, mark in self._marks(files, names).items())

    def _marks(self, files: dict[str, _File], names: Collection[str]) -> dict[str, str | int]:
        is_small = sum(files[name].size for name in names) <= _MOST_BYTES_READ
        return {n: self._hash_file(files[n]) if is_small else files[n].size for n in names}


def _walk(path: str, name: str, above: frozenset[str]) -> Iterator[tuple[str, _File]]:
    """The files in a folder, through symlinks, by their names below it; a file itself has none."""
    if os.path.isfile(path):
        status = os.stat(path)
        yield name, _File(path, status.st_size, status.st_ctime_ns)
    elif os.path.isdir(path) and (real := os.path.realpath(path)) not in above:
        with contextlib.suppress(PermissionError):  # as in lost+found, which no run can read either
            for inner in os.listdir(path):
                below = f"{name}/{inner}" if name else inner
                yield from _walk(os.path.join(path, inner), below, above | {real})


def _modules_among(files: dict[str, _File]) -> list[str]:
    """A folder such as `data/` may hold imported code too, which the run's code accounts for."""
    if not (scripts := [name for name in files if name.endswith(".py")]):
        return []
    found = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    imported = {os.path.realpath(file) for file in found if isinstance(file, str) and is_own(file)}
    return [name for name in scripts if os.path.realpath(files[name].path) in imported]


def _is_clutter(name: str) -> bool:
    return not _CLUTTER.isdisjoint(name.split("/"))
