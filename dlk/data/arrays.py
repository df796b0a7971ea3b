"""Columns whose cells are arrays: of one shape, or sequences of any length. Never rescaled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dlk.data.table import Column, Table

_ARRAYS = (list, tuple, np.ndarray)


@dataclass(frozen=True)
class Ragged:
    """Sequences stored end to end, with one step of padding after the last."""

    steps: Tensor
    starts: Tensor
    lengths: Tensor
    least: int
    """Batches are padded to at least this, so that their shape is the one the facts state."""

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        lengths = self.lengths.index_select(0, indices)
        positions = torch.arange(max(self.least, int(lengths.max())))
        mask = positions < lengths[:, None]
        places = self.starts.index_select(0, indices)[:, None] + positions
        return self.steps[torch.where(mask, places, -1)], mask


def holds_arrays(cells: Column) -> bool:
    if isinstance(cells, np.ndarray):
        return True
    if not pd.api.types.is_object_dtype(cells):
        return False
    first = cells.first_valid_index()
    return first is not None and isinstance(cells[first], _ARRAYS)


def fit_array(table: Table, name: str, *, ragged: bool = False) -> dict[str, Any] | None:
    """The column's kind, shape and type; None if its arrays hold something other than numbers."""
    cells = table.column(name)
    arrays = [cells[0]] if isinstance(cells, np.ndarray) else each_array(table, name)
    kinds = {array.dtype.kind for array in arrays if array.size}
    if not kinds & set("biuf"):
        return None
    dtype = "float32" if "f" in kinds else "bool" if kinds == {"b"} else "int64"
    if all(array.dtype == "uint8" for array in arrays):
        dtype = "uint8"  # images, which would grow eightfold
    longest = max(arrays, key=len)
    ragged = ragged or any(len(array) != len(longest) for array in arrays)
    return {"kind": "sequence" if ragged else "array", "shape": list(longest.shape), "dtype": dtype}


def encode_array(table: Table, name: str, spec: dict[str, Any]) -> Tensor:
    cells, shape = table.column(name), tuple(spec["shape"])
    problem = f"holds {{}}, but its training rows have the shape {list(shape)}."
    hint = f'If its length may vary, give the datamodule columns: {{"{name}": "sequence"}}.'
    if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
        table.refuse(name, np.full(len(cells), cells.shape[1:] != shape), problem, hint)
    else:
        arrays = _numeric_arrays(table, name)
        table.refuse(name, [array.shape != shape for array in arrays], problem, hint)
        cells = np.stack(arrays)
    return _tensor(table, name, cells, np.arange(1, len(cells) + 1), spec["dtype"])


def encode_sequence(table: Table, name: str, spec: dict[str, Any], padding: int = 0) -> Ragged:
    arrays, step = _numeric_arrays(table, name), tuple(spec["shape"][1:])
    problem = f"holds {{}}, but each step must have the shape {list(step)}."
    table.refuse(name, [len(array) and array.shape[1:] != step for array in arrays], problem)
    lengths = np.array([len(array) for array in arrays], dtype="int64")
    ends = lengths.cumsum()
    last = np.full((1, *step), padding, dtype=spec["dtype"])
    joined = np.concatenate([*(array for array in arrays if len(array)), last])
    steps = _tensor(table, name, joined, ends, spec["dtype"])
    return Ragged(steps, torch.tensor(ends - lengths), torch.tensor(lengths), spec["shape"][0])


def each_array(table: Table, name: str) -> list[np.ndarray]:
    """Each cell of a column as an array. A gap is an empty sequence."""
    arrays, uneven = [], []
    for cell in table.column(name):
        gap = not isinstance(cell, _ARRAYS) and pd.isna(cell)
        try:
            # Parquet gives a nested list as an array of arrays.
            nested = isinstance(cell, np.ndarray) and cell.dtype.kind == "O"
            array = np.asarray([] if gap else list(cell) if nested else cell)
        except ValueError:
            array = np.asarray(0)
        arrays.append(array)
        uneven.append(array.ndim == 0)
    table.refuse(name, uneven, "holds {}, which is not a list of numbers or of equal lists.")
    return arrays


def _numeric_arrays(table: Table, name: str) -> list[np.ndarray]:
    arrays = each_array(table, name)
    bad = [array.size and array.dtype.kind not in "biuf" for array in arrays]
    table.refuse(name, bad, "holds {}, which is not all numbers.")
    return arrays


def _tensor(table: Table, name: str, values: np.ndarray, ends: np.ndarray, dtype: str) -> Tensor:
    """A column's `values` as a tensor. `ends` says where each row ends, to place a bad number."""
    with np.errstate(over="ignore", invalid="ignore"):
        # A read-only array is copied, as torch cannot share one.
        cast = np.require(values, dtype, ["C", "W"])
    if dtype == "float32":
        bad, problem = ~np.isfinite(cast), "holds a gap or an infinite number: {}."
    else:
        bad, problem = cast != values, f"holds {{}}, but in train its numbers are {dtype}."
    if bad.any():
        rows = np.zeros(len(ends), bool)
        rows[np.searchsorted(ends, np.nonzero(bad)[0], side="right")] = True
        table.refuse(name, rows, problem)
    return torch.from_numpy(cast)
