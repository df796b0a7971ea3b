"""What `--fuse` puts in the place of a sweep's worker."""

from __future__ import annotations

import contextlib
import signal
import warnings
from collections.abc import Callable, Sequence

from dlk.execute.runner import Worker
from dlk.fuse.group import Group
from dlk.fuse.parts import Parts, build, device_for
from dlk.fuse.plan import Groups, Sorting
from dlk.fuse.rehearsal import brief, rehearse
from dlk.fuse.rules import Unfusable
from dlk.prepare.project import Study
from dlk.process import devices, signals
from dlk.runs import output, recorder
from dlk.runs.context import RunContext
from dlk.runs.folder import Locked
from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Task
from dlk.sweep.source import Source


class Fuser(Worker):
    """It can be pickled whenever the worker can."""

    def __init__(self, worker: Worker, study: Study, own_steps: Sequence[str]) -> None:
        """`own_steps` are those of the driver that a subclass overrides."""
        super().__init__(worker.train, worker.warm)
        self.study, self.own_steps = study, own_steps

    def source(
        self,
        jobs: Sequence[Job],
        order: Sequence[Job],
        slots: Callable[[], int],
        say: Callable[[str], None],
    ) -> Source:
        refusal = f"the driver overrides {', '.join(self.own_steps)}" if self.own_steps else ""
        sorting = Sorting(self.study, order, refusal)
        for reason, some in sorting.refused.items():
            count = "1 run trains" if len(some) == 1 else f"{len(some)} runs train"
            say(f"--fuse: {count} unfused, because {reason}.")
        for family in sorting.families:
            for job in family.jobs:
                job.record.fused = True
        alone = [job for job in order if not job.is_finished and not job.record.fused]
        return Groups(jobs, sorting.families, alone, slots)

    def __call__(self, task: Task) -> str:
        if not task[0].record.fused:
            return super().__call__(task)
        try:
            with devices.threads(task[0].record.threads), warnings.catch_warnings():
                # vmap loops over the runs for an operation that it cannot batch, and says so.
                warnings.filterwarnings("ignore", "There is a performance drop")
                return self._train_fused(task)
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

        return Worker(train, self.warm)(task)

    def _train_fused(self, task: Task) -> str:
        with contextlib.ExitStack() as everything:
            locks = {job: everything.enter_context(contextlib.ExitStack()) for job in task}
            runs = [run for job in task if (run := self._claim(job, locks[job]))]
            if not runs or signals.received():
                return ""
            with recorder.capturing_logs(runs[0].job.folder):
                group = Group(rehearse(runs), lambda job: locks[job].close())
                group.train(runs)
            return "; ".join(dict.fromkeys(group.causes))

    def _claim(self, job: Job, lock: contextlib.ExitStack) -> Parts | None:
        """None for a run that another command has, or has had."""
        try:
            lock.enter_context(job.folder.locked())
        except Locked:
            return None
        if signals.received() or not recorder.is_still_wanted(job):
            lock.close()
            return None
        output.redirect_to(job.folder)
        return build(self.study, job, device_for(self.study.blueprints.of(job.root)))
