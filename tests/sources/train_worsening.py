import pytorch_lightning as pl
import torch
from loguru import logger

import dlk


@dlk.register("imodel", "counter")
class Counter(pl.LightningModule):
    """Its validation loss is the number of epochs that it has trained."""

    def __init__(self, tag="", fail=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.register_buffer("epochs", torch.zeros(()))
        self.fail = fail
        logger.info("built with tag " + tag)

    def on_train_epoch_start(self):
        self.epochs += 1

    def training_step(self, batch, index):
        if self.fail:
            raise KeyError("no such thing")
        self.log("train_size", float(len(batch["label"])), on_epoch=True, batch_size=1)
        return self.weight.sum()

    def validation_step(self, batch, index):
        self.log("val_loss", self.epochs.item(), batch_size=1)

    def test_step(self, batch, index):
        self.log("test_epochs", self.epochs.item(), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
