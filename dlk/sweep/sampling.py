"""A sampler's runs: the unfinished ones first, then a new trial whenever a worker is free."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from dlk.errors import ConfigError
from dlk.runs import recorder
from dlk.runs.files import taking_turns
from dlk.sweep.launchers.base import Task
from dlk.sweep.samplers import Sampler
from dlk.sweep.source import Source
from dlk.sweep.space import Point
from dlk.sweep.trials import Trial, Trials


class Sampling(Source):
    """It writes nothing until the first `take`."""

    def __init__(self, trials: Trials, sampler: Sampler, say: Callable[[str], None]) -> None:
        self.trials, self.sampler, self.say = trials, sampler, say
        super().__init__(trials.jobs, [(job,) for job in trials.jobs if not job.is_finished])
        self._refused: set[Point] = set()
        self._wanted = int(min(sampler.trials, trials.space.size))
        if self._wanted < sampler.trials:
            self._say_exhausted()

    @property
    def waiting(self) -> int:
        to_propose = max(self._wanted - len(self.trials.by_point), 0)
        return super().waiting + to_propose * self.trials.space.runs_per_trial

    def take(self) -> Task | None:
        while not self._tasks and len(self.trials.by_point) < self._wanted:
            with taking_turns(self.trials.store.save_dir / ".trials.lock"):
                self._add_trial()
        return super().take()

    def propose(self) -> Trial | None:
        """The next trial, checked and given its folders; None if no new point can train."""
        trials = self.trials
        taken = {trial.number for trial in trials.by_point.values()}
        number = next(n for n in itertools.count() if n not in taken)
        # Sorted, so that the order in which the trials were found has no say.
        known = sorted(trials.by_point.values(), key=lambda trial: trial.number)
        history = [trial.outcome() for trial in known]
        if len(known) + 1 == self.sampler.trials and (caution := self.sampler.caution(history)):
            self.say(caution)
        for point in self.sampler.proposals(trials.space, number, history):
            if point in trials.by_point or point in self._refused:
                continue
            try:
                if specs := trials.checker.specs(trials.space.runs(point)):
                    trial = Trial(number, point, specs)
                    trial.take_jobs(trials.matcher.match(specs))
                    return trial
            except ConfigError as error:
                values = ", ".join(f"{key}={value}" for key, value in point.listed + point.drawn)
                self.say(f"warning: passing over {values}: {error.faults[0]}")
            self._refused.add(point)
        return None

    def _add_trial(self) -> None:
        for theirs in self.trials.catch_up():
            self.jobs += theirs.jobs
            self._put_off |= dict.fromkeys(theirs.jobs)
        if len(self.trials.by_point) >= self._wanted:
            return
        trial = self.propose()
        if trial is None:
            self._wanted = len(self.trials.by_point)
            self._say_exhausted()
            return
        # One run's record is enough to find the trial again: the plan gives its other seeds.
        recorder.reserve(trial.jobs[0], "running")
        self.trials.matcher.commit()
        self.trials.by_point[trial.point] = trial
        self.jobs += trial.jobs
        self._tasks += [(job,) for job in trial.jobs if not job.is_finished]
        for warning in [*self.trials.checker.warnings, *self.trials.matcher.warnings]:
            self.say(str(warning.as_warning()))

    def _say_exhausted(self) -> None:
        self.say(
            f"The search has no more than {self._wanted:,} points to try,"
            f" so it ends short of {self.sampler.trials:,} trials."
        )
