"""Runs that take turns in one process, and share the steps that they offer at the same point."""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dlk.fuse.lockstep import Lockstep
from dlk.fuse.plain import PlainRun
from dlk.fuse.proxy import Differ, ModuleLayout
from dlk.fuse.recorded import stretches
from dlk.fuse.rules import Unfusable, brief
from dlk.fuse.run import FusedRun, PrunerRequest, StepsTaken
from dlk.fuse.shared import GlobalsWatch
from dlk.fuse.stack import flushing_denormals
from dlk.fuse.vmap_batch import VmapBatch, evaluate, kind_of
from dlk.managers.lightning.flags import quiet, restoring_flags
from dlk.managers.lightning.internals.requests import (
    EvaluationRequest,
    StepRequest,
    TrainingRequest,
)
from dlk.runs import output
from dlk.runs.spec import Job

Answers = list[tuple[FusedRun, Any]]


class FusedGroup:
    """Only one of its runs, or its shared step, is at work at any time."""

    def __init__(self, jobs: Sequence[Job], live: Callable[[FusedRun], None]) -> None:
        """`live` takes a run from its start to its end."""
        self._jobs, self._live = jobs, live
        self.runs: list[FusedRun] = []
        self.vmap_batches: dict[Any, VmapBatch] = {}
        self.parted_by: list[str] = []
        """Why runs had to be set apart."""
        self.watch = GlobalsWatch()
        self._changed_at_start = ""
        self._proven: dict[Any, set[Any]] = defaultdict(set)
        self._bytes_a_row = 0
        self._lockstep: Lockstep | None = None

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Bring each run to its first request. Those that are left at the end are interrupted."""
        # Each run's manager enters these too, but the runs leave them in any order.
        with quiet(), restoring_flags():
            try:
                self._start()
                yield
            finally:
                for run in self.runs:
                    run.thread.wait()
                for run in self.runs:
                    run.leave()

    def _start(self) -> None:
        for job in self._jobs:
            self.runs.append(run := FusedRun(job, self._live, len(self._jobs)))
            run.thread.resume()
            if name := self.watch.change():
                self._changed_at_start = self._changed_at_start or name
                self.parted_by.append(f"starting it changes {name}")
            if isinstance(run.request, StepRequest):
                self.watch.add(run.request)
        self.watch.begin_training()

    def train(self) -> None:
        with self.started():
            self._disband_for(self._changed_at_start)
            while any(run.request is not None for run in self.runs):
                answers = self.answers()
                self._disband_for(self.watch.change())
                for run, answer in answers:
                    self._give_turn(run, answer)
                self._disband_for(self.watch.change())

    def _give_turn(self, run: FusedRun, answer: Any) -> None:
        """Resume a run. If that changes a shared object, the run keeps the process for itself."""
        if run.request is None:
            return
        run.thread.resume(answer)
        has_left_fit = run.request is None or getattr(run.request, "hook", "") == "test_step"
        if run.refused or has_left_fit or self.watch.has_hooks or len(self.runs) == 1:
            self._disband_for(self.watch.change(), but=run)

    def _disband_for(self, name: str, but: FusedRun | None = None) -> None:
        """Send the runs off to processes of their own, before any sees that `name` has changed."""
        if name:
            for run in self.runs:
                if run is not but:
                    run.leave(f"your code changes {name}, which the runs of a group would share")
            self.runs = [but] if but else []

    def answers(self, most: float = math.inf) -> Answers:
        """Serve evaluations first, then pruning, and then the training that is furthest behind."""
        if runs := self._asking(EvaluationRequest):
            return self._serve(runs, most)
        if runs := self._asking(PrunerRequest):
            return [(run, False) for run in runs]
        runs = self._asking(TrainingRequest) or self._asking(PlainRun)
        step, *later = sorted({run.request.step for run in runs})
        behind = [run for run in runs if run.request.step == step]
        serve = self._serve_plain if isinstance(behind[0].request, PlainRun) else self._serve
        return serve(behind, min([most, *(each - step for each in later)]))

    def _asking(self, kind: type) -> list[FusedRun]:
        return [run for run in self.runs if isinstance(run.request, kind)]

    def _serve_plain(self, runs: list[FusedRun], most: float) -> Answers:
        plain = [run.request for run in runs]
        try:
            with flushing_denormals():
                if not (self._lockstep and self._lockstep.runs == plain):
                    self._lockstep = Lockstep(plain)
                outputs = self._lockstep.advance(int(min(most, *map(PlainRun.length, plain))))
        except Exception as error:  # alone, each run finds out whether the fault is its own
            return [(run, f"their group raised {brief(error)}") for run in runs]
        return list(zip(runs, outputs, strict=True))

    def _serve(self, runs: list[FusedRun], most: float) -> Answers:
        answers: Answers = []
        kinds: dict[Any, dict[FusedRun, ModuleLayout]] = defaultdict(dict)
        for run in runs:
            try:
                layout = ModuleLayout(run.request)
                kinds[kind_of(layout), run.differences][run] = layout
            except Unfusable as reason:
                answers.append((run, str(reason)))
        if len(kinds) > 1:
            self.parted_by.append("the shapes of its model or its optimizer are its own")
        output.redirect_to(runs[0].context.folder)
        with flushing_denormals():
            for (kind, _), alike in kinds.items():
                answers += self._attempt(alike, kind, most)
        return answers

    def _attempt(self, runs: dict[FusedRun, ModuleLayout], kind: Any, most: float) -> Answers:
        """Take like runs' steps. Whatever stops them half way shows again at the next request."""
        layouts, batch = list(runs.values()), VmapBatch()
        try:
            if isinstance(layouts[0].request, TrainingRequest):
                batch = self._vmap_batch(tuple(runs), kind[-2:])
                batch.train(layouts, int(min(most, *(run.request.length() for run in runs))))
                self._bytes_a_row = max(self._bytes_a_row, batch.bytes_a_row)
            else:
                batch.steps = evaluate(layouts, self._proven[kind[0], kind[-1]], self._bytes_a_row)
        except Differ as differ:
            if not batch.steps:
                self.parted_by.append(str(differ))
                parts: dict[Any, dict[FusedRun, ModuleLayout]] = defaultdict(dict)
                for (run, layout), own in zip(runs.items(), differ.kinds, strict=True):
                    run.differences += (own,) * isinstance(run.request, TrainingRequest)
                    parts[own][run] = layout
                return [each for part in parts.values() for each in self._attempt(part, kind, most)]
        except Exception as error:
            if not batch.steps:
                is_ours = isinstance(error, Unfusable)
                reason = str(error) if is_ours else f"a step under vmap raised {brief(error)}"
                return [(run, reason) for run in runs]
        calls, count = stretches(batch.steps), len(batch.steps)
        return [
            (run, batch.errors.get(row) or StepsTaken(calls, row, count))
            for row, run in enumerate(runs)
        ]

    def _vmap_batch(self, runs: tuple[FusedRun, ...], shape: Any) -> VmapBatch:
        """The one that these runs had last time, or a new one in the place of any that they had."""
        if (runs, shape) not in self.vmap_batches:
            kept = {key: each for key, each in self.vmap_batches.items() if not {*key[0]} & {*runs}}
            self.vmap_batches = kept | {(runs, shape): VmapBatch()}
        self.vmap_batches[runs, shape].steps = []
        return self.vmap_batches[runs, shape]
