"""When runs are replicates of one setting, and when settings may be ranked against each other."""

from __future__ import annotations

import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from dlk.config import paths
from dlk.hashing import hash_json
from dlk.runs.identity import BUDGET_PATHS
from dlk.runs.record import REPEATS, Objective, Record
from dlk.runs.spec import RunSpec

SEED, DATA, _FOLD = map(paths.dotted, (paths.SEED, paths.DATA, paths.FOLD))
_CADENCE = ("check_val_every_n_epoch", "val_check_interval", "itersize", "limit_train_batches")
"""What decides how much training lies between two validations."""
MISSING: Any = object()

Run = Record | RunSpec


class Comparison(NamedTuple):
    """What runs must share to be ranked against each other."""

    monitor: str
    mode: str
    data: str
    study: str = ""
    """This and the fields below are filled in by `report.ranking`, for stored runs."""
    stale: bool = False
    measure: tuple[tuple[str, Hashable], ...] = ()
    """The values that decide what the monitor measures, such as the label or the loss."""

    def loss(self, score: float | None) -> float:
        return Objective(self.monitor, self.mode).loss(score)


class RunKeys(NamedTuple):
    comparison: Comparison
    setting: Hashable
    replicate: Hashable


class Grouping:
    """Sorts runs into settings. It is derived from the runs at hand, and never stored."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self.varying = _varying_paths(runs)
        self._seeds = {SEED, *(_following_seed(runs, self.varying) if SEED in self.varying else ())}
        self._pooled: dict[tuple[str, ...], set[str]] = {}
        self.pooled = self._seeds.union(*(self._pooled_in(run) for run in runs))
        """Every path in which some replicates differ."""
        dated = sorted(runs, key=lambda run: run.started if isinstance(run, Record) else "")
        self._latest_data = {_data_set(r): r.hashes.get("data") for r in dated if DATA in r.pooled}

    def keys(self, run: Run) -> RunKeys:
        pooled = self._pooled_in(run)
        data = str(run.hashes.get("data"))
        # Of a pooled data set that has changed, the older runs stay apart.
        is_data_pooled = self._latest_data.get(_data_set(run)) == data if DATA in pooled else False
        shared_data = "" if is_data_pooled else data
        comparison = Comparison(*run.objective, shared_data)
        # The replicates of a later stage start from the weights of different replicates.
        start = run.follows[-1]["setting"] if run.follows else str(run.hashes.get("weights"))
        tokens = [(path, token(run.values.get(path, MISSING))) for path in self.varying]
        values = [None if path in pooled else value for path, value in tokens]
        setting = (comparison, group_key(run), shared_data, start, *values, *_tuned_in_pooled(run))
        return RunKeys(comparison, setting, replicate_key(run))

    def _pooled_in(self, run: Run) -> set[str]:
        listed = tuple(run.pooled)
        if listed not in self._pooled:
            inside = (path for path in self.varying if touches(path, listed))
            self._pooled[listed] = {*self._seeds, *listed, *inside}
        return self._pooled[listed]


def group(run: Run) -> dict[str, Any]:
    """The compared values. Nothing is ever chosen between runs that differ in them."""
    return {key: value for key, value in run.params.items() if run.roles.get(key) == "compared"}


def group_key(run: Run) -> Hashable:
    return token(found) if (found := group(run)) else None


def tuned_key(run: Run) -> str:
    """Equal for the runs of one search that differ only in pooled values, stored or not."""
    return hash_json({k: v for k, v in run.params.items() if run.roles.get(k) != "pooled"})[:12]


def pooled_values(run: Run) -> dict[str, Any]:
    """The searched values that set a run apart from its replicates with the same seed, by path."""
    keys = (key for key in run.params if run.roles.get(key) == "pooled")
    return {run.paths[key]: run.params[key] for key in keys if run.paths.get(key, SEED) != SEED}


def replicate_key(run: Run) -> tuple[Hashable, Hashable]:
    """A key that is equal for the runs of different settings that have the same seed and fold."""
    return token(seed_of(run)), stratum(run)


def stratum(run: Run) -> Hashable:
    """A key that is equal for the replicates that differ in their seed alone."""
    if not run.pooled:
        return None
    fold = {_FOLD: run.values.get(_FOLD)} if _FOLD in run.pooled else {}
    return token(values) if (values := fold | pooled_values(run)) else None


def setting_digest(spec: RunSpec, *, with_budget: bool) -> str:
    """A hash that a setting's replicates share, whatever other runs and defaults are added."""
    left_out = [SEED, REPEATS, *spec.pooled, *(() if with_budget else BUDGET_PATHS)]
    values = {
        path: value
        for path, value in spec.values.items()
        if path not in spec.defaults and not touches(path, left_out)
    }
    start = spec.follows[-1]["setting"] if spec.follows else spec.hashes.get("weights")
    return hash_json([values, _tuned_in_pooled(spec), _unpooled_data(spec), start])[:16]


def bracket_key(spec: RunSpec) -> Hashable:
    """A key for the runs whose scores a pruner can compare after as many validations."""
    cadence = [spec.values.get(f"task.manager.config.{key}") for key in _CADENCE]
    return spec.save_dir, spec.objective, group_key(spec), _unpooled_data(spec), token(cadence)


def disagree(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether some key has one value in the first and another in the second."""
    return any(token(value) != token(second[key]) for key, value in first.items() if key in second)


def seed_of(run: Run) -> Any:
    return run.values.get(SEED, 0)


def token(value: Any) -> Hashable:
    """A hashable form of a value. To Lightning 1 and 1.0 differ, so they do here too."""
    if isinstance(value, dict):
        return json.dumps(value, sort_keys=True)
    return None if value is MISSING else repr(value)


def _unpooled_data(spec: RunSpec) -> str | None:
    return None if DATA in spec.pooled else spec.hashes.get("data")


def _tuned_in_pooled(run: Run) -> list[tuple[str, Hashable]]:
    """The tuned values inside pooled blocks, such as a dropout while the model is pooled."""
    tuned = (key for key in run.paths if run.pooled and key not in run.roles)
    inside = (key for key in tuned if touches(run.paths[key], run.pooled))
    return [(run.paths[key], token(run.params.get(key))) for key in inside]


def _data_set(run: Run) -> Hashable:
    """What a pooled data set is known by, whatever it holds."""
    pooled = pooled_values(run)
    return group_key(run), token({DATA: pooled[DATA]} if DATA in pooled else pooled)


def touches(path: str, others: Sequence[str]) -> bool:
    """Whether `path` is one of `others`, or lies in or around one."""
    return any(f"{path}.".startswith(f"{o}.") or o.startswith(f"{path}.") for o in others)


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
