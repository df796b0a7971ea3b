"""A notebook that imports `lightning` before dlk."""

import lightning as L
import torch

import dlk


@dlk.register("imodel", "line")
class Line(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.eye(2))

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


if __name__ == "__main__":
    task = {"manager": {"_name": "lightning", "config": {"max_epochs": 2}}}
    [run] = dlk.Train({"root": {"task": task | {"imodel": {"_name": "line"}}}}).run()
    print(run.state, type(dlk.load(run.path)).__mro__[1].__module__)
