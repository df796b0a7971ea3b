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
from dlk.data.forms import as_table
from dlk.data.opening import opened, opened_text
from dlk.data.table import Origin, Table
from dlk.errors import ConfigError, Fault, Place

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")
ROWS_PER_CHUNK = 10_000
_HALF = re.compile(r"[\ud800-\udfff]")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, *, text: Collection[str] = (), expect: Collection[str] = ()) -> Table:
    """Columns named in `text` stay as typed; `expect` names columns that mark the header."""
    kind = format_of(path)
    if kind == ".parquet":
        return _read_parquet(path)
    if kind == ".jsonl":
        return _read_json_lines(path)
    if kind in (".csv", ".tsv"):
        return read_delimited(path, "," if kind == ".csv" else "\t", text, [*expect, *text])
    hint = f"Save it as one of {', '.join(FORMATS)}."
    raise ConfigError(Fault("dlk does not read this kind of file.", Place(str(path)), hint))


def _read_parquet(path: Path) -> Table:
    with opened(path) as file:
        try:
            source = pq.ParquetFile(file, pre_buffer=False)
            names = source.schema_arrow.names
            # One at a time and without threads: less memory, and workers are forked afterwards.
            columns = {
                name: source.read([name], use_threads=False).column(0).to_pandas()
                for name in names
                if not name.startswith("__index_level_")
            }
        except pa.ArrowException as error:
            message = f"this is not a whole Parquet file: {error}"
            raise ConfigError(Fault(message, Place(str(path)))) from None
    return as_table(columns, Origin(str(path)))


def _read_json_lines(path: Path) -> Table:
    lines = array("q")
    rows = _json_rows(path, lines)
    chunks = []
    # A row takes some twenty times more memory as a dict than as a part of columns.
    while chunk := list(islice(rows, ROWS_PER_CHUNK)):
        chunks.append(as_table(chunk, Origin(str(path))).frame())
    if not chunks:
        raise ConfigError(Fault("this file is empty.", Place(str(path))))
    frame = pd.concat(chunks, ignore_index=True)
    return as_table(frame, Origin(str(path), "", np.asarray(lines), True))


def _json_rows(path: Path, lines: array[int]) -> Iterator[dict[str, Any]]:
    hint = 'JSON Lines holds one whole object, {"column": value, ...}, on each line.'
    with opened_text(path) as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                message = f"this line is not JSON: {getattr(error, 'msg', error)}."
                raise ConfigError(Fault(message, Place(str(path), number), hint)) from None
            if not isinstance(row, dict):
                message = "this line is not a JSON object."
                raise ConfigError(Fault(message, Place(str(path), number), hint))
            if ("\\ud" in line or "\\uD" in line) and _HALF.search(
                json.dumps(row, ensure_ascii=False)
            ):
                message = "this line holds half of a character, as in an emoji that was cut."
                hint = "Remove the escape from \\ud800 to \\udfff that lacks its partner."
                raise ConfigError(Fault(message, Place(str(path), number), hint))
            lines.append(number)
            yield row
