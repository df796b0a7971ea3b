"""A task in a process of its own: what it prints is its log, and its crash is its own."""

from __future__ import annotations

import contextlib
import importlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from types import ModuleType
from typing import cast

from dlk.process import devices, signals
from dlk.process.isolation import how_it_ended
from dlk.runs import output
from dlk.sweep.launchers.base import Ended, Task, Work
from dlk.sweep.launchers.bundle import Bundle, pack

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}


class Children:
    """The tasks that run on one machine: the command's own, a Ray node or a Slurm job's."""

    def __init__(self, work: Work) -> None:
        importlib.import_module("filelock")  # or each fork would import it anew
        self._work = work
        self._bundle = work if isinstance(work, Bundle) else None
        self.gpus: dict[Child, Sequence[str]] = {}
        """Each running child, with the GPUs that it was given."""

    def start(self, task: Task, gpus: Sequence[str] | None = None) -> None:
        """Without `gpus`, the task sees all that this process does."""
        environment = {"OMP_NUM_THREADS": str(task[0].spec.threads)}
        if gpus is not None:
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        work = self._work
        if not (fork := _can_fork(task)):
            work = self._bundle = self._bundle or Bundle(work)
        self.gpus[Child(work, task, environment, fork=fork)] = gpus or ()

    def collect(self, timeout: float) -> list[Ended]:
        multiprocessing.connection.wait([child.process.sentinel for child in self.gpus], timeout)
        ended = [child for child in self.gpus if not child.process.is_alive()]
        for child in ended:
            del self.gpus[child]
        return [Ended(child.task, child.finish()) for child in ended]

    def stop(self, signum: int) -> None:
        for child in self.gpus:
            child.stop(signum)

    def kill(self) -> None:
        for child in self.gpus:
            child.process.kill()
        while self.gpus:
            self.gpus.popitem()[0].finish()


def _can_fork(task: Task) -> bool:
    return devices.can_fork(task[0].spec.threads)


class Child:
    """Forked from this warm process, or else spawned, for which `work` must be a `Bundle`."""

    def __init__(
        self, work: Work, task: Task, environment: Mapping[str, str], *, fork: bool
    ) -> None:
        self.task = task
        context = multiprocessing.get_context("fork" if fork else "spawn")
        self._answer, sender = context.Pipe(duplex=False)
        orders, self._orders = context.Pipe(duplex=False)
        arguments = (work, task if fork else pack(task), environment, sender, orders)
        self.process = context.Process(target=_main, args=arguments)  # type: ignore[attr-defined]
        script = sys.modules["__main__"]
        try:
            if not fork:  # or the child would run the user's script again, guarded or not
                sys.modules["__main__"] = ModuleType("__main__")
            self.process.start()
        finally:
            sys.modules["__main__"] = script
        sender.close()
        orders.close()

    def stop(self, signum: int) -> None:
        """Have it save and end as on this signal. On Windows, a real one would kill it."""
        with contextlib.suppress(OSError), self._orders:  # it has ended, or has been told
            self._orders.send(signum)

    def finish(self) -> str:
        """Call once the process has ended, or has been killed: why, if it could not say."""
        self.process.join()
        code = self.process.exitcode
        self.process.close()
        self._orders.close()
        with self._answer:
            try:
                if self._answer.poll():
                    return str(self._answer.recv())
            except (EOFError, OSError):
                pass
        return how_it_ended(code)


def _main(
    work: Work,
    task: Task | bytes,
    environment: Mapping[str, str],
    answer: Connection,
    orders: Connection,
) -> None:
    signals.exit_with_parent()
    os.environ.update(environment)
    # A terminal's Ctrl-C arrives here too; only the parent forces at the second.
    with signals.catching(repeat_raises=False):
        threading.Thread(target=_obey, args=(orders,), daemon=True).start()
        if isinstance(task, bytes):
            assert isinstance(work, Bundle)
            task = tuple(work.load(task))
        _take_over_logging()
        answer.send(work(task)[:2000])
        for signum in _STOP_SIGNALS:
            signal.signal(signum, signal.SIG_IGN)
        sys.stdout.flush()
        sys.stderr.flush()
        for leftover in multiprocessing.active_children():  # loader workers of a failed run
            with contextlib.suppress(OSError):  # joblib's have no `kill` of their own
                os.kill(cast(int, leftover.pid), getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(0)  # without waiting for threads that users' code left running


def _obey(orders: Connection) -> None:
    with contextlib.suppress(EOFError, OSError):
        signals.request(orders.recv())


def _take_over_logging() -> None:
    if loguru := sys.modules.get("loguru"):
        loguru.logger.remove()
    logging.root.handlers.clear()
    logging.root.setLevel(logging.INFO)
    output.own_the_process()
