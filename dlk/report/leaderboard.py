"""Runs pooled into settings, and ranked."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from dlk.errors import ConfigError, Fault, Place
from dlk.report.columns import Column, fill_columns
from dlk.runs.folder import RunFolder, list_folders
from dlk.runs.grouping import SEED, Comparison, Grouping, token
from dlk.runs.store import STATES, RunStore, StoredRun, is_number, without_descendants


class Stat(NamedTuple):
    mean: float
    sd: float | None
    """The sample standard deviation; None for one value."""
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> Stat:
        n = len(values)
        if min(values) == max(values):
            return cls(values[0], 0.0 if n > 1 else None, n)
        mean = math.fsum(value / n for value in values)
        return cls(mean, math.hypot(*(value - mean for value in values)) / math.sqrt(n - 1), n)


class Setting:
    """The runs that differ in their seed alone."""

    def __init__(self, runs: list[StoredRun], comparison: Comparison) -> None:
        self.runs = sorted(runs, key=lambda r: (r.seed if is_number(r.seed) else 0, r.record.stale))
        self.comparison = comparison
        self.state = min((run.state for run in runs), key=STATES.index)
        self.rank: int | None = None
        # Each seed counts once, even if its folder was copied.
        by_seed: dict[Hashable, StoredRun] = {}
        for run in self.runs:
            if run.state == self.state and self.state in ("done", "pruned"):
                by_seed.setdefault(token(run.seed), run)
        self.counted = list(by_seed.values())
        self.score = self.stat(comparison.monitor)

    @property
    def cells(self) -> dict[str, Any]:
        return self.runs[0].cells

    @property
    def first(self) -> StoredRun:
        """The run that stands for the setting: its lowest seed, among the finished if any is."""
        return min(self.counted or self.runs, key=lambda run: run.score is None)

    def stat(self, metric: str) -> Stat | None:
        values = [value for run in self.counted if is_number(value := run.metrics.get(metric))]
        return Stat.of(values) if values else None


@dataclass
class Leaderboard:
    save_dir: Path
    settings: list[Setting]
    """Best first, comparison by comparison. The first comparison is the one that has the winner."""
    columns: list[Column]
    damaged: list[Fault]

    @cached_property
    def comparisons(self) -> list[Comparison]:
        return list(dict.fromkeys(setting.comparison for setting in self.settings))

    @cached_property
    def ranked(self) -> list[Setting]:
        """The settings that could win, best first."""
        return [s for s in self.settings if s.rank and s.comparison == self.comparisons[0]]

    @cached_property
    def best(self) -> Setting | None:
        """The winning setting. A lone finished one needs no score to win."""
        done = [setting for setting in self.settings if setting.state == "done"]
        return self.ranked[0] if self.ranked else done[0] if len(done) == 1 else None

    @cached_property
    def best_run(self) -> StoredRun | None:
        return self.best.first if self.best else None

    @property
    def winner(self) -> RunFolder | None:
        """The lowest finished seed of the setting with the best mean."""
        return self.best_run.folder if self.best_run else None

    @cached_property
    def runs(self) -> list[tuple[StoredRun, Setting]]:
        """Each run with its setting, by the run's own score."""
        order = {comparison: index for index, comparison in enumerate(self.comparisons)}

        def place(pair: tuple[StoredRun, Setting]) -> tuple[int, int, float]:
            run, comparison = pair[0], pair[1].comparison
            return order[comparison], STATES.index(run.state), comparison.loss(run.score)

        return sorted(((run, s) for s in self.settings for run in s.runs), key=place)

    @cached_property
    def setting_columns(self) -> list[Column]:
        return [column for column in self.columns if column.path != SEED]

    @cached_property
    def metrics(self) -> list[str]:
        """Every metric's name: the monitor first, and each test metric after its validation one."""
        names = dict.fromkeys(comparison.monitor for comparison in self.comparisons)
        for run, _ in self.runs:
            names.update(dict.fromkeys(run.metrics))
        monitors = {comparison.monitor for comparison in self.comparisons}
        leading = sorted(names, key=lambda n: (n not in monitors, not n.startswith("val")))
        paired = (each for name in leading for each in (name, twin(name)) if each in names)
        return list(dict.fromkeys(paired))


