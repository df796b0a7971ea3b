"""Which point to try next. Optuna's study is built from the trials' outcomes, and never stored."""

from __future__ import annotations

import random
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from dlk.config import Distribution
from dlk.sweep.search.space import Space, TrialOutcome, TrialPoint, rounded

TrialCount = Annotated[int, Field(ge=1, le=100_000)]
Starts = str | list[str] | None
"""What to try first: "config", or the winners of a save_dir."""

_INFORMED_DRAWS = 8
_BLIND_DRAWS = 200
_MOST_TO_LIST = 200_000


class Sampler(ABC):
    """Proposes points. Its constructor's typed parameters are the `config` of `_sampler`."""

    def __init__(
        self,
        trials: TrialCount = 20,
        seed: NonNegativeInt = 0,
        start: Starts = None,
        hours: PositiveFloat | None = None,
    ) -> None:
        self.trials, self.seed, self.hours = trials, seed, hours
        self.start = [start] if isinstance(start, str) else start or []
        self._mirrors: dict[Space, _Mirror] = defaultdict(_Mirror)

    @abstractmethod
    def optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        """A new Optuna sampler. A kept one would go on where a resumed study's starts over."""

    def caution(self, history: Sequence[TrialOutcome]) -> str:
        """What the user should know, given the history from which the last trial is proposed."""
        return ""

    def proposals(
        self, space: Space, number: int, history: Sequence[TrialOutcome]
    ) -> Iterator[TrialPoint]:
        """Points for trial `number`. The caller takes the first that is new and can train."""
        rng = random.Random(f"{self.seed} {number}")
        informed = self._mirrors[space].updated(space, history)
        informed.sampler = self.optuna_sampler(rng.getrandbits(32))
        for _ in range(_INFORMED_DRAWS):
            yield _draw(informed, space)
        blind = _study(optuna.samplers.RandomSampler(rng.getrandbits(32)))
        for _ in range(_BLIND_DRAWS):
            yield _draw(blind, space)
        if space.size <= _MOST_TO_LIST:  # random draws would be slow to find the last few
            yield from rng.sample(points := list(space.every_point()), len(points))


class Random(Sampler):
    """Draws `trials` points independently."""

    def optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        return optuna.samplers.RandomSampler(seed)

    def proposals(
        self, space: Space, number: int, history: Sequence[TrialOutcome]
    ) -> Iterator[TrialPoint]:
        return super().proposals(space, number, ())


class TPE(Sampler):
    """Draws at random until `startup` trials have ended, and then near the best ones so far."""

    def __init__(
        self,
        trials: TrialCount = 20,
        seed: NonNegativeInt = 0,
        startup: PositiveInt = 10,
        start: Starts = None,
        hours: PositiveFloat | None = None,
    ) -> None:
        super().__init__(trials, seed, start, hours)
        self.startup = startup

    def caution(self, history: Sequence[TrialOutcome]) -> str:
        if sum(outcome.state != "running" for outcome in history) >= self.startup:
            return ""
        return (
            f"Every trial so far is a random one: tpe learns once {self.startup} have ended."
            " Raise _sampler.trials, or lower _sampler.startup."
        )

    def optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        # The constant liar steers away from the trials that other workers have in hand. Before
        # Optuna 5, it and `multivariate` warn that they are experimental.
        experimental = optuna.exceptions.ExperimentalWarning
        with warnings.catch_warnings(action="ignore", category=experimental):
            return optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=self.startup, multivariate=True, constant_liar=True
            )


class _Mirror:
    """One group's trials as an Optuna study. It is kept, as adding a trial is slow."""

    def __init__(self) -> None:
        self.study = _study()
        self._added: dict[TrialOutcome, int] = {}

    def updated(self, space: Space, history: Sequence[TrialOutcome]) -> optuna.Study:
        if any(old.state != "running" for old in self._added.keys() - history):  # it was retried
            self.study, self._added = _study(), {}
        for ended in self._added.keys() - history:
            self.study.tell(self._added.pop(ended), state=TrialState.FAIL)  # which TPE ignores
        number = len(self.study.get_trials(deepcopy=False))
        for outcome in history:
            if outcome not in self._added and space.holds(outcome.point):
                self.study.add_trial(_frozen(space, outcome))
                self._added[outcome], number = number, number + 1
        return self.study


def _study(sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        return optuna.create_study(sampler=sampler, study_name="dlk")
    finally:
        optuna.logging.set_verbosity(verbosity)


def _draw(study: optuna.Study, space: Space) -> TrialPoint:
    trial = study.ask()
    listed = space.choose(lambda name, count: trial.suggest_categorical(name, range(count)))
    drawn = []
    for key in space.sampled_keys(listed):
        each = space.distributions[key]
        if each.options:
            value: float = trial.suggest_categorical(key, range(len(each.options)))
        elif each.kind == "randint":
            value = trial.suggest_int(key, int(each.low), int(each.high))
        else:
            value = trial.suggest_float(key, each.low, each.high, log=each.kind == "loguniform")
        drawn.append((key, rounded(each, value)))
    study.tell(trial, state=TrialState.FAIL)  # so that the next draw ignores it
    return TrialPoint(listed, tuple(drawn))


def _frozen(space: Space, outcome: TrialOutcome) -> optuna.trial.FrozenTrial:
    params: dict[str, Any] = dict(outcome.point.drawn)
    distributions = {key: _distribution(space.distributions[key]) for key in params}
    for name, (index, count) in space.choices(outcome.point.listed).items():
        params[name], distributions[name] = index, CategoricalDistribution(range(count))
    endings: dict[str, dict[str, Any]] = {
        "done": {"value": outcome.loss},
        "running": {"state": TrialState.RUNNING},
        "pruned": {
            "state": TrialState.PRUNED,
            "intermediate_values": {outcome.depth: outcome.loss},
        },
        # After the pruned ones, and by the shortfall, as Optuna ranks what breaks a constraint.
        "infeasible": {"state": TrialState.PRUNED, "intermediate_values": {0: outcome.loss}},
        # TPE ignores FAIL, and would go back there. Pruned with no value, a trial ranks last.
        "failed": {"state": TrialState.PRUNED},
    }
    return create_trial(params=params, distributions=distributions, **endings[outcome.state])


def _distribution(written: Distribution) -> optuna.distributions.BaseDistribution:
    if written.options:
        return CategoricalDistribution(range(len(written.options)))
    if written.kind == "randint":
        return IntDistribution(int(written.low), int(written.high))
    return FloatDistribution(written.low, written.high, log=written.kind == "loguniform")
