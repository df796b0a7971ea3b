"""A study's `.written`: the files that its runs wrote outside their folders, and as which content.

The observer enters a file or a folder as a run begins to write it. When the run ends, each file is
entered again with its digest. A file that no longer has that digest has been changed from outside.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from dlk.files import link_or_copy
from dlk.usercode import digests
from dlk.usercode.site._dlk_observer import append

FOLDER = "/"
"""The digest of a folder itself."""
_CLOCK_TICK_NS = 20 * 10**6
"""By how much a file's times can lag behind the clock."""


class Write(NamedTuple):
    kind: str
    """An open "file", "folder" or "moved" folder; a file as it was "left"; a "closed" entry; or a
    "source", which the run read as it made a cache."""
    time: int
    run: str
    """The run's id, and after a space its folder below the study's."""
    name: str
    flags: str
    """It holds "new" if the run created the file, "data" if any run may read it, and "given" if it
    was only named to another program."""
    digest: str


class Lines:
    """A file of the observer's, read as it grows."""

    def __init__(self, file: Path) -> None:
        self.file, self._end, self._last = file, 0, b""

    def is_replaced(self) -> bool:
        """Whether the lines that have been read are gone, as when a save_dir was deleted."""
        return bool(self._end) and not self._read().startswith(self._last)

    def new_rows(self) -> list[list[str]]:
        lines = self._read()[len(self._last) :].split(b"\n")[:-1]
        if lines:
            self._end, self._last = self._end + sum(map(len, lines)) + len(lines), lines[-1] + b"\n"
        return [[f.decode("unicode_escape", "replace") for f in li.split(b"\t")] for li in lines]

    def _read(self) -> bytes:
        with contextlib.suppress(OSError), open(self.file, "rb") as file:
            file.seek(self._end - len(self._last))
            return file.read()
        return b""


