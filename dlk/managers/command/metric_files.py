"""`metrics_from`: the reports in files that a script writes anyway, read as they grow."""

from __future__ import annotations

import csv
import itertools
import json
import operator
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlk import extras
from dlk.managers.base import TrainerFailed
from dlk.managers.reports import json_report

Report = dict[str, float]
FORMATS = "TensorBoard's events, *.csv, *.tsv, *.jsonl or trainer_state.json"
_STATE = "trainer_state.json"
_LEAST_PAUSE_SECONDS = 0.1


class MetricFiles:
    """A file, or those in a folder that hold TensorBoard's events or name the monitor."""

    def __init__(self, path: Path, monitor: str) -> None:
        self.path, self.monitor = path, monitor
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._seen: dict[Path, list[str]] = {}
        self._loaders: dict[Path, Any] = {}
        self._source: Path | None = None
        """Where the monitor comes from in this attempt."""
        self._due = 0.0
        self.stored = [report for _, report in self._new_reports(is_whole=False)]
        """What earlier attempts wrote."""

    def read(self, *, is_whole: bool = False) -> list[Report]:
        """The reports that are new. Until the files are whole, reading takes 5% of the time."""
        if (began := time.monotonic()) < self._due and not is_whole:
            return []
        found = list(self._new_reports(is_whole=is_whole))
        self._due = began + max(_LEAST_PAUSE_SECONDS, 20 * (time.monotonic() - began))
        for source in (source for source, report in found if self.monitor in report):
            self._source = self._source or source
            if source != self._source:
                raise TrainerFailed(
                    f'metrics_from: "{self.monitor}" is in both {self._source} and {source}. '
                    "Name the one file or folder that is meant."
                )
        return [report for _, report in found]

    def files(self) -> list[Path]:
        """The files to read, the oldest first."""
        if self.path.is_file():
            return [self.path]
        found = (Path(folder, name) for folder, _, names in os.walk(self.path) for name in names)
        known = [
            file
            for file in found
            if _holds_events(file)
            or file.name == _STATE
            or file.suffix in (".csv", ".tsv", ".jsonl")
        ]
        return sorted(known, key=lambda file: (_stamp(file), len(str(file)), file))

    def _new_reports(self, *, is_whole: bool) -> Iterator[tuple[Path, Report]]:
        for file in self.files():
            if (stamp := _stamp(file)) == self._stamps.get(file) and not is_whole:
                continue
            self._stamps[file] = stamp
            if _holds_events(file):
                yield from ((file.parent, report) for report in self._events(file))
                continue
            try:
                reports = self._rows(file, is_whole=is_whole)
            except FileNotFoundError:  # as when a checkpoint gives way to a later one
                continue
            except (ValueError, RecursionError, csv.Error) as error:
                if is_whole:
                    raise TrainerFailed(f"metrics_from: {file} cannot be read: {error}.") from None
                continue
            # Each checkpoint has a copy of the Trainer's state, with all that came before.
            source = self.path / _STATE if file.name == _STATE else file
            seen, now = self._seen.get(source, []), [repr(sorted(r.items())) for r in reports]
            known = sum(itertools.takewhile(bool, map(operator.eq, seen, now)))
            if known < len(now):  # a file may be written anew, and then be short for a moment
                self._seen[source] = now
                yield from ((source, report) for report in reports[known:])

    def _rows(self, file: Path, *, is_whole: bool) -> list[Report]:
        text = file.read_text(encoding="utf-8-sig", errors="replace")
        name = self.monitor.rpartition("/")[2]
        if file != self.path and name not in text and json.dumps(name)[1:-1] not in text:
            return []
        lines = text.split("\n")[: None if is_whole else -1]
        lines = [line for line in lines if line.strip() and not line.startswith(("#", "//"))]
        first = lines[0].strip() if lines else ""
        is_array = file.suffix == ".json" and first.startswith("[")
        if file.name == _STATE or is_array or first == "{":  # one document, and not JSON Lines
            found = json.loads(text, parse_int=float)
            rows = found.get("log_history", [found]) if isinstance(found, dict) else found
            reports = [*map(self._object, rows if isinstance(rows, list) else ())]
        elif first.startswith("{"):
            reports = [self._object(json.loads(line, parse_int=float)) for line in lines]
        else:
            reports = list(_table(lines, self.monitor))
        is_ours = file == self.path or any(self.monitor in report for report in reports)
        return [report for report in reports if report and is_ours]

    def _object(self, row: Any) -> Report:
        if isinstance(row, dict) and isinstance(text := row.get(self.monitor), str):
            raise ValueError(f'"{self.monitor}" is text, and not a number: {text[:80]}')
        return json_report(row, self.monitor, "metrics_from")

    def _events(self, file: Path) -> list[Report]:
        """The new scalars of an event file, with those of one step in one report."""
        extras.require("tensorboard", "metrics_from, for TensorBoard's events")
        from tensorboard.backend.event_processing.event_file_loader import EventFileLoader
        from tensorboard.util.tensor_util import make_ndarray

        if file not in self._loaders:
            self._loaders[file] = EventFileLoader(str(file))
        reports: list[Report] = []
        for event in self._loaders[file].Load():
            for value in event.summary.value:
                tensor = value.tensor
                if (
                    not tensor.tensor_shape.dim
                    and (scalar := make_ndarray(tensor)).dtype.kind in "fiu"
                ):
                    if not reports or reports[-1]["step"] != event.step or value.tag in reports[-1]:
                        reports.append({"step": event.step})
                    reports[-1][value.tag] = float(str(scalar))  # 0.3, and not 0.30000001192
        return reports


def _table(lines: list[str], monitor: str) -> Iterator[Report]:
    """The numbers in each row below the header. Beside semicolons, a comma is the decimal mark."""
    lines = lines[next((i for i, line in enumerate(lines) if monitor in line), 0) :]
    delimiter = max(",;\t", key=lines[0].count) if lines else ","
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    header = [name.strip() for name in next(rows, [])]
    if header.count(monitor) > 1:
        raise ValueError(f'it has two columns "{monitor}"')
    for row in (row for row in rows if [cell.strip() for cell in row] != header):
        if any(cell.strip() for cell in row[len(header) :]):
            raise ValueError(f"a row has more cells than the header: {delimiter.join(row)[:80]}")
        report = {}
        for name, cell in zip(header, row, strict=False):
            try:
                report[name] = float(cell.replace(",", ".") if delimiter == ";" else cell)
            except ValueError:
                if name == monitor and cell.strip() not in ("", "NA"):  # as Keras and R write
                    raise ValueError(f'"{monitor}" is not a number: {cell[:80]}') from None
        yield {name: value for name, value in report.items() if name}


def _holds_events(file: Path) -> bool:
    return "tfevents" in file.name


def _stamp(file: Path) -> tuple[int, int]:
    try:
        status = file.stat()
    except FileNotFoundError:
        return 0, 0
    return status.st_mtime_ns, status.st_size
