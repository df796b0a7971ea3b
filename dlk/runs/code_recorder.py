"""Keeps the code of one attempt at a run, in its folder and in its record."""

from __future__ import annotations

import contextlib
import os
import shutil
import sys
from collections.abc import Callable

from dlk.runs.context import Tracker
from dlk.runs.record import Record
from dlk.runs.spec import Job
from dlk.usercode import snapshot as snapshots


class CodeRecorder(Tracker):
    def __init__(self, job: Job, record: Record, earlier: Record | None) -> None:
        """Fills in the record. `earlier` is that of the progress that it goes on from."""
        self._job, self._record, self._earlier = job, record, earlier
        self._sources, self._import_path = job.spec.code.sources(), set(sys.path)
        if earlier:  # also what it imported then, and may not import again
            self._sources = job.spec.code.like(job.folder.code(earlier))
            record.import_dirs = earlier.import_dirs
        record.code = {key: source.digest for key, source in self._sources.items()}
        record.defined_in, record.coded = dict(job.spec.code.defined_in), snapshots.active().taken

    def begin(self, write: Callable[[], None]) -> None:
        """Store the code, and follow what the run imports. `write` saves the record."""
        self._write, self._process, folder = write, os.getpid(), self._job.folder
        if not self._earlier or self._earlier.accepted_code is not None:
            for home in (folder.sources_dir, folder.path / "accepted"):
                shutil.rmtree(home, ignore_errors=True)
        self._unshared = folder.keep_code(self._sources.values())
        snapshots.active().listeners.append(self._keep_new_imports)

    def end(self) -> None:
        with contextlib.suppress(ValueError):
            snapshots.active().listeners.remove(self._keep_new_imports)
        folder, record = self._job.folder, self._record
        with contextlib.suppress(OSError):  # a run that began at the same time may have them now
            home = folder.sources_dir
            folder.keep_code([s for s in self._unshared if (home / s.key).stat().st_nlink == 1])
        record.code = {key: copy.digest for key, copy in folder.code(record).copies().items()}

    def _keep_new_imports(self) -> None:
        """Store what was just imported. In a loader's worker, only the files tell `end` of it."""
        new = [s for key, s in self._job.spec.code.sources().items() if key not in self._sources]
        self._sources |= {source.key: source for source in new}
        homes = {source.file.removesuffix(os.sep + os.path.normpath(source.key)) for source in new}
        added = map(os.path.relpath, homes - set(map(os.path.abspath, self._import_path)))
        known = self._record.import_dirs
        self._record.import_dirs = sorted({*known, *added})
        with contextlib.suppress(OSError):
            # Or after a kill, the module would seem to have been deleted.
            if self._record.import_dirs != known and os.getpid() == self._process:
                self._write()
            self._job.folder.keep_code(new)
