"""A task in a process of its own: what it prints is its log, and its crash is its own."""

from __future__ import annotations

import logging
import multiprocessing
import os
import signal
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection

from dlk import stopping
from dlk.runs import output
from dlk.sweep.launchers.base import Task, Work

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class Child:
    """Forked from this warm process where that is safe, and spawned where it is not."""

    def __init__(
        self, work: Work, task: Task, environment: Mapping[str, str], *, fork: bool
    ) -> None:
        self.task = task
        context = multiprocessing.get_context("fork" if fork else "spawn")
        self._answer, sender = context.Pipe(duplex=False)
        if fork:
            payload: tuple[Work, Task] | bytes = (work, task)
        else:
            import cloudpickle

            payload = cloudpickle.dumps((work, task))
        self.process = context.Process(target=_main, args=(payload, environment, sender))  # type: ignore[attr-defined]
        self.process.start()
        sender.close()

    def signal(self, signum: int) -> None:
        if self.process.is_alive():
            os.kill(self.process.pid, signum)

    def finish(self) -> str:
        """Call once the process has ended, or has been killed: why, if it could not say."""
        self.process.join()
        code = self.process.exitcode
        self.process.close()
        with self._answer:
            try:
                if self._answer.poll():
                    return str(self._answer.recv())
            except (EOFError, OSError):
                pass
        if code >= 0:
            return f"its process exited with status {code}"
        hint = ", as the system does when memory runs out" if -code == signal.SIGKILL else ""
        return f"its process was killed by {signal.Signals(-code).name}{hint}"


def _main(
    payload: tuple[Work, Task] | bytes, environment: Mapping[str, str], answer: Connection
) -> None:
    stopping.exit_with_parent()
    os.environ.update(environment)
    # A terminal's Ctrl-C arrives here twice, as the parent passes it on; only the parent forces.
    with stopping.catching(second_ctrl_c_raises=False):
        if isinstance(payload, bytes):
            import cloudpickle

            payload = cloudpickle.loads(payload)
        work, task = payload  # type: ignore[misc]
        _take_over_logging()
        answer.send(work(task)[:2000])
        for signum in _STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        sys.stdout.flush()
        sys.stderr.flush()
        for leftover in multiprocessing.active_children():  # loader workers of a failed run
            leftover.kill()
        os._exit(0)  # without waiting for threads that users' code left running


def _take_over_logging() -> None:
    from loguru import logger

    logger.remove()
    logging.root.handlers.clear()
    logging.root.setLevel(logging.INFO)
    output.own_the_process()
