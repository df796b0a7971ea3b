"""The loaders that `lightning_run.train` hands to its Trainer, as a datamodule."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
from digits import load_splits
from torch.utils.data import DataLoader, TensorDataset


class Digits(pl.LightningDataModule):
    def __init__(self) -> None:
        super().__init__()
        self.splits = {name: TensorDataset(*pair) for name, pair in load_splits().items()}

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.splits["train"], 32, shuffle=True)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.splits["valid"], 512)

    def test_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.splits["test"], 512)
