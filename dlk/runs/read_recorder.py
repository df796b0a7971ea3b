"""Keeps what one attempt at a run is seen to read, in its record."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import re
import socket
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from time import time_ns
from typing import Any, ClassVar

from dlk.runs.context import Tracker
from dlk.runs.record import Record
from dlk.runs.spec import Job
from dlk.usercode import digests, packages
from dlk.usercode.ledger import FOLDER, Lines, now
from dlk.usercode.modules import read_on_import, script_key
from dlk.usercode.site import _dlk_observer as observer
from dlk.usercode.workspace import Workspace, counts, file_digest

_TRAINERS = ("torch", "pytorch_lightning", "torchmetrics", "numpy")
"""The packages that decide a run of the lightning manager, whether or not its code names them."""
_FILE = re.compile(r"[\w/.-]+\.\w{1,12}")


class Leak(RuntimeError):
    """A run has read a file that another run wrote, or a cache that is out of date."""


class ReadRecorder(Tracker):
    _environment: ClassVar[dict[str, str]]
    """As it was before the first of the runs in progress."""

    def __init__(
        self, job: Job, record: Record, workspace: Workspace, save: Callable[[], None]
    ) -> None:
        """Observes from now on. `save` calls `update`, and stores the record if it changed."""
        record.workdir, self._began = workspace.scope.home, time_ns()
        self._leak: Leak | None = None
        self._caches: dict[str, str] = {}
        """For each other run whose download or cache it has read, one of those files."""
        self._job, self._record, self._workspace = job, record, workspace
        self._scope, self._inputs, spec = workspace.scope, workspace.inputs, job.spec
        self._run = f"{record.run_id} {os.path.relpath(job.folder.path, self._inputs.save_dir)}"
        data = *spec.inputs, spec.root.get("config", {}).get("data_path"), spec.start_file
        self._data = [self._inputs.path(str(each)) for each in data if each]
        """The paths whose content is part of the run's identity."""
        self._code_files = {each.file for each in spec.code.sources().values()}
        self._has_shell = any(each.endswith((".sh", ".bash")) for each in self._code_files)
        self._code_files.add(getattr(sys.modules["__main__"], "__file__", ""))
        self._patterns = observer.Patterns()
        self._listings: dict[str, dict[str, str]] = {}
        """The members of each pattern, as they were at first."""
        self._used: set[str] = set()
        self._journal = Lines(job.folder.path / ".journal")
        self._journal.file.unlink(missing_ok=True)
        self._given = list(self._paths_in_parameters())
        record.reads = {kind: dict(each) for kind, each in record.reads.items()}
        record.reads["inputs"] = {
            name: digest for name, digest in spec.inputs.items() if os.path.exists(name)
        }
        for pattern in self._given:
            self._take_listing(pattern)
        observer.append(str(self._journal.file), self._known_beforehand())
        arguments = str(self._journal.file), str(self._inputs.ledger.file), self._run
        if not observer.watches:  # the runs of a fused group have one between them
            ReadRecorder._environment = os.environ.copy()
            folders = [os.path.dirname(observer.__file__), os.environ.get("PYTHONPATH")]
            os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
            os.environ[observer.VARIABLE] = "\n".join([*arguments, *workspace.roots])
        self._watch = observer.Watch(*arguments, *workspace.roots)
        self._watch.on_output = save
        observer.start(self._watch)

    def update(self) -> bool:
        """Take what has been seen since, and say whether the record changed. Raises `Leak`."""
        rows = self._journal.new_rows()
        before = rows and repr([self._record.reads, self._record.changed_mid_run])
        self._take(rows)
        for run, cache in self._caches.items():
            self._take_sources(cache, self._inputs.ledger.sources.get(run, {}))
        if self._leak:
            raise self._leak
        return bool(rows) and before != repr([self._record.reads, self._record.changed_mid_run])

    def prepare(self, *, is_over: bool) -> None:
        """Mark the start or the end of `prepare_data`: what appears in the data is its download."""
        paths = map(os.path.expanduser, self._job.spec.inputs)  # each text of the datamodule's
        names = {self._scope.name(p) for p in paths if os.path.exists(p) or _FILE.fullmatch(p)}
        if is_over:
            self._inputs.ledger.close(lambda each: each.run == self._run and each.name in names)
        else:
            self._inputs.ledger.enter(now("folder", self._run, n, "data") for n in names if n)

    def end(self) -> None:
        """Stop observing, and see whether what the run read is still the same. Raises `Leak`."""
        observer.watches.remove(self._watch)
        if not observer.watches:  # for a run that shares its process with the next
            for name in os.environ.keys() - self._environment:
                del os.environ[name]
            os.environ.update(self._environment)
        self._inputs.ledger.close(lambda each: each.run == self._run, self._data)
        try:
            self.update()
        finally:
            self._journal.file.unlink(missing_ok=True)
        for pattern, first in self._listings.items():
            self._look_again(pattern, first)
        for written, digest in self._job.spec.inputs.items():
            if self._inputs.digest_now(written) != digest:
                self._changed(written)

    def _known_beforehand(self) -> Iterator[list[str]]:
        """Events of the imports before the run began, and the variables in its shell scripts."""
        code, values = self._job.spec.code, self._job.spec.values
        trainers = _TRAINERS if values.get("task.manager._name") == "lightning" else ()
        yield from (["package", "0", p] for p in packages.locations([*code.names(), *trainers]))
        for source in code.sources().values():
            yield from read_on_import(source)
            if source.file.endswith((".sh", ".bash")):
                names = re.findall(r"\$\{?([A-Za-z_]\w*)", source.text.decode(errors="replace"))
                yield from (["variable", "0", name] for name in names)

    def _paths_in_parameters(self) -> Iterator[str]:
        """Patterns for the files and folders that values name, which compiled code may open."""
        values = [each for key, each in self._job.spec.values.items() if not key.endswith("._name")]
        for text in set(_texts(values)):
            given = os.path.expanduser(text)
            if text and os.path.exists(given) and (name := self._scope.name(given)):
                path = self._scope.path(name)
                is_wide = self._scope.holds_project(path) or self._inputs.holds_save_dir(path)
                if not is_wide and not self._is_code(name):
                    yield observer.escaped(name) + f"{os.sep}**" * os.path.isdir(path)

    def _take(self, rows: Iterable[list[str]]) -> None:
        for kind, time, name, *details in (row for row in rows if len(row) in (3, 6)):
            if kind == "read":
                self._take_file(name, int(time), *details)
            elif kind == "list":
                self._used.add(name)
                self._take_listing(name, int(time))
            elif kind == "variable" and counts(name) and not self._is_set_by_study(name):
                self._put("variables", name, self._workspace.now("variables", name) or "")
            elif kind == "package":
                # The next command will ask its own machine, and a cluster's may differ from that.
                is_here = self._workspace.host == socket.gethostname()
                theirs = {} if is_here else self._workspace.versions
                for package, version in packages.providers(name).items():
                    self._put("packages", package, theirs.get(package, version))

    def _take_file(self, name: str, time: int, was: str, digest: str, caller: str) -> None:
        """Record a file, given its signature and digest as it was opened."""
        path, ledger = self._scope.path(name), self._inputs.ledger
        self._used.add(name)
        if self._is_code(name):
            return
        is_there = os.path.isfile(path)
        is_same = is_there and observer.signature(os.stat(path)) == was
        digest = digest or (digests.digest(path) if is_same else "")
        if was and (write := ledger.writer(path, digest, time, self._run)):
            if write.run == self._inputs.trial_of(self._job.folder.path):
                ledger.enter([write._replace(run=self._run, time=write.time + 1)])
            elif write.run != self._run and ("data" in write.flags or self._is_declared(path)):
                self._caches.setdefault(write.run, name)
            elif write.run != self._run and caller != "another":
                self._fail_for_leak(name, write.run.partition(" ")[2])
            return
        if caller == "cache" and digest:
            ledger.enter([now("source", self._run, name, "", file_digest(path, digest))])
        if self._is_declared(path) or self._is_of_a_run(name):
            return
        is_fresh = bool(was) and int(was.rpartition(":")[2]) > self._began
        if is_fresh and (self._has_shell or not is_there):  # written by what cannot be observed
            ledger.enter([now("left", self._run, name, "newdata", digest)] * is_there)
        elif was and not digest and not ledger.writer(path, digests.digest(path)):
            self._changed(name)
        elif not self._patterns.covers(name):
            self._put("files", name, file_digest(path, digest) if is_same else digest[:16])
            if pattern := self._patterns.add(name):
                self._take_listing(pattern, time)

    def _take_sources(self, cache: str, sources: dict[str, str]) -> None:
        """A run that reads a cache rests on the files that the cache was made from."""
        for name, digest in sources.items():
            if self._workspace.now("files", name) not in (None, "", digest):
                self._fail(
                    cache, f"it read {cache}, a cache of an earlier {name}. Delete the cache."
                )
            elif not self._is_declared(self._scope.path(name)) and len(sources) < 16:
                self._put("files", name, digest)

    def _is_of_a_run(self, name: str) -> bool:
        """Whether a file is dlk's own, or lies in a run folder, which is a leak within a sweep."""
        file, save_dir = Path(self._scope.path(name)), self._inputs.save_dir
        if not self._workspace.is_in_study(str(file)):
            return False
        owner = next((up for up in file.resolve().parents if (up / "run.json").exists()), None)
        is_sibling = owner and owner.parent.samefile(self._job.folder.path.parent)
        if owner and is_sibling and owner.name != self._job.name and file.exists():
            self._fail_for_leak(name, owner.name)
        return bool(owner) or not file.is_relative_to(save_dir) or file.name.startswith(".")

    def _fail_for_leak(self, name: str, writer: str) -> None:
        other = "an earlier try" if writer == self._job.name else f"the run {writer}"
        self._fail(
            name,
            f"it read {name}, which {other} wrote. Have each run write below {{output}}. If all "
            "may share the file, as a download or a cache, put it in a folder that the manager's "
            "inputs or the datamodule's parameters name.",
        )

    def _fail(self, name: str, message: str) -> None:
        """What the run has saved since is spoilt too, also for its own next attempt."""
        if not self._leak:
            self._record.changed_mid_run, self._record.run_id = [name], os.urandom(8).hex()
            self._leak = Leak(message)

    def _take_listing(self, pattern: str, time: int | None = None) -> None:
        path = self._scope.path(pattern)
        if pattern in self._listings or self._is_declared(path):
            return
        # A project's own folder gains notes and logs all the time, so it counts by `_look_again`.
        is_projects = path.endswith(f"{os.sep}*") and self._scope.holds_project(path[:-2])
        members = self._listings[pattern] = {} if is_projects else self._workspace.members(pattern)
        if is_projects or self._workspace.is_in_study(path):
            return
        if time and any(_changed_at(each) > time for each in members if members[each] != FOLDER):
            self._changed(pattern)
        self._put("listings", pattern, self._workspace.listing_digest(members, pattern))
        files = self._record.reads.get("files", {})
        for name in fnmatch.filter(list(files), pattern) if len(files) >= 64 else ():
            if self._scope.path(name) in members:
                del files[name]

    def _look_again(self, pattern: str, first: dict[str, str]) -> None:
        listings = self._record.reads.setdefault("listings", {})
        if pattern not in listings:  # for the kinds of file that the run opened there
            opened = (n for n in self._record.reads.get("files", ()) if os.path.splitext(n)[1])
            beside = (n for n in opened if os.path.dirname(n) == os.path.dirname(pattern))
            for kind in {pattern + os.path.splitext(name)[1] for name in beside}:
                listings[kind] = self._workspace.now("listings", kind) or ""
            return
        members = self._workspace.members(pattern)
        is_read = any(name.startswith(pattern.removesuffix("**")) for name in self._used)
        if pattern in self._given and not is_read:  # it may be a folder to write to
            new = {path: members.pop(path) for path in members.keys() - first.keys()}
            self._inputs.ledger.enter(
                now("left", self._run, os.path.relpath(path, self._scope.home), "new", digest)
                for path, digest in new.items()
            )
            if self._inputs.ledger.has_written_below(self._run, self._scope.path(pattern)[:-3]):
                del listings[pattern]
                return
        if members.items() - first.items() or not all(map(os.path.exists, first)):
            self._changed(pattern)
        listings[pattern] = self._workspace.listing_digest(members, pattern)

    def _put(self, kind: str, name: str, value: str) -> None:
        known = self._record.reads.setdefault(kind, {})
        if kind == "files" and known.get(name, value) not in ("", value):
            self._changed(name)
        known[name] = value

    def _changed(self, name: str) -> None:
        if (name := name.removesuffix("**")) not in self._record.changed_mid_run:
            self._record.changed_mid_run = [*self._record.changed_mid_run, name]
            notice = f"{name} changed while runs trained on it. Those runs are marked as stale."
            self._record.notices.append(notice)

    def _is_declared(self, path: str) -> bool:
        return any((path + os.sep).startswith(os.path.join(each, "")) for each in self._data)

    def _is_code(self, name: str) -> bool:
        path = self._scope.path(name)
        if path in self._code_files or not name.endswith(".py"):
            return path in self._code_files
        key = script_key(os.path.realpath(path))  # of a module that a script has imported
        return (self._job.folder.sources_dir / key).exists() and self._job.spec.code.has_scripts

    def _is_set_by_study(self, variable: str) -> bool:
        return f"task.manager.config.env.{variable}" in self._job.spec.values


def _texts(value: Any) -> Iterator[str]:
    """The texts in a value, and for one such as `--config=a.yaml` also its last part."""
    if isinstance(value, str):
        yield from (value, value.rpartition("=")[2])
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def _changed_at(path: str) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_ctime_ns
    return 0
