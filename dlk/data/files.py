"""One CSV, TSV, JSON Lines or Parquet file, gzipped or not."""

from __future__ import annotations

import json
import re
from array import array
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from dlk.data.delimited import read_delimited
from dlk.data.forms import as_table, check_names, end_to_end
from dlk.data.opening import opened, opened_text
from dlk.data.table import Origin, Table, file_error, quote
from dlk.errors import ConfigError

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
ROWS_PER_CHUNK = 10_000
_HALF = re.compile(r"[\ud800-\udfff]")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(
    path: Path, *, text: Collection[str] = (), expect: Collection[str] = (), label: str = ""
) -> Table:
    """Read a file. The columns in `text` stay as typed; with `expect`, they mark the header."""
    kind = format_of(path)
    if kind == ".parquet":
        return _read_parquet(path)
    if kind == ".jsonl":
        return _read_json_lines(path)
    if kind in (".csv", ".tsv"):
        usual = "," if kind == ".csv" else "\t"
        return read_delimited(path, usual, text, [*expect, *text, label], label)
    hint = f"Save it as one of {', '.join(FORMATS)}."
    raise file_error(path, "dlk does not read this kind of file.", hint)


def _read_parquet(path: Path) -> Table:
    with opened(path) as file:
        try:
            source = pq.ParquetFile(file, pre_buffer=False)
            names = source.schema_arrow.names
            check_names(names, Origin(str(path)))
            # One at a time and without threads: less memory, and workers are forked afterwards.
            columns = {
                name: _exactly(source.read([name], use_threads=False).column(0))
                for name in names
                if not name.startswith("__index_level_")
            }
        except pa.ArrowException as error:
            message = f"this is not a whole Parquet file: {error}"
            raise file_error(path, message) from None
    return as_table(columns, Origin(str(path)))


def _exactly(cells: pa.ChunkedArray) -> pd.Series:
    """Whole numbers with gaps come as objects; `as_table` makes floats of the short ones."""
    return cells.to_pandas(integer_object_nulls=True)


def _read_json_lines(path: Path) -> Table:
    lines = array("q")
    rows = _json_rows(path, lines)
    chunks = []
    # A row takes some twenty times more memory as a dict than as a part of columns.
    while chunk := list(islice(rows, ROWS_PER_CHUNK)):
        chunks.append(as_table(chunk, Origin(str(path))))
    if not chunks:
        raise file_error(path, "this file is empty.")
    gaps = [pd.Series(np.nan, range(len(chunk))) for chunk in chunks]
    columns = {
        name: end_to_end([c.columns.pop(name, gap) for c, gap in zip(chunks, gaps, strict=True)])
        for name in dict.fromkeys([name for chunk in chunks for name in chunk.columns])
    }
    return Table(columns, Origin(str(path), "", np.asarray(lines), True))


def _json_rows(path: Path, lines: array[int]) -> Iterator[dict[str, Any]]:
    """A file's objects. The line of each is added to `lines`."""

    def as_dict(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            for key in (key for key, value in pairs if value != row[key]):
                message = f"this line gives {quote(key)} two different values."
                raise file_error(path, message, "Keep one of them.", number)
        return row

    decode = json.JSONDecoder(object_pairs_hook=as_dict).decode
    hint = 'JSON Lines holds one whole object, {"column": value, ...}, on each line.'
    with opened_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = decode(line)
            except ConfigError:
                raise
            except (ValueError, RecursionError) as error:
                message = f"this line is not JSON: {getattr(error, 'msg', error)}."
                raise file_error(path, message, hint, number) from None
            if not isinstance(row, dict):
                message = "this line is not a JSON object."
                raise file_error(path, message, hint, number)
            if ("\\ud" in line or "\\uD" in line) and _HALF.search(
                json.dumps(row, ensure_ascii=False)
            ):
                message = "this line holds half of a character, as in an emoji that was cut."
                hint = "Remove the escape from \\ud800 to \\udfff that lacks its partner."
                raise file_error(path, message, hint, number)
            lines.append(number)
            yield row
