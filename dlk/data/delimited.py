"""CSV and TSV files, read so that every row keeps its line and none is lost or merged."""

from __future__ import annotations

import csv
import re
from array import array
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from dlk.data.cells import find_listed_numbers, find_merged_labels, typed_columns
from dlk.data.dialect import LINES_LOOKED_AT, find_dialect
from dlk.data.forms import check_names
from dlk.data.label_lists import SET_IT
from dlk.data.opening import opened_text
from dlk.data.table import SHOWN_FAULTS, Origin, Table, file_error, listing, name_key, quote
from dlk.data.values import plain
from dlk.errors import ConfigError, Diagnostic, Place

Record = tuple[int, int, list[str]]
"""A row's first line, its last line and its cells."""

CELLS_PER_CHUNK = 200_000
LONGEST_CELL = 2**24
MOST_TSV_LINES_PER_ROW = 1000
QUOTING = 'Put a cell that holds the delimiter, a quote or a line break in "...", with "" for ".'


def read_delimited(
    path: Path, usual: str, text: Collection[str], expect: Collection[str], label: str
) -> Table:
    csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))
    with opened_text(path) as file:
        head = list(islice(file, LINES_LOOKED_AT))
        if any("\0" in line for line in head):
            message = "this file holds NUL characters: it is damaged, or is not UTF-8 text."
            raise file_error(path, message, "Save it again, as UTF-8.")
        try:
            delimiter, skipped = find_dialect(head, usual, expect)
        except csv.Error as error:
            raise ConfigError(_broken(error, Place(str(path)))) from None
        lines = chain(head[skipped:], file)
        if delimiter == "\t":
            records = _tab_records(lines, skipped + 1)
        else:
            records = _quoted_records(lines, skipped + 1, delimiter, path)
        cells = _Cells(path, delimiter, records)
    title = next((line.strip() for line in head[:skipped] if line.strip(delimiter + " \n")), "")
    if title:
        cells.notes.insert(0, f"the header is line {skipped + 1}; skipped above it: {quote(title)}")
    columns = cells.columns()
    check_names([name for name, _ in columns], Origin(str(path)))
    listed = find_listed_numbers(columns, label, delimiter)
    merged = find_merged_labels(columns, label)
    typed = typed_columns(path, columns, delimiter, {*map(name_key, text)}, cells.notes)
    origin = Origin(str(path), "", np.asarray(cells.lines), True)
    if merged and Table(typed, origin).column(label).dtype.kind == "f":
        message = f"the labels {listing(merged[1])} would be one class, as they are one number."
        hint = 'If they are two, give the datamodule target: "text". If not, spell them alike.'
        origin = replace(origin, as_classes=origin.fault(merged[0], message, hint))
    _refuse_total(Table(typed, origin), cells.last)
    if listed and typed[listed.column].dtype.kind in "if":
        number = plain(typed[listed.column][listed.row])
        said = f"column {quote(listed.column)} holds {quote(listed.cell)}, which reads as {number}"
        if listed.could_be_one:
            cells.notes.append(f"{said}; if it lists labels, set `label_separator`")
        else:
            hint = f"{SET_IT}{quote(listed.separator)}. If it is one class, write it as {number}."
            fault = origin.fault(listed.row, f"{said} but looks like a list of labels.", hint)
            origin = replace(origin, as_classes=fault)
    return Table(typed, replace(origin, notes=tuple(cells.notes)))


def _broken(error: csv.Error, place: Place) -> Diagnostic:
    cause = "a quote in this row is not closed where its cell ends."
    if "field limit" in str(error):
        cause = f"a quote is not closed, or a cell has more than {LONGEST_CELL:,} characters."
    return Diagnostic(cause, place, QUOTING)


def _quoted_records(
    lines: Iterable[str], start: int, delimiter: str, path: Path
) -> Iterator[Record]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    before = start - 1
    try:
        for cells in reader:
            end = before + reader.line_num
            yield start, end, cells
            start = end + 1
    except csv.Error as error:
        raise ConfigError(_broken(error, Place(str(path), start))) from None


def _tab_records(lines: Iterator[str], number: int) -> Iterator[Record]:
    """A quote is plain text, unless it wraps a whole cell as spreadsheets and pandas write it."""
    ahead: deque[str] = deque()
    width = 0
    while line := ahead.popleft() if ahead else next(lines, ""):
        cells, more = line.rstrip("\n").split("\t"), 0
        if line.startswith('"') or '\t"' in line:
            cells, more = _unquoted(line, ahead, lines, width) or (list(map(unwrap, cells)), 0)
        width = width or len(cells)
        yield number, number + more, cells
        number += more + 1
        for _ in range(more):
            ahead.popleft()


