"""One run, as Lightning's own guides would have it written. Hydra and Ray Tune both call it.

`lightning_run.py GRID_AS_JSON` trains a grid in a plain loop.
"""

from __future__ import annotations

import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import pytorch_lightning as pl
import torch
from digits import DEVICE, load_splits, mlp
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Classifier(pl.LightningModule):
    def __init__(self, hidden: int, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.net = mlp([hidden])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = F.cross_entropy(self.net(batch[0]), batch[1])
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor]) -> None:
        self.evaluate(batch, "val")

    def test_step(self, batch: list[Tensor]) -> None:
        self.evaluate(batch, "test")

    def evaluate(self, batch: list[Tensor], prefix: str) -> None:
        logits, labels = self.net(batch[0]), batch[1]
        self.log(f"{prefix}_loss", F.cross_entropy(logits, labels))
        self.log(f"{prefix}_accuracy", (logits.argmax(1) == labels).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams["lr"])


def train(
    lr: float, hidden: int, seed: int, epochs: int, folder: str, more: Sequence[pl.Callback] = ()
) -> float:
    """The test accuracy of the checkpoint with the best validation loss."""
    pl.seed_everything(seed, verbose=False)
    splits = {name: TensorDataset(*pair) for name, pair in load_splits().items()}
    trainer = pl.Trainer(
        accelerator=DEVICE,
        max_epochs=epochs,
        logger=CSVLogger(folder),
        callbacks=[ModelCheckpoint(monitor="val_loss", save_last=True), *more],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    training = DataLoader(splits["train"], 32, shuffle=True)
    trainer.fit(Classifier(hidden, lr), training, DataLoader(splits["valid"], 512))
    testing = DataLoader(splits["test"], 512)
    return trainer.test(dataloaders=testing, ckpt_path="best", verbose=False)[0]["test_accuracy"]


if __name__ == "__main__":
    torch.set_num_threads(1)  # as each of the other tools' runs has
    grid = json.loads(sys.argv[1])
    points = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
    accuracies = [train(**point, folder="logs") for point in points]
    Path("accuracies.json").write_text(json.dumps(accuracies))
