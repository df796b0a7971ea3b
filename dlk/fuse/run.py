"""One run of a fused group: a thread that trains it, and stops wherever it has steps to offer."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from dlk.fuse.randomness import keeping_rng_state
from dlk.fuse.recorded import Stretch
from dlk.managers.lightning.internals.requests import StepRequest, StepTaker, TrainingRequest
from dlk.process.signals import Interrupted
from dlk.runs import output
from dlk.runs.context import RunContext
from dlk.runs.spec import Job
from dlk.usercode.site import _dlk_observer as observer


class PrunerRequest:
    """A run has reported a score, and waits until the others have before it is judged."""


class StepsTaken(NamedTuple):
    """The answer to a request whose steps the group has taken. A refusal is the reason, as text."""

    stretches: list[Stretch]
    row: int
    steps: int


class FusedRun(StepTaker):
    """A run's place in a group. `attach` and `offer` are called in the run's thread."""

    context: RunContext

    def __init__(self, job: Job, live: Callable[[FusedRun], None], size: int) -> None:
        self.job, self.size = job, size
        self.differences: tuple[Any, ...] = ()
        """The values that have set the run apart from others so far."""
        self.refused: set[str] = set()
        """The step hooks that the run calls by itself."""
        self.thread = RunThread(lambda: live(self))

    @property
    def request(self) -> Any:
        """What the run waits for; None once it has ended."""
        return self.thread.request

    def attach(self, context: RunContext) -> None:
        """Make the run's loop offer its steps to the group."""
        self.context = context
        context.hooks.append(self)
        if prune := context.should_prune:
            context.should_prune = lambda context: self._ask(PrunerRequest()) or prune(context)

    def offer(self, request: StepRequest) -> bool:
        if request.hook in self.refused or "training_step" in self.refused:
            return False
        # Whatever follows a training step seeds the generators anew.
        is_training = isinstance(request, TrainingRequest)
        with contextlib.nullcontext() if is_training else keeping_rng_state():
            answer = self._ask(request)
        if isinstance(answer, str):
            self._refuse(request, answer)
            return False
        if isinstance(request, TrainingRequest):
            self._note_fused()
            request.advance_to(answer.steps)
        for stretch in answer.stretches:
            stretch.play(request, answer.row)
        request.close()
        return True

    def take_plain_steps(self, request: Any) -> Any:
        """Have the group advance a `PlainRun`. If it cannot, the run leaves, to go on unfused."""
        answer = self.thread.ask(request)  # such a run prints nothing
        if isinstance(answer, str):
            self.context.record.left_group = answer
            raise Interrupted
        self._note_fused()
        return answer

    def leave(self, reason: str = "") -> None:
        """End the run without saving. With a reason, the sweep starts it again, unfused."""
        if self.request is not None and reason:
            self.context.record.left_group = reason
            self.context.log(f"--fuse: this run leaves its group, because {reason}")
        while self.request is not None:
            self.thread.resume(Interrupted())

    def _note_fused(self) -> None:
        context = self.context
        if context.savers != self.size or not context.record.fused:
            context.pace_among(self.size)
            context.log(f"fused, in a group of {self.size}")
            context.update_record(fused=True)

    def _ask(self, request: Any) -> Any:
        try:
            return self.thread.ask(request)
        finally:
            output.redirect_to(self.context.folder)

    def _refuse(self, request: StepRequest, reason: str) -> None:
        self.refused.add(request.hook)
        if isinstance(request, TrainingRequest):
            self.context.pace_among(1)
            self.context.notice(f"--fuse: some runs train unfused, because {reason}.")
        else:
            self.context.log(f"--fuse: {request.hook} is called for this run alone, as {reason}")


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
        self._thread = threading.Thread(
            None, self._live, output.SHARED_PROCESS, (function,), daemon=True
        )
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
        observer.claim_thread()
        try:
            self._await_turn()
            function()
        except BaseException as error:
            self._error = error  # type: ignore[assignment]
        finally:
            self.request = None
            self._paused.release()
