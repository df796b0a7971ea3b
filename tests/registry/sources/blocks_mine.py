import pickle
from typing import NamedTuple

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Dense(nn.Sequential):
    def __init__(self, width: int = 2, activation=nn.Tanh):
        super().__init__(nn.Linear(4, width), activation(), nn.Linear(width, 1))


class Add(NamedTuple):
    amount: float

    def __call__(self, x):
        return x + self.amount


def doubler():
    return (2.0).__mul__


class Lit(pl.LightningModule):
    def __init__(self, net: nn.Module, optimizer, scheduler, transforms: list = (), count: int = 1):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = net

    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.ones(8, 4), torch.ones(8, 1)), batch_size=4)

    val_dataloader = test_dataloader = train_dataloader

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def test_step(self, batch, index):
        value = 0.0
        for transform in self.hparams.transforms:
            value = transform(value)
        self.log_dict({"test_value": value, "test_scheduled": float(bool(self.hparams.scheduler))})

    def configure_optimizers(self):
        hparams = pickle.loads(pickle.dumps(self.hparams))
        optimizer = hparams.optimizer(params=self.parameters())
        return [optimizer], [hparams.scheduler(optimizer=optimizer)] if hparams.scheduler else []
