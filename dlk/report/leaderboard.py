"""Runs pooled into settings, and ranked within their groups."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.report.columns import ValueColumn, fill_columns
from dlk.report.noise import Lead, Losses, Stat, weigh
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.grouping import MISSING, SEED, Comparison, Grouping, group, group_key, token
from dlk.runs.plan import PlannedGroup, read_or_empty
from dlk.runs.plan import read as read_plan
from dlk.runs.record import Objective
from dlk.runs.store import STATES, RunStore, StoredRun, is_number

UNFINISHED = ("running", "interrupted")


class Setting:
    """The runs that are replicates of one another."""

    def __init__(self, replicates: Mapping[StoredRun, Hashable], comparison: Comparison) -> None:
        self.runs = sorted(
            replicates, key=lambda run: (run.seed if is_number(run.seed) else 0, run.record.stale)
        )
        self.comparison = comparison
        self.group = group(self.runs[0].record)
        self.group_key = group_key(self.runs[0].record)
        self.state = min((run.state for run in self.runs), key=STATES.index)
        self.rank: int | None = None
        finished = [r for r in self.runs if r.state == self.state and r.state in ("done", "pruned")]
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

    @property
    def cells(self) -> dict[str, Any]:
        return self.runs[0].cells

    @property
    def first(self) -> StoredRun:
        """The run that stands for the setting: its lowest seed, among the finished if any is."""
        return next(iter(self.counted.values()), self.runs[0])

    @property
    def is_stale(self) -> bool:
        return any(run.record.stale for run in self.runs)

    def values(self, metric: str) -> dict[Hashable, float]:
        pairs = ((replicate, run.metrics.get(metric)) for replicate, run in self.counted.items())
        return {replicate: value for replicate, value in pairs if is_number(value)}

    def losses(self, metric: str, mode: str) -> Losses:
        loss = Objective(metric, mode).loss
        return {replicate: loss(value) for replicate, value in self.values(metric).items()}

    def stat(self, metric: str) -> Stat | None:
        values = [x for run in self.counted.values() if is_number(x := run.metrics.get(metric))]
        return Stat.of(values) if values else None


@dataclass
class Leaderboard:
    """The settings of a save_dir, or of one stage. Each of its `groups` has its own winner."""

    save_dir: Path
    settings: list[Setting]
    """Best first, group by group. A group's first comparison is the one that has its winner."""
    columns: list[ValueColumn]
    grouping: Grouping
    damaged: list[Diagnostic]
    planned: dict[Hashable, PlannedGroup]
    stage: str | None = None

    @cached_property
    def groups(self) -> list[Leaderboard]:
        """A leaderboard for each group. Without compared axes, this is the only one."""
        parts = [list(some) for _, some in itertools.groupby(self.settings, lambda s: s.group_key)]
        return [replace(self, settings=some, damaged=[]) for some in parts] if parts[1:] else [self]

    @cached_property
    def compared(self) -> list[str]:
        """The compared axes, as keys of `params`."""
        return list(dict.fromkeys(key for setting in self.settings for key in setting.group))

    @property
    def group(self) -> dict[str, Any]:
        """The compared values, if all the settings share them."""
        return self.settings[0].group if self.settings and not self.groups[1:] else {}

    @property
    def plan(self) -> PlannedGroup:
        """What the last command planned for this board's group. The board has only one."""
        return self.planned.get(self.settings[0].group_key) or PlannedGroup()

    @cached_property
    def to_go(self) -> tuple[int, str] | None:
        """How many of one group's "trial"s, or else of its "run"s, have yet to end, if any."""
        runs = [run for run, _ in self.runs]
        trials = self.plan.trials - len({run.record.trial for run in runs} - {None})
        left = len({*self.plan.runs} - {run.name for run in runs})
        left += sum(run.state in UNFINISHED for run in runs)
        return (trials, "trial") if trials > 0 else (left, "run") if left else None

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return list(dict.fromkeys(setting.comparison for setting in self.settings))

    @cached_property
    def ranked(self) -> list[Setting]:
        """The settings that could win, best first. Nothing wins across groups."""
        could_win = () if self.groups[1:] else self.settings
        return [s for s in could_win if s.rank and s.comparison == self.comparisons[0]]

    @cached_property
    def best(self) -> Setting | None:
        """The winning setting. A lone finished one needs no score to win."""
        done = [s for s in self.settings if s.state == "done" and not self.groups[1:]]
        return self.ranked[0] if self.ranked else done[0] if len(done) == 1 else None

    @cached_property
    def best_run(self) -> StoredRun | None:
        return self.best.first if self.best else None

    @property
    def winner(self) -> RunFolder | None:
        """The lowest finished seed of the setting with the best mean."""
        return self.best_run.folder if self.best_run else None

    @cached_property
    def leads(self) -> dict[Setting, Lead]:
        """The winner's lead over each other setting that could win."""
        losses = [s.losses(s.comparison.monitor, s.comparison.mode) for s in self.ranked]
        leads = weigh(losses[0], losses[1:]) if losses else []
        return dict(zip(self.ranked[1:], leads, strict=True))

    @cached_property
    def runs(self) -> list[tuple[StoredRun, Setting]]:
        """Each run with its setting, group by group, by the run's own score."""
        if self.groups[1:]:
            return [pair for each in self.groups for pair in each.runs]
        order = {comparison: index for index, comparison in enumerate(self.comparisons)}

        def place(pair: tuple[StoredRun, Setting]) -> tuple[int, int, float]:
            run, comparison = pair[0], pair[1].comparison
            return order[comparison], STATES.index(run.state), comparison.loss(run.score)

        return sorted(((run, s) for s in self.settings for run in s.runs), key=place)

    def rows(self, per_run: bool) -> Sequence[tuple[StoredRun | None, Setting]]:
        """The rows of its table: each run with its setting, or each setting alone."""
        return self.runs if per_run else [(None, setting) for setting in self.settings]

    @cached_property
    def setting_columns(self) -> list[ValueColumn]:
        return [column for column in self.columns if column.path not in self.grouping.pooled]

    @cached_property
    def tuned_columns(self) -> list[ValueColumn]:
        """What sets a group's settings apart, without the values that the group itself implies."""
        if not self.compared:
            return self.setting_columns
        searched = {key for run, _ in self.runs for key in run.record.params} - {*self.compared}
        return [
            column
            for column in self.setting_columns
            if column.label in searched
            or len({token(s.cells.get(column.label, MISSING)) for s in self.settings}) > 1
        ]

    @cached_property
    def replicate_noun(self) -> str:
        """What to call one of the things that a mean is over."""
        pooled = {column.path for column in self.columns} & self.grouping.pooled
        return "seed" if pooled <= {SEED} else "replicate"

    @cached_property
    def metrics(self) -> list[str]:
        """Every metric's name: the monitor first, and each test metric after its validation one."""
        names = dict.fromkeys(comparison.monitor for comparison in self.comparisons)
        for run, _ in self.runs:
            names.update(dict.fromkeys(run.metrics))
        monitors = {comparison.monitor for comparison in self.comparisons}
        leading = sorted(names, key=lambda n: (n not in monitors, not n.startswith("val")))
        paired = (
            each for name in leading for each in (name, test_metric_for(name)) if each in names
        )
        return list(dict.fromkeys(paired))


