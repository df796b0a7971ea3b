"""What `--fuse` puts in the place of a sweep's runner."""

from __future__ import annotations

import signal
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from dlk.execute.runner import Runner
from dlk.fuse.group import FusedGroup
from dlk.fuse.plain import PlainRun
from dlk.fuse.plan import FusionPlan, FusionQueue
from dlk.fuse.rules import is_plain
from dlk.fuse.run import FusedRun
from dlk.managers.lightning.internals.patching import patched
from dlk.process import devices, signals
from dlk.runs.context import RunContext
from dlk.runs.spec import Job
from dlk.sweep.queue import JobQueue
from dlk.sweep.sweep import Sweep


class Fuser(Runner):
    """A runner that trains a task of fused jobs as one group."""

    def __init__(self, runner: Runner, own_steps: Sequence[str]) -> None:
        """`own_steps` are those of the driver that a subclass overrides."""
        super().__init__(runner.train, runner.builder)
        self.own_steps = own_steps

    def source(self, sweep: Sweep, order: Sequence[Job]) -> JobQueue:
        refusal = f"the driver overrides {', '.join(self.own_steps)}" if self.own_steps else ""
        plan = FusionPlan(self, order, refusal, sweep.isolate)
        for reason, some in plan.refused.items():
            count = "1 run trains" if len(some) == 1 else f"{len(some)} runs train"
            sweep.view.say(f"--fuse: {count} unfused, because {reason}.")
        fused = {job for family in plan.families for job in family.jobs}
        alone = [job for job in order if not job.is_finished and job not in fused]
        return FusionQueue(sweep, plan.families, alone)

    def __call__(self, task: Sequence[Job]) -> str:
        if not task[0].fused:
            return super().__call__(task)
        causes, build_manager = [], self.builder.manager

        def manager(root: Mapping[str, Any], context: RunContext) -> Any:
            built = build_manager(root, context)
            run = next(hook for hook in context.hooks if isinstance(hook, FusedRun))
            needs_trainer = not is_plain(self.builder.resolver.resolve(root))
            return built if needs_trainer else PlainRun(built, run.take_plain_steps)

        def live(run: FusedRun) -> None:
            def train(job: Job, context: RunContext) -> None:
                run.attach(context)
                self.train(job, context)

            causes.append(Runner(train, self.builder)([run.job]))

        _keep_freed_memory()
        try:
            with devices.threads(task[0].spec.threads), warnings.catch_warnings():
                # vmap loops over the runs for an operation that it cannot batch, and says so.
                warnings.filterwarnings("ignore", "There is a performance drop")
                with patched(self.builder, manager=manager):
                    FusedGroup(task, live).train()
        except KeyboardInterrupt:
            signals.request(signal.SIGINT)
        return "; ".join(dict.fromkeys(filter(None, causes)))


def _keep_freed_memory() -> None:
    """Keep glibc from handing each step's large tensors back, and faulting them in again.

    It keeps blocks up to the size of the largest that it has seen freed, below 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)
