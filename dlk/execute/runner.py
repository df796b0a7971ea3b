"""What happens to a task where it runs."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence

from dlk.process import signals
from dlk.runs import recorder
from dlk.runs.context import RunContext
from dlk.runs.folder import Locked
from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Task
from dlk.sweep.source import Grid, Source


class Worker:
    """A launcher's `Work`. It can be pickled whenever `train` can."""

    def __init__(
        self, train: Callable[[Job, RunContext], None], warm: Callable[[Task], None]
    ) -> None:
        self.train = train
        self.warm = warm

    def source(
        self,
        jobs: Sequence[Job],
        order: Sequence[Job],
        slots: Callable[[], int],
        say: Callable[[str], None],
    ) -> Source:
        """A task for each unfinished run. `--fuse` makes groups instead, enough for the slots."""
        return Grid(jobs, [(job,) for job in order if not job.is_finished])

    def __call__(self, task: Task) -> str:
        return "; ".join(filter(None, map(self.train_alone, task)))

    def train_alone(self, job: Job) -> str:
        if signals.received():
            return ""
        try:
            with job.folder.locked():
                if recorder.is_still_wanted(job):
                    with recorder.recording(job) as context:
                        self.train(job, context)
        except (Locked, signals.Interrupted):
            pass
        except KeyboardInterrupt:
            signals.request(signal.SIGINT)
        except (Exception, SystemExit) as error:
            if job.debug:
                raise
            return recorder.describe(error)
        return ""
