"""What the language datamodules share: one tokenizer per sweep, and batches of similar length."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from dlk.data.base import DataModule
from dlk.data.batches import Batches, Rows
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.splits import prepare_once, reader_notes
from dlk.errors import ConfigError
from dlk.facts import Facts

_BATCHES_PER_POOL = 32


class MeasuredRows(Rows, Protocol):
    lengths: np.ndarray


class ByLength(Batches):
    """Puts rows of similar length together, so that little of a batch is padding."""

    rows: MeasuredRows

    def order(self) -> Sequence[Tensor]:
        count = len(self.rows)
        lengths = torch.from_numpy(self.rows.lengths)
        if not self.shuffle:
            return lengths.argsort(stable=True).split(self.batch_size)
        kept = torch.randperm(count)[: len(self) * self.batch_size]
        pools = kept.split(self.batch_size * _BATCHES_PER_POOL)
        ordered = torch.cat([pool[lengths[pool].argsort(stable=True)] for pool in pools])
        batches = ordered.split(self.batch_size)
        return [batches[i] for i in torch.randperm(len(batches)).tolist()]


class Prepared(NamedTuple):
    facts: Facts
    tokenizer: Tokenizer
    splits: dict[str, Any]
    notes: list[str]


class LanguageModule(DataModule):
    """A subclass's constructor ends by calling `prepare`."""

    task: ClassVar[str]
    borrows: ClassVar = {"tokenizer": ("pretrained", "name")}
    bucket = False
    tokenizer: Tokenizer

    def prepare(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None,
        settings: TokenizerSettings,
        options: tuple[Any, ...],
        build: Callable[[Mapping[str, Any]], Prepared],
    ) -> None:
        """Run `build` once per sweep for each `settings` and `options`, which hold all it reads."""
        if fitted is not None and fitted.task != self.task:
            raise ConfigError(f'the checkpoint was not trained with the datamodule "{self.task}".')
        if data is None:
            if fitted is None:
                raise ConfigError(f'the datamodule "{self.task}" needs `data_path`.')
            self.restore(fitted, settings)
            return
        key = (self.task, settings, options, fitted and repr((fitted, fitted.preprocessing)))
        self.facts, self.tokenizer, splits, notes = prepare_once(data, key, lambda: build(data))
        self.serve(splits, [*reader_notes(data), *notes, self.tokenizer.describe()])

    def restore(self, fitted: Facts, settings: TokenizerSettings) -> None:
        self.tokenizer = tokenizer_for(fitted, settings, ())
        self.facts = self.describe(self.tokenizer, fitted, fitted)

    def describe(
        self, tokenizer: Tokenizer, fitted: Facts | None, labels: Facts, **preprocessing: Any
    ) -> Facts:
        """Complete the facts. `restored` tells a pretrained model that it needs no download."""
        preprocessing |= {"tokenizer": tokenizer.state, "restored": fitted is not None}
        return replace(
            labels,
            task=self.task,
            inputs=tokenizer.inputs,
            vocabulary_size=tokenizer.size,
            preprocessing=labels.preprocessing | preprocessing,
        )

    def train_dataloader(self) -> Batches:
        return self._for_training(ByLength if self.bucket and self.shuffle else Batches)

    def _in_order(self, split: str) -> Batches | list[Batches]:
        return ByLength(self.splits[split], self.predict_batch_size) if split in self.splits else []


def tokenizer_for(
    fitted: Facts | None,
    settings: TokenizerSettings,
    texts: Iterable[str],
    *,
    keep_punctuation: bool = False,
) -> Tokenizer:
    """The checkpoint's tokenizer, under this run's length limit, or a new one."""
    if fitted is None:
        return Tokenizer.fit(settings, texts, keep_punctuation=keep_punctuation)
    return Tokenizer(fitted.preprocessing["tokenizer"] | {"max_length": settings.max_length})


def note_cuts(split: str, lengths: np.ndarray, room: int, what: str = "rows") -> list[str]:
    cut = int((lengths > room).sum())
    return [f"{split}: {cut:,} of {len(lengths):,} {what} are cut at max_length"] if cut else []
