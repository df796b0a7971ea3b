"""`dlk compare`: what differs between two settings, and whether the second is better."""

from __future__ import annotations

import difflib
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from dlk.errors import ConfigError, Diagnostic, Place, some
from dlk.report import leaderboard
from dlk.report.columns import short_path
from dlk.report.digits import Digits
from dlk.report.noise import SEQUENTIAL_TEST, Stat, Verdict, paired_verdict
from dlk.report.ranking import LOSS_BLOCK, UNFINISHED, Setting, loss_shapers, shapes_the_scored
from dlk.report.winner import find_winner
from dlk.report.wording import counted, number_text, value_text
from dlk.runs.folder import RunFolder
from dlk.runs.grouping import SEED, replicate_key, touches
from dlk.runs.record import Record
from dlk.runs.store import StoredRun
from dlk.usercode.compare import agree
from dlk.usercode.store import Copy

_ALSO_SCORED = ("task.datamodule.config.fold", "task.manager.config.limit_val_batches")
_SETTINGS_SUFFIXES = (".py", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".hjson", ".gin")
"""Formats that hold no examples. Any other file that a run reads may be its validation data."""


@dataclass
class Side:
    """One setting's runs, or one run."""

    label: str
    runs: dict[Hashable, StoredRun]
    """The runs that have a score, by replicate."""
    lost: dict[Hashable, StoredRun]
    """The runs that ended without one."""
    beaten: list[Setting]
    """If it is a sweep's winner, the settings that it was chosen over."""

    @classmethod
    def of(cls, path: Path, *, alone: bool = False) -> Side:
        """A save_dir's winner, or a run with its replicates unless it is to stand `alone`."""
        folder = RunFolder(path.resolve()) if RunFolder(path).is_run() else find_winner(path)[0]
        side = cls.around(folder, str(path), alone=alone)
        if not side.runs:
            raise ConfigError(Diagnostic("has no finished run with a score.", Place(str(path))))
        return side

    @classmethod
    def around(cls, folder: RunFolder, label: str, *, alone: bool = False) -> Side:
        board = leaderboard.load(folder.save_dir, [folder.name] if alone else None)
        ours = (s for s in board.settings if any(run.folder.path == folder.path for run in s.runs))
        runs = [run for setting in ours for run in setting.runs]
        ended = [run for run in runs if run.state not in UNFINISHED]
        done = [run for run in ended if run.state == "done" and run.score is not None]
        scored: dict[Hashable, StoredRun] = {replicate_key(run.record): run for run in done}
        lost = ((replicate_key(run.record), run) for run in ended)
        unscored: dict[Hashable, StoredRun] = {key: run for key, run in lost if key not in scored}
        won = (each for each in board.groups if each.best and each.best.runs == runs)
        return cls(label, scored, unscored, [s for each in won for s in each.rivals[0][1:]])

    @property
    def first(self) -> StoredRun:
        return next(iter(self.runs.values()))


