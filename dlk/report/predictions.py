"""Rows of predictions as a file: JSON Lines, CSV or Parquet."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterable, Mapping
from typing import IO, Any

from dlk.errors import ConfigError
from dlk.files import to_json
from dlk.report.export import csv_cell
from dlk.runs.context import flattened

Rows = Iterable[Mapping[str, Any]]

# Labels such as "-1" and "+" are no formulas, and must stay equal to the labels in the data.
_HARMLESS = re.compile(r"[-+]?[0-9.]*")


def write_predictions(rows: Rows, file: IO[bytes], suffix: str) -> None:
    {".csv": _write_csv, ".parquet": _write_parquet}.get(suffix.lower(), _write_lines)(rows, file)


def _write_lines(rows: Rows, file: IO[bytes]) -> None:
    for row in rows:
        file.write(f"{_json(row)}\n".encode(errors="backslashreplace"))


def _write_csv(rows: Rows, file: IO[bytes]) -> None:
    columns = _columns(rows)
    text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
    writer = csv.writer(text)
    writer.writerow(map(_cell, columns))
    writer.writerows(map(_cell, row) for row in zip(*columns.values(), strict=True))
    text.detach()


def _write_parquet(rows: Rows, file: IO[bytes]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    columns = _columns(rows)
    try:
        pq.write_table(pa.table(columns), file)
    except (pa.ArrowException, OverflowError) as error:
        raise ConfigError(f"Parquet cannot hold these predictions: {error}.") from None


def _columns(rows: Rows) -> dict[str, list[Any]]:
    """`prediction`, and a column for each other value: `scores.left`, `scores.stayed`."""
    columns: dict[str, list[Any]] = {"prediction": []}
    for count, row in enumerate(rows):
        cells = dict(flattened({k: v for k, v in row.items() if k != "prediction"}, "."))
        cells["prediction"] = row.get("prediction")
        for name in cells:
            if name not in columns:
                columns[name] = [None] * count
        for name, column in columns.items():
            column.append(cells.get(name))
    return columns


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return value if _HARMLESS.fullmatch(value) else csv_cell(value)
    return value if value is None or type(value) in (int, float) else _json(value)


def _json(value: Any) -> str:
    try:
        return to_json(value, ensure_ascii=False)
    except TypeError as error:
        raise ConfigError(f"predict_step gave what cannot be written: {error}.") from None
