"""The command's snapshot of the user's code, served to another program and held against it."""

from __future__ import annotations

import functools
import itertools
import marshal
import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from dlk.runs.context import RunContext
from dlk.usercode import snapshot as snapshots
from dlk.usercode.compare import agree
from dlk.usercode.modules import SourceFile, script_file, script_key

_MOST_BYTES = 5_000_000
"""Of files that no import statement names. One beyond these is recorded as it is imported."""


def all_that_was_read() -> bytes:
    """Call it before forking, and no run has to pack a whole project."""
    snapshot = snapshots.active()
    return _pack_once(snapshot, len(snapshot.texts()))


@functools.lru_cache(maxsize=1)
def _pack_once(snapshot: snapshots.Snapshot, count: int) -> bytes:
    texts = snapshot.texts()
    totals = zip(texts, itertools.accumulate(map(len, texts.values())), strict=True)
    return _packed({file: texts[file] for file, total in totals if total < _MOST_BYTES})


def _packed(texts: Mapping[str, bytes]) -> bytes:
    index = marshal.dumps([(os.fsencode(file), len(text)) for file, text in texts.items()], 2)
    return b"".join([len(index).to_bytes(8, "big"), index, *texts.values()])


class ServedCode:
    """The other side is `site/sitecustomize.py`, which explains the files."""

    def __init__(self, context: RunContext) -> None:
        self.context, self._snapshot = context, snapshots.active()
        found = (self._snapshot.script(script_file(key)) for key in context.record.code)
        self.sources = {source.file: source for source in found if source}
        self._folder = context.folder.path / ".code"
        self._served: set[str] = set()
        self._edited: set[str] = set()

    def __enter__(self) -> ServedCode:
        self._folder.mkdir(mode=0o700, exist_ok=True)  # some of the code may be private
        own = _packed({file: source.text for file, source in self.sources.items()})
        (self._folder / "others").write_bytes(all_that_was_read())
        (self._folder / "own").write_bytes(own)
        self._used = open(self._folder / "used", "w+b")
        self._note_edits()
        return self

    def __exit__(self, *error: object) -> None:
        self.keep_used()
        self._used.close()
        shutil.rmtree(self._folder, ignore_errors=True)
        self._note_edits()
        # A shell reads its own script, and so does a Python that ignores PYTHONPATH.
        if unserved := sorted(map(os.path.relpath, self._edited - self._served)):
            self.context.note_changed(
                unserved,
                f"{', '.join(unserved)} changed during the sweep, and dlk cannot run that from its "
                "snapshot. The runs since are marked as stale; --restart-stale trains them anew.",
            )

    @property
    def variables(self) -> dict[str, str]:
        folders = [str(Path(snapshots.__file__).with_name("site")), os.environ.get("PYTHONPATH")]
        return {
            "_DLK_CODE": str(self._folder),
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        }

    def keep_used(self) -> None:
        """Put in the run's folder what the program has imported since the last call."""
        while True:
            position = self._used.tell()
            try:
                name, text = marshal.load(self._used)
            except (EOFError, ValueError, TypeError):  # the next is not whole yet
                self._used.seek(position)
                return
            self._served.add(file := os.fsdecode(name))
            if file not in self.sources and text is not None:
                self.sources[file] = SourceFile(script_key(file), file, text)
                self.context.folder.keep_code([self.sources[file]])

    def _note_edits(self) -> None:
        for file, source in self.sources.items():
            if file not in self._served and os.path.isfile(file):
                today = SourceFile(source.key, file, Path(file).read_bytes())
                if not agree(source, today):
                    self._edited.add(file)
