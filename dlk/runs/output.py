"""Where a run's prints go: to its log in a worker, and to the terminal in the caller's process."""

from __future__ import annotations

import contextlib
import faulthandler
import io
import logging
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any, TextIO

from dlk.credentials import redact
from dlk.runs.folder import RunFolder

SHARED_PROCESS = "dlk-run"
"""The name of each run's thread, where several take turns in one process."""

_terminal: TextIO | None = None


class _Redacting(io.TextIOWrapper):
    def write(self, text: str) -> int:
        super().write(redact(text))
        return len(text)


def own_the_process() -> None:
    """Declare that this process exists for one task, so its output may be redirected for good."""
    global _terminal
    _terminal = open(os.dup(2), "w", buffering=1, errors="replace")  # noqa: SIM115


def redirect_to(folder: RunFolder) -> None:
    if _terminal is None:
        return
    file = open(folder.log_file, "ab")  # noqa: SIM115
    log = _Redacting(file, encoding="utf-8", errors="replace", line_buffering=True)
    for descriptor in (1, 2):
        os.dup2(log.fileno(), descriptor)
    sys.stdout = sys.stderr = log
    faulthandler.enable(log)  # a crash in native code leaves its traceback too


def terminal() -> TextIO:
    """The command's own stderr, for output that must stream past the log."""
    return _terminal or sys.stderr


@contextlib.contextmanager
def capturing_logs(folder: RunFolder) -> Iterator[None]:
    """Send what users' code logs, with loguru or with `logging`, to this run's log."""
    handler = logging.FileHandler(folder.log_file, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    if threading.current_thread().name == SHARED_PROCESS:  # each run has its thread and its log
        thread = threading.get_ident()
        handler.addFilter(lambda _: threading.get_ident() == thread)
    with contextlib.closing(handler), contextlib.ExitStack() as stack:
        # A sink costs milliseconds. A worker that imports loguru later has its log as stderr.
        if _terminal is None or "loguru" in sys.modules:
            from loguru import logger

            sink = logger.add(handler, format="{message}", diagnose=False)
            stack.callback(_remove_sink, logger, sink)
        logging.root.addHandler(handler)
        stack.callback(logging.root.removeHandler, handler)
        yield


def _remove_sink(logger: Any, sink: int) -> None:
    with contextlib.suppress(ValueError):  # their code may have removed every sink
        logger.remove(sink)
