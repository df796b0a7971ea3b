"""The datamodule for tables, vectors and padded sequences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt

from dlk.data.base import DataModule
from dlk.data.forms import table_of
from dlk.data.labels import Target, describe_label, encode_label, fit_label
from dlk.data.matrix import TableBatch
from dlk.data.splits import Splits, prepare_once
from dlk.data.tables import read_tables
from dlk.facts import Facts


class TableRows:
    def __init__(self, tensors: Any, matrix: Any, layout: Any) -> None:
        self.tensors, self.matrix, self.layout = tensors, matrix, layout

    def __len__(self) -> int:
        return len(self.matrix)

    def take(self, indices: torch.Tensor) -> TableBatch:
        tensors = {name: t.index_select(0, indices) for name, t in self.tensors.items()}
        return TableBatch(tensors, self.matrix.index_select(0, indices), self.layout)


class Basic(DataModule):
    """Tables, vectors and padded sequences, as dicts of tensors by column name."""

    read_settings = ("label",)

    def __init__(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None = None,
        label: str = "label",
        target: Target = "auto",
        train_batch_size: PositiveInt = 32,
        predict_batch_size: PositiveInt = 256,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers)
        if data is None:
            assert fitted is not None
            self.facts = fitted
            return

        def prepare() -> Any:
            tables = {s: table_of(data, s, label) for s in ("train", "valid", "test") if s in data}
            facts = fit_label(tables["train"], label, target, fitted)
            names = [name for name in tables["train"].columns if name != label]
            values = {s: np.column_stack([t.column(n) for n in names]) for s, t in tables.items()}
            mean, std = values["train"].mean(0), values["train"].std(0)
            layout = {name: position for position, name in enumerate(names)}
            rows = {
                s: TableRows(
                    {label: encode_label(tables[s], facts)},
                    torch.tensor((v - mean) / np.where(std, std, 1), dtype=torch.float32),
                    layout,
                )
                for s, v in values.items()
            }
            return replace(facts, inputs=names, input_width=len(names)), rows

        self.facts, self.splits = prepare_once(data, (label, target, repr(fitted)), prepare)
        self.notes = [describe_label(self.facts)]

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        return read_tables(data_path, settings.get("label", "label"))

    def read_input(self, source: Path | Any) -> TableRows:
        raise NotImplementedError