class Differences:
    """How two runs differ, apart from being other replicates."""

    def __init__(self, a: Record, b: Record) -> None:
        self._a, self._b = a, b
        is_pair = replicate_key(a) == replicate_key(b)
        pooled = [] if is_pair else [SEED, *a.pooled, *b.pooled]
        found = _changed(a.values, b.values)
        self.values = {path: both for path, both in found.items() if not touches(path, pooled)}
        if a.hashes.get("weights") != b.hashes.get("weights"):
            self.values["ckpt"] = [a.started_from, b.started_from]
        # What a folder did not record is not compared.
        kinds = [kind for kind in a.reads if kind in b.reads]
        reads = {kind: _changed(a.reads[kind], b.reads[kind]) for kind in kinds}
        files = reads.get("inputs", {}) | reads.get("files", {}) | reads.get("listings", {})
        # A file that was only moved has the same digest under another name on the other side.
        gone = {old for old, new in files.values() if not new}
        moved = {new for old, new in files.values() if not old and new in gone}
        self.files = [name for name, (old, new) in files.items() if (old or new) not in moved]
        self.variables = [*reads.get("variables", {})]
        # A package that only one side imported has not changed.
        self.packages = {n: both for n, both in reads.get("packages", {}).items() if all(both)}

    def refuse_other_scores(self, labels: str, *, same_validation: bool) -> None:
        """Raise unless the records show that the two runs' scores measure the same thing."""
        a, b = self._a, self._b
        if (a.objective, a.score) != (b.objective, b.score):
            ways = " and ".join(f"{r.monitor} ({r.mode}, {value_text(r.score)})" for r in (a, b))
            raise ConfigError(f"{labels} were scored by different monitors: {ways}.")
        losses = loss_shapers([a, b], a.monitor)
        sure = [path for path in self.values if shapes_the_scored(path) or path in _ALSO_SCORED]
        sure += [path for path in losses if path.startswith(LOSS_BLOCK)]
        doubts = [name for name in self.files if PurePath(name).suffix not in _SETTINGS_SUFFIXES]
        if not self.files:  # built-in data, or a folder that recorded no reads
            doubts += [short_path(p) for p, both in self.values.items() if "sha256:" in repr(both)]
        if a.hashes.get("data") != b.hashes.get("data") and not doubts:
            doubts.append("data_path")
        doubts += map(short_path, losses)
        what = "scored on different validation data, or by a different loss: they differ in"
        if sure:
            raise ConfigError(f"{labels} were {what} {some([*map(short_path, sure)])}.")
        if doubts and not same_validation:
            hint = f"If that has no bearing on how {a.monitor} is measured, pass --same-validation."
            raise ConfigError(
                Diagnostic(f"{labels} may have been {what} {some(doubts)}.", hint=hint)
            )


