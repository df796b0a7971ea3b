"""Runs that take turns in one process, and share the requests that they offer at the same point."""

from __future__ import annotations

import contextlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dlk.fuse.own.globals_watch import GlobalsWatch, holdings
from dlk.fuse.own.proxy import Differ, ModuleLayout, proxying
from dlk.fuse.own.recorded import RecordedCalls
from dlk.fuse.own.run_thread import RunThread
from dlk.fuse.own.vmap_batch import VmapBatch, evaluate, kind_of
from dlk.fuse.randomness import generator_of
from dlk.fuse.rules import Unfusable
from dlk.fuse.stack import flushing_denormals
from dlk.fuse.trial_step import brief
from dlk.managers.lightning.flags import quiet, restoring_flags
from dlk.managers.lightning.internals.requests import (
    EvaluationRequest,
    StepRequest,
    StepTaker,
    TrainingRequest,
)
from dlk.process import signals
from dlk.runs import output
from dlk.runs.context import RunContext
from dlk.runs.spec import Job

_VERDICT = "a verdict"


class FusedRun(StepTaker):
    """A run's place in a group. Apart from `thread`, all of this is called in the run's thread."""

    context: RunContext

    def __init__(self, job: Job, live: Callable[[FusedRun], None], size: int) -> None:
        self.job, self.size = job, size
        self.differences: tuple[Any, ...] = ()
        """What has set it apart from others so far."""
        self.refused: dict[str, str] = {}
        """The hooks that it calls by itself, with the reasons."""
        self.thread = RunThread(lambda: live(self))

    def attach(self, context: RunContext) -> None:
        """Make the run's loop offer its steps to the group."""
        self.context = context
        context.hooks.append(self)
        if should_prune := context.should_prune:  # all report before any is judged
            context.should_prune = lambda context: self._ask(_VERDICT) or should_prune(context)

    def offer(self, request: StepRequest) -> bool:
        """Whether the group has taken it, or some of it if it is for training."""
        if request.hook in self.refused or "training_step" in self.refused:
            return False
        # Whatever follows a training step seeds the generators anew.
        is_training = isinstance(request, TrainingRequest)
        with contextlib.nullcontext() if is_training else _keeping_rng_state(request.device):
            answer = self._ask(request)
        if isinstance(answer, str):
            self._refuse(request, answer)
            return False
        calls, row, count = answer
        if isinstance(request, TrainingRequest):
            self._note_fused()
            request.advance_to(count)
        calls.play(request, row)
        request.close()  # type: ignore[attr-defined]
        return True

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
        self.refused[request.hook] = reason
        if isinstance(request, TrainingRequest):
            self.context.savers = 1
            self.context.notice(f"--fuse: some runs train unfused, because {reason}.")
        else:
            self.context.log(f"--fuse: {request.hook} is called for this run alone, as {reason}")


