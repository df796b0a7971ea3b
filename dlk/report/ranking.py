"""Who may win. The leaderboard, the table, the charts, stages and `dlk clean` all go by this.

Runs are pooled into settings. A setting is ranked only against those that share its `Comparison`:
the same study, code, data and measure. Among these its `Standing` comes first, and then its mean.
"""

from __future__ import annotations

import enum
import re
import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from dlk.config import Requirement
from dlk.report.noise import Losses, Stat
from dlk.runs.grouping import MISSING, Comparison, Grouping, Run, group, group_key, token
from dlk.runs.record import FINISHED, Objective
from dlk.runs.store import STATES, StoredRun, is_number

UNFINISHED = ("running", "interrupted")
LOSS_BLOCK = "task.imodel.loss."
"""How the paths begin that define an imodel's `val_loss`."""

_DATAMODULE = "task.datamodule.config."
_SHAPES_THE_SCORED = re.compile(
    rf"{_DATAMODULE}(label|label_separator|tag_column|split_column|split_by|order_by|folds|repeats)"
)
_SHAPES_THE_LOSS = re.compile(
    r"(?:^|[._])(?:loss|losses|criterion|label_smoothing|(?:class|pos)_weights?)(?:[._]|$)"
)


class Standing(enum.IntEnum):
    """What a setting's mean is worth, best first."""

    COMPLETE = enum.auto()
    OPEN = enum.auto()
    """Some of its replicates are unfinished."""
    DROPPED = enum.auto()
    """It left a race, or a setting with more replicates beats it on those that it has."""
    LOST = enum.auto()
    """Some of its replicates failed, diverged, were pruned or have no score."""
    INFEASIBLE = enum.auto()
    """Its means break `_require`. From here on a setting has no rank, and cannot win."""
    UNRANKED = enum.auto()


class Setting:
    """The runs that are replicates of one another."""

    def __init__(self, replicates: Mapping[StoredRun, Hashable], comparison: Comparison) -> None:
        self.runs = sorted(replicates, key=_precedence)
        self.comparison = comparison
        self.group = group(self.runs[0].record)
        self.group_key = group_key(self.runs[0].record)
        self.state = min((run.state for run in self.runs), key=STATES.index)
        finished = [run for run in self.runs if run.state == self.state and run.state in FINISHED]
        self.counted: dict[Hashable, StoredRun] = {}
        """The runs in the means, by replicate: each counts once, even if its folder was copied."""
        for run in [run for run in finished if run.score is not None] or finished:
            self.counted.setdefault(replicates[run], run)
        self.score = self.stat(comparison.monitor)
        is_scoreless = not self.score and any(comparison.monitor in r.metrics for r in finished)
        self.n = 0 if is_scoreless else len(self.counted)
        left_out = {replicates[r]: r for r in self.runs if replicates[r] not in self.counted}
        self.missing = list(left_out.values()) if self.state == "done" else []
        """The replicates that a finished setting's means leave out."""
        self.lost = [run for run in self.missing if run.state not in UNFINISHED]
        self.dropped_out = all(run.record.dropped_out for run in self.runs)
        self.rank: int | None = None
        if self.state != "done" or not self.score:
            self.standing = Standing.UNRANKED
        elif self.missing:
            self.standing = Standing.LOST if self.lost else Standing.OPEN
        else:
            self.standing = Standing.DROPPED if self.dropped_out else Standing.COMPLETE

    @property
    def cells(self) -> dict[str, Any]:
        return self.runs[0].cells

    @property
    def first(self) -> StoredRun:
        """The run that stands for the setting, among the finished if any is."""
        return next(iter(self.counted.values()), self.runs[0])

    @property
    def is_stale(self) -> bool:
        return self.comparison.stale

    @property
    def is_infeasible(self) -> bool:
        return self.standing is Standing.INFEASIBLE

    @property
    def left_race(self) -> bool:
        """Whether it left a race for being behind, and not for a failure or for `_require`."""
        return self.dropped_out and self.standing is Standing.DROPPED

    @property
    def tier(self) -> tuple[Standing, int, int]:
        """What places a setting before its mean does. Means decide only within one tier."""
        stayed = self.n if self.standing is Standing.DROPPED else 0
        return self.standing, len(self.lost) if self.standing is Standing.LOST else 0, -stayed

    @property
    def loss(self) -> float:
        return self.comparison.loss(self.score.mean if self.score else None)

    def values(self, metric: str) -> dict[Hashable, float]:
        pairs = ((replicate, run.value(metric)) for replicate, run in self.counted.items())
        return {replicate: value for replicate, value in pairs if is_number(value)}

    def losses(self, metric: str, mode: str) -> Losses:
        loss = Objective(metric, mode).loss
        return {replicate: loss(value) for replicate, value in self.values(metric).items()}

    def stat(self, metric: str) -> Stat | None:
        values = [x for run in self.counted.values() if is_number(x := run.value(metric))]
        return Stat.of(values) if values else None

    def shortfall(self, required: Requirement | None) -> float | None:
        """How far the setting's means are from meeting `_require`; None if they meet it."""
        if required is None:
            return None
        return required.shortfall({n: stat.mean for n in required.names if (stat := self.stat(n))})


