"""The training loop of a fused group: members join at their saved step, and leave as they end."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence

from dlk.errors import describe
from dlk.fuse.lockstep import Lockstep
from dlk.fuse.member import Member
from dlk.fuse.parts import RunObjects
from dlk.fuse.rules import Unfusable
from dlk.fuse.stack import flushing_denormals
from dlk.fuse.trial_step import TrialResult
from dlk.process import signals
from dlk.runs import output, recorder
from dlk.runs.context import USUAL_SAVE_SECONDS, Pruned, RunContext, save_interval
from dlk.runs.spec import Job

_TICK_SECONDS = 0.25


class LockstepGroup:
    """The caller holds the runs' locks, and `release` gives one up."""

    def __init__(self, trial: TrialResult, release: Callable[[Job], None]) -> None:
        self.trial, self.release = trial, release
        self.causes: list[str] = []
        """Failures that the runs' folders could not be told."""
        self._members: list[Member] = []

    def train(self, runs: Sequence[RunObjects]) -> None:
        """An error in a shared step is raised, with the runs that it stopped left interrupted."""
        try:
            for run in runs:
                self._admit(run, len(runs))
            self._pace(USUAL_SAVE_SECONDS * len(runs))
            while self._members and not signals.received():
                with flushing_denormals():
                    self._advance()
            for member in list(self._members):
                with self._minding(member):
                    if member.step:
                        member.save()
        finally:
            for member in list(self._members):
                self._leave(member, signals.Interrupted())

    def _admit(self, run: RunObjects, size: int) -> None:
        context = None
        try:
            context = recorder.begin(run.job, fused=True)
            context.savers = size
            context.log(f"fused, in a group of {size}")
            self._members.append(Member(run, context))
        except Exception as error:
            self._end(run.job, context, error)

    def _advance(self) -> None:
        """Train those who are furthest behind, until one ends or they reach the others."""
        if trained := [member for member in self._members if member.is_trained]:
            for member in trained:
                with self._minding(member):
                    output.redirect_to(member.context.folder)
                    member.finish()
                    self._leave(member, None)
            return
        step, *later = sorted({member.step for member in self._members})
        stack = Lockstep([member for member in self._members if member.step == step], self.trial)
        output.redirect_to(stack.members[0].context.folder)
        meeting, goes_on, ticked = later[0] if later else math.inf, True, time.monotonic()
        while goes_on and step < meeting and not signals.received():
            items = stack.step()
            step += 1
            goes_on = self._follow_step(stack, items)
            if goes_on and time.monotonic() - ticked >= _TICK_SECONDS:
                goes_on, ticked = self._tick(stack.members), time.monotonic()

    def _follow_step(self, stack: Lockstep, items: int) -> bool:
        """Whether all go on. Every row precedes any verdict, and every verdict any pruning."""
        count, ready = len(self._members), []
        for member, outputs in zip(stack.members, stack.validate(), strict=True):
            try:  # `_minding` would cost too much for each member at each step
                member.stepped(items, outputs)
                ready.append(member)
            except Exception as error:
                self._fail(member, error)
        verdicts = [(member, _verdict(member)) for member in ready if member.awaits_verdict]
        for member, verdict in verdicts:
            if verdict:
                ready.remove(member)
                self._fail(member, verdict)
        for member in ready:
            every = member.checkpoint_steps
            if every and member.context.checkpoint_due(member.step, every):
                with self._minding(member):
                    member.save()
        return count == len(self._members) and not any(member.is_trained for member in ready)

    def _tick(self, members: Sequence[Member]) -> bool:
        """Show progress, and save by the clock. Whether all go on."""
        began, count = time.monotonic(), len(self._members)
        is_due = began >= self._next_save
        for member in members:
            with self._minding(member):
                member.context.show_progress(member.step, member.fraction_done)
                if member.context.stop_requested:
                    member.save()
                    self._leave(member, signals.Interrupted())
                elif is_due and not member.checkpoint_steps:
                    member.save()
        if is_due:
            self._pace(time.monotonic() - began)
        return count == len(self._members)

    def _pace(self, cost: float) -> None:
        """As for a solo run, but it is saving the whole group that may take 1% of the time."""
        self._next_save = time.monotonic() + save_interval(cost)

    @contextlib.contextmanager
    def _minding(self, member: Member) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._fail(member, error)

    def _fail(self, member: Member, error: BaseException) -> None:
        if isinstance(error, Unfusable):
            raise error
        if isinstance(error, Pruned):
            try:
                member.checkpointer.conclude()
            except OSError as cause:
                error = cause
        self._leave(member, error)

    def _leave(self, member: Member, error: BaseException | None) -> None:
        self._members.remove(member)
        self._end(member.parts.job, member.context, error)

    def _end(self, job: Job, context: RunContext | None, error: BaseException | None) -> None:
        try:
            if context:
                recorder.end(context, error)
            elif error:
                self.causes.append(describe(error))
        except OSError as cause:
            self.causes.append(describe(error if isinstance(error, Exception) else cause))
        self.release(job)


def _verdict(member: Member) -> BaseException | None:
    try:
        member.context.consult_pruner(member.fraction_done())
    except (Exception, Pruned) as verdict:
        return verdict
    return None
