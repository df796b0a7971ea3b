"""The datamodule for classifying or scoring texts and pairs of texts."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from dlk import hub
from dlk.data.base import DataModule
from dlk.data.batches import Batches, Rows
from dlk.data.copies import Repeats
from dlk.data.files import read_table
from dlk.data.labels import Target, describe_label, encode_label, fit_label, label_as_text
from dlk.data.language.base import LanguageModule, Prepared, note_cuts, tokenizer_for
from dlk.data.language.encoder import Encoder, Pooling
from dlk.data.language.features import KEY, FeatureRows, Features, InputRows
from dlk.data.language.lines import input_table
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.repeats import note_repeated_rows
from dlk.data.splits import Splits, bad_setting, prepare_once
from dlk.data.splitting import SETTINGS, Folds, RunRows, Separator, Splitting, original_splits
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

    `text_pair` defaults to the column of that name, where there is one. With `encoder`, a Hugging
    Face model that stays frozen, each row is one vector, which is computed once and kept on disk.
    """

    task = "text"
    read_settings = (*SETTINGS, "text", "text_pair")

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
        encoder: str | None = None,
        pooling: Pooling = "mean",
        repeats: Repeats = "together",
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers, drop_last)
        _check_encoder(encoder, pooling, tokenizer, fitted)
        self.bucket, self.encoder_name, self.max_length = bucket, encoder, max_length
        settings = TokenizerSettings(tokenizer, max_length, vocabulary_size, min_count, lowercase)
        named = _columns({"text": text, "text_pair": text_pair})
        splitting = Splitting(
            label, label_separator, split_column, split_by, order_by, repeats, named
        )

        def build(data: Mapping[str, Any]) -> Prepared:
            parts = splitting.parts(data, folds, fold)
            train = parts.tables["train"]
            pair = text_pair or train.find("text_pair")
            columns = [text, pair] if pair else [text]
            labels = fit_label(train, parts.labelled, label, target, label_separator, fitted)
            if not encoder:
                texts = itertools.chain(*(train.texts(name, _NAME_THEM) for name in columns))
                words = tokenizer_for(fitted, settings, texts)
                return _tokenised(
                    parts, self.describe(words, fitted, labels, columns=columns), words
                )
            key = (encoder, pooling, max_length)
            frozen = prepare_once(data, (Encoder, key), lambda: Encoder(*key))
            if fitted:
                frozen.require_same(fitted.preprocessing["encoder"])
            prepared = _tokenised(parts, _as_vectors(labels, frozen, columns), frozen.tokenizer)
            features = prepare_once(
                data,
                (Features, key, splitting, *columns),
                lambda: Features(frozen, parts.given.values(), columns),
            )
            for split, rows in prepared.splits.items():
                prepared.splits[split] = FeatureRows(features, parts.tables[split], rows.labels)
            prepared.notes.append(features.describe())
            return prepared

        options = (text, text_pair, target, splitting, folds, fold, encoder, pooling)
        self.prepare(data, fitted, settings, options, build)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        splitting = Splitting.of(settings, _columns(settings))
        return read_tables(data_path, splitting, splitting.texts, settings.get("target"))

    @classmethod
    def original_splits(cls, data: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
        return original_splits(data, settings, _columns(settings))

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, str]:
        """A run is another run once its encoder's files change, as its vectors then do."""
        name = arguments.get("encoder")
        return {"encoder_sha256": hub.digest(name)} if name else {}

    def restore(self, fitted: Facts, settings: TokenizerSettings) -> None:
        if self.encoder_name:
            self.facts = fitted
        else:
            super().restore(fitted, settings)

    def read_input(self, source: Path | Any) -> Rows:
        table = input_table(source, self.facts.preprocessing["columns"], self.notes)
        return self._new_rows("input", table, {})

    def read_test(self, source: Path) -> Rows:
        columns, label = self.facts.preprocessing["columns"], self.facts.label
        table = read_table(source, text=[*columns, *label_as_text(self.facts)], expect=columns)
        labels = {label: encode_label(table, self.facts)} if len(table) else {}
        self.notes += table.origin.described()
        return self._new_rows("test", table, labels)

    def is_precomputed(self) -> bool:
        rows = self.splits.get("train")
        return not isinstance(rows, FeatureRows) or rows.features.load()

    def precompute(self, device: torch.device) -> None:
        if isinstance(rows := self.splits.get("train"), FeatureRows):
            rows.features.complete(device)

    def train_dataloader(self) -> Batches:
        if not self.encoder_name:
            return super().train_dataloader()
        self._await_vectors()
        return self._for_training(Batches)

    def _in_order(self, split: str) -> Batches | list[Batches]:
        if not self.encoder_name:
            return super()._in_order(split)
        self._await_vectors()
        return DataModule._in_order(self, split)

    def _await_vectors(self) -> None:
        """Where no command has precomputed them, as on a cluster, the first run does."""
        self.precompute(self.trainer.strategy.root_device if self.trainer else torch.device("cpu"))

    @functools.cached_property
    def _encoder(self) -> Encoder:
        state = self.facts.preprocessing["encoder"]
        return Encoder.restore(state, self.encoder_name or "", self.max_length)

    def _new_rows(self, what: str, table: Table, labels: dict[str, Tensor]) -> Rows:
        columns = self.facts.preprocessing["columns"]
        tokenizer = self._encoder.tokenizer if self.encoder_name else self.tokenizer
        rows = TextRows(tokenizer, table, columns, labels)
        self.notes += _note_empty(table, rows)
        self.notes += note_cuts(what, rows.lengths, tokenizer.room(len(columns)))
        if not self.encoder_name:
            return rows
        return InputRows(self._encoder, table, columns, labels, self.may_use_gpu)


