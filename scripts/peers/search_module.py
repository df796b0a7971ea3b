"""A user's own module and data for scripts/bench_search.py: arithmetic takes most of its time."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from digits import mlp
from sklearn.datasets import load_digits
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader


class Digits(pl.LightningDataModule):
    def __init__(self) -> None:
        super().__init__()
        x, y = load_digits(return_X_y=True)
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        self.x, self.y = torch.tensor(x / 16, dtype=torch.float32)[order], torch.tensor(y)[order]

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(range(1280), 256, shuffle=True, collate_fn=self.batch)

    def val_dataloader(self) -> DataLoader[Any]:
        return DataLoader(range(1280, len(self.y)), 1024, collate_fn=self.batch)

    def batch(self, rows: list[int]) -> tuple[Tensor, Tensor]:
        return self.x[rows], self.y[rows]


class Classifier(pl.LightningModule):
    def __init__(self, lr: float = 0.001, weight_decay: float = 0, dropout: float = 0) -> None:
        super().__init__()
        self.lr, self.weight_decay, self.dropout = lr, weight_decay, dropout
        self.net = mlp([256, 256])

    def training_step(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.cross_entropy(self.net(F.dropout(batch[0], self.dropout)), batch[1])

    def validation_step(self, batch: tuple[Tensor, Tensor]) -> None:
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr, weight_decay=self.weight_decay)
