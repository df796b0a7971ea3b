"""What happens to a task where it runs."""

from __future__ import annotations

import signal
from collections.abc import Callable, Sequence

from dlk.errors import describe
from dlk.execute.build import Builder
from dlk.process import signals
from dlk.runs import recorder
from dlk.runs.context import RunContext
from dlk.runs.spec import Job


class Runner:
    """What a launcher ships. It can be pickled whenever `train` can."""

    def __init__(self, train: Callable[[Job, RunContext], None], builder: Builder) -> None:
        self.train, self.builder = train, builder

    def warm(self, task: Sequence[Job]) -> None:
        for job in task:
            self.builder.warm(job.spec)

    def __call__(self, task: Sequence[Job]) -> str:
        return "; ".join(filter(None, map(self._train_alone, task)))

    def _train_alone(self, job: Job) -> str:
        try:
            with recorder.claim(job) as is_ours:
                if is_ours:
                    with recorder.recording(job) as context:
                        self.train(job, context)
        except signals.Interrupted:
            pass
        except KeyboardInterrupt:
            signals.request(signal.SIGINT)
        except (Exception, SystemExit) as error:
            if job.debug:
                raise
            return describe(error)
        return ""
