"""What a sampler chooses from: the listed settings, and the distributions beside them."""

from __future__ import annotations

import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from dlk.config import Distribution, Plan, PlannedRun, save_dir_of
from dlk.errors import Diagnostic
from dlk.runs.grouping import disagree
from dlk.runs.record import Record
from dlk.runs.spec import RunSpec
from dlk.runs.store import RunStore

Listed = tuple[tuple[str, str], ...]
"""Each listed key that is not pooled, with its value as JSON."""
Choose = Callable[[str, int], int]
"""Given a choice's name and its number of options, an option's index."""

_DIGITS = 4
_LARGEST = 2**53
_INSIDE = 0.4321
"""Where a range is probed besides its ends: no whole number, which would pass for an int."""


class TrialPoint(NamedTuple):
    """One trial's values."""

    listed: Listed
    drawn: tuple[tuple[str, float], ...]
    """Each distribution's value. Of a list that is drawn from, this is the row."""
    is_own: bool = False
    """It stands for the config's own values, where no point of the search has them."""


class TrialOutcome(NamedTuple):
    """How a trial went, over its seeds."""

    point: TrialPoint
    state: Literal["done", "pruned", "infeasible", "failed", "running"]
    loss: float = 0.0
    """The mean of the monitor, signed so that lower is better; or the shortfall from `_require`."""
    depth: int = 0
    """How far a pruned trial got: 1 or more."""


class Space:
    """The points that a sampler may propose for one group."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.distributions = plan, plan.distributions
        self.group = plan.runs[0].group
        self._lows = {key: each.low for key, each in self.distributions.items()}
        highs = {key: each.high for key, each in self.distributions.items()}
        inside = {key: _inside(each) for key, each in self.distributions.items()}
        lists = {key: len(each.options) for key, each in self.distributions.items() if each.options}
        rows = [
            {key: row % n for key, n in lists.items()} for row in range(max([0, *lists.values()]))
        ]
        probed_at = [self._lows, highs, inside, *(inside | each for each in rows)]
        grids = [self._at(values) for values in probed_at]
        probed = {run.linked.digest: run for grid in grids for run in _flat(grid)}
        self.probes = list(probed.values()) or plan.runs
        """The listed grid with the distributions at the ends and inside, to check."""
        self.runs_per_trial = max((len(runs) for g in grids for runs in g.values()), default=1)
        self.settings = {self._listed(run): run for run in self.probes}
        self._by_paths: dict[tuple[str, ...], dict[tuple[str, ...], Listed]] = defaultdict(dict)
        fixed = set.intersection(*map(set, self.settings))
        for listed, run in sorted(self.settings.items(), key=lambda item: -len(item[0])):
            varying = [pair for pair in listed if pair not in fixed]
            paths = tuple(run.paths[key] for key, _ in varying)
            self._by_paths[paths][tuple(value for _, value in varying)] = listed

    def faults(self) -> Iterator[Diagnostic]:
        """The faults of ranges that cannot be drawn from, or that `_focus` hides."""
        low_names = {run.name: run.linked.digest for run in _flat(self._at(self._lows))}
        for key, each in self.distributions.items():
            if not _is_drawable(each):
                yield Diagnostic(f'the range of "{key}" is too wide to draw from.', each.place)
            elif self.plan.focus:
                moved = _flat(self._at(self._lows | {key: each.high}))
                if any(low_names.get(r.name, r.linked.digest) != r.linked.digest for r in moved):
                    message = f'_focus gives one name to trials that differ in "{key}".'
                    yield Diagnostic(message, each.place, "Add it to _focus.")

    def runs(self, point: TrialPoint) -> list[PlannedRun]:
        """A point's runs, one for each replicate; none if `_exclude` drops the point."""
        if point.is_own:
            return self.plan.untuned()
        return self._at(self._lows | dict(point.drawn)).get(point.listed, [])

    def ranges(self) -> dict[str, list[Any]]:
        """What each key may take, as `PlannedGroup` keeps it."""
        listed: dict[str, list[Any]] = defaultdict(lambda: ["list"])
        for key, text in dict.fromkeys(pair for setting in self.settings for pair in setting):
            listed[key].append(json.loads(text))
        for key, each in self.distributions.items():
            listed[key] = (
                ["list", *each.options] if each.options else [each.kind, each.low, each.high]
            )
        return dict(listed)

    def sampled_keys(self, listed: Listed) -> list[str]:
        """The keys drawn beside these values: a block's candidate may have ranges of its own."""
        return [key for key in self.distributions if key in self.settings[listed].params]

    def choose(self, choose: Choose) -> Listed:
        """Pick key by key among the settings left, so paired and excluded values hold."""
        return self._narrow(lambda name, _, options: choose(name, len(options)))

    def choices(self, listed: Listed) -> dict[str, tuple[int, int]]:
        """The choices that lead to this setting: by name, the index and the number of options."""
        made = {}

        def follow(name: str, key: str, options: list[str]) -> int:
            made[name] = options.index(dict(listed).get(key, "")), len(options)
            return made[name][0]

        self._narrow(follow)
        return made

    def holds(self, point: TrialPoint) -> bool:
        """Whether a point lies within the ranges, as one of `start` need not."""
        ranges = ((self.distributions[key], value) for key, value in point.drawn)
        return not point.is_own and all(each.low <= value <= each.high for each, value in ranges)

    def point_of(self, record: Record | RunSpec) -> TrialPoint | None:
        """Where a run lies, even beyond the ranges; None if its group or a value is not listed."""
        if disagree(self.group, record.params):
            return None
        searched = {record.paths.get(key): value for key, value in record.params.items()}
        stored: dict[Any, Any] = record.values | searched
        for paths, settings in self._by_paths.items():
            listed = settings.get(tuple(_text(stored[p]) if p in stored else "" for p in paths))
            if listed is None:
                continue
            drawn = []
            for key in self.sampled_keys(listed):
                each = self.distributions[key]
                value: Any = stored.get(self.settings[listed].paths[key])
                if each.options:
                    rows = {_text(option): row for row, option in enumerate(each.options)}
                    value = rows.get(_text(value))
                is_whole = each.kind == "randint"
                if type(value) not in (int, int if is_whole else float):
                    return None
                drawn.append((key, value if is_whole else float(value)))
            return TrialPoint(listed, tuple(drawn))
        return None

    @functools.cached_property
    def size(self) -> float:
        """How many points there are at most; infinite with a range of floats."""
        counts = {
            key: each.high - each.low + 1 if each.kind == "randint" else math.inf
            for key, each in self.distributions.items()
        }
        return sum(math.prod(counts[k] for k in self.sampled_keys(s)) for s in self.settings)

    def every_point(self) -> Iterator[TrialPoint]:
        """All the points of a space whose size is finite."""
        for listed in self.settings:
            keys = self.sampled_keys(listed)
            ends = [self.distributions[key] for key in keys]
            for values in itertools.product(*(range(int(e.low), int(e.high) + 1) for e in ends)):
                yield TrialPoint(listed, tuple(zip(keys, values, strict=True)))

    def _narrow(self, pick: Callable[[str, str, list[str]], int]) -> Listed:
        left = [dict(listed) for listed in self.settings]
        for key in dict.fromkeys(key for listed in self.settings for key, _ in listed):
            options = list(dict.fromkeys(table.get(key, "") for table in left))
            if len(options) > 1:
                # Optuna wants the same options whenever it meets a name again.
                value = options[pick(f"{key} in {options}", key, options)]
                left = [table for table in left if table.get(key, "") == value]
        return tuple(left[0].items())

    def _listed(self, run: PlannedRun) -> Listed:
        return tuple(
            (key, _text(value))
            for key, value in run.params.items()
            if key not in self.distributions and run.roles.get(key) != "pooled"
        )

    def _at(self, values: Mapping[str, float]) -> dict[Listed, list[PlannedRun]]:
        grid = defaultdict(list)
        for run in self.plan.trial(values):
            grid[self._listed(run)].append(run)
        return grid


