"""The datamodule for classifying or scoring texts and pairs of texts."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from dlk.data.files import read_table
from dlk.data.labels import Target, describe_label, encode_label, fit_label, label_as_text
from dlk.data.language.base import LanguageModule, Prepared, note_cuts, tokenizer_for
from dlk.data.language.lines import input_table
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.repeats import note_repeated_rows
from dlk.data.splits import Splits
from dlk.data.splitting import SETTINGS, Folds, Separator, Splitting, original_splits
from dlk.data.table import Table, gathering, listing
from dlk.data.tables import read_tables
from dlk.errors import ConfigError
from dlk.facts import Facts

_NAME_THEM = "The datamodule's `text` and `text_pair` name the columns to read."


class TextRows:
    def __init__(
        self, tokenizer: Tokenizer, table: Table, columns: Sequence[str], labels: dict[str, Tensor]
    ) -> None:
        self.tokenizer = tokenizer
        self.texts = [tokenizer.encode(table.texts(name, _NAME_THEM)) for name in columns]
        self.lengths = np.sum([pieces.lengths for pieces in self.texts], axis=0)
        self.labels = labels

    def __len__(self) -> int:
        return len(self.lengths)

    def take(self, indices: Tensor) -> dict[str, Any]:
        batch = self.tokenizer.batch([p[row] for p in self.texts] for row in indices.tolist())
        return batch | {name: values[indices] for name, values in self.labels.items()}


def _note_empty(table: Table, rows: TextRows) -> list[str]:
    empty = np.flatnonzero(np.min([pieces.lengths for pieces in rows.texts], axis=0) == 0)
    message = f"this row lacks a text, and is kept (such rows: {len(empty):,})"
    return [str(table.origin.fault(empty[0], message))] if len(empty) else []


class Text(LanguageModule):
    """A table of texts, or of pairs, with a class or a number for each.

    `text_pair` defaults to the column of that name, where there is one.
    """

    task = "text"
    read_settings = (*SETTINGS, "text", "text_pair")
    original_splits = staticmethod(original_splits)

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
        drop_last: bool = False,
        label_separator: Separator | None = None,
        split_column: str | None = None,
        split_by: str | None = None,
        order_by: str | None = None,
        folds: Folds | None = None,
        fold: NonNegativeInt = 0,
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers, drop_last)
        self.bucket = bucket
        settings = TokenizerSettings(tokenizer, max_length, vocabulary_size, min_count, lowercase)
        splitting = Splitting(label, label_separator, split_column, split_by, order_by)

        def build(data: Mapping[str, Any]) -> Prepared:
            parts = splitting.parts(data, folds, fold)
            tables, train = parts.tables, parts.tables["train"]
            pair = text_pair or train.find("text_pair")
            columns = [text, pair] if pair else [text]
            texts = itertools.chain(*(train.texts(name, _NAME_THEM) for name in columns))
            encoder = tokenizer_for(fitted, settings, texts)
            labels = fit_label(train, parts.labelled, label, target, label_separator, fitted)
            facts = self.describe(encoder, fitted, labels, columns=columns)
            if label in facts.inputs:
                raise ConfigError(f'"{label}" is the name of a model input: rename the column.')
            splits = {}
            with gathering() as attempt:
                for split, table in tables.items():
                    encoded = {}
                    with attempt:
                        encoded[label] = encode_label(table, facts)
                    with attempt:
                        splits[split] = TextRows(encoder, table, columns, encoded)
            notes = [*parts.notes, describe_label(facts), f"{listing(columns)}: read as text"]
            used = {train.find(name) for name in (*columns, label)}
            if unused := [name for name in train.columns if name not in used]:
                notes.append(f"{listing(unused)}: not used")
            for split, rows in splits.items():
                notes += note_cuts(split, rows.lengths, encoder.room(len(columns)))
                notes += _note_empty(tables[split], rows)
            notes += note_repeated_rows(parts, columns, are_texts=True)
            return Prepared(facts, encoder, splits, notes)

        options = (text, text_pair, target, splitting, folds, fold)
        self.prepare(data, fitted, settings, options, build)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        columns = [settings.get("text", "text"), settings.get("text_pair") or "text_pair"]
        return read_tables(data_path, Splitting.of(settings), columns)

    def read_input(self, source: Path | Any) -> TextRows:
        columns = self.facts.preprocessing["columns"]
        table = input_table(source, columns, self.notes)
        rows = TextRows(self.tokenizer, table, columns, {})
        self.notes += _note_empty(table, rows)
        self.notes += note_cuts("input", rows.lengths, self.tokenizer.room(len(columns)))
        return rows

    def read_test(self, source: Path) -> TextRows:
        columns, label = self.facts.preprocessing["columns"], self.facts.label
        table = read_table(source, text=[*columns, *label_as_text(self.facts)], expect=columns)
        labels = {label: encode_label(table, self.facts)} if len(table) else {}
        rows = TextRows(self.tokenizer, table, columns, labels)
        self.notes += table.origin.described() + _note_empty(table, rows)
        self.notes += note_cuts("test", rows.lengths, self.tokenizer.room(len(columns)))
        return rows
