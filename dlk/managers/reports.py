"""What a trainer that is not dlk's reports, made into the rows of the run's history."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.managers.base import TrainerFailed
from dlk.runs.context import RunContext, flattened, numbers
from dlk.runs.folder import Row
from dlk.runs.scoring import POSITIONS, Notes

MOST_BYTES = 1_000_000
EXAMPLE = 'It should be like {"val_loss": 0.3}.'

Report = Mapping[str, float]


class Reports:
    """Each report becomes a row. The trainer may resume from its output folder, or start over."""

    def __init__(self, context: RunContext) -> None:
        self.context, self.monitor = context, context.record.monitor
        self.notes = Notes.read(context.folder) or Notes()
        self.notes.final, self.notes.refusals = None, []
        self.has_started_over = False
        self._has_saved = any(context.folder.output_dir.iterdir())
        self._earlier = self._stored_rows()
        """An earlier attempt's rows, until a report shows which of them still hold."""
        self._saved = _marked_unread(context.folder.output_dir) if self._earlier else []
        self._held: list[tuple[Report, str]] = []
        self._step = self._epoch = 0
        self._in_step: set[str] = set()
        self._positions: dict[str, dict[str, float]] = {}
        """Where each source of reports has said that it is."""
        self._scored_at: dict[str, float] = {}
        self._scores: set[float] = set()
        context.resume(0, self._earlier)

    @property
    def step(self) -> int:
        return self._step

    def add(self, report: Report, source: str = "") -> None:
        """Add a report to the history. Raises `Diverged`."""
        self._held.append((report, source))
        if self._earlier and not report.keys() & {self.monitor, *POSITIONS}:
            return
        if self._earlier:
            self._go_on_from(self._still_true(report))
        self._write_held()

    def recover(self, stored: Sequence[Report]) -> None:
        """Take in what an earlier attempt wrote to its files after dlk had last read them."""
        known = {(row["step"], row.get(self.monitor)) for row in self._earlier}
        scores, missed = {score for _, score in known}, list[Report]()
        for report in stored:
            score = report.get(self.monitor)
            is_known = (report["step"], score) in known if "step" in report else score in scores
            missed.append(report)
            if is_known and score is not None:
                missed.clear()
        if missed := [each for each in missed if not self.context.divergent(each)]:
            self._go_on_from(self._earlier)
            for report in missed:
                self.add(report)
            self._earlier = list(self.context.history)

    def forget(self, names: Collection[str]) -> None:
        """Take these metrics out of the history, as a better source has them."""
        rows = ({k: v for k, v in row.items() if k not in names} for row in self.context.history)
        if self.monitor in names:
            self.notes.repeat = ""
        self._go_on_from([row for row in rows if row.keys() - POSITIONS])

    def close(self, final: Report) -> None:
        """Note that the trainer has ended, with the result that it gave itself."""
        if self._earlier:  # it had nothing left to do, or has lost its way
            self._go_on_from(self._earlier if self._has_saved else [])
            self._write_held()
        is_only = self.monitor in final and not self._scores
        if is_only or self.context.divergent(final):
            self.add(final)
        self.notes.final = dict(final)
        self.notes.write(self.context.folder)

    def note_cut(self, is_cut: bool) -> None:
        """Store the pruner's decision, so that it holds even if this process is killed."""
        self.notes.is_cut = is_cut
        self.notes.write(self.context.folder)

    def names(self) -> list[str]:
        return sorted({key for row in self.context.history for key in row} - {*POSITIONS})

    def _stored_rows(self) -> list[Row]:
        try:
            stored = self.context.folder.read_history()
        except ValueError:
            if not self._has_saved:
                return []
            raise TrainerFailed(
                f"{self.context.folder.path / 'history.jsonl'} is damaged, and a trainer that "
                "resumes would not report its rows again. Train the run anew with --restart."
            ) from None
        rows = [{k: math.nan if v is None else v for k, v in row.items()} for row in stored]
        return [row for row in rows if not self.context.divergent(row)]

    def _still_true(self, report: Report) -> list[Row]:
        """The earlier rows that come before a new attempt's first report."""
        rows, keys = list(self._earlier), [key for key in POSITIONS if key in report]
        # A row keeps only the whole part of an epoch, which a step makes up for.
        here = [report[key] // 1 if "step" in keys else report[key] for key in keys]
        while keys and rows and [rows[-1][key] for key in keys] >= here:
            rows.pop()
        if keys and (not rows or [rows[0][key] for key in keys] < here):
            return rows
        first = next((row[self.monitor] for row in rows if self.monitor in row), None)
        if not self._has_saved or first in (None, report.get(self.monitor)):
            return []
        if not any(map(_was_read, self._saved)):
            self.notes.doubtful = len(rows)
        return rows

    def _go_on_from(self, rows: list[Row]) -> None:
        self._step, self._epoch = (rows[-1]["step"], rows[-1]["epoch"]) if rows else (0, 0)
        self._in_step = {key for row in rows if row["step"] == self._step for key in row}
        self._scores, self._scored_at = {r[self.monitor] for r in rows if self.monitor in r}, {}
        if not self._scores:
            self.has_started_over |= any(self.monitor in row for row in self._earlier)
            self.notes.repeat, self.notes.doubtful = "", 0
        self._earlier = []
        self.context.resume(self._step, rows)

    def _write_held(self) -> None:
        held, self._held = self._held, []
        for report, source in held:
            given = {k: report[k] for k in POSITIONS if math.isfinite(report.get(k, math.nan))}
            metrics = {key: value for key, value in report.items() if key not in POSITIONS}
            self._note_order(given, metrics, source)
            # Without steps of the trainer's, one lasts until some metric comes again.
            is_next = metrics and (self._in_step & {*metrics} or not self._step)
            if is_next and "step" not in self.notes.positions:
                self._step, self._in_step = self._step + 1, set()
            self._in_step.update(metrics)
            self._step = int(given.get("step", self._step))
            self._epoch = int(given.get("epoch", self._epoch))
            if metrics:
                self.context.add_row(self._step, self._epoch, metrics)

    def _note_order(self, given: Report, metrics: Report, source: str) -> None:
        """Note which positions the trainer gives, and whether its validations are successive."""
        notes, at = self.notes, self._positions.setdefault(source, {})
        before = notes.positions, notes.repeat
        notes.positions = [key for key in POSITIONS if key in given or key in notes.positions]
        at |= given
        if self.monitor in metrics:
            keys = [key for key in POSITIONS if key in at]
            is_comparable = keys and at.keys() == self._scored_at.keys()
            is_back = is_comparable and [at[k] for k in keys] <= [self._scored_at[k] for k in keys]
            # To say a score again, as after loading the best weights, changes nothing.
            if is_back and not notes.repeat and metrics[self.monitor] not in self._scores:
                notes.repeat = ", ".join(f"{key} {at[key]:.12g}" for key in keys)
            self._scored_at = self._scored_at if is_back else dict(at)
            self._scores.add(metrics[self.monitor])
        if before != (notes.positions, notes.repeat):
            notes.write(self.context.folder)


def _marked_unread(output: Path) -> list[Path]:
    """The files in a folder, each with its time of access cleared, to see whether it is read."""
    files = []
    for file in output.rglob("*"):
        with contextlib.suppress(OSError):
            if file.is_file() and not file.is_symlink():
                os.utime(file, ns=(0, file.stat().st_mtime_ns))
                files.append(file)
    return files


def _was_read(file: Path) -> bool:
    with contextlib.suppress(OSError):
        return bool(file.stat().st_atime_ns)
    return False


def numbers_in(metrics: Mapping[Any, Any], context: RunContext, where: str) -> dict[str, float]:
    """The single numbers in a trainer's own result. The monitor has to be one."""
    flat, monitor = dict(flattened(metrics, "/")), context.record.monitor
    found = numbers(flat)
    others = [key for key in flat if key not in found]
    if monitor in others:
        raise not_a_number(where, monitor, flat[monitor])
    text = f"Left out of the metrics, as no numbers: {json.dumps(others)}."
    if others and text not in context.record.notices:
        context.notice(text)
    return found


def not_a_number(where: str, monitor: str, value: Any) -> TrainerFailed:
    is_array = hasattr(value, "__len__") and not isinstance(value, str)
    hint = " It is an array: report one number, such as its mean." * is_array
    return TrainerFailed(f'{where}: "{monitor}" is not a number.{hint}')


def json_report(found: Any, monitor: str, where: str) -> dict[str, float]:
    """The numbers in a JSON object that was read with its integers as floats."""
    flat = dict(flattened(found, "/")) if isinstance(found, dict) else {}
    if isinstance(flat.get(monitor), list):
        raise not_a_number(where, monitor, flat[monitor])
    return {key: value for key, value in flat.items() if isinstance(value, float)}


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
    flat = {key: math.nan if value is None else value for key, value in flattened(found, "/")}
    return numbers_in(
        {k: str(v) if type(v) is bool else v for k, v in flat.items()}, context, str(file)
    )
