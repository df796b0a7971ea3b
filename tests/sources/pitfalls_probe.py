import logging

import pytorch_lightning as pl
import torch
from loguru import logger

import dlk


@dlk.register("imodel", "probe")
class Probe(pl.LightningModule):
    def __init__(self, tag: str = "", fail=False):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.tag, self.fail = tag, fail
        logger.info("loguru " + tag)
        logging.warning("logging %s", tag)
        with open("built", "a") as file:
            file.write(tag + "\n")

    def training_step(self, batch, i):
        if self.fail:
            raise KeyError("no " + self.tag)
        return self.weight.sum()

    def validation_step(self, batch, i):
        self.log("val_loss", 1.0, batch_size=1)

    def predict_step(self, batch, i):
        return [i] * len(batch["x"])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
