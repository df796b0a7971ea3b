"""The files and folders that a study declares as its data, hashed without what its runs created."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dlk.hashing import hash_text
from dlk.usercode import digests
from dlk.usercode.ledger import Ledger, ledger_of, now
from dlk.usercode.modules import is_own
from dlk.usercode.site import _dlk_observer as observer

_CLUTTER = observer.CLUTTER - {".cache"}
"""A `.cache` in declared data is part of the digests that runs have stored."""
_CHECKS = "checks "
"""In the ledger, the run of what the command itself has the user's code do."""


class Inputs:
    """The data of the runs in one save_dir and its stages. Each input is read once."""

    def __init__(self, save_dir: Path, created: Iterable[str] = ()) -> None:
        """`created` are files of the runs' making that the ledger does not have yet."""
        self.save_dir, self.home = save_dir, os.getcwd()
        self._counted: dict[str, dict[str, str]] = {}
        self._digests: dict[str, str] = {}
        self._modules: dict[str, set[str]] = {}
        for name in created:
            self.ledger.take(now("file", _CHECKS, name, "newdata"))

    @property
    def ledger(self) -> Ledger:
        return ledger_of(self.save_dir, self.home)

    def digest(self, written: str) -> str:
        """The digest of a file or a folder, as the command found it."""
        if written not in self._digests:
            self._digests[written] = _combined(self.counted(written))
        return self._digests[written]

    def digest_now(self, written: str) -> str:
        return _combined(self._count(written))

    def counted(self, written: str) -> dict[str, str]:
        """The digest of each file that is data, by its name in the folder; "" for a file."""
        if written not in self._counted:
            if self.holds_save_dir(written):
                raise ValueError(
                    f'the input "{written}" holds save_dir, so each run would change it.'
                )
            self._counted[written] = self._count(written)
        return self._counted[written]

    def path(self, written: str) -> str:
        return os.path.normpath(os.path.join(self.home, os.path.expanduser(written)))

    def holds_save_dir(self, written: str) -> bool:
        path = Path(self.path(written))
        return os.path.isdir(path) and self.save_dir.resolve().is_relative_to(path.resolve())

    @contextlib.contextmanager
    def checking(self, run: str = _CHECKS, journal: str = "") -> Iterator[None]:
        """Call the user's code inside this before any run, so that its caches are known as such.

        What the `trial_of` a run writes is that run's alone.
        """
        observer.start(watch := observer.Watch(journal, str(self.ledger.file), run, self.home))
        try:
            yield
        finally:
            observer.watches.remove(watch)
            self.ledger.close(lambda write: write.run == run, data=[os.sep] * (run == _CHECKS))

    def trial_of(self, folder: Path) -> str:
        """The ledger's name for the trial that `--fuse` gives the run in this folder."""
        return _CHECKS + os.path.relpath(folder, self.save_dir)

    def _count(self, written: str) -> dict[str, str]:
        top, ledger = self.path(written), self.ledger
        files = dict(digests.walk(top))
        modules = self._modules.setdefault(written, _modules_among(files))
        parts = {path: path[len(top) + 1 :].split(os.sep) for path in files if path not in modules}
        data = sorted((p for p in parts if _CLUTTER.isdisjoint(parts[p])), key=parts.__getitem__)
        return {
            "/".join(parts[path]): digest
            for path, digest in digests.digests({path: files[path] for path in data}, top).items()
            if not ledger.is_created(path, digest, path[len(top) + 1 :])
        }

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_counted": {}}


def _combined(files: dict[str, str]) -> str:
    return files.get("") or hash_text(f"{name} {digest}" for name, digest in files.items())


def _modules_among(paths: Iterable[str]) -> set[str]:
    """A folder such as `data/` may hold imported code too, which the run's code accounts for."""
    if not (scripts := [path for path in paths if path.endswith(".py")]):
        return set()
    found = (getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])
    imported = {os.path.realpath(file) for file in found if isinstance(file, str) and is_own(file)}
    return {path for path in scripts if os.path.realpath(path) in imported}
