"""What the built-in datamodules share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from dlk.data.batches import Batches, Rows
from dlk.data.splits import Splits, bad_setting
from dlk.data.table import file_error
from dlk.facts import Facts


class DataModule(pl.LightningDataModule, ABC):
    """Serves prepared splits as batches, and prepares raw input the same way for `predict`.

    A subclass's constructor takes `data`, which is None when it is built only to predict, and
    `fitted: Facts | None`, the facts stored with the weights that the run starts or predicts
    from. Its preprocessing is taken from those when they are given, and fitted on `train` if not.
    """

    facts: Facts
    may_use_gpu = True
    """False where the run's manager has `accelerator: "cpu"`: new input is then prepared there."""

    def __init__(
        self,
        train_batch_size: int,
        predict_batch_size: int,
        shuffle: bool,
        num_workers: int,
        drop_last: bool,
    ) -> None:
        super().__init__()
        self.train_batch_size = train_batch_size
        self.predict_batch_size = predict_batch_size
        self.shuffle = shuffle
        self.num_workers = num_workers
        self.drop_last = drop_last
        self.splits: dict[str, Rows] = {}
        self.notes: list[str] = []
        """What was done to the data, a line each; shown once per sweep."""

    @classmethod
    @abstractmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        """Load `data_path`. `settings` holds the constructor's values named in `read_settings`."""

    read_settings: tuple[str, ...] = ()

    @abstractmethod
    def read_input(self, source: Path | Any) -> Rows:
        """Prepare raw, unlabelled input: a file, or the same in memory."""

    def read_test(self, source: Path) -> Rows:
        """Prepare one labelled file, all of which is to be tested."""
        hint = "Name a folder that is laid out like the training data."
        raise file_error(source, "this task is not tested on one file.", hint)

    def is_precomputed(self) -> bool:
        """Whether the loaders can start at once, given what other processes have computed."""
        return True

    def precompute(self, device: torch.device) -> None:
        """Do the heavy work that all runs share, and keep it on disk. Never in a constructor."""

    def serve(self, splits: Mapping[str, Rows], notes: Iterable[str]) -> None:
        self.splits, self.notes = dict(splits), list(dict.fromkeys(notes))
        if "valid" not in splits:
            self.notes.append(
                "there is no valid split, so no val_ metric can choose an epoch or a winner"
            )
        if self.drop_last and (rows := len(splits["train"])) < self.train_batch_size:
            hint = f"Make train_batch_size {rows} or less."
            raise bad_setting("drop_last", f"it would drop all {rows} training rows.", hint)

    def train_dataloader(self) -> Batches:
        return self._for_training(Batches)

    def count_batches(self) -> int:
        """Of an epoch, without the work that `train_dataloader` may do first."""
        return len(self._for_training(Batches))

    def _for_training(self, kind: type[Batches]) -> Batches:
        return kind(
            self.splits["train"],
            self.train_batch_size,
            shuffle=self.shuffle,
            drop_last=self.drop_last,
            num_workers=self.num_workers,
        )

    def val_dataloader(self) -> Batches | list[Batches]:
        return self._in_order("valid")

    def test_dataloader(self) -> Batches | list[Batches]:
        return self._in_order("test")

    def _in_order(self, split: str) -> Batches | list[Batches]:
        # An empty list of loaders is how Lightning is told to skip a stage.
        return Batches(self.splits[split], self.predict_batch_size) if split in self.splits else []
