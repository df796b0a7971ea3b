"""Ending another program with all that it has started, also when this process is killed.

Run as a program, this file ends the tree that its arguments name. So it imports nothing of dlk.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

MARK = "_DLK_TREE"
_REAPER = "reaper"


class Tree(NamedTuple):
    """A process group, whatever has `mark` in its environment, and the descendants of both."""

    group: int
    mark: str
    """The value of `MARK`. A daemon leaves its group and its parent, and keeps this."""

    def members(self) -> set[Any]:
        import psutil

        found = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process not in found and self._holds(process):
                    found |= {process, *process.children(recursive=True)}
        return {process for process in found if not _tidies_up(process)}

    def _holds(self, process: Any) -> bool:
        if process.status() == "zombie":
            return False
        return os.getpgid(process.pid) == self.group or process.environ().get(MARK) == self.mark

    def send(self, signum: int) -> bool:
        """Send a signal to each member, and say whether there was any."""
        import psutil

        for process in (members := self.members()):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signum)
        return bool(members)

    def kill(self) -> None:
        if self.send(signal.SIGSTOP):  # or one could start another between the listing and its end
            self.send(signal.SIGKILL)


def _tidies_up(process: Any) -> bool:
    """Reapers, and Python's and joblib's trackers, clean up after those that die, and then end."""
    import psutil

    with contextlib.suppress(psutil.Error):
        is_tracker = any(".resource_tracker import main" in word for word in process.cmdline())
        return is_tracker or process.environ().get(MARK) == _REAPER
    return False


@contextlib.contextmanager
def ending_started(mark: str) -> Iterator[None]:
    """If the block is cut short, end the programs that it has started with this mark."""
    if os.name != "posix":
        yield
        return
    with reaping(__file__, "-1", mark):
        try:
            yield
        except BaseException:
            Tree(-1, mark).kill()
            raise


@contextlib.contextmanager
def hiding_variables(*names: str) -> Iterator[None]:
    """Keep these from the programs that the block starts. Without `MARK`, they are spared."""
    hidden = {name: os.environ.pop(name) for name in names if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


@contextlib.contextmanager
def reaping(program: str, *arguments: str) -> Iterator[None]:
    """Run this Python file if this process dies inside the block, even by `kill -9`."""
    # A shell does the waiting, as it starts in a tenth of Python's time.
    waiter = ["/bin/sh", "-c", 'read -r _ || exec "$@"', "dlk-reaper"]
    if sys.platform == "win32":
        waits = "import subprocess, sys; sys.stdin.read(); subprocess.run(sys.argv[1:])"
        waiter = [sys.executable, "-c", waits]
    with subprocess.Popen(
        [*waiter, sys.executable, "-P", program, *arguments],
        env=os.environ.copy() | {MARK: _REAPER},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as reaper:
        try:
            yield
        finally:
            reaper.kill()


if __name__ == "__main__":
    Tree(int(sys.argv[1]), sys.argv[2]).kill()
