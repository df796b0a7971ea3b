from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.nn.functional import mse_loss
from torch.utils.data import DataLoader


class Shards(pl.LightningDataModule):
    def __init__(self, folder: str, num_workers: int = 0):
        super().__init__()
        self.folder, self.num_workers = Path(folder), num_workers

    def _loader(self, split, **options):
        numbers = [float(word) for word in (self.folder / f"{split}.txt").read_text().split()]
        return DataLoader(torch.tensor(numbers), 2, num_workers=self.num_workers, **options)

    def train_dataloader(self):
        return self._loader("train", shuffle=True)

    def val_dataloader(self):
        return self._loader("valid")


class Line(pl.LightningModule):
    def __init__(self, lr: float):
        super().__init__()
        self.lr, self.line = lr, torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return mse_loss(self.line(batch[:, None])[:, 0], 2 * batch + torch.randn_like(batch) / 9)

    def validation_step(self, batch):
        self.log("val_loss", mse_loss(self.line(batch[:, None])[:, 0], 2 * batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.5)