def rounded(distribution: Distribution, value: float) -> float:
    """A drawn value, short enough for a folder's name and fine enough for a narrow range."""
    kind, low, high, *_ = distribution
    if kind == "randint":
        return int(value)
    scale = min(high - low, value) if kind == "loguniform" else high - low
    short = round(float(value), _DIGITS - math.ceil(math.log10(scale)))
    return min(max(short, low), high) + 0.0  # -0.0 would name a folder of its own


def known_runs(plan: Plan) -> list[PlannedRun]:
    """A grid's runs, or those of the trials proposed so far, judging by the folders' names."""
    if plan.sampler is None:
        return plan.runs
    store = RunStore(Path(save_dir_of(plan.runs[0].root)).expanduser())
    if not store.read_new():
        return []
    numbered = []
    for space in map(Space, plan.by_group()):
        for name, record in store.records.items():
            point = space.point_of(record)
            if record.trial is not None and point and space.holds(point):
                runs = space.runs(point)
                if any(run.name in (name, record.name) for run in runs):
                    numbered.append((record.trial, runs))
    numbered.sort(key=lambda pair: pair[0])
    return list({run.name: run for _, runs in numbered for run in runs}.values())


def _is_drawable(distribution: Distribution) -> bool:
    kind, low, high, *_ = distribution
    return max(-low, high) <= _LARGEST if kind == "randint" else math.isfinite(high - low)


def _inside(distribution: Distribution) -> float:
    kind, low, high, *_ = distribution
    if kind == "randint":
        return (low + high) // 2
    value = low * (1 - _INSIDE) + high * _INSIDE
    short = rounded(distribution, value) if _is_drawable(distribution) else value
    return short + 0.5 if short.is_integer() and short + 0.5 < high else short


def _flat(grid: Mapping[Listed, Sequence[PlannedRun]]) -> list[PlannedRun]:
    return [run for runs in grid.values() for run in runs]


def _text(value: Any) -> str:
    return json.dumps(value, sort_keys=True)
