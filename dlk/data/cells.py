"""Which columns of a CSV or TSV are numbers, and under which decimal mark."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dlk.data.numbers import (
    EXACT_BELOW,
    SAMPLE,
    decimal_mark,
    filled,
    is_code,
    parse_numbers,
    spells,
)
from dlk.data.table import TEXT, file_error, find_name, listing, name_key, quote

_DOTTED = r"^\s*-?[1-9]\d{0,2}\.\d{3}\s*$"
_LONG = r"^\s*-?\d{16,}\s*$"


def typed_columns(
    path: Path,
    columns: list[tuple[str, pa.ChunkedArray]],
    delimiter: str,
    text: set[str],
    notes: list[str],
) -> dict[str, pd.Series]:
    """Give each column its type, emptying `columns` to save memory. Doubts go to `notes`."""
    heads = [cells[:SAMPLE] for name, cells in columns if name_key(name) not in text]
    mark = ""
    # Looking for decimal commas is slow on a wide table, and few have a comma between digits.
    if any(_has(head, r"^[^a-zA-Z]*\d,\d") for head in heads):
        marked = (_series(head) for head in heads if _has(head, "[.,]"))
        mark = decimal_mark(marked) or ("," if delimiter == ";" else "")
    elif delimiter == ";" and any(_has(head, _DOTTED) for head in heads):
        dotted = (_series(head) for head in heads if _has(head, r"\."))
        if not (mark := decimal_mark(dotted)):
            if any(_has(head, _DOTTED) and _has(head, r"^\s*-?[1-9]\d*\s*$") for head in heads):
                message = "a column has whole numbers beside ones like 1.234, which may be 1234."
                raise file_error(path, message, "Write thousands as 1234, or fractions as 1,234.")
            notes.append("a number such as 1.234 is read as a fraction; write thousands as 1234")
    del heads
    typed = {}
    while columns:
        name, strings = columns.pop(0)
        numbers = None if name_key(name) in text else _as_numbers(strings, mark)
        typed[name] = _series(_with_gaps(strings)) if numbers is None else pd.Series(numbers)
        if numbers is not None and (pair := _merged(strings[:SAMPLE], numbers[:SAMPLE])):
            notes.append(f"column {quote(name)}: {listing(pair)} are read as the same number")
        del strings, numbers
        pa.default_memory_pool().release_unused()
    return typed


class Listed(NamedTuple):
    """A cell such as "1,10": one number, or two labels."""

    column: str
    row: int
    cell: str
    separator: str
    could_be_one: bool


def find_listed_numbers(
    columns: list[tuple[str, pa.ChunkedArray]], label: str, delimiter: str
) -> Listed | None:
    """The first label that may list numbers. A round one, such as 4,5, could always be one."""
    name = find_name(label, dict(columns))
    if name is None:
        return None
    whole = dict(columns)[name]
    cells = _series(whole.unique()).str.strip()
    cells = cells[spells(cells, r"\d+([, ]\d+)*")]
    parted = cells[~spells(cells, r"\d+([, ]000)*")]
    lists = parted[~spells(parted, r"\d+,(0|5|00|25|50|75)")]
    if parted.empty:
        return None
    others = (_series(other[:SAMPLE]) for key, other in columns if key != name)
    # A program writes each number with as many decimals, or none with a needless 0.
    decimals = cells.str.replace(r"^\d+,?", "", regex=True).str.len()
    is_regular = decimals.nunique() == 1 or not spells(lists, r".*,\d*0").any()
    mark = decimal_mark(others) or ("," if delimiter == ";" else ".")
    if lists.empty and mark == ",":
        return None
    cell = (parted if lists.empty else lists).iloc[0]
    could_be_one = lists.empty or (is_regular and mark == ",")
    row = pc.index(pc.utf8_trim_whitespace(whole), cell).as_py()
    return Listed(name, row, cell, "," if "," in cell else " ", could_be_one)


def find_merged_labels(
    columns: list[tuple[str, pa.ChunkedArray]], label: str
) -> tuple[int, list[str]] | None:
    """Two spellings of one number among the labels, and the row of the second."""
    if (name := find_name(label, dict(columns))) is None:
        return None
    whole = dict(columns)[name]
    distinct = pa.chunked_array([whole.unique()])
    numbers = parse_numbers(_series(distinct)).values
    if not (pair := _merged(distinct, numbers)):
        return None
    return pc.index(pc.utf8_trim_whitespace(whole), pair[1]).as_py(), pair


def _merged(cells: pa.ChunkedArray, numbers: np.ndarray) -> list[str]:
    """Two spellings of one float, such as 1.1 and 1.10, which as codes would be meant apart."""
    if len(cells.unique()) == len(pd.unique(numbers)):
        return []
    first: dict[float, str] = {}
    inexact = (numbers != numbers.round()) | (np.abs(numbers) >= EXACT_BELOW)
    rows = np.flatnonzero(np.isfinite(numbers) & inexact)
    for cell, number in zip(cells.take(rows).to_pylist(), numbers[rows], strict=True):
        if first.setdefault(number, cell.strip()) != cell.strip():
            return [first[number], cell.strip()]
    return []


def _series(cells: pa.ChunkedArray) -> pd.Series:
    return pd.Series(cells, dtype=TEXT)


def _has(cells: pa.ChunkedArray, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(cells, pattern)).as_py())


def _with_gaps(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    empty = pc.equal(cells, "")
    return pc.if_else(empty, None, cells) if pc.any(empty).as_py() else cells  # spare a copy


def _would_be_rounded(strings: pa.ChunkedArray) -> bool:
    """Whether these are whole numbers, some long, that only floats could otherwise hold."""
    with contextlib.suppress(pa.ArrowInvalid):
        strings.cast(pa.int64())
        return False
    return bool(spells(filled(_series(strings)).dropna(), r"-?\d+").all())


def _as_numbers(strings: pa.ChunkedArray, mark: str) -> np.ndarray | None:
    if _has(strings, r"^0\d+$|^0[xX]") and is_code(_series(strings)):
        return None
    if _has(strings, _LONG) and _would_be_rounded(strings):
        return None
    # Arrow's own parser settles most columns at a tenth of the cost.
    for kind in (pa.int64(),) if mark == "," else (pa.int64(), pa.float64()):
        with contextlib.suppress(pa.ArrowInvalid):
            _with_gaps(strings[:SAMPLE]).cast(kind)
            return np.asarray(_with_gaps(strings).cast(kind))
    if parse_numbers(_series(strings[:SAMPLE]), mark or ".").bad.any():
        return None
    values, bad = parse_numbers(_series(strings), mark)
    return None if bad.any() else values
