"""A regression under LightningCLI, with its subcommands and its default logger."""

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI
from torch.utils.data import DataLoader, TensorDataset


class Regression(pl.LightningModule):
    def __init__(self, lr: float = 0.1, bias: bool = True):
        super().__init__()
        self.lr, self.line = lr, torch.nn.Linear(2, 1, bias)
        inputs = torch.randn(32, 2)
        self.rows = TensorDataset(inputs, inputs.sum(1, keepdim=True) + 1)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self.line(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch), prog_bar=True)

    def train_dataloader(self):
        return DataLoader(self.rows, 8)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


LightningCLI(Regression, seed_everything_default=5, trainer_defaults={"max_epochs": 3})
