"""Calling a function in a fork, so that what it does to torch and CUDA ends with it."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import pickle
import signal
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from dlk.errors import describe
from dlk.process import devices, signals

T = TypeVar("T")


def isolated(function: Callable[[], T]) -> T:
    """Call `function`, whose result must be plain data, in a fork; or here, if none can be made."""
    if not devices.can_fork(threads=1):
        return function()
    context = multiprocessing.get_context("fork")
    answer, sender = context.Pipe(duplex=False)
    process = context.Process(target=_answer, args=(function, sender))
    process.start()
    sender.close()
    try:
        result: T
        result, error = answer.recv()
    except EOFError:
        process.join()
        raise RuntimeError(how_it_ended(process.exitcode or 0)) from None
    finally:
        answer.close()
        process.kill()
        process.join()
    if error:
        raise error
    return result


def how_it_ended(code: int) -> str:
    """Why a process ended, in words, from its exit code."""
    if code >= 0:
        return f"its process exited with status {code}"
    name = signal.Signals(-code).name
    hint = ", as the system does when memory runs out" if name == "SIGKILL" else ""
    return f"its process was killed by {name}{hint}"


def _answer(function: Callable[[], Any], sender: Connection) -> None:
    signals.die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent hears it too, and ends this
    outcome: tuple[Any, Any]
    try:
        outcome = function(), None
    except (Exception, SystemExit) as error:
        outcome = None, _portable(error)
    sys.stdout.flush()
    sys.stderr.flush()
    sender.send(outcome)
    os._exit(0)


def _portable(error: BaseException) -> BaseException:
    """A class of the user's may not survive pickling, or may come out with another text."""
    with contextlib.suppress(Exception):
        if str(pickle.loads(pickle.dumps(error))) == str(error):
            return error
    return ValueError(describe(error))
