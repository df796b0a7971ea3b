"""SIGTERM and Ctrl-C set a flag, which a run obeys at the next point where it can save."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator

_received = 0


class Interrupted(BaseException):
    """Ends a run or a sweep after a signal. Not an Exception, so that users' code lets it by."""


def received() -> int:
    """The first signal that asked this process to stop, or 0."""
    return _received


def request(signum: int = signal.SIGTERM) -> None:
    global _received
    _received = _received or signum


@contextlib.contextmanager
def catching(*, repeat_raises: bool) -> Iterator[None]:
    """Turn both signals into the flag, which is cleared on the way out."""
    global _received
    first = 0.0

    def handle(signum: int, frame: object) -> None:
        nonlocal first
        first = first or time.monotonic()
        # Tools such as `timeout` send one SIGTERM to a process, and one more to its group.
        again = _received and (signum == signal.SIGINT or time.monotonic() - first > 1)
        request(signum)
        if again and repeat_raises:
            raise Interrupted

    in_main = threading.current_thread() is threading.main_thread()
    caught = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    previous = {signum: signal.signal(signum, handle) for signum in caught}
    try:
        yield
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler or signal.SIG_DFL)
        _received = 0


@contextlib.contextmanager
def interrupting(is_wanted: Callable[[], bool], grace: float) -> Iterator[None]:
    """For code that never asks: raise `Interrupted` in it, `grace` seconds after that is wanted."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    has_left, caller = threading.Event(), threading.get_ident()
    signum = getattr(signal, "SIGUSR1", signal.SIGABRT)  # Windows has none for users

    def handle(signum: int, frame: object) -> None:
        if not has_left.is_set():
            raise Interrupted

    def watch() -> None:
        while not has_left.wait(0.1):
            if is_wanted() and not has_left.wait(grace):
                if hasattr(signal, "pthread_kill"):
                    signal.pthread_kill(caller, signum)  # which also ends a sleep or a wait
                else:
                    _thread.interrupt_main(signum)
                return

    previous, watcher = signal.signal(signum, handle), threading.Thread(target=watch)
    try:
        watcher.start()
        yield
    finally:
        has_left.set()
        watcher.join()
        signal.signal(signum, previous or signal.SIG_DFL)


@contextlib.contextmanager
def sheltering_children() -> Iterator[None]:
    """Keep loader workers alive through a signal to the process group, until the run has saved."""

    def shelter(_: object) -> None:
        os.setpgid(0, 0)
        exit_with_parent()

    scope = threading.Event()  # any object will do: the hook lasts as long as it exists
    multiprocessing.util.register_after_fork(scope, shelter)
    try:
        yield
    finally:
        del scope


def exit_with_parent() -> None:
    """In a child of `multiprocessing`: end at once when the parent dies, even by `kill -9`."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def die_with_parent() -> None:
    """As `exit_with_parent`, and on Linux even while native code holds the interpreter's lock.

    There this process's own forks end with it too, such as the workers of a pool.
    """
    exit_with_parent()
    if sys.platform != "linux":
        return
    prctl, set_death_signal = ctypes.CDLL(None).prctl, 1
    forker = threading.local()

    def before_fork() -> None:
        # Linux sends the signal when the thread that forked ends, which others may do early.
        forker.is_main = threading.current_thread() is threading.main_thread()

    def in_fork() -> None:
        if forker.is_main:
            prctl(set_death_signal, signal.SIGKILL)

    prctl(set_death_signal, signal.SIGKILL)
    os.register_at_fork(before=before_fork, after_in_child=in_fork)
