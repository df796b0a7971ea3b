"""What a trainer that is not dlk's reports: its history, and the result that follows from it."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from dlk.managers.base import TrainerFailed
from dlk.runs.context import RunContext
from dlk.runs.folder import Row

MOST_BYTES = 1_000_000
EXAMPLE = 'It should be like {"val_loss": 0.3}.'
_POSITIONS = ("step", "epoch")

Report = Mapping[str, float]


class Reports:
    """Each report becomes a row. The trainer may resume from its output folder, or start over."""

    def __init__(self, context: RunContext) -> None:
        self.context, self.monitor = context, context.record.monitor
        self._has_saved = any(context.folder.output_dir.iterdir())
        self._earlier = [r for r in context.folder.read_history() if None not in r.values()]
        """An earlier attempt's rows, until a report shows which of them still hold."""
        self._held: list[Report] = []
        self._given: set[str] = set()
        """The positions that the trainer gives itself."""
        self._step = self._epoch = 0
        self._in_step: set[str] = set()
        context.resume(0, self._earlier)

    @property
    def step(self) -> int:
        return self._step

    def add(self, report: Report) -> None:
        """Add a report to the history. Raises `Diverged`."""
        self._held.append(report)
        if self._earlier and not report.keys() & {self.monitor, *_POSITIONS}:
            return
        if self._earlier:
            self._go_on_from(self._still_true(report))
        self._write_held()

    def best(self, *, is_cut: bool = False) -> dict[str, float]:
        """The best report on the monitor, with what was reported beside it. Empty without one."""
        if self._earlier:  # it had nothing left to do, or has lost its way
            self._go_on_from(self._earlier if self._has_saved else [])
            self._write_held()
        rows, places = self.context.history, defaultdict(list)
        for index, row in enumerate(rows):
            for key in row.keys() - _POSITIONS:
                places[key].append(index)
        if not (scored := places.get(self.monitor)):
            return {}
        best = min(scored, key=lambda index: self.context.score(rows[index]))
        result = {k: v for k, v in rows[best].items() if k not in _POSITIONS or k in self._given}
        for key in sorted(places.keys() - result.keys()):
            if (place := _beside(best, scored, places[key], is_cut=is_cut)) is not None:
                result[key] = rows[place][key]
        return result

    def conclude(self, final: Report) -> bool:
        """Keep the run's result, given the trainer's own. Say whether it has the monitor."""
        best = self.best()
        if final and (self.context.divergent(final) or (self.monitor in final and not best)):
            self.add(final)
        self.context.keep_metrics(final if self.monitor in final else best | dict(final))
        return self.monitor in self.context.metrics

    def names(self) -> list[str]:
        return sorted({key for row in self.context.history for key in row} - {*_POSITIONS})

    def _still_true(self, report: Report) -> list[Row]:
        if key := next((key for key in _POSITIONS if key in report), None):
            return [row for row in self._earlier if row[key] < report[key]]
        first = next((row[self.monitor] for row in self._earlier if self.monitor in row), None)
        if not self._has_saved or first in (None, report[self.monitor]):
            return []
        self.context.notice(
            "The reports give no step or epoch, so dlk cannot see whether an interrupted run "
            "resumed or started over. It takes it to have resumed, and keeps its earlier reports."
        )
        return self._earlier

    def _go_on_from(self, rows: list[Row]) -> None:
        self._earlier = []
        if rows:
            self._step, self._epoch = rows[-1]["step"], rows[-1]["epoch"]
            self._in_step = {key for row in rows if row["step"] == self._step for key in row}
        self.context.resume(self._step, rows)

    def _write_held(self) -> None:
        held, self._held = self._held, []
        for report in held:
            given = {
                k: int(report[k]) for k in _POSITIONS if math.isfinite(report.get(k, math.nan))
            }
            metrics = {key: value for key, value in report.items() if key not in _POSITIONS}
            self._given.update(given)
            # Without steps of the trainer's, one lasts until some metric comes again.
            if (
                "step" not in self._given
                and metrics
                and (self._in_step & {*metrics} or not self._step)
            ):
                self._step, self._in_step = self._step + 1, set()
            self._in_step.update(metrics)
            self._step, self._epoch = given.get("step", self._step), given.get("epoch", self._epoch)
            if metrics:
                self.context.add_row(self._step, self._epoch, metrics)


def _beside(best: int, scored: list[int], places: list[int], *, is_cut: bool) -> int | None:
    """Which of another metric's rows goes with the best of the monitor's."""
    turn = scored.index(best)
    if len(places) == len(scored) or (is_cut and len(places) == len(scored) - 1):
        return places[turn] if turn < len(places) else None
    if len(places) == 1:  # a closing test, and not the settings that a script prints as it starts
        return places[0] if places[0] > scored[0] else None
    return max((place for place in places if place < best), default=None)


def read_metrics(file: Path, context: RunContext) -> dict[str, float]:
    """The numbers in a trainer's `metrics.json`, with NaN for null."""
    if file.stat().st_size > MOST_BYTES:
        raise TrainerFailed(f"{file} is larger than {MOST_BYTES:,} bytes. {EXAMPLE}")
    try:
        found = json.loads(file.read_text(encoding="utf-8-sig"), parse_int=float)
    except (ValueError, RecursionError) as error:
        raise TrainerFailed(f"{file} is not JSON in UTF-8: {error}. {EXAMPLE}") from None
    if not isinstance(found, dict):
        raise TrainerFailed(f"{file} holds no JSON object. {EXAMPLE}")
    found = {key: math.nan if value is None else value for key, value in found.items()}
    others = [key for key, value in found.items() if not isinstance(value, float)]
    if context.record.monitor in others:
        raise TrainerFailed(f'{file}: "{context.record.monitor}" is not a number.')
    if others:
        context.notice(f"Left in output/metrics.json, as no numbers: {json.dumps(others)}.")
    return {key: value for key, value in found.items() if key not in others}
