"""A sampler's runs: the unfinished ones first, then a new trial whenever a worker is free."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable

from dlk.errors import ConfigError
from dlk.files import file_lock
from dlk.runs import recorder
from dlk.runs.plan import PlannedGroup, write_groups
from dlk.sweep.launchers.base import Task
from dlk.sweep.queue import JobQueue
from dlk.sweep.samplers import Sampler
from dlk.sweep.space import Point, Space
from dlk.sweep.trials import Trial, Trials


class Sampling(JobQueue):
    """It writes nothing until the first `take`."""

    def __init__(self, trials: Trials, sampler: Sampler, say: Callable[[str], None]) -> None:
        self.trials, self.sampler, self.say = trials, sampler, say
        super().__init__(trials.jobs, [(job,) for job in trials.jobs if not job.is_finished])
        self._refused: set[Point] = set()
        self._wanted = {space: int(min(sampler.trials, space.size)) for space in trials.spaces}
        self._outlined: dict[Space, int] = {}
        for space in trials.spaces:
            self._say_if_exhausted(space)

    @property
    def waiting(self) -> int:
        lacking = self._lacking().items()
        return super().waiting + sum(count * space.runs_per_trial for space, count in lacking)

    def take(self) -> Task | None:
        while not self._tasks and self._lacking():
            with file_lock(self.trials.store.save_dir / ".trials.lock"):
                self._add_trial()
        if self._outlined != self._wanted:
            self._outlined = dict(self._wanted)
            planned = [PlannedGroup(s.group, [], n, s.ranges()) for s, n in self._wanted.items()]
            write_groups(self.trials.store, planned)
        return super().take()

    def _lacking(self) -> dict[Space, int]:
        """How many trials each group has yet to get."""
        known = Counter(trial.space for trial in self.trials.by_point.values())
        return {s: count - known[s] for s, count in self._wanted.items() if count > known[s]}

    def propose(self, space: Space) -> Trial | None:
        """The next trial, checked and given its folders; None if no new point can train."""
        trials = self.trials
        # Sorted, so that the order in which the trials were found has no say.
        known = sorted(trials.of(space), key=lambda trial: trial.number)
        taken = {trial.number for trial in known}
        number = next(n for n in itertools.count() if n not in taken)
        history = [trial.outcome() for trial in known]
        if len(known) + 1 == self.sampler.trials and (caution := self.sampler.caution(history)):
            self.say(caution)
        for point in self.sampler.proposals(space, number, history):
            if point in trials.by_point or point in self._refused:
                continue
            try:
                if specs := trials.checker.specs(space.runs(point)):
                    trial = Trial(space, number, point, specs)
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
        if not (lacking := self._lacking()):
            return
        # The groups take turns, so that a worker's last result is in when its group is next.
        space = max(lacking, key=lacking.__getitem__)
        trial = self.propose(space)
        if trial is None:
            self._wanted[space] -= lacking[space]
            self._say_if_exhausted(space)
            return
        # One run's record is enough to find the trial again: the plan gives its other seeds.
        recorder.reserve(trial.jobs[0], "running")
        self.trials.matcher.commit()
        self.trials.by_point[trial.point] = trial
        self.jobs += trial.jobs
        self._tasks += [(job,) for job in trial.jobs if not job.is_finished]
        for warning in [*self.trials.checker.warnings, *self.trials.matcher.warnings]:
            self.say(str(warning.as_warning()))

    def _say_if_exhausted(self, space: Space) -> None:
        if self._wanted[space] < self.sampler.trials:
            where = "".join(f" for {key}={value}" for key, value in space.group.items())
            self.say(
                f"The search has no more than {self._wanted[space]:,} points to try{where},"
                f" so it ends short of {self.sampler.trials:,} trials."
            )
