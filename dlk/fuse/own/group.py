"""Runs that take turns in one process, and share the stints that they offer at the same point."""

from __future__ import annotations

import contextlib
import random
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from dlk.execute.build import Builder
from dlk.facts import Facts
from dlk.fuse.own.cohort import Cohort, evaluate, kind_of
from dlk.fuse.own.commons import Commons, holdings
from dlk.fuse.own.standin import Anatomy, Differ, standing_in
from dlk.fuse.own.tape import Tape
from dlk.fuse.own.turns import Turns
from dlk.fuse.randomness import generator_of
from dlk.fuse.rehearsal import brief
from dlk.fuse.rules import Unfusable
from dlk.fuse.stack import flushing_denormals
from dlk.managers.lightning.flags import quiet, restoring_flags
from dlk.managers.lightning.internals.stints import Evaluation, StepTaker, Stint, Training
from dlk.process import signals
from dlk.runs import output
from dlk.runs.context import RunContext
from dlk.runs.spec import Job

_VERDICT = "a verdict"


class Seat(StepTaker):
    """A run's place in a group. Apart from `turns`, all of this is called in the run's thread."""

    context: RunContext

    def __init__(self, job: Job, live: Callable[[Seat], None], size: int) -> None:
        self.job, self.size = job, size
        self.differences: tuple[Any, ...] = ()
        """What has set it apart from others so far."""
        self.refused: dict[str, str] = {}
        """The hooks that it calls by itself, with the reasons."""
        self.turns = Turns(lambda: live(self))

    def build(self, builder: Builder, context: RunContext) -> tuple[Any, Any, Any]:
        """The manager, the imodel and the datamodule, in the order of `Train.run_oneturn`."""
        job, self.context = self.job, context
        root, start = job.spec.root, builder.start_of(job.spec)
        context.hooks.append(self)
        if should_prune := context.should_prune:  # all report before any is judged
            context.should_prune = lambda context: self._ask(_VERDICT) or should_prune(context)
        data = builder.data(root)
        datamodule = builder.datamodule(root, data, start)
        facts = getattr(datamodule, "facts", None)
        context.portable = job.portable(facts if isinstance(facts, Facts) else None)
        manager = builder.manager(root, context)
        return manager, builder.imodel(root, data, lambda: datamodule, start), datamodule

    def offer(self, stint: Stint) -> bool:
        """Whether the group has taken it, or some of it if it is for training."""
        if stint.hook in self.refused or "training_step" in self.refused:
            return False
        # Whatever follows a training step seeds the generators anew.
        is_training = isinstance(stint, Training)
        with contextlib.nullcontext() if is_training else _keeping_chance(stint.device):
            answer = self._ask(stint)
        if isinstance(answer, str):
            self._refuse(stint, answer)
            return False
        tape, row, count = answer
        if isinstance(stint, Training):
            self._note_fused()
            stint.advance_to(count)
        tape.play(stint, row)
        stint.close()  # type: ignore[attr-defined]
        return True

    def _note_fused(self) -> None:
        context = self.context
        if context.savers != self.size or not context.record.fused:
            context.pace_among(self.size)
            context.log(f"fused, in a group of {self.size}")
            context.update_record(fused=True)

    def _ask(self, request: Any) -> Any:
        try:
            return self.turns.ask(request)
        finally:
            output.redirect_to(self.context.folder)

    def _refuse(self, stint: Stint, reason: str) -> None:
        self.refused[stint.hook] = reason
        if isinstance(stint, Training):
            self.context.savers = 1
            self.context.notice(f"--fuse: some runs train unfused, because {reason}.")
        else:
            self.context.log(f"--fuse: {stint.hook} is called for this run alone, as {reason}")