def twin(metric: str) -> str:
    """The test metric that goes with a validation metric: `test/acc` for `val/acc`."""
    prefix = next((p for p in ("validation", "valid", "val") if metric.startswith(p)), None)
    return f"test{metric.removeprefix(prefix)}" if prefix else metric


def count_states(runs: Iterable[StoredRun]) -> dict[str, int]:
    counts = Counter(run.state for run in runs)
    return {state: counts[state] for state in STATES if state in counts}


def load(save_dir: Path, names: Collection[str] | None = None) -> Leaderboard:
    """The leaderboard of the runs in `save_dir`, or of those in `names`."""
    return _rank(save_dir, *RunStore(save_dir).runs(names))


def load_or_refuse(path: Path) -> Leaderboard:
    """Like `load`, for a path that a user typed: a save_dir or one run, and never empty."""
    if RunFolder(path).is_run():
        run = path if path.name not in ("", "..") else path.resolve()
        board = load(run.parent, [run.name])
    else:
        board = load(path)
    if not board.settings:
        raise ConfigError(*board.damaged or [_no_runs(path)])
    return board


def find_winner(save_dir: Path, *, skip_descendants: bool = False) -> RunFolder:
    """The winner's folder. `skip_descendants` ignores runs fine-tuned from this save_dir's own."""
    entries, damaged = RunStore(save_dir).runs()
    board = _rank(save_dir, without_descendants(entries) if skip_descendants else entries, damaged)
    if board.winner:
        return board.winner
    if not board.settings:
        raise ConfigError(*damaged or [_no_runs(save_dir)])
    counts = count_states(run for run, _ in board.runs)
    if "done" in counts:
        message = f"has no winner: no finished run reports {board.comparisons[0].monitor}."
        hint = "Name one run's folder instead."
    else:
        found = ", ".join(f"{count} {state}" for state, count in counts.items())
        message = f"has no winner: no run is done ({found})."
        hint = "Finish the sweep, or name a checkpoint file instead."
    raise ConfigError(Fault(message, Place(str(save_dir)), hint), *damaged)


def _no_runs(path: Path) -> Fault:
    hint = "Give the save_dir of a config that dlk-train has begun to train."
    if not path.is_dir():
        return Fault(
            "is not a folder." if path.exists() else "does not exist.", Place(str(path)), hint
        )
    for inner in list_folders(path)[:100]:
        if any(folder.is_run() for folder in list_folders(inner.path)[:10]):
            hint = f"Did you mean {inner.path}?"
            break
    return Fault("holds no runs.", Place(str(path)), hint)


def _rank(save_dir: Path, entries: list[StoredRun], damaged: list[Fault]) -> Leaderboard:
    grouping = Grouping([entry.record for entry in entries])
    columns = fill_columns(entries, grouping)
    groups: dict[tuple[Comparison, Hashable], list[StoredRun]] = defaultdict(list)
    for entry in entries:
        keys = grouping.keys(entry.record)
        groups[keys.comparison, keys.setting].append(entry)
    settings = [Setting(runs, comparison) for (comparison, _), runs in groups.items()]

    latest: dict[Comparison, tuple[bool, str]] = {}
    for setting in settings:
        scored = setting.state == "done" and setting.score is not None
        recency = scored, max(run.record.started for run in setting.runs)
        latest[setting.comparison] = max(recency, latest.get(setting.comparison, recency))
    order = {c: i for i, c in enumerate(sorted(latest, key=latest.__getitem__, reverse=True))}

    def place(setting: Setting) -> tuple[int, int, float]:
        loss = setting.comparison.loss(setting.score.mean if setting.score else None)
        return order[setting.comparison], STATES.index(setting.state), loss

    settings.sort(key=place)
    ranks: Counter[Comparison] = Counter()
    for setting in settings:
        if setting.state == "done" and setting.score:
            ranks[setting.comparison] += 1
            setting.rank = ranks[setting.comparison]
    return Leaderboard(save_dir, settings, columns, damaged)
