"""A table as tensors, by the specs that were fitted on the training split."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dlk.data import dates
from dlk.data.arrays import Ragged, encode_array, encode_sequence
from dlk.data.columns import Spec, categories_of, numbers_of
from dlk.data.matrix import TableBatch
from dlk.data.numbers import EXACT_BELOW
from dlk.data.table import Table, gathering, listing, quote

LARGEST_SCALED = 1e30


class Arrangement:
    """Which batch keys the specs give, and where each lies in the matrix."""

    def __init__(self, specs: Mapping[str, Spec]) -> None:
        self.specs = specs
        self.layout: dict[str, int | slice] = {}
        self.matrix_width = 0
        for name, spec in self._of("number", "date").items():
            self._place(name, dates.WIDTH if spec["kind"] == "date" else None)
            if spec["gaps"]:
                self._place(self.companion(name, "missing"), None)
        self.number_width = self.matrix_width
        for name, spec in self._of("category").items():
            self._place(name, len(spec["values"]) + 1)

        widths = {}
        self.lengths: dict[str, int] = {}
        for name, spec in self._of("raw", "array", "sequence").items():
            widths[name] = math.prod(spec.get("shape", ()))
            if spec["kind"] == "sequence":
                mask = self.companion(name, "mask")
                self.lengths[name] = self.lengths[mask] = widths[mask] = spec["shape"][0]
        self.inputs = [*self.layout, *widths]
        self.input_width = self.matrix_width + sum(widths.values())

    def companion(self, name: str, suffix: str) -> str:
        """The key of a mask or of a mark for gaps. A column of the user's keeps its name."""
        key = f"{name}_{suffix}"
        while key in self.specs:
            key += "_"
        return key

    def _of(self, *kinds: str) -> dict[str, Spec]:
        return {name: spec for name, spec in self.specs.items() if spec["kind"] in kinds}

    def _place(self, key: str, width: int | None) -> None:
        start = self.matrix_width
        self.matrix_width += width or 1
        self.layout[key] = start if width is None else slice(start, self.matrix_width)


@dataclass
class TableRows:
    """One split. Categories are kept as positions, and become one-hot only in a batch."""

    arrangement: Arrangement
    numbers: Tensor
    hot: Tensor
    tensors: dict[str, Tensor] = field(default_factory=dict)
    sequences: dict[str, Ragged] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def has_one_shape(self) -> bool:
        return not self.sequences

    def take(self, indices: Tensor) -> TableBatch:
        arrangement = self.arrangement
        tensors = {name: whole.index_select(0, indices) for name, whole in self.tensors.items()}
        for name, ragged in self.sequences.items():
            tensors[name], tensors[arrangement.companion(name, "mask")] = ragged.take(indices)
        if not arrangement.matrix_width:
            return TableBatch(tensors)
        matrix = self.numbers.index_select(0, indices)
        if room := arrangement.matrix_width - arrangement.number_width:
            matrix = F.pad(matrix, (0, room)).scatter_(1, self.hot.index_select(0, indices), 1.0)
        return TableBatch(tensors, matrix, arrangement.layout)


def encode_inputs(table: Table, arrangement: Arrangement) -> TableRows:
    specs = arrangement.specs
    needed = [name for name, spec in specs.items() if spec["kind"] not in ("ignore", "id")]
    absent = [name for name in needed if table.find(name) is None]
    if len(absent) > 1:
        message = f"these columns of the training data are missing: {listing(absent)}."
        raise table.error(message, f"It has: {listing(table.columns)}.")
    categories = [name for name in needed if specs[name]["kind"] == "category"]
    rows = TableRows(
        arrangement,
        numbers=torch.empty(len(table), arrangement.number_width, dtype=torch.float32),
        hot=torch.empty(len(table), len(categories), dtype=torch.int64),
    )
    with gathering() as attempt:
        for name, spec in specs.items():
            with attempt:
                if spec["kind"] in ("number", "date"):
                    _encode_number(table, name, spec, rows)
                elif spec["kind"] == "category":
                    _encode_category(table, name, spec, rows, categories.index(name))
                elif spec["kind"] != "ignore":
                    _encode_unscaled(table, name, spec, rows)
    return rows


def _encode_number(table: Table, name: str, spec: Spec, rows: TableRows) -> None:
    is_date = spec["kind"] == "date"
    values = dates.parse_days(table, name, spec["order"])[0] if is_date else numbers_of(table, name)
    scaled = (values - spec["mean"]) / spec["std"]
    table.refuse(name, np.abs(scaled) > LARGEST_SCALED, "holds {}, far beyond any training value.")
    gaps = np.isnan(values)
    place = rows.arrangement.layout[name]
    matrix = rows.numbers.numpy()
    start = place.start if isinstance(place, slice) else place
    parts = [scaled, *dates.seasons(values)] if is_date else [scaled]
    for position, part in enumerate([*parts, gaps] if spec["gaps"] else parts, start):
        matrix[:, position] = np.nan_to_num(part)
    if gaps.any() and not spec["gaps"]:
        _note(table, rows, name, gaps, "a gap, where train has none: it takes train's mean")


def _encode_category(table: Table, name: str, spec: Spec, rows: TableRows, slot: int) -> None:
    codes, values = categories_of(table, name)
    index = {value: position for position, value in enumerate(spec["values"])}
    other = len(index)
    positions = np.array([index.get(value, other) for value in values])[codes]
    place = rows.arrangement.layout[name]
    assert isinstance(place, slice)
    rows.hot.numpy()[:, slot] = place.start + positions
    if spec["distinct"] == other and (unseen := positions == other).any():
        example = quote(values[codes[unseen.argmax()]])
        _note(table, rows, name, unseen, f"{example}, which train lacks: it counts as other")


def _encode_unscaled(table: Table, name: str, spec: Spec, rows: TableRows) -> None:
    if spec["kind"] == "array":
        rows.tensors[name] = encode_array(table, name, spec)
    elif spec["kind"] == "sequence":
        rows.sequences[name] = ragged = encode_sequence(table, name, spec)
        if (longer := (ragged.lengths > ragged.least).numpy()).any():
            what = f"more steps than any training row: mlp reads the first {ragged.least}"
            _note(table, rows, name, longer, what)
    elif spec["kind"] == "raw":
        values = numbers_of(table, name)
        table.refuse(name, np.isnan(values), "has no value.", "A raw column's gaps are not filled.")
        if spec["dtype"] == "int64":
            table.refuse(name, values % 1 != 0, "holds {}, but in train its numbers are whole.")
            if (cells := table.column(name)).dtype.kind == "i":
                values = cells.to_numpy("int64")  # as floats, long ones would be rounded
            else:
                table.refuse(name, np.abs(values) >= EXACT_BELOW, "holds {}, which is too long.")
        rows.tensors[name] = torch.from_numpy(values.astype(spec["dtype"]))
    elif table.find(name) and (ids := table.column(name)).dtype.kind in "iu" and ids.ndim == 1:
        # No input, but the user's own model may look it up.
        rows.tensors[name] = torch.tensor(ids.to_numpy("int64", na_value=-1))


def _note(table: Table, rows: TableRows, name: str, where: np.ndarray, what: str) -> None:
    more = f" ({where.sum():,} such rows)" if where.sum() > 1 else ""
    message = f"column {quote(name)} holds {what}{more}"
    rows.notes.append(str(table.origin.fault(int(where.argmax()), message)))
