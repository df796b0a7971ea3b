"""From any form that a split takes in memory to a `Table`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset, TensorDataset

from dlk.data.numbers import EXACT_BELOW
from dlk.data.splits import SPLITS, Splits
from dlk.data.table import TEXT, Column, JoinedOrigin, Origin, Table, listing
from dlk.errors import ConfigError, Diagnostic

FORMS = "Give a DataFrame, a list of dicts, a dict of arrays or a torch Dataset."


def tables_of(data: Mapping[str, Any], label: str) -> dict[str, Table]:
    """The splits of what `Train.get_data` returned."""
    if not isinstance(data, Mapping) or data.get("train") is None:
        hint = 'It must be a dict {"train": ..., "valid": ..., "test": ...}.'
        raise ConfigError(Diagnostic("the data has no train split.", hint=hint))
    tables = {name: _table_of(data, name, label) for name in SPLITS if data.get(name) is not None}
    for name, table in tables.items():
        if not len(table):
            hint = "" if name == "train" else "Fill it, or remove it."
            raise table.error(f"the {name} split has no rows.", hint)
    return tables


def _table_of(data: Mapping[str, Any], split: str, label: str) -> Table:
    known = data.origins if isinstance(data, Splits) else {}
    origin = known.get(split, Origin("data", split))
    # An override of get_data may have filtered the rows, and then their numbers would mislead.
    if origin.numbers is not None and len(origin.numbers) != len(data[split]):
        origin = Origin(origin.file, split)
    return as_table(data[split], origin, label)


def as_table(split: Any, origin: Origin, label: str = "label") -> Table:
    """A split as a table. A row that is a tuple gives `x` (or `x0`, `x1`, ...) and the label."""
    pairs: Iterable[tuple[Any, Any]]
    if isinstance(split, pd.DataFrame | Mapping):
        pairs = split.items()
    elif isinstance(split, TensorDataset):
        pairs = _named(split.tensors, label).items()
    elif isinstance(split, IterableDataset):
        pairs = _by_column(split, origin, label).items()
    elif hasattr(split, "__getitem__") and hasattr(split, "__len__"):
        pairs = _by_column((split[row] for row in range(len(split))), origin, label).items()
    else:
        raise ConfigError(origin.fault(None, f"a {type(split).__name__} is not a table.", FORMS))
    named = [(str(name).strip(), _column(name, cells, origin)) for name, cells in pairs]
    check_names([name for name, _ in named], origin)
    lengths = {len(column): name for name, column in named}
    if len(lengths) > 1:
        sizes = ", ".join(f"{listing([name])} has {size} rows" for size, name in lengths.items())
        raise ConfigError(origin.fault(None, f"the columns differ in length: {sizes}."))
    return Table(dict(named), origin)


def joined(tables: Sequence[Table]) -> Table:
    """The tables' rows, end to end, in the columns of the first."""
    if len(tables) == 1:
        return tables[0]
    hint = "Folds take rows from train and valid alike, so both need the same columns."
    columns = {
        name: end_to_end([table.column(name, hint) for table in tables])
        for name in tables[0].columns
    }
    sources = tuple(table.origin for table in tables)
    origin = JoinedOrigin(
        sources[0].file,
        as_classes=next((source.as_classes for source in sources if source.as_classes), None),
        sources=sources,
        ends=np.cumsum([len(table) for table in tables]),
    )
    return Table(columns, origin)


def end_to_end(parts: Sequence[Column]) -> Column:
    if len({part.shape[1:] for part in parts}) > 1:
        return pd.Series([cell for part in parts for cell in part], dtype=object)
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if all(part.dtype == parts[0].dtype for part in parts):
        return pd.concat(parts, ignore_index=True)
    return inferred(pd.Series(np.concatenate([p.to_numpy(object) for p in parts]), dtype=object))


def check_names(names: Iterable[str], origin: Origin) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        message = f"more than one column is named {listing(twice)}."
        raise ConfigError(origin.fault(None, message, "Give each column its own name."))


def _named(items: Sequence[Any], label: str) -> dict[str, Any]:
    inputs = ["x"] if len(items) <= 2 else [f"x{i}" for i in range(len(items) - 1)]
    return dict(zip([*inputs, label], items, strict=False))


def _by_column(rows: Iterable[Any], origin: Origin, label: str) -> dict[Any, list[Any]]:
    columns: dict[Any, list[Any]] = {}
    position = -1
    for position, row in enumerate(rows):
        if isinstance(row, tuple | list):
            row = row._asdict() if hasattr(row, "_asdict") else _named(row, label)
        if not isinstance(row, Mapping):
            message = f"a row must be a dict or a tuple, not a {type(row).__name__}."
            raise ConfigError(origin.fault(position, message, FORMS))
        for name in row:
            if name not in columns:
                columns[name] = [None] * position
        for name, cells in columns.items():
            cells.append(row.get(name))
    if position >= 0 and not columns:
        raise ConfigError(origin.fault(None, "the rows have no columns."))
    return columns


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy()
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _column(name: Any, cells: Any, origin: Origin) -> Column:
    cells = _plain(cells)
    if isinstance(cells, np.ndarray) and cells.ndim > 1:
        if cells.dtype.kind != "O":
            return cells
        cells = cells.tolist()
    if isinstance(getattr(cells, "dtype", None), pd.ArrowDtype):
        cells = pa.array(cells).to_pandas()
    if isinstance(cells, str | Mapping) or not hasattr(cells, "__len__"):
        message = f"column {listing([name])} must hold a value for each row."
        raise ConfigError(origin.fault(None, message, FORMS))
    if getattr(cells, "dtype", None) == "float16":  # pandas cannot hash these
        cells = cells.astype("float32")
    if hasattr(cells, "dtype") and not pd.api.types.is_object_dtype(cells):
        return pd.Series(getattr(cells, "array", cells), copy=False)
    column = pd.Series(list(cells), dtype=object)
    if pd.api.types.infer_dtype(column) in ("mixed", "mixed-integer", "unknown-array"):
        column = pd.Series([_plain(cell) for cell in cells], dtype=object)
    return inferred(column)


def inferred(cells: pd.Series) -> pd.Series:
    """A column of objects, with the type that they share."""
    kind = pd.api.types.infer_dtype(cells)
    if kind in ("integer", "floating", "mixed-integer-float"):
        numbers = pd.to_numeric(cells, errors="coerce")
        # Beside a gap, or beyond 64 bits, long ids and labels would be rounded into one another.
        large = cells[numbers.abs() >= EXACT_BELOW] if numbers.dtype.kind == "f" else ()
        return cells if any(isinstance(cell, int | np.integer) for cell in large) else numbers
    return cells.astype(TEXT) if kind == "string" else cells.infer_objects()
