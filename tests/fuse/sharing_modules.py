"""Modules that change an object which every run in a process would share."""

import functools
import os
import tempfile
from typing import ClassVar

import numpy as np
import pytorch_lightning as pl
import torch
from loguru import logger
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

SCALE = np.ones(1, "float32")
GENERATOR = np.random.default_rng(0)
NOISE = None


def rows(count, seed):
    x = torch.randn(count, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sum(1, keepdim=True))


cached_rows = functools.cache(rows)
bounded_rows = functools.lru_cache(maxsize=2)(rows)


class Base(pl.LightningModule):
    def __init__(self, lr: float = 0.1):
        super().__init__()
        self.lr, self.net = lr, nn.Linear(3, 1)

    def scale(self):
        return 1

    def change(self):
        logger.debug("an epoch begins")

    def on_train_epoch_start(self):
        if self.current_epoch >= 1:
            self.change()

    def training_step(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1] * self.scale())

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return DataLoader(cached_rows(16, 0), 8)

    def val_dataloader(self):
        return DataLoader(bounded_rows(8, 1), 8)


class CachedDataset(Base):
    def change(self):
        cached_rows(16, 0).tensors[1].mul_(0.8)


class BoundedCache(Base):
    def change(self):
        bounded_rows(8, 1).tensors[1].numpy()[:] *= 0.8


class GlobalArray(Base):
    def change(self):
        SCALE[0] *= GENERATOR.random()

    def scale(self):
        return float(SCALE[0])


class RestoredByTheLastRun(Base):
    """The last run of a group puts back the value that the first has found."""

    settings: ClassVar = {"scale": 0.2}

    def change(self):
        self.settings["scale"] = self.lr

    def scale(self):
        return type(self).settings["scale"]


class Environment(Base):
    def change(self):
        os.environ["SCALE"] = str(self.lr)

    def scale(self):
        return float(os.getenv("SCALE", "1"))


class KeptByALibrary(Base):
    def train_dataloader(self):
        self.rows = vars(tempfile).setdefault("rows_of_a_test", rows(16, 0))
        return DataLoader(self.rows, 8)

    def change(self):
        self.rows.tensors[1].mul_(0.8)


class WeightsKeptByALibrary(Base):
    def setup(self, stage):
        self.net = vars(tempfile).setdefault("layer_of_a_test", self.net)


class ChangedInValidation(Base):
    def validation_step(self, batch):
        SCALE[0] *= 0.8
        super().validation_step(batch)

    def scale(self):
        return float(SCALE[0])


class Saving(Base):
    def file(self):
        return f"weights-{self.lr}.pt"

    def on_validation_end(self):
        torch.save(self.state_dict(), self.file())

    def on_validation_start(self):
        if self.current_epoch:
            self.load_state_dict(torch.load(self.file()))


class SavingToOneFile(Saving):
    def file(self):
        return "weights.pt"


class Caching(Base):
    def file(self):
        return f"scale-{self.lr}.pt"

    def setup(self, stage):
        if not os.path.exists(self.file()):
            torch.save(self.lr, self.file())
        self.factor = torch.load(self.file())


class CachingInOneFile(Caching):
    def file(self):
        return "scale.pt"


class LateInTheStep(Base):
    def scale(self):
        SCALE[0] *= 0.8 if self.global_step > 2 else 1
        return float(SCALE[0])


class FilledByTheFirstRun(Base):
    def setup(self, stage):
        global NOISE
        NOISE = torch.rand(()) if NOISE is None else NOISE

    def scale(self):
        return NOISE
