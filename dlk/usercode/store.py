"""The copies of the user's code that a run folder keeps."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlk.files import write_shared
from dlk.hashing import hash_file
from dlk.usercode.modules import SourceFile


@dataclass
class Copy:
    """One file of a run folder's code."""

    file: Path
    digest: str

    @functools.cached_property
    def text(self) -> bytes | None:
        """The file's content, or None if it is gone or has been edited."""
        with contextlib.suppress(OSError):
            text = self.file.read_bytes()
            return text if hashlib.sha256(text).hexdigest() == self.digest else None
        return None


@dataclass
class StoredCode:
    """The code of one stored run. `Record` explains the fields that it also has."""

    home: Path
    digests: Mapping[str, str]
    defined_in: Mapping[str, str]
    import_dirs: Sequence[str]
    is_listed: bool
    """`digests` names every file. A killed run's record may lack its last imports."""

    def copies(self) -> dict[str, Copy]:
        """Each file, by its key."""
        digests = dict(self.digests)
        for directory, _, names in () if self.is_listed else os.walk(self.home):
            for file in (Path(directory, name) for name in names if name.endswith(".py")):
                with contextlib.suppress(OSError):  # a colleague's private file
                    if (key := file.relative_to(self.home).as_posix()) not in digests:
                        digests[key] = hash_file(file)
        return {key: Copy(self.home / key, digest) for key, digest in digests.items()}

    @property
    def version(self) -> object:
        """A key that is equal for runs with the very same code."""
        return *self.digests.items(), *self.defined_in.items(), self.is_listed or self.home


def keep(home: Path, sources: Iterable[SourceFile], others: Sequence[Path]) -> list[SourceFile]:
    """Copy files into `home`, and return those that could not be linked to a copy in `others`."""
    unshared = []
    for source in sources:
        twins, mode = (each / source.key for each in others), _mode(Path(source.file), home)
        if not write_shared(home / source.key, source.text, twins, mode):
            unshared.append(source)
    return unshared


def _mode(source: Path, home: Path) -> int:
    """The permissions for a copy in `home`, which nobody may read who cannot read its source."""
    try:
        file, status = source.resolve(), source.stat()
        closed = [up.stat().st_mode for up in file.parents if not home.is_relative_to(up)]
        group = next(up for up in home.parents if up.exists()).stat().st_gid
    except OSError:  # on a machine that was only sent the text
        return 0o600
    if status.st_mode & 0o004 and all(mode & 0o001 for mode in closed):
        return 0o666
    is_shared = status.st_mode & 0o040 and all(mode & 0o010 for mode in closed)
    return 0o660 if is_shared and status.st_gid == group else 0o600
