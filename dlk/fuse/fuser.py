"""What `--fuse` puts in the place of a sweep's runner."""

from __future__ import annotations

import contextlib
import signal
import warnings
from collections.abc import Sequence

import torch

from dlk.execute.runner import Runner
from dlk.fuse import rules
from dlk.fuse.group import LockstepGroup
from dlk.fuse.own import group as own
from dlk.fuse.parts import RunObjects, build, device_for
from dlk.fuse.plan import Groups, Sorting
from dlk.fuse.rules import Unfusable
from dlk.fuse.trial_step import brief, take_trial_step
from dlk.process import devices, signals
from dlk.runs import output, recorder
from dlk.runs.context import RunContext
from dlk.runs.spec import Job
from dlk.sweep.queue import JobQueue
from dlk.sweep.sweep import Sweep


class Fuser(Runner):
    def __init__(self, runner: Runner, own_steps: Sequence[str]) -> None:
        """`own_steps` are those of the driver that a subclass overrides."""
        super().__init__(runner.train, runner.builder)
        self.own_steps = own_steps

    def source(self, sweep: Sweep, order: Sequence[Job]) -> JobQueue:
        refusal = f"the driver overrides {', '.join(self.own_steps)}" if self.own_steps else ""
        sorting = Sorting(self, order, refusal, sweep.isolate)
        for reason, some in sorting.refused.items():
            count = "1 run trains" if len(some) == 1 else f"{len(some)} runs train"
            sweep.view.say(f"--fuse: {count} unfused, because {reason}.")
        fused = {job for family in sorting.families for job in family.jobs}
        alone = [job for job in order if not job.is_finished and job not in fused]
        return Groups(sweep.jobs, sorting.families, alone, lambda: sweep.launcher.side_by_side)

    def __call__(self, task: Sequence[Job]) -> str:
        if not task[0].fused:
            return super().__call__(task)
        _keep_freed_memory()
        try:
            with devices.threads(task[0].spec.threads), warnings.catch_warnings():
                # vmap loops over the runs for an operation that it cannot batch, and says so.
                warnings.filterwarnings("ignore", "There is a performance drop")
                if rules.is_plain(self.builder.resolver.resolve(task[0].spec.root)):
                    return self._train_fused(task)
                return self._train_own(task)
        except KeyboardInterrupt:
            signals.request(signal.SIGINT)
            return ""
        except Unfusable as error:
            reason = str(error)
        except (Exception, SystemExit) as error:
            reason = f"their group raised {brief(error)}"

        # Nobody knows whose fault it was. Alone, each goes on from its last checkpoint.
        def train(job: Job, context: RunContext) -> None:
            context.notice(f"--fuse: some runs train unfused, because {reason}.")
            self.train(job, context)

        return Runner(train, self.builder)(task)

    def _train_own(self, task: Sequence[Job]) -> str:
        causes = []

        def live(run: own.FusedRun) -> None:
            def train(job: Job, context: RunContext) -> None:
                run.attach(context)
                self.train(job, context)

            causes.append(Runner(train, self.builder)([run.job]))

        own.FusedGroup(task, live).train()
        return "; ".join(filter(None, causes))

    def _train_fused(self, task: Sequence[Job]) -> str:
        with contextlib.ExitStack() as everything:
            locks = {job: everything.enter_context(contextlib.ExitStack()) for job in task}
            runs = [run for job in task if (run := self._claim(job, locks[job]))]
            if not runs or signals.received():
                return ""
            with output.capturing_logs(runs[0].job.folder):
                group = LockstepGroup(take_trial_step(runs), lambda job: locks[job].close())
                group.train(runs)
            return "; ".join(dict.fromkeys(group.causes))

    def _claim(self, job: Job, lock: contextlib.ExitStack) -> RunObjects | None:
        """None for a run that another command has, or has had."""
        if not lock.enter_context(recorder.claim(job)):
            return None
        output.redirect_to(job.folder)
        return build(self.builder, job, device_for(self.builder.resolver.resolve(job.spec.root)))


def _keep_freed_memory() -> None:
    """glibc would hand each step's large tensors back to the system, and fault them in again.

    It keeps blocks up to the size of the largest that it has seen freed, below 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)
