"""A task in a process of its own: what it prints is its log, and its crash is its own."""

from __future__ import annotations

import contextlib
import importlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import threading
from collections.abc import Mapping, Sequence
from multiprocessing.connection import Connection
from queue import SimpleQueue
from types import ModuleType
from typing import Any, cast

from dlk.process import devices, signals, startup
from dlk.process.isolation import how_it_ended
from dlk.runs import output
from dlk.sweep.launchers.base import Ended, Task, Work
from dlk.sweep.launchers.bundle import Bundle, pack

FORKABLE = {"OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
"""With these set before torch is imported, a fork can still use several threads, and CUDA."""


class Children:
    """The tasks that run on one machine: the command's own, a Ray node or a Slurm job's."""

    def __init__(
        self, work: Work, environment: Mapping[str, str] | None = None, *, reuses: bool = False
    ) -> None:
        """With `reuses`, a child whose task only started a program takes the next such task."""
        importlib.import_module("filelock")  # or each fork would import it anew
        self._work, self._environment, self._reuses = work, environment or {}, reuses
        self.has_lost_any = False
        """Whether a task's process was killed, and so may have left programs running."""
        self._bundle = work if isinstance(work, Bundle) else None
        self.gpus: dict[Child, Sequence[str]] = {}
        """Each running child, with the GPUs that it was given."""
        self._idle: list[Child] = []

    def start(self, task: Task, gpus: Sequence[str] | None = None) -> None:
        """Start a task on these GPUs. Without `gpus`, it sees all that this process sees."""
        environment = {**self._environment, "OMP_NUM_THREADS": str(task[0].spec.threads)}
        if gpus is not None:
            environment[devices.visibility_variable()] = ",".join(gpus)
        stays = self._reuses and all(job.spec.leaves_no_trace for job in task)
        for child in self._idle if stays else ():
            if child.environment == environment and child.take(task):
                self._idle.remove(child)
                break
        else:
            work = self._work
            if not (fork := devices.can_fork(task[0].spec.threads)):
                work = self._bundle = self._bundle or Bundle(work)
            child = Child(work, task, environment, fork=fork, stays=stays)
        self.gpus[child] = gpus or ()

    def collect(self, timeout: float) -> list[Ended]:
        multiprocessing.connection.wait([child.end_handle for child in self.gpus], timeout)
        ended = []
        for child in list(self.gpus):
            if child.has_gone_idle():
                self._idle.append(child)
                ended.append(Ended(child.task))
            elif not child.process.is_alive():
                self.has_lost_any |= child.process.exitcode != 0
                ended.append(Ended(child.task, child.finish()))
            elif any(job.folder.is_forced_to_stop for job in child.task):
                self.has_lost_any = True
                child.process.kill()
                child.finish()
                ended.append(Ended(child.task))
            else:
                continue
            del self.gpus[child]
        return ended

    def stop(self, signum: int) -> None:
        for child in self.gpus:
            child.stop(signum)

    def kill(self) -> None:
        self.has_lost_any |= bool(self.gpus)
        children, self.gpus, self._idle = [*self.gpus, *self._idle], {}, []
        for child in children:
            child.process.kill()
        for child in children:
            child.finish()


class NodeChildren(Children):
    """The tasks on a cluster's machine, which loads code and data once, and forks the runs."""

    def __init__(self, bundle: Bundle) -> None:
        os.environ.update(FORKABLE)
        super().__init__(bundle)

    def start(self, task: Task, gpus: Sequence[str] | None = None) -> None:
        with contextlib.suppress(Exception):  # the child meets it again, and fails with it
            self._work.warm(task)
        startup.freeze_heap()  # or each child's first collection would copy the whole heap
        super().start(task, gpus)


class Child:
    """One task's process: a fork of this one, or a new Python, whose `work` must be a `Bundle`."""

    def __init__(
        self, work: Work, task: Task, environment: Mapping[str, str], *, fork: bool, stays: bool
    ) -> None:
        self.task, self.environment, self._stays = task, environment, stays
        context = multiprocessing.get_context("fork" if fork else "spawn")
        self._answer, sender = context.Pipe(duplex=False)
        orders, self._orders = context.Pipe()
        arguments = (work, task if fork else pack(task), environment, sender, orders, stays)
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

    @property
    def end_handle(self) -> Any:
        """The handle that becomes ready when the child's task ends."""
        return self._orders if self._stays else self.process.sentinel

    def has_gone_idle(self) -> bool:
        try:
            return self._stays and self._orders.poll() and self._orders.recv() is None
        except (EOFError, OSError):  # it is ending
            self._stays = False
            return False

    def take(self, task: Task) -> bool:
        """Give an idle child its next task. False if it has been lost."""
        try:
            self._orders.send(pack(task))
        except OSError:
            return False
        self.task = task
        return True

    def stop(self, signum: int) -> None:
        """Have the task save and end as on this signal. On Windows, a real one would kill it."""
        with contextlib.suppress(OSError):  # it has ended
            self._orders.send(signum)

    def finish(self) -> str:
        """Reap the process once it has ended, and return the cause of `Ended`."""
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
    stays: bool,
) -> None:
    signals.die_with_parent()
    if sys.platform == "linux":  # a spawned run's loader workers are forks, as a forked run's are
        multiprocessing.set_start_method("fork", force=True)
    os.environ.update(environment)
    # A terminal's Ctrl-C arrives here too; only the parent forces at the second.
    with signals.catching(repeat_raises=False):
        tasks: SimpleQueue[bytes] = SimpleQueue()
        threading.Thread(target=_obey, args=(orders, tasks), daemon=True).start()
        if isinstance(task, bytes):
            assert isinstance(work, Bundle)
            task = tuple(work.load(task))
        _take_over_logging()
        while not (cause := work(task)) and stays and not signals.received():
            orders.send(None)
            task = cast(Task, pickle.loads(tasks.get()))
        answer.send(cause[:2000])
        for signum in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signum, signal.SIG_IGN)
        sys.stdout.flush()
        sys.stderr.flush()
        for leftover in multiprocessing.active_children():  # loader workers of a failed run
            with contextlib.suppress(OSError):  # joblib's have no `kill` of their own
                os.kill(cast(int, leftover.pid), getattr(signal, "SIGKILL", signal.SIGTERM))
        os._exit(0)  # without waiting for threads that users' code left running


def _obey(orders: Connection, tasks: SimpleQueue[bytes]) -> None:
    with contextlib.suppress(EOFError, OSError):
        while isinstance(order := orders.recv(), bytes):
            tasks.put(order)
        signals.request(order)


def _take_over_logging() -> None:
    if loguru := sys.modules.get("loguru"):
        loguru.logger.remove()
    logging.root.handlers.clear()
    logging.root.setLevel(logging.INFO)
    output.own_the_process()