class Group:
    def __init__(self, jobs: Sequence[Job], live: Callable[[Seat], None]) -> None:
        """`live` takes a run from its start to its end."""
        self._jobs, self._live = jobs, live
        self.seats: list[Seat] = []
        self.cohorts: dict[Any, Cohort] = {}
        self.parted_by: list[str] = []
        """Why runs had to be set apart."""
        self._proven: dict[Any, set[Any]] = defaultdict(set)
        self._bytes_a_row = 0
        self._commons: Commons | None = None

    @contextlib.contextmanager
    def seated(self) -> Iterator[None]:
        """Bring each run to its first stint. Those that are left at the end are interrupted."""
        # Each run's manager enters these too, but the runs leave them in any order.
        with quiet(), restoring_flags():
            try:
                for job in self._jobs:
                    if name := self._start(job):
                        self.parted_by.append(f"starting it changes the global {name}")
                yield
            finally:
                for seat in self.seats:
                    seat.turns.wait()
                for seat in self.seats:
                    while seat.turns.request is not None:
                        seat.turns.resume(signals.Interrupted())

    def _start(self, job: Job) -> str:
        """Names a global that this changes."""
        waiting = [seat.turns.request for seat in self._asking(Stint)]
        before = holdings(waiting[-1]) if waiting else {}
        self.seats.append(Seat(job, self._live, len(self._jobs)))
        self.seats[-1].turns.resume()
        after = holdings(waiting[-1]) if waiting else {}
        return self.changed_global() or next((n for n in before if before[n] != after.get(n)), "")

    def train(self) -> None:
        with self.seated():
            if self.parted_by:
                self._warn_of(self.parted_by[0].partition(" the global ")[2])
            while any(seat.turns.request is not None for seat in self.seats):
                for seat, answer in self.answers():
                    seat.turns.resume(answer)
                if self._asking(Training) and (name := self.changed_global()):
                    self._warn_of(name)

    def changed_global(self) -> str:
        """The name of one of the user's that has changed since the last call, or ""."""
        if self._commons:
            return self._commons.change()
        if seats := self._asking(Stint):
            self._commons = Commons(seats[0].turns.request.module)
        return ""

    def _warn_of(self, name: str) -> None:
        text = (
            f"--fuse: your code changes the global {name} as it trains, and the runs of a group "
            "share that. If training reads it, train them anew with --restart and without --fuse."
        )
        for seat in self._asking(Stint):
            if text not in seat.context.record.notices:
                seat.context.notice(text)

    def answers(self, most: float = float("inf")) -> list[tuple[Seat, Any]]:
        """Evaluations go first, then verdicts, and then the training that is furthest behind."""
        if seats := self._asking(Evaluation):
            return self._serve(seats, most)
        if seats := self._asking(str):
            return [(seat, False) for seat in seats]
        seats = self._asking(Training)
        step, *later = sorted({seat.turns.request.step for seat in seats})
        behind = [seat for seat in seats if seat.turns.request.step == step]
        return self._serve(behind, min([most, *(each - step for each in later)]))

    def _asking(self, kind: type) -> list[Seat]:
        return [seat for seat in self.seats if isinstance(seat.turns.request, kind)]

    def _serve(self, seats: list[Seat], most: float) -> list[tuple[Seat, Any]]:
        answers: list[tuple[Seat, Any]] = []
        kinds: dict[Any, dict[Seat, Anatomy]] = defaultdict(dict)
        for seat in seats:
            try:
                run = Anatomy(seat.turns.request)
                kinds[kind_of(run), seat.differences][seat] = run
            except Unfusable as reason:
                answers.append((seat, str(reason)))
        if len(kinds) > 1:
            self.parted_by.append("the shapes of its model or its optimizer are its own")
        output.redirect_to(seats[0].context.folder)
        with standing_in(), flushing_denormals():
            for (kind, _), runs in kinds.items():
                answers += self._attempt(runs, kind, most)
        return answers

    def _attempt(self, runs: dict[Seat, Anatomy], kind: Any, most: float) -> list[tuple[Seat, Any]]:
        """Whatever stops a stint half way shows again at the start of the next."""
        anatomies, cohort = list(runs.values()), Cohort()
        try:
            if isinstance(anatomies[0].stint, Training):
                cohort = self._cohort(tuple(runs), kind[-2:])
                lengths = [seat.turns.request.length() for seat in runs]
                cohort.train(anatomies, int(min(most, *lengths)))
                self._bytes_a_row = max(self._bytes_a_row, cohort.bytes_a_row)
            else:
                proven = self._proven[kind[0], kind[-1]]
                cohort.steps = evaluate(anatomies, proven, self._bytes_a_row)
        except Differ as differ:
            if not cohort.steps:
                self.parted_by.append(str(differ))
                parts: dict[Any, dict[Seat, Anatomy]] = defaultdict(dict)
                for (seat, run), own in zip(runs.items(), differ.kinds, strict=True):
                    seat.differences += (own,) * isinstance(run.stint, Training)
                    parts[own][seat] = run
                return [each for part in parts.values() for each in self._attempt(part, kind, most)]
        except Exception as error:
            if not cohort.steps:
                is_ours = isinstance(error, Unfusable)
                reason = str(error) if is_ours else f"a step under vmap raised {brief(error)}"
                return [(seat, reason) for seat in runs]
        tape, count = Tape(cohort.steps), len(cohort.steps)
        return [(seat, cohort.errors.get(row, (tape, row, count))) for row, seat in enumerate(runs)]

    def _cohort(self, seats: tuple[Seat, ...], shape: Any) -> Cohort:
        if (seats, shape) not in self.cohorts:
            kept = {key: each for key, each in self.cohorts.items() if not {*key[0]} & {*seats}}
            self.cohorts = kept | {(seats, shape): Cohort()}
        self.cohorts[seats, shape].steps = []
        return self.cohorts[seats, shape]


@contextlib.contextmanager
def _keeping_chance(device: torch.device) -> Iterator[None]:
    """The generators are the process's, and the other runs use them meanwhile."""
    generators = {torch.default_generator, generator_of(device)}
    python, numpy = random.getstate(), np.random.get_state()
    states = [(generator, generator.get_state()) for generator in generators]
    yield
    random.setstate(python)
    np.random.set_state(numpy)
    for generator, state in states:
        generator.set_state(state)
