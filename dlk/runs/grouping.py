"""When runs are replicates of one setting, and when settings may be ranked against each other."""

from __future__ import annotations

import json
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from dlk.runs.record import Objective, Record
from dlk.runs.spec import RunSpec

SEED = "config.seed"
MISSING: Any = object()

Run = Record | RunSpec


class Comparison(NamedTuple):
    """What runs must share to be ranked against each other."""

    monitor: str
    mode: str
    data: str

    def loss(self, score: float | None) -> float:
        return Objective(self.monitor, self.mode).loss(score)


class Keys(NamedTuple):
    comparison: Comparison
    setting: Hashable
    replicate: Hashable


class Grouping:
    """Derived from the runs at hand, and never stored: old records gain new defaults."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.varying = _varying_paths(runs)
        self.pooled = {SEED, *(_following_seed(runs, self.varying) if SEED in self.varying else ())}
        self._tuned = [path for path in self.varying if path not in self.pooled]
        # Whoever searches over data_path asks for one ranking across the data sets.
        self._across_data = any("config.data_path" in run.paths.values() for run in runs)

    def keys(self, run: Run) -> Keys:
        data, weights = str(run.hashes.get("data")), str(run.hashes.get("weights"))
        comparison = Comparison(*run.objective, "" if self._across_data else data)
        values = [token(run.values.get(path, MISSING)) for path in self._tuned]
        return Keys(comparison, (comparison, data, weights, *values), token(seed_of(run)))


def is_pooled(path: str) -> bool:
    """Whether an axis over this path is averaged over, and never chosen."""
    return path == SEED


def seed_of(run: Run) -> Any:
    return run.values.get(SEED, 0)


def token(value: Any) -> Hashable:
    """Equal for equal values. To Lightning 1 and 1.0 differ, so they do here too."""
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    return None if value is MISSING else repr(value)


def _varying_paths(runs: Sequence[Run]) -> list[str]:
    first = runs[0].values if runs else {}
    steady = dict(first)
    every = dict.fromkeys(first)
    for run in runs:
        if run.values.keys() != first.keys():
            every.update(dict.fromkeys(run.values))
        get = run.values.get
        for path in [
            p for p, v in steady.items() if (w := get(p, MISSING)) != v or type(w) is not type(v)
        ]:
            del steady[path]
    return [path for path in every if path not in steady]


def _following_seed(runs: Sequence[Run], varying: list[str]) -> list[str]:
    """The seeds of components that a link fills from the run's."""
    named = [path for path in varying if path.endswith(("seed", "random_state"))]
    return [p for p in named if all(r.values.get(p, seed_of(r)) == seed_of(r) for r in runs)]