def _unquoted(
    line: str, ahead: deque[str], lines: Iterator[str], width: int
) -> tuple[list[str], int] | None:
    """The row as a spreadsheet means it and how many more lines it takes, if it is well formed."""

    def one_row() -> Iterator[str]:
        yield line
        whole = line.count("\t") + 1 == width
        for position in range(MOST_TSV_LINES_PER_ROW):
            if position == len(ahead):
                ahead.extend(islice(lines, 1))
                if position == len(ahead):
                    return
            # Two lines that are each a row on their own are two rows, whatever their quotes say.
            if ahead[position].count("\t") + 1 == width:
                if whole:
                    return
                whole = True
            yield ahead[position]

    reader = csv.reader(one_row(), delimiter="\t", strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    return (cells, reader.line_num - 1) if width in (0, len(cells)) else None


def unwrap(cell: str) -> str:
    """Undo a spreadsheet's quoting of a cell. Any other quote is text."""
    return cell[1:-1].replace('""', '"') if re.fullmatch(r'"(?:[^"]|"")*+"', cell) else cell


class _Cells:
    """Gathers records into Arrow columns a chunk at a time: Python strings are far larger."""

    def __init__(self, path: Path, delimiter: str, records: Iterator[Record]) -> None:
        self.header = [name.strip() for name in next(records, (0, 0, []))[2]]
        if not any(self.header):
            raise file_error(path, "this file is empty.")
        self.lines = array("q")
        self.notes: list[str] = []
        self.chunks: list[list[pa.Array]] = [[] for _ in self.header]
        width = len(self.header)
        named = max(position for position, name in enumerate(self.header, 1) if name)
        flat: list[str] = []
        self.last: list[str] = []
        faults: list[Diagnostic] = []
        empty, joined = [], []
        for start, end, cells in records:
            if not (cells and cells[0].strip()) and not "".join(cells).strip():
                if len(cells) > 1:
                    empty.append(start)
                # In a CSV of one column, "" is a row and a blank line is not.
                if not (width == 1 and cells == [""] and delimiter != "\t"):
                    continue
            if len(cells) != width:
                if len(cells) < named or "".join(cells[width:]).strip():
                    message = f"this row has {len(cells)} cells, but the header has {named}."
                    faults.append(Diagnostic(message, Place(str(path), start)))
                    if len(faults) == SHOWN_FAULTS:
                        break
                cells = (cells + [""] * width)[:width]
            if cells == self.header and width > 1:
                faults.append(Diagnostic("this row repeats the header.", Place(str(path), start)))
            if end > start and any(_holds_rows(cell, delimiter, width) for cell in cells):
                joined.append(start)
            flat += cells
            self.last = cells
            self.lines.append(start)
            if len(flat) >= CELLS_PER_CHUNK:
                self._store(flat)
        if faults:
            hint = f"Each row needs a cell for each column, and nothing may follow them. {QUOTING}"
            raise ConfigError(*faults[:-1], faults[-1]._replace(hint=hint))
        self._store(flat)
        if _is_total(self.last):
            self.notes.append(f"line {self.lines[-1]} looks like a total; if it is, remove it")
        if empty:
            self.notes.append(f"skipped rows of empty cells: {len(empty)}, from line {empty[0]}")
        if joined:
            self.notes.append(
                f"line {joined[0]} opens a quote that takes in what look like other rows; "
                "if it is a stray one, remove it"
            )

    def _store(self, flat: list[str]) -> None:
        cells, width = pa.array(flat, pa.string()), len(self.header)
        for position, chunks in enumerate(self.chunks):
            chunks.append(cells.take(np.arange(position, len(flat), width)))
        flat.clear()

    def columns(self) -> list[tuple[str, pa.ChunkedArray]]:
        """Hand over the columns, but for those with neither a name nor a value."""
        columns = zip(self.header, map(pa.chunked_array, self.chunks), strict=True)
        self.chunks = []
        return [
            (name or f"Unnamed: {position}", cells)
            for position, (name, cells) in enumerate(columns)
            if name or "".join(cells.unique().to_pylist()).strip()
        ]


def _refuse_total(table: Table, last: list[str]) -> None:
    """Refuse a last row that calls itself a total, and holds the sum of a column."""
    for name, cells in table.columns.items() if _is_total(last) and len(table) > 3 else ():
        is_amount = cells.dtype.kind in "if" and cells.iloc[-1] > cells[:-1].max()
        if is_amount and np.isclose(cells.iloc[-1], cells[:-1].sum()):
            message = f"this row is the total of column {quote(name)}, and no example."
            raise ConfigError(table.origin.fault(len(table) - 1, message, "Remove it."))


def _is_total(cells: list[str]) -> bool:
    first = next((cell for cell in cells if cell.strip()), "")
    return name_key(first).rstrip(":") in ("total", "totals", "grand_total", "sum")


def _holds_rows(cell: str, delimiter: str, width: int) -> bool:
    breaks = sum(bool(line.strip()) for line in cell.split("\n")[1:])
    return breaks > 0 and cell.count(delimiter) >= breaks * (width - 1)
