"""Which delimiter a CSV or TSV uses, and which of its first lines is the header."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from dlk.data.table import name_key

LINES_LOOKED_AT = 60
DELIMITERS = ",\t;|"


class Dialect(NamedTuple):
    delimiter: str
    skipped: int
    """How many lines lie above the header."""


def find_dialect(lines: Sequence[str], usual: str, expect: Collection[str]) -> Dialect:
    """The dialect of a file's first lines. Its name suggests `usual`; `expect` names columns."""
    keys = {name_key(name) for name in expect}
    tried = [_try(lines, delimiter, keys) for delimiter in dict.fromkeys(usual + DELIMITERS)]
    return max(tried, key=lambda result: result[0])[1]


def _try(lines: Sequence[str], delimiter: str, keys: set[str]) -> tuple[tuple[int, ...], Dialect]:
    records: dict[int, list[str]] = {}
    if delimiter == "\t":
        records = {start: line.rstrip("\n").split("\t") for start, line in enumerate(lines)}
    else:
        reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
        for cells in reader:
            records[start], start = cells, reader.line_num
    names = {
        start: [name_key(cell.strip('"')) for cell in cells if cell.strip()]
        for start, cells in records.items()
    }
    names = {start: some for start, some in names.items() if some}
    if not names:
        return (), Dialect(delimiter, 0)

    # A title fills fewer cells than the header, whether or not a spreadsheet has padded it.
    usual_count = Counter(map(len, reversed(names.values()))).most_common(1)[0][0]
    header = next(start for start, some in names.items() if 2 * len(some) >= usual_count + 1)
    if not records[first := min(names)][0].strip() and len(records[first]) == usual_count == 2:
        header = first  # pandas leaves its index column unnamed
    # A title may hold an expected name too, or be as wide as the table; so may a row of data.
    usual_width = Counter(len(records[start]) for start in reversed(names)).most_common(1)[0][0]
    best, most_above, widths_above = (0, True), 0, set()
    for start, some in names.items():
        hits, width = len(keys.intersection(some)), len(records[start])
        stands_out = len(some) > most_above or hits > 1 or width not in widths_above
        if stands_out and (hits, width == usual_width) > best:
            header, best = start, (hits, width == usual_width)
        most_above = max(most_above, len(some))
        widths_above.add(width)

    width = len(records[header])
    agreeing = sum(len(records[start]) == width for start in names if start >= header)
    score = (len(keys.intersection(names[header])), width > 1, -header, agreeing)
    return score, Dialect(delimiter, header)
