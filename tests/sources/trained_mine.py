from collections import OrderedDict
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split


def points(size, slope):
    x = torch.randn(size, 2, generator=torch.Generator().manual_seed(size))
    return TensorDataset(x, slope * x.sum(1, keepdim=True))


class Points(pl.LightningDataModule):
    "The held-out slope is in a file, and is lower than the trained one: best is not last."

    def __init__(self, file: str = "slope.txt", rows: int = 10):
        super().__init__()
        self.file, self.rows, self.scale = Path(file), rows, None

    def setup(self, stage):
        if stage == "fit":
            self.scale = 2.0
            self.valid, self.test = random_split(points(32, float(self.file.read_text())), [16, 16])

    def state_dict(self):
        return {"scale": self.scale}

    def load_state_dict(self, state):
        self.scale = state["scale"]

    def on_after_batch_transfer(self, batch, index):
        return batch[0] * self.scale, batch[1]

    def train_dataloader(self):
        return DataLoader(points(16, 1.0), batch_size=8)

    def val_dataloader(self):
        return DataLoader(self.valid, batch_size=8)

    def test_dataloader(self):
        return DataLoader(self.test, batch_size=8)

    def predict_dataloader(self):
        return DataLoader(points(self.rows, 1.0), batch_size=4)


class Line(pl.LightningModule):
    def __init__(self, made_in: str = "init", gives: str = "y"):
        super().__init__()
        self.made_in, self.gives, self.dropout = made_in, gives, nn.Dropout(0.1)
        self.make("init")

    def make(self, when):
        if when == self.made_in or (when, self.made_in) == ("init", "compiled"):
            self.net = nn.Linear(2, 1)
            nn.init.zeros_(self.net.weight)

    def setup(self, stage):
        self.make("setup"), self.make(stage)
        if (stage, self.made_in) == ("fit", "compiled"):
            self.net = nn.Sequential(OrderedDict(_orig_mod=self.net))  # as torch.compile names it

    def configure_model(self):
        if not hasattr(self, "net"):
            self.make("configure_model")

    def training_step(self, batch, index):
        return nn.functional.mse_loss(self.net(self.dropout(batch[0])), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))

    def test_step(self, batch, index):
        self.log("test_loss", self.training_step(batch, index) + torch.rand(()))

    def predict_step(self, batch, index):
        y = self.net(batch[0])[:, 0]
        forms = {"y": y, "pair": (y, -y), "dict": {"y": y}, "mean": y.mean(), "list": [y, y]}
        return forms[self.gives]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02)
