"""A module in the layout of Hydra projects: a net, and factories kept in `hparams`."""

import torch
from lightning import LightningModule
from torchmetrics import Accuracy, MeanMetric, MetricCollection


class Classifier(LightningModule):
    def __init__(
        self,
        net: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        scheduler: torch.optim.lr_scheduler,
        compile: bool,
    ):
        super().__init__()
        self.save_hyperparameters(logger=False, ignore="net")
        self.net = net
        self.meters = torch.nn.ModuleDict(
            {
                f"of_{split}": MetricCollection(
                    {"loss": MeanMetric(), "acc": Accuracy("multiclass", num_classes=10)}
                )
                for split in ("train", "val", "test")
            }
        )

    def setup(self, stage):
        if stage == "fit" and self.hparams.compile:
            self.net = torch.compile(self.net)

    def forward(self, images):
        return self.net(images)

    def step(self, batch, split):
        images, labels = batch
        logits = self(images)
        loss = torch.nn.functional.cross_entropy(logits, labels)
        meters = self.meters[f"of_{split}"]
        meters["loss"](loss, len(labels))
        meters["acc"](logits, labels)
        for name in ("loss", "acc"):
            self.log(f"{split}/{name}", meters[name], on_step=False, on_epoch=True)
        return loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def test_step(self, batch, batch_idx):
        self.step(batch, "test")

    def predict_step(self, batch, batch_idx):
        confidence, digit = self(batch[0]).softmax(1).max(1)
        return {"prediction": digit, "confidence": confidence}

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer(params=self.trainer.model.parameters())
        if self.hparams.scheduler is None:
            return optimizer
        plateau = {"scheduler": self.hparams.scheduler(optimizer=optimizer), "monitor": "val/loss"}
        return {"optimizer": optimizer, "lr_scheduler": plateau}