class Ledger:
    def __init__(self, file: Path, home: str) -> None:
        """The names in the file are paths from `home`."""
        self.file, self._home = file, home
        self._clear()

    def _clear(self) -> None:
        self._lines = Lines(self.file)
        self._by_path: dict[str, list[Write]] = {}
        self._data_by_last_name: dict[str, list[Write]] = {}
        self._open: dict[tuple[str, str], Write] = {}
        self._open_folders: dict[tuple[str, str], Write] = {}
        self.sources: dict[str, dict[str, str]] = {}
        """By run: the digests, by name, of the files that its caches were made from."""

    def refresh(self) -> Ledger:
        if self._lines.is_replaced():
            self._clear()
        for row in self._lines.new_rows():
            with contextlib.suppress(TypeError, ValueError, IndexError):  # torn by a full disk
                self.take(Write(row[0], int(row[1]), *row[2:]))
        return self

    def take(self, write: Write) -> None:
        """Count an entry, in memory alone."""
        path = self._path(write)
        if write.kind == "source":
            self.sources.setdefault(write.run, {})[write.name] = write.digest
        elif write.kind == "closed":
            self._open.pop((write.run, path), None)
            self._open_folders.pop((write.run, path), None)
        elif write.kind in ("file", "left"):
            self._by_path.setdefault(path, []).append(write)
            if write.kind == "file":
                self._open.setdefault((write.run, path), write)
        elif "given" not in write.flags or path in self._by_path:  # a user's file stays theirs
            self._open_folders.setdefault((write.run, path), write)
        if write.kind == "left" and "new" in write.flags:
            self._data_by_last_name.setdefault(os.path.basename(path), []).append(write)

    def writer(self, path: str, digest: str, by: float = math.inf, run: str = "") -> Write | None:
        """The write that gave a file this content `by` a time. None if it came from outside.

        A `run` that wrote the file last has read its own, whatever it wrote there afterwards.
        """
        writes = (each for each in self._by_path.get(path, ()) if each.time <= by)
        last = max(writes, key=lambda each: (each.time, each.kind), default=None)
        if last and (last.digest == digest or last.kind == "file" or last.run == run):
            return last
        for (_, folder), write in self._open_folders.items():
            is_inside = (path + os.sep).startswith(folder + os.sep)
            if is_inside and write.time <= by and _is_due_to(path, write):
                return write._replace(flags=write.flags + "new" * _is_new(path, write))
        return None

    def is_created(self, path: str, digest: str, inside: str) -> bool:
        """Whether runs created a file, which lies at `inside` in a folder that may have moved."""
        if write := self.writer(path, digest):
            return any("new" in each.flags for each in (write, *self._by_path.get(path, ())))
        return any(
            each.digest == digest and "data" in each.flags and not os.path.exists(self._path(each))
            for each in self._data_by_last_name.get(os.path.basename(path), ())
            if (os.sep + each.name).endswith(os.sep + inside)
        )

    def has_written_below(self, run: str, folder: str) -> bool:
        below = (
            writes for path, writes in self._by_path.items() if path.startswith(folder + os.sep)
        )
        return any(each.run == run for writes in below for each in writes)

    def enter(self, writes: Iterable[Write]) -> None:
        if rows := list(writes):
            append(str(self.file), rows)
            self.refresh()

    def close(self, is_over: Callable[[Write], bool], data: Iterable[str] = ()) -> None:
        """Enter what the open entries have left. What lies in the paths `data` is data."""
        folders = tuple(os.path.join(each, "") for each in data)
        rows = []
        for write in filter(
            is_over, [*self.refresh()._open.values(), *self._open_folders.values()]
        ):
            flags = write.flags + "data" * (self._path(write) + os.sep).startswith(folders)
            rows += [*self._left_by(write._replace(flags=flags)), write._replace(kind="closed")]
        self.enter(rows)

    def _left_by(self, write: Write) -> Iterator[Write]:
        top, left = self._path(write), write._replace(kind="left")
        if write.kind == "file":  # as of its last write, which another run's may have followed
            last = max(each.time for each in self._by_path[top] if each.run == write.run)
            yield left._replace(time=last, digest=digests.digest(top) or "gone")
            return
        if os.path.isdir(top) and "new" in write.flags:
            yield left._replace(digest=FOLDER)
        files = {
            path: status
            for path, status in digests.walk(top)
            if _is_due_to(path, write)
            and not any(each.time >= write.time for each in self._by_path.get(path, ()))
        }
        for path, digest in digests.digests(files, top).items():
            flags = write.flags + "new" * _is_new(path, write)
            yield left._replace(name=write.name + path[len(top) :], flags=flags, digest=digest)

    def _path(self, write: Write) -> str:
        return os.path.normpath(os.path.join(self._home, write.name))


def ledger_of(study_dir: Path, home: str) -> Ledger:
    """The study's ledger as it stands now."""
    return _ledger(study_dir / ".written", home).refresh()


_ledger = functools.lru_cache(maxsize=8)(Ledger)


@contextlib.contextmanager
def sharing_ledger(old: Path, new: Path) -> Iterator[None]:
    """Give a new save_dir an old one's ledger, so that neither takes the other's cache for data."""
    with contextlib.suppress(OSError):  # it is not new, or the old one's runs wrote nothing
        (old / ".written").stat()
        new.mkdir(parents=True)
        link_or_copy(old / ".written", new / ".written")
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            if os.listdir(new) == [".written"]:  # after a refusal or a dry run
                shutil.rmtree(new)


def now(kind: str, run: str, name: str, flags: str, digest: str = "") -> Write:
    return Write(kind, time.time_ns(), run, name, flags, digest)


def _is_due_to(path: str, folder: Write) -> bool:
    return folder.kind == "moved" or _has_changed_since(path, folder)


def _is_new(path: str, folder: Write) -> bool:
    """Whether a file was created since, which unlike a rewrite changes its own folder too."""
    return _has_changed_since(os.path.dirname(path), folder)


def _has_changed_since(path: str, write: Write) -> bool:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns >= write.time - _CLOCK_TICK_NS
    return False