class FusedGroup:
    def __init__(self, jobs: Sequence[Job], live: Callable[[FusedRun], None]) -> None:
        """`live` takes a run from its start to its end."""
        self._jobs, self._live = jobs, live
        self.runs: list[FusedRun] = []
        self.vmap_batches: dict[Any, VmapBatch] = {}
        self.parted_by: list[str] = []
        """Why runs had to be set apart."""
        self._proven: dict[Any, set[Any]] = defaultdict(set)
        self._bytes_a_row, self._changed_at_start = 0, ""
        self._watch: GlobalsWatch | None = None

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Bring each run to its first request. Those that are left at the end are interrupted."""
        # Each run's manager enters these too, but the runs leave them in any order.
        with quiet(), restoring_flags():
            try:
                for job in self._jobs:
                    if name := self._start(job):
                        self._changed_at_start = self._changed_at_start or name
                        self.parted_by.append(f"starting it changes the global {name}")
                yield
            finally:
                for run in self.runs:
                    run.thread.wait()
                for run in self.runs:
                    while run.thread.request is not None:
                        run.thread.resume(signals.Interrupted())

    def _start(self, job: Job) -> str:
        """Start a run, and name a global that its start has changed."""
        waiting = [run.thread.request for run in self._asking(StepRequest)]
        before = holdings(waiting[-1]) if waiting else {}
        self.runs.append(FusedRun(job, self._live, len(self._jobs)))
        self.runs[-1].thread.resume()
        after = holdings(waiting[-1]) if waiting else {}
        return self.changed_global() or next((n for n in before if before[n] != after.get(n)), "")

    def train(self) -> None:
        with self.started():
            if self._changed_at_start:
                self._warn_of(self._changed_at_start)
            while any(run.thread.request is not None for run in self.runs):
                for run, answer in self.answers():
                    run.thread.resume(answer)
                if self._asking(TrainingRequest) and (name := self.changed_global()):
                    self._warn_of(name)

    def changed_global(self) -> str:
        """The name of one of the user's that has changed since the last call, or ""."""
        if self._watch:
            return self._watch.change()
        if runs := self._asking(StepRequest):
            self._watch = GlobalsWatch(runs[0].thread.request.module)
        return ""

    def _warn_of(self, name: str) -> None:
        text = (
            f"--fuse: your code changes the global {name} as it trains, and the runs of a group "
            "share that. If training reads it, train them anew with --restart and without --fuse."
        )
        for run in self._asking(StepRequest):
            if text not in run.context.record.notices:
                run.context.notice(text)

    def answers(self, most: float = float("inf")) -> list[tuple[FusedRun, Any]]:
        """Evaluations go first, then verdicts, and then the training that is furthest behind."""
        if runs := self._asking(EvaluationRequest):
            return self._serve(runs, most)
        if runs := self._asking(str):
            return [(run, False) for run in runs]
        runs = self._asking(TrainingRequest)
        step, *later = sorted({run.thread.request.step for run in runs})
        behind = [run for run in runs if run.thread.request.step == step]
        return self._serve(behind, min([most, *(each - step for each in later)]))

    def _asking(self, kind: type) -> list[FusedRun]:
        return [run for run in self.runs if isinstance(run.thread.request, kind)]

    def _serve(self, runs: list[FusedRun], most: float) -> list[tuple[FusedRun, Any]]:
        answers: list[tuple[FusedRun, Any]] = []
        kinds: dict[Any, dict[FusedRun, ModuleLayout]] = defaultdict(dict)
        for run in runs:
            try:
                layout = ModuleLayout(run.thread.request)
                kinds[kind_of(layout), run.differences][run] = layout
            except Unfusable as reason:
                answers.append((run, str(reason)))
        if len(kinds) > 1:
            self.parted_by.append("the shapes of its model or its optimizer are its own")
        output.redirect_to(runs[0].context.folder)
        with proxying(), flushing_denormals():
            for (kind, _), runs in kinds.items():
                answers += self._attempt(runs, kind, most)
        return answers

    def _attempt(
        self, runs: dict[FusedRun, ModuleLayout], kind: Any, most: float
    ) -> list[tuple[FusedRun, Any]]:
        """Whatever stops a request half way shows again at the start of the next."""
        layouts, vmap_batch = list(runs.values()), VmapBatch()
        try:
            if isinstance(layouts[0].request, TrainingRequest):
                vmap_batch = self._vmap_batch(tuple(runs), kind[-2:])
                lengths = [run.thread.request.length() for run in runs]
                vmap_batch.train(layouts, int(min(most, *lengths)))
                self._bytes_a_row = max(self._bytes_a_row, vmap_batch.bytes_a_row)
            else:
                proven = self._proven[kind[0], kind[-1]]
                vmap_batch.steps = evaluate(layouts, proven, self._bytes_a_row)
        except Differ as differ:
            if not vmap_batch.steps:
                self.parted_by.append(str(differ))
                parts: dict[Any, dict[FusedRun, ModuleLayout]] = defaultdict(dict)
                for (run, layout), own in zip(runs.items(), differ.kinds, strict=True):
                    run.differences += (own,) * isinstance(layout.request, TrainingRequest)
                    parts[own][run] = layout
                return [each for part in parts.values() for each in self._attempt(part, kind, most)]
        except Exception as error:
            if not vmap_batch.steps:
                is_ours = isinstance(error, Unfusable)
                reason = str(error) if is_ours else f"a step under vmap raised {brief(error)}"
                return [(run, reason) for run in runs]
        calls, count = RecordedCalls(vmap_batch.steps), len(vmap_batch.steps)
        return [
            (run, vmap_batch.errors.get(row, (calls, row, count))) for row, run in enumerate(runs)
        ]

    def _vmap_batch(self, runs: tuple[FusedRun, ...], shape: Any) -> VmapBatch:
        if (runs, shape) not in self.vmap_batches:
            kept = {key: each for key, each in self.vmap_batches.items() if not {*key[0]} & {*runs}}
            self.vmap_batches = kept | {(runs, shape): VmapBatch()}
        self.vmap_batches[runs, shape].steps = []
        return self.vmap_batches[runs, shape]


@contextlib.contextmanager
def _keeping_rng_state(device: torch.device) -> Iterator[None]:
    """The generators are the process's, and the other runs use them meanwhile."""
    generators = {torch.default_generator, generator_of(device)}
    python, numpy = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in generators]
    yield
    random.setstate(python)
    np.random.set_state(numpy)
    for generator, state in states:
        generator.set_state(state)
