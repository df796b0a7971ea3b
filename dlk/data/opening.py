"""A user's file as bytes or lines, gzipped or not, with each failure as a fault."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from dlk.data.table import file_error, listing
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean


def existing(data_path: str) -> Path:
    if not data_path:
        raise ConfigError(Diagnostic("data_path is not set.", hint="Give a file or a folder."))
    path = Path(data_path).expanduser()
    if not path.exists():
        near = did_you_mean(path.name, (other.name for other in path.parent.glob("*")))
        hint = f"{near}A relative data_path starts from the working directory, {Path.cwd()}."
        raise ConfigError(Diagnostic("there is no such file or folder.", Place(data_path), hint))
    return path


def files_in(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise file_error(folder, "this must be a folder.")
    return sorted(p for p in folder.iterdir() if p.is_file() and not p.name.startswith("."))


def note_unread(folder: Path, read: Iterable[Path]) -> list[str]:
    """A misnamed split would otherwise just be missing from the results."""
    names = sorted(path.name for path in set(files_in(folder)) - set(read))
    return [f"{folder}: not read, as their names fit no split: {listing(names)}"] if names else []


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's content, as a binary stream."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise file_error(path, f"this file cannot be read: {cause}.") from None


@contextlib.contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    """The file's lines, each ending in a plain line feed however it was saved."""
    try:
        with opened(path) as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig")
    except UnicodeDecodeError:
        place = Place(str(path), _first_undecodable_line(path))
        hint = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        raise ConfigError(Diagnostic("this is not UTF-8 text.", place, hint)) from None


def _first_undecodable_line(path: Path) -> int | None:
    with opened(path) as file:
        for number, line in enumerate(file, 1):
            try:
                line.decode()
            except UnicodeDecodeError:
                return number
    return None


def digest_of(files: Mapping[str, Path]) -> str:
    """A hash of these files' content and of the role that each plays, but not of their paths."""
    total = hashlib.sha256()
    for role, path in sorted(files.items()):
        with opened(path) as file:
            total.update(role.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()
