"""The datamodule for classifying or scoring texts and pairs of texts."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from dlk.data.forms import table_of
from dlk.data.labels import Target, describe_label, encode_label, fit_label
from dlk.data.language.base import LanguageModule, Prepared, note_cuts, tokenizer_for
from dlk.data.language.lines import input_table
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.splits import Splits
from dlk.data.table import Table, listing
from dlk.data.tables import read_tables
from dlk.errors import ConfigError
from dlk.facts import Facts

_NAME_THEM = "The datamodule's `text` and `text_pair` name the columns to read."
_CHUNK = 50_000


class TextRows:
    def __init__(
        self, tokenizer: Tokenizer, table: Table, columns: Sequence[str], labels: dict[str, Tensor]
    ) -> None:
        self.tokenizer = tokenizer
        self.texts = [tokenizer.encode(_strings(table, name)) for name in columns]
        self.lengths = np.sum([pieces.lengths for pieces in self.texts], axis=0)
        self.labels = labels

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: Tensor) -> dict[str, Any]:
        batch = self.tokenizer.batch([p[row] for p in self.texts] for row in indices.tolist())
        return batch | {name: values[indices] for name, values in self.labels.items()}


def _strings(table: Table, name: str) -> Iterator[str]:
    """A part at a time: as Python strings, a whole column is several times its size."""
    cells = table.column(name, _NAME_THEM)
    if cells.ndim > 1:
        table.refuse(name, np.ones(len(table)), "holds {}, which is not text.")
    if cells.dtype == object:
        nested = cells.map(lambda cell: isinstance(cell, list | dict | np.ndarray))
        table.refuse(name, nested, "holds {}, which is not text.")
    for start in range(0, len(cells), _CHUNK):
        yield from cells.iloc[start : start + _CHUNK].astype("str").fillna("").tolist()


class Text(LanguageModule):
    """A table of texts, or of pairs, with a class or a number for each.

    `text_pair` defaults to the column of that name, where there is one.
    """

    task = "text"
    read_settings = ("label", "text", "text_pair")

    def __init__(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None = None,
        text: str = "text",
        text_pair: str | None = None,
        label: str = "label",
        target: Target = "auto",
        tokenizer: str = "words",
        max_length: PositiveInt = 256,
        vocabulary_size: PositiveInt = 30_000,
        min_count: PositiveInt = 2,
        lowercase: bool = True,
        bucket: bool = True,
        train_batch_size: PositiveInt = 32,
        predict_batch_size: PositiveInt = 64,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers)
        self.bucket = bucket
        settings = TokenizerSettings(tokenizer, max_length, vocabulary_size, min_count, lowercase)

        def build(data: Mapping[str, Any]) -> Prepared:
            tables = {s: table_of(data, s, label) for s in ("train", "valid", "test") if s in data}
            for table in tables.values():
                if not len(table):
                    raise ConfigError(table.origin.fault(None, "there are no rows."))
            train = tables["train"]
            pair = text_pair or train.find("text_pair")
            columns = [text, pair] if pair else [text]
            texts = itertools.chain(*(_strings(train, name) for name in columns))
            encoder = tokenizer_for(fitted, settings, texts)
            labels = fit_label(train, label, target, fitted)
            facts = self.describe(encoder, fitted, labels, columns=columns)
            if label in facts.inputs:
                raise ConfigError(f'"{label}" is the name of a model input: rename the column.')
            splits = {
                split: TextRows(encoder, table, columns, {label: encode_label(table, facts)})
                for split, table in tables.items()
            }
            notes = [describe_label(facts), f"{listing(columns)}: read as text"]
            used = {train.find(name) for name in (*columns, label)}
            if unused := [name for name in train.columns if name not in used]:
                notes.append(f"{listing(unused)}: not used")
            for split, rows in splits.items():
                notes += note_cuts(split, rows.lengths, encoder.room(len(columns)))
                if empty := int((rows.lengths == 0).sum()):
                    notes.append(f"{split}: {empty:,} rows have no text; they are kept")
            return Prepared(facts, encoder, splits, notes)

        self.prepare(data, fitted, settings, (text, text_pair, label, target), build)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        columns = [settings.get("text", "text"), settings.get("text_pair") or "text_pair"]
        return read_tables(data_path, settings.get("label", "label"), columns)

    def read_input(self, source: Path | Any) -> TextRows:
        columns = self.facts.preprocessing["columns"]
        rows = TextRows(self.tokenizer, input_table(source, columns), columns, {})
        self.notes += note_cuts("input", rows.lengths, self.tokenizer.room(len(columns)))
        return rows