def pool(runs: Sequence[StoredRun], grouping: Grouping) -> list[Setting]:
    """The settings of these runs, not yet ranked. Stale runs never pool with fresh ones."""
    varying = [path for path in grouping.varying if path not in grouping.pooled]
    scored = list(filter(shapes_the_scored, varying))
    losses = [path for path in varying if path.startswith(LOSS_BLOCK)]
    latest = max(((r.record.started, r.record.study) for r in runs if r.record.study), default=None)
    pools: dict[tuple[Comparison, Hashable], dict[StoredRun, Hashable]] = defaultdict(dict)
    for run in runs:
        record, keys = run.record, grouping.keys(run.record)
        paths = scored + losses if record.monitor == "val_loss" else scored
        measure = {path: token(record.values.get(path, MISSING)) for path in paths}
        comparison = keys.comparison._replace(
            study=record.study or (latest[1] if latest else ""),
            stale=bool(record.stale),
            measure=(*measure.items(), ("score", token(record.score))),
        )
        pools[comparison, keys.setting][run] = keys.replicate
    return [Setting(replicates, comparison) for (comparison, _), replicates in pools.items()]


def best_first(settings: Iterable[Setting]) -> list[Setting]:
    """Order and rank one group's settings. The comparison that holds its winner comes first."""
    rankings = sorted(by_comparison(settings).values(), key=_claim, reverse=True)
    for ranking in rankings:
        _mark_infeasible(ranking)
        _mark_outdone(ranking)
        ranking.sort(key=lambda setting: (setting.tier, STATES.index(setting.state), setting.loss))
        if ranking[0].is_stale <= rankings[0][0].is_stale:
            for rank, setting in enumerate(ranking, 1):
                setting.rank = rank if setting.standing < Standing.INFEASIBLE else None
    return [setting for ranking in rankings for setting in ranking]


def by_comparison(settings: Iterable[Setting]) -> dict[Comparison, list[Setting]]:
    """The settings that are ranked against each other, in their order."""
    rankings = defaultdict(list)
    for setting in settings:
        rankings[setting.comparison].append(setting)
    return dict(rankings)


def rivals(rankings: Sequence[list[Setting]]) -> list[list[Setting]]:
    """The first of a group's rankings, and those that it does not replace. With two, nothing wins.

    A later search of a study replaces an earlier one, as a fine-tune on other data does. Another
    study does not, nor does one search whose own settings differ in their data or their measure.
    """
    top = rankings[0][0]

    def is_rival(other: Setting) -> bool:
        is_same_search = other.first.record.params.keys() == top.first.record.params.keys()
        return bool(other.rank) and (
            is_same_search or other.comparison.study != top.comparison.study
        )

    return [rankings[0], *(ranking for ranking in rankings[1:] if is_rival(ranking[0]))]


def requirement(settings: Iterable[Setting]) -> Requirement | None:
    """The `_require` of the last command that had any of these settings."""
    records = (run.record for setting in settings for run in setting.runs)
    text = max(records, key=lambda record: record.started).require
    return Requirement(text) if text else None


def shapes_the_scored(path: str) -> bool:
    """Whether this value decides which examples and labels a run is scored on."""
    return bool(_SHAPES_THE_SCORED.fullmatch(path))


def loss_shapers(runs: Sequence[Run], metric: str) -> list[str]:
    """Where `metric` is a loss, the paths that differ in these runs and, by name, shape a loss."""
    if "loss" not in metric.lower():
        return []
    paths = filter(_SHAPES_THE_LOSS.search, dict.fromkeys(p for run in runs for p in run.values))
    found = [p for p in paths if len({token(run.values.get(p, MISSING)) for run in runs}) > 1]
    found = [path for path in found if not any(path in run.pooled for run in runs)]
    if all(run.values.get("task.imodel._name") == "seq2seq" for run in runs):
        # It smooths the labels in training only.
        found = [path for path in found if path != "task.imodel.config.label_smoothing"]
    # The choice of a loss implies its parameters.
    return [path for path in found if path.endswith("._name")] or found


def _precedence(run: StoredRun) -> tuple[float, float]:
    """Orders replicates by seed. Of folds in time the latest leads, as it has seen the most."""
    values = run.record.values
    fold = values.get(f"{_DATAMODULE}fold") if values.get(f"{_DATAMODULE}order_by") else 0
    return -fold if is_number(fold) else 0, run.seed if is_number(run.seed) else 0


def _claim(ranking: list[Setting]) -> tuple[bool, bool, bool, str]:
    """Orders a group's rankings: one with results first, then a fresh one, then the latest."""
    is_done = any(setting.state == "done" for setting in ranking)
    is_scored = any(setting.standing < Standing.UNRANKED for setting in ranking)
    started = max(run.record.started for setting in ranking for run in setting.runs)
    return is_done, not ranking[0].is_stale, is_scored, started


def _mark_infeasible(ranking: list[Setting]) -> None:
    if required := requirement(ranking):
        for setting in (each for each in ranking if each.standing < Standing.UNRANKED):
            if setting.shortfall(required) is not None:
                setting.standing = Standing.INFEASIBLE


def _mark_outdone(ranking: list[Setting]) -> None:
    """A setting must not lead only because it lacks the replicates that are hard for all."""
    by_replicates = defaultdict(list)
    for setting in ranking:
        if setting.standing is Standing.COMPLETE:
            by_replicates[frozenset(setting.counted)].append(setting)

    def loss_on(replicates: frozenset[Hashable], setting: Setting) -> float:
        losses = setting.losses(setting.comparison.monitor, setting.comparison.mode)
        return statistics.mean(losses[replicate] for replicate in replicates)

    for own, settings in by_replicates.items():
        fuller = [s for theirs, some in by_replicates.items() if theirs > own for s in some]
        if fuller:
            bar = min(loss_on(own, setting) for setting in fuller)
            for setting in (each for each in settings if loss_on(own, each) > bar):
                setting.standing = Standing.DROPPED
