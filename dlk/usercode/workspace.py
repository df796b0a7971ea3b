"""What a command finds around it, in the terms of a run's `reads`."""

from __future__ import annotations

import contextlib
import glob
import os
import re
import socket
import stat
from collections.abc import Mapping
from pathlib import Path

from dlk.credentials import is_credential
from dlk.hashing import hash_text
from dlk.usercode import digests, packages
from dlk.usercode.compare import meaning
from dlk.usercode.inputs import Inputs
from dlk.usercode.ledger import FOLDER
from dlk.usercode.modules import SourceFile
from dlk.usercode.site._dlk_observer import Scope

Reads = dict[str, dict[str, str]]
"""Under "files", "listings", "inputs", "variables" and "packages": a digest or version by name."""

_NOT_THE_USERS = re.compile(
    r"(_?DLK|SLURMD?|SBATCH|PBS|LSB|LSF|SGE|SUBMITIT|OMPI|PMIX?|TORCHELASTIC|NVIDIA|KUBERNETES|SSH"
    r"|XDG|CONDA|LC|JPY|PYTEST|BASH)_.*|.*_(VISIBLE_DEVICES|NUM_THREADS|PROXY|proxy)"
    r"|(LOCAL|NODE|GROUP)_RANK|(LOCAL_)?WORLD_SIZE|MASTER_(ADDR|PORT)|RAY_(ADDRESS|JOB_ID)|JOB_ID"
    r"|PL_GLOBAL_SEED|PL_SEED_WORKERS|PYTHON(PATH|UNBUFFERED)|VIRTUAL_ENV|(LD_LIBRARY_)?PATH"
    r"|HOME|USER(NAME)?|LOGNAME|(OLD)?PWD|SHELL|SHLVL|_|TERM(_PROGRAM)?|COLUMNS|LINES|DISPLAY"
    r"|HOST(NAME)?|TMUX(_PANE)?|STY|TMPDIR"
)
_IN_DOUBT = re.compile(r"T(E)?MP=.*[/\\].*|LANG=(C|POSIX|\w\w_\w\w)(\..*)?")
"""The variables that dlk, a launcher, a scheduler or a shell sets; some only with such values."""
_DIGITS = 16
_FEW = 1000
"""Among more files than these, none is looked at for credentials."""


class Workspace:
    """One for each command and study. It travels with the specs, to wherever the runs train."""

    def __init__(self, inputs: Inputs, source_dir: Path, study_file: Path | None) -> None:
        self.inputs, self.roots = inputs, (inputs.home, str(source_dir))
        self.scope, self._study_file = Scope(*self.roots), str(study_file)
        self.host, self.versions = socket.gethostname(), packages.installed()
        self._variables = {
            name: _short(value)
            for name, value in os.environ.items()
            if counts(name) and not _IN_DOUBT.fullmatch(f"{name}={value}")
        }
        if "WORLD_SIZE" in os.environ:  # or else it may be the rank of a matrix
            self._variables.pop("RANK", None)

    def now(self, kind: str, name: str, workdir: str = "") -> str | None:
        """What a run would record under this name today, or None if that says nothing of it.

        `workdir` is where the run's command was given.
        """
        if kind == "variables":
            return self._variables.get(name, "")
        if kind == "packages":
            return packages.version_now(name, self.versions)
        if kind == "inputs":  # a run that is matched by its data's content may have them elsewhere
            is_there = os.path.exists(self.inputs.path(name))
            return self.inputs.digest(name) if is_there else None
        is_moved = os.path.isabs(name) and workdir not in ("", self.scope.home)
        found = is_moved and self._content(kind, os.path.relpath(name, workdir), self.scope.home)
        found = found or self._content(kind, name, self.scope.home)
        if found == "":  # the command may have been given in another folder
            found = self._content(kind, name, self.roots[1])
        # A path outside the project may be that of another machine, or of a job's scratch folder.
        return None if found == "" and os.path.isabs(name) else found

    def members(self, pattern: str, home: str = "") -> dict[str, str]:
        """The digests, by path, of what a pattern finds; without code, and the runs' own files."""
        full = os.path.normpath(os.path.join(glob.escape(home or self.scope.home), pattern))
        whole = full.removesuffix(f"{os.sep}**")
        found: dict[str, os.stat_result] = {}
        for path in glob.iglob(whole, recursive=True):
            with contextlib.suppress(OSError):
                found.update(digests.walk(path) if whole != full else {path: os.stat(path)})
        kept = {path: status for path, status in found.items() if self._may_be_data(path)}
        files = {path: status for path, status in kept.items() if stat.S_ISREG(status.st_mode)}
        folders = {path: FOLDER for path, status in kept.items() if stat.S_ISDIR(status.st_mode)}
        ledger = self.inputs.ledger
        contents = digests.digests(files, full) | folders
        return {path: each for path, each in contents.items() if not ledger.writer(path, each)}

    def listing_digest(self, members: Mapping[str, str], pattern: str, home: str = "") -> str:
        """One digest for a pattern's members, wherever the project lies; "" for none."""
        fixed = os.path.join(home or self.scope.home, re.split(r"[*?[]", pattern)[0])
        start = len(os.path.normpath(os.path.dirname(fixed)))
        if len(members) < _FEW:
            members = {path: file_digest(path, digest) for path, digest in members.items()}
        return _short(*sorted(f"{p[start:]} {d}" for p, d in members.items())) if members else ""

    def is_in_study(self, path: str) -> bool:
        study_dir = os.path.join(self.inputs.save_dir, "")
        is_inside = (path + os.sep).startswith(study_dir) and not self.scope.holds_project(
            study_dir
        )
        return is_inside or path == self._study_file

    def _may_be_data(self, path: str) -> bool:
        is_code = path.endswith((".py", ".ipynb"))
        return not is_code and not self.is_in_study(path) and self.scope.name(path) is not None

    def _content(self, kind: str, name: str, home: str) -> str | None:
        if kind == "listings":
            return self.listing_digest(self.members(name, home), name, home)
        digest = digests.digest(path := os.path.normpath(os.path.join(home, name)))
        return None if self.inputs.ledger.writer(path, digest) else file_digest(path, digest)


def counts(variable: str) -> bool:
    """Whether a change of this environment variable can be a change of the experiment."""
    return not _NOT_THE_USERS.fullmatch(variable) and not is_credential(variable)


def file_digest(path: str, digest: str) -> str:
    """What is recorded of a file with this digest: code without comments, and no credentials."""
    name = os.path.basename(path)
    with contextlib.suppress(OSError):
        if name.endswith(".py"):
            return meaning(SourceFile(name, path, Path(path).read_bytes()))[:_DIGITS]
        if name.endswith(".env") or name.startswith(".env"):
            pairs = re.findall(r"(?m)^[^#\n]*?(\w+)\s*=(.*)", Path(path).read_text("latin-1"))
            return _short(*(f"{key}={value}" for key, value in pairs if counts(key)))
        if is_credential(name.lstrip(".").partition(".")[0]) and os.path.getsize(path) < 4096:
            return "a credential"
    return digest[:_DIGITS]


def shown(kind: str, name: str, was: str, now: str) -> str:
    """How a message names a change."""
    if kind == "packages":
        return f"{name} ({was} to {now})"
    return f"${name}" if kind == "variables" else name.removesuffix("**").replace("[[]", "[")


def _short(*parts: str) -> str:
    return hash_text(parts)[:_DIGITS]
