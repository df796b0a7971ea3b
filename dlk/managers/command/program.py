"""Another program while it runs: its lines as they come, and the end of all that it started."""

from __future__ import annotations

import contextlib
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import IO

from dlk.credentials import redact
from dlk.managers.base import GRACE_SECONDS, TrainerFailed
from dlk.managers.lines import LineSplitter
from dlk.process import trees

_POLL_SECONDS = 0.1
_LINGER_SECONDS = 1
"""How long what a program leaves behind, such as a `tee`, has to close the output."""


class Program:
    """A started process, whose output is read without blocking."""

    def __init__(self, process: subprocess.Popen[bytes], tree: trees.Tree, log: IO[str]) -> None:
        self.process, self._tree, self._log = process, tree, log
        self._exited_at: float | None = None
        # Apart, or a progress bar on stderr would cut into the lines on stdout.
        self._streams = selectors.DefaultSelector()
        for pipe in filter(None, (process.stdout, process.stderr)):
            self._streams.register(pipe, selectors.EVENT_READ, LineSplitter())

    @property
    def has_ended(self) -> bool:
        if self.process.poll() is None:
            return False
        self._exited_at = self._exited_at or time.monotonic()
        return not self._streams.get_map() or time.monotonic() - self._exited_at > _LINGER_SECONDS

    def read(self) -> list[str]:
        """Wait a moment for whole lines, which also go to the log."""
        if not self._streams.get_map():
            deadline = time.monotonic() + _POLL_SECONDS
            while self.process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.001)
            return []
        lines = []
        for stream, _ in self._streams.select(_POLL_SECONDS):
            if not (chunk := os.read(stream.fd, 2**16)):
                self._streams.unregister(stream.fileobj)
            lines += stream.data.split(chunk)
        self._log.write(redact("".join(line.rstrip("\r") + "\n" for line in lines)))
        self._log.flush()
        return lines

    def stop(self) -> list[str]:
        """Ask the program to save and end, and return its last lines."""
        lines = []
        self._tree.send(signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while time.monotonic() < deadline and not (self._is_silent() and not self._tree.members()):
            lines += self.read()
        return lines

    def close(self) -> None:
        if not self._is_silent() or self._has_left_others():
            self._tree.kill()
        self._streams.close()

    def _is_silent(self) -> bool:
        return self.process.poll() is not None and not self._streams.get_map()

    def _has_left_others(self) -> bool:
        try:
            os.killpg(self.process.pid, 0)
        except OSError:
            return False
        return True


@contextlib.contextmanager
def running(
    words: Sequence[str], environment: Mapping[str, str], log: IO[str], cwd: str | None
) -> Iterator[Program]:
    mark = os.urandom(16).hex()
    try:
        if cwd:
            os.makedirs(cwd, exist_ok=True)
        # In a session of its own: the terminal's Ctrl-C must not reach it before dlk knows.
        process = subprocess.Popen(
            words,
            cwd=cwd,
            env={**environment, trees.MARK: mark},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        raise TrainerFailed(f"{words[0]} could not be started: {error}") from None
    program = Program(process, trees.Tree(process.pid, mark), log)
    with process, trees.reaping(trees.__file__, str(process.pid), mark):
        try:
            yield program
        finally:
            program.close()