class Contrast:
    """Side B against side A. Making one raises if their scores cannot be compared."""

    def __init__(self, a: Side, b: Side, margin: float | None, *, same_validation: bool) -> None:
        self.a, self.b, self.margin = a, b, margin
        self.pairs = [(run, b.runs[key]) for key, run in a.runs.items() if key in b.runs]
        every = [Differences(x.record, y.record) for x, y in self.pairs or [(a.first, b.first)]]
        for each in every:
            each.refuse_other_scores(f"{a.label} and {b.label}", same_validation=same_validation)
        self.differences = every[0]
        self.scores = [[pair[side].score or 0.0 for pair in self.pairs] for side in (0, 1)]
        self.lost = [run for x, y in ((a, b), (b, a)) for k, run in x.lost.items() if k in y.runs]
        """The runs that ended without a score where the other side has one."""

    @cached_property
    def verdict(self) -> Verdict:
        """A side that lost runs can neither win nor tie: its survivors may be the lucky ones."""
        old, new = self.scores
        verdict = paired_verdict(old, new, self.a.first.record.mode, self.margin)
        favoured = {"better": [self.b], "worse": [self.a], "same": [self.a, self.b]}
        sides = favoured.get(verdict.word, [])
        is_lucky = any(run in self.lost for side in sides for run in side.lost.values())
        return verdict._replace(word="undecided") if is_lucky else verdict

    @property
    def is_settled(self) -> bool:
        """Whether more pairs would be wasted."""
        return self.verdict.word != "undecided" or self.verdict.interval == (0, 0)

    @cached_property
    def code(self) -> dict[str, tuple[Copy | None, Copy | None]]:
        """The files of the user's code that mean something else, or that one side lacks."""
        runs = self.pairs[0] if self.pairs else (self.a.first, self.b.first)
        old, new = (run.folder.code(run.record).copies() for run in runs)
        both = {key: (old.get(key), new.get(key)) for key in sorted({*old, *new})}
        return {key: (x, y) for key, (x, y) in both.items() if not (x and y and agree(x, y))}

    def as_json(self) -> dict[str, Any]:
        verdict, found = self.verdict, self.differences
        return {
            "verdict": verdict.word,
            "difference": verdict.difference,
            "interval": verdict.interval or [None, None],
            "n": verdict.n,
            "values": found.values,
            "files": list(dict.fromkeys([*self.code, *found.files])),
            "variables": found.variables,
            "packages": found.packages,
            "monitor": self.a.first.record.monitor,
            "a": self.a.label,
            "b": self.b.label,
        }

    def details(self) -> Iterator[str]:
        """Each difference on a line, and then the diff of the code."""
        found = self.differences
        yield from (f"{path}: {_change(both)}" for path, both in found.values.items())
        yield from (f"file {name} differs" for name in found.files)
        yield from (f"variable {name} differs" for name in found.variables)
        yield from (f"package {name}: {_change(both)}" for name, both in found.packages.items())
        for key, copies in self.code.items():
            if any(copy and copy.text is None for copy in copies):
                yield f"{key} differs, and a run's copy of it is gone or edited"
                continue
            old, new = (
                ((c and c.text) or b"").decode(errors="replace").splitlines() for c in copies
            )
            yield from difflib.unified_diff(old, new, f"a/{key}", f"b/{key}", lineterm="")

    def answer(self) -> list[str]:
        """The verdict, its evidence, and what was changed."""
        a, b, word = self.a.label, self.b.label, self.verdict.word
        is_equal = self.verdict.interval == (0, 0)
        first = {
            "undecided": f"{b} scores exactly as {a}"
            if is_equal
            else f"Undecided between {b} and {a}",
            "same": f"{b} is the same as {a}, to within {self.margin}",
        }.get(word, f"{b} is {word} than {a}")
        if self.pairs:
            monitor, means = self.a.first.record.monitor, [*map(Stat.of, self.scores)]
            old, new = (Digits.of(monitor, means).number(each.mean) for each in means)
            first += f": {monitor} {new} against {old}"
        found = self.differences
        names = [*self.code, *found.files, *found.variables, *found.packages]
        names += [f"{short_path(path)} {_change(both)}" for path, both in found.values.items()]
        changes = some(list(dict.fromkeys(names))) or "nothing that dlk records"
        return [f"{first}.", self._evidence(), f"Changed: {changes}."]

    def _evidence(self) -> str:
        word, difference, interval, n = self.verdict
        noun = "replicate" if any(replicate_key(x.record)[1] for x, _ in self.pairs) else "seed"
        lost = some([f"{run.folder.save_dir.name}/{run.name}" for run in self.lost])
        left_out = f" Left out, with no score: {lost}." if lost else ""
        advice = f"train both with --search 'seed=range({n + 10 - n % 10})'."
        if n < 2:
            return f"They share {counted(n, noun)}, and a test needs more: {advice}{left_out}"
        if interval is None:
            return f"The scores do not vary over {counted(n, noun)}, so noise cannot be measured."
        if interval == (0, 0):
            return f"The scores are exactly equal on each of {counted(n, noun)}.{left_out}"
        low, high, middle = (_signed(each) for each in (*interval, difference or 0.0))
        more = f" More may settle it: {advice}" if word == "undecided" and not lost else ""
        if side := {"better": self.b, "worse": self.a}.get(word):
            shared = self.a.runs.keys() & self.b.runs
            if any(shared & setting.counted.keys() for setting in side.beaten):
                more = f" {side.label} won its sweep on these {noun}s, which flatters it."
        test = f"{SEQUENTIAL_TEST}, {counted(n, noun)}"
        return f"Difference {middle}, 95% interval {low} to {high} ({test}).{more}{left_out}"


def _changed(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[Any]]:
    both = {key: [old.get(key), new.get(key)] for key in {**old, **new}}
    return {key: [x, y] for key, (x, y) in both.items() if repr(x) != repr(y)}


def _change(both: list[Any]) -> str:
    return " -> ".join(value_text(value)[:60] for value in both)


def _signed(number: float) -> str:
    return f"{'+' * (number > 0)}{number_text(number)}"
