"""A save_dir's settings in the order of `ranking`, with what every report asks of them."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean
from dlk.report import ranking
from dlk.report.columns import ValueColumn, fill_columns, short_names
from dlk.report.digits import COUNTERS, Digits
from dlk.report.noise import Lead, weigh
from dlk.report.ranking import UNFINISHED, Setting, Standing
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.grouping import MISSING, SEED, Comparison, Grouping, token
from dlk.runs.plan import PlannedGroup, read_or_empty
from dlk.runs.plan import read as read_plan
from dlk.runs.record import usual_mode
from dlk.runs.store import COSTS, STATES, RunStore, StoredRun

Row = tuple[StoredRun | None, Setting]
"""A row of the leaderboard: a run with its setting, or a setting alone."""
_TOLD_APART = 20
"""A metric gets enough digits for this many of a leaderboard's first settings."""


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
    def rankings(self) -> dict[Comparison, list[Setting]]:
        """One group's settings, by what they are ranked against."""
        return ranking.by_comparison(self.settings)

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return list(self.rankings)

    @cached_property
    def rivals(self) -> list[list[Setting]]:
        """The ranking that has a group's winner, or the several that keep it from having one."""
        return ranking.rivals(list(self.rankings.values())) if self.settings else []

    @cached_property
    def ranked(self) -> list[Setting]:
        """The settings that could win, best first. Nothing wins across groups."""
        is_decided = not self.groups[1:] and len(self.rivals) == 1
        return [setting for setting in self.rivals[0] if setting.rank] if is_decided else []

    @cached_property
    def best(self) -> Setting | None:
        """The winning setting. A lone finished one needs no score to win."""
        if self.ranked or self.groups[1:]:
            return next(iter(self.ranked), None)
        done = [setting for setting in self.settings if setting.state == "done"]
        done = [setting for setting in done if setting.is_stale == done[0].is_stale]
        return done[0] if len(done) == 1 and done[0].standing is Standing.UNRANKED else None

    @cached_property
    def best_run(self) -> StoredRun | None:
        return self.best.first if self.best else None

    @property
    def winner(self) -> RunFolder | None:
        """The folder of the run that stands for the winning setting."""
        return self.best_run.folder if self.best_run else None

    @cached_property
    def leads(self) -> dict[Setting, Lead]:
        """The winner's lead over each setting that it can fairly be tested against."""
        if not self.ranked:
            return {}
        best, *others = self.ranked
        fair = (best.standing, Standing.DROPPED)
        others = [each for each in others if each.standing in fair and not each.dropped_out]
        ours, *theirs = (s.losses(s.comparison.monitor, s.comparison.mode) for s in (best, *others))
        looks = max(best.first.record.race - 1, 1)
        return dict(zip(others, weigh(ours, theirs, looks), strict=True))

    @cached_property
    def runs(self) -> list[tuple[StoredRun, Setting]]:
        """Each run with its setting, group by group, by its own score if it meets `_require`."""
        if self.groups[1:]:
            return [pair for each in self.groups for pair in each.runs]
        order = {comparison: index for index, comparison in enumerate(self.comparisons)}

        def place(pair: tuple[StoredRun, Setting]) -> tuple[int, int, bool, float]:
            run, kind = pair[0], pair[1].comparison
            return order[kind], STATES.index(run.state), pair[1].is_infeasible, kind.loss(run.score)

        return sorted(((run, s) for s in self.settings for run in s.runs), key=place)

    def rows(self, per_run: bool) -> Sequence[Row]:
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
        """Each reported metric: the monitor first, a test metric after its validation one."""
        names = dict.fromkeys(comparison.monitor for comparison in self.comparisons)
        for run, _ in self.runs:
            names.update(dict.fromkeys(run.metrics))
        monitors = {comparison.monitor for comparison in self.comparisons}
        leading = sorted(
            names, key=lambda n: (n not in monitors, not n.startswith("val"), n in COUNTERS)
        )
        paired = (e for name in leading for e in (name, test_metric_for(name)) if e in names)
        return list(dict.fromkeys(paired))

    @cached_property
    def costs(self) -> list[str]:
        """Those of `COSTS` that dlk measured for some run, and no run reports itself."""
        unreported = (name for name in COSTS if name not in self.metrics)
        return [n for n in unreported if any(run.value(n) is not None for run, _ in self.runs)]

    @cached_property
    def digits(self) -> dict[str, Digits]:
        """The format of each metric and cost. Seconds differ by chance, and get no more digits."""
        leaders = self.settings[:_TOLD_APART]
        return {
            name: Digits.of(name, (s.stat(name) for s in leaders if name != "seconds"))
            for name in self.metrics + self.costs
        }

    @cached_property
    def short(self) -> dict[str, str]:
        """For each column's label and each compared axis, its shortest name that is clear."""
        labels = [*(column.label for column in self.columns), *self.compared]
        return short_names(dict.fromkeys([*labels, *self.metrics, *COSTS, "n", "state", "name"]))

    def mode(self, metric: str) -> str | None:
        """Which end of a metric is best, if a monitor or its name tells."""
        for comparison in self.comparisons:
            if test_metric_for(metric) == test_metric_for(comparison.monitor):
                return comparison.mode
        return "min" if metric in COSTS else usual_mode(metric)


def check_metric(boards: Sequence[Leaderboard], flag: str, name: str) -> None:
    """Refuse a name that is no metric or cost of any run."""
    known = list(dict.fromkeys(each for board in boards for each in board.metrics + board.costs))
    if name not in known:
        hint = f"{did_you_mean(name, known)}They have: {', '.join(known)}."
        raise ConfigError(Diagnostic(f'{flag}: no run reports "{name}".', hint=hint))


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
    groups: dict[Hashable, list[Setting]] = defaultdict(list)
    for setting in ranking.pool(runs, grouping):
        groups[setting.group_key].append(setting)
    try:
        planned = read_plan(save_dir).groups
    except ConfigError as error:
        planned, damaged = {}, [*damaged, *error.faults]
    settings = [s for key in {**planned, **groups} for s in ranking.best_first(groups.get(key, []))]
    return Leaderboard(save_dir, settings, columns, grouping, damaged, planned)
