import pytorch_lightning as pl
import torch

import dlk


@dlk.register("imodel", "predict_test_silent")
class Silent(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        return (self.weight * batch["age"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


@dlk.register("imodel", "predict_test_speaking")
class Speaking(Silent):
    def predict_step(self, batch, batch_idx):
        return batch["customer_id"]
