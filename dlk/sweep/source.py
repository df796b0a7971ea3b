"""What to run next."""

from __future__ import annotations

import fnmatch
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from dlk.config import Plan, Stage
from dlk.errors import ConfigError, Fault, Place, did_you_mean
from dlk.runs.record import FINISHED
from dlk.runs.spec import Job, RunResult
from dlk.runs.store import state_of
from dlk.sweep.launchers.base import Task


class Source:
    """Tasks in order, and after them the runs that another command had when their turn came."""

    def __init__(self, jobs: Sequence[Job], tasks: Iterable[Task]) -> None:
        self.jobs = list(jobs)
        """Every run known so far, finished ones too, in the order of the plan."""
        self._tasks = deque(tasks)
        self._put_off: dict[Job, None] = {}
        self._retried: set[Job] = set()

    @property
    def waiting(self) -> int:
        """How many runs it has yet to hand out."""
        return sum(map(len, self._tasks)) + len(self._put_off)

    def take(self) -> Task | None:
        """The next task, or None if there is none just now."""
        if self._tasks:
            return self._tasks.popleft()
        for job in list(self._put_off):  # by now that command may have finished it, or died
            del self._put_off[job]
            self._retried.add(job)
            if state_of(job) not in FINISHED:
                return (job,)
        return None

    def tell(self, job: Job, result: RunResult) -> None:
        """Hear how a run that it handed out has ended."""
        if result.state == "running" and job not in self._retried:
            self._put_off[job] = None


def select(runs: Sequence[Any], glob: str | None, *, may_miss: bool = False) -> list[Any]:
    """The jobs, or planned runs, that `--only` names. They may all be in another stage."""
    if glob is None:
        return list(runs)
    chosen = [
        run
        for run in runs
        if any(n == glob or fnmatch.fnmatchcase(n, glob) for n in (run.name, run.full_name) if n)
    ]
    if not chosen and not may_miss:
        raise no_match(glob, [run.name for run in runs])
    return chosen


def no_match(glob: str, names: Sequence[str]) -> ConfigError:
    hint = "With a _sampler it chooses among the trials proposed so far, and there are none."
    if names:
        hint = f"{did_you_mean(glob, names[:1000])}The first run is {names[0]}; * matches anything."
    return ConfigError(Fault(f'--only "{glob}" matches no run.', Place("command line"), hint))


def needed(plan: Plan, name: str | None) -> list[Stage]:
    """The stage of this name and those that it goes on from, in order; or else all."""
    by_name = {stage.name: stage for stage in plan.stages}
    if name is None:
        return plan.stages
    if name not in by_name:
        known = f"The stages are: {', '.join(by_name)}." if by_name else "It has no _stages."
        message = f'--stage: this study has no stage "{name}".'
        raise ConfigError(
            Fault(message, Place("command line"), did_you_mean(name, by_name) + known)
        )
    follows = by_name[name].follows
    return [*(needed(plan, follows) if follows else ()), by_name[name]]


def only_in(stage: str, glob: str | None) -> str | None:
    """What `--only` asks of one stage. It may start with a stage's name, as in `tune/*`."""
    if glob is None or "/" not in glob:
        return glob
    which, _, rest = glob.partition("/")
    return rest if fnmatch.fnmatchcase(stage, which) else ""
