"""A user's file as bytes or lines, gzipped or not, with each failure as a fault."""

from __future__ import annotations

import contextlib
import gzip
import hashlib
import io
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO

from dlk.errors import ConfigError, Fault, Place


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Any]:
    """The file's content, as a binary stream."""
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rb") as file:
            yield file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(Fault(f"this file cannot be read: {cause}.", Place(str(path)))) from None


@contextlib.contextmanager
def opened_text(path: Path) -> Iterator[TextIO]:
    """The file's lines, each ending in a plain line feed however it was saved."""
    try:
        with opened(path) as file:
            yield io.TextIOWrapper(file, encoding="utf-8-sig")
    except UnicodeDecodeError:
        place = Place(str(path), _first_undecodable_line(path))
        hint = 'Save it as UTF-8 (in Excel, "CSV UTF-8").'
        raise ConfigError(Fault("this is not UTF-8 text.", place, hint)) from None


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
