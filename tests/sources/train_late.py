import pytorch_lightning as pl
import torch

import dlk


@dlk.register("imodel", "late")
class Late(pl.LightningModule):
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr = lr

    def setup(self, stage):
        self.net = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return (self.net(batch) - 3).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def on_load_checkpoint(self, checkpoint):
        assert checkpoint["optimizer_states"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(2))

    val_dataloader = test_dataloader = train_dataloader
