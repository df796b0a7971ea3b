"""A function that runs only while its caller waits, and can stop half way to ask for something."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from dlk.runs.output import SHARED_PROCESS


class RunThread:
    """A coroutine for code that is no generator, such as `Trainer.fit`. It has its own thread."""

    def __init__(self, function: Callable[[], None]) -> None:
        self.request: Any = None
        """What it waits for; None once it has ended."""
        self._answer: Any = None
        self._go, self._paused = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._paused.acquire()
        self._is_running, self._error = False, None
        self._thread = threading.Thread(None, self._live, SHARED_PROCESS, (function,), daemon=True)
        self._thread.start()

    def resume(self, answer: Any = None) -> None:
        """Let it run until it asks again, or ends. An exception is raised in it."""
        self.wait()
        if self._thread.is_alive():
            self._answer, self._is_running = answer, True
            self._go.release()
            self.wait()

    def wait(self) -> None:
        """For the end of a turn, which a signal may have kept `resume` from awaiting."""
        if self._is_running:
            self._paused.acquire()
            self._is_running = False
            if self.request is None:
                self._thread.join()
                if self._error:
                    raise self._error

    def ask(self, request: Any) -> Any:
        """From inside the function."""
        self.request = request
        self._paused.release()
        return self._await_turn()

    def _await_turn(self) -> Any:
        self._go.acquire()
        answer, self._answer = self._answer, None
        if isinstance(answer, BaseException):
            raise answer
        return answer

    def _live(self, function: Callable[[], None]) -> None:
        try:
            self._await_turn()
            function()
        except BaseException as error:
            self._error = error  # type: ignore[assignment]
        finally:
            self.request = None
            self._paused.release()