def test_metric_for(metric: str) -> str:
    """The test metric that goes with a validation metric: `test/acc` for `val/acc`."""
    prefix = next((p for p in ("validation", "valid", "val") if metric.startswith(p)), None)
    return f"test{metric.removeprefix(prefix)}" if prefix else metric


def count_states(runs: Iterable[StoredRun]) -> dict[str, int]:
    counts = Counter(run.state for run in runs)
    return {state: counts[state] for state in STATES if state in counts}


def load(save_dir: Path, names: Collection[str] | None = None) -> Leaderboard:
    """The leaderboard of the runs in `save_dir`, or of those in `names`."""
    return rank(save_dir, *RunStore(save_dir).runs(names))


def load_or_refuse(path: Path) -> list[Leaderboard]:
    """The leaderboards of a save_dir's stages, or of one run. Refuses a path without runs."""
    if RunFolder(path).is_run():
        run = path if path.name not in ("", "..") else path.resolve()
        boards = [load(run.parent, [run.name])]
    else:
        own = load(path)
        # A damaged plan is among `own`'s faults, and must not hide its runs.
        names = read_or_empty(path).stages
        staged = [replace(load(path / name), stage=name) for name in names]
        boards = [own, *staged] if own.settings or own.damaged else staged
    if not any(board.settings for board in boards):
        raise ConfigError(
            *[fault for board in boards for fault in board.damaged] or [no_runs(path)]
        )
    return boards


def no_runs(path: Path) -> Diagnostic:
    hint = "Give the save_dir of a config that dlk-train has begun to train."
    if not path.is_dir():
        return Diagnostic(
            "is not a folder." if path.exists() else "does not exist.", Place(str(path)), hint
        )
    for inner in list_folders(path)[:100]:
        if any(folder.is_run() for folder in list_folders(inner.path)[:10]):
            hint = f"Did you mean {inner.path}?"
            break
    return Diagnostic("holds no runs.", Place(str(path)), hint)


def rank(save_dir: Path, runs: list[StoredRun], damaged: list[Diagnostic]) -> Leaderboard:
    grouping = Grouping([run.record for run in runs])
    columns = fill_columns(runs, grouping)
    pools: dict[tuple[Comparison, Hashable], dict[StoredRun, Hashable]] = defaultdict(dict)
    for run in runs:
        keys = grouping.keys(run.record)
        pools[keys.comparison, keys.setting][run] = keys.replicate
    groups: dict[Hashable, list[Setting]] = defaultdict(list)
    for (comparison, _), replicates in pools.items():
        setting = Setting(replicates, comparison)
        groups[setting.group_key].append(setting)
    try:
        planned = read_plan(save_dir).groups
    except ConfigError as error:
        planned, damaged = {}, [*damaged, *error.faults]
    settings = [s for key in {**planned, **groups} for s in _best_first(groups.get(key, []))]
    return Leaderboard(save_dir, settings, columns, grouping, damaged, planned)


def _best_first(settings: list[Setting]) -> list[Setting]:
    """Rank one group's settings, with the comparison that was trained last on top."""
    latest: dict[Comparison, tuple[bool, str]] = {}
    for setting in settings:
        scored = setting.state == "done" and setting.score is not None
        recency = scored, max(run.record.started for run in setting.runs)
        latest[setting.comparison] = max(recency, latest.get(setting.comparison, recency))
    order = {c: i for i, c in enumerate(sorted(latest, key=latest.__getitem__, reverse=True))}

    def place(setting: Setting) -> tuple[int, int, float]:
        loss = setting.comparison.loss(setting.score.mean if setting.score else None)
        return order[setting.comparison], STATES.index(setting.state), loss

    settings = sorted(settings, key=place)
    ranks: Counter[Comparison] = Counter()
    for setting in settings:
        if setting.state == "done" and setting.score:
            ranks[setting.comparison] += 1
            setting.rank = ranks[setting.comparison]
    return settings