def _columns(settings: Mapping[str, Any]) -> tuple[str, str]:
    return settings.get("text", "text"), settings.get("text_pair") or "text_pair"


def _check_encoder(encoder: str | None, pooling: str, tokenizer: str, fitted: Facts | None) -> None:
    if not encoder and pooling != "mean":
        raise bad_setting("pooling", "it pools an encoder's states, and `encoder` is not set.")
    if encoder and tokenizer not in ("words", encoder):
        hint = 'Leave `tokenizer` unset, and train the model "mlp" on the vectors.'
        raise bad_setting("encoder", f'it has its own tokenizer, not "{tokenizer}".', hint)
    if fitted and fitted.task == "text" and bool(encoder) != ("encoder" in fitted.preprocessing):
        had = "without" if encoder else "with"
        raise bad_setting("encoder", f"the checkpoint was trained {had} one.")


def _as_vectors(labels: Facts, encoder: Encoder, columns: list[str]) -> Facts:
    preprocessing = labels.preprocessing | {"columns": columns, "encoder": encoder.state}
    return replace(
        labels, task="text", inputs=[KEY], input_width=encoder.width, preprocessing=preprocessing
    )


def _tokenised(parts: RunRows, facts: Facts, tokenizer: Tokenizer) -> Prepared:
    train, label, columns = parts.tables["train"], facts.label, facts.preprocessing["columns"]
    if label in facts.inputs:
        raise ConfigError(f'"{label}" is the name of a model input: rename the column.')
    splits = {}
    with gathering() as attempt:
        for split, table in parts.tables.items():
            encoded = {}
            with attempt:
                encoded[label] = encode_label(table, facts)
            with attempt:
                splits[split] = TextRows(tokenizer, table, columns, encoded)
    notes = [*parts.notes, describe_label(facts), f"{listing(columns)}: read as text"]
    used = {train.find(name) for name in (*columns, label)}
    if unused := [name for name in train.columns if name not in used]:
        notes.append(f"{listing(unused)}: not used")
    for split, rows in splits.items():
        notes += note_cuts(split, rows.lengths, tokenizer.room(len(columns)))
        notes += _note_empty(parts.tables[split], rows)
    notes += note_repeated_rows(parts, columns, are_texts=True)
    return Prepared(facts, tokenizer, splits, notes)
