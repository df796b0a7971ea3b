"""A project whose module needs what only its datamodule's setup can tell."""

from pathlib import Path

import pytorch_lightning as pl
import torch


def count_words(text: str) -> int:
    return len(set(text.split()))


class Words(pl.LightningDataModule):
    def __init__(self, text: str = "a b c a d e", folder: Path | None = None, shift: int = 0):
        super().__init__()
        self.text, self.folder, self.shift = text, folder, shift

    def setup(self, stage):
        self.words = sorted(set(self.text.split()))
        self.vocab_size = len(self.words)
        if self.folder:
            (self.folder / "index.txt").write_text(f"{self.vocab_size} {self.shift}")

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(self.vocab_size), batch_size=2)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader


class Bag(pl.LightningModule):
    def __init__(self, size: int, width: int = 1, lr: float = 0.1, note: str = "", act=None):
        super().__init__()
        self.save_hyperparameters()
        print("note:", note)
        self.table = torch.nn.Embedding(size, width)

    def forward(self, batch):
        return self.table(batch)

    def training_step(self, batch):
        return self(batch).square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def test_step(self, batch):
        self.log("test_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
