"""Fine-tunes a Hugging Face classifier. The config wraps it in LoRA adapters."""

import json
from collections.abc import Callable
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader


class Texts(pl.LightningDataModule):
    """train.jsonl, valid.jsonl and test.jsonl, each line as {"text": "...", "label": 0}."""

    def __init__(self, folder: str, tokenizer: Callable, batch_size: int = 16):
        super().__init__()
        self.folder, self.tokenizer, self.batch_size = Path(folder), tokenizer, batch_size

    def loader(self, split, **options):
        lines = (self.folder / f"{split}.jsonl").read_text(encoding="utf-8").splitlines()
        rows = [json.loads(line) for line in lines]
        return DataLoader(rows, self.batch_size, collate_fn=self.collate, **options)

    def collate(self, rows):
        texts = [row["text"] for row in rows]
        batch = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        batch["labels"] = torch.tensor([row["label"] for row in rows])
        return batch

    def train_dataloader(self):
        return self.loader("train", shuffle=True)

    def val_dataloader(self):
        return self.loader("valid")

    def test_dataloader(self):
        return self.loader("test")

    def predict_dataloader(self):
        return self.loader("test")


class FineTune(pl.LightningModule):
    def __init__(self, net: torch.nn.Module, optimizer: Callable, scheduler: Callable):
        super().__init__()
        self.save_hyperparameters(ignore="net", logger=False)
        self.net = net.train()  # from_pretrained leaves dropout off

    def step(self, batch, split):
        output, size = self.net(**batch), len(batch["labels"])
        accuracy = (output.logits.argmax(1) == batch["labels"]).float().mean()
        metrics = {f"{split}_loss": output.loss, f"{split}_accuracy": accuracy}
        self.log_dict(metrics, on_step=False, on_epoch=True, batch_size=size)
        return output.loss

    def training_step(self, batch, batch_idx):
        return self.step(batch, "train")

    def validation_step(self, batch, batch_idx):
        self.step(batch, "val")

    def test_step(self, batch, batch_idx):
        self.step(batch, "test")

    def predict_step(self, batch, batch_idx):
        return self.net(**batch).logits.argmax(1)

    def configure_optimizers(self):
        optimizer = self.hparams.optimizer([p for p in self.parameters() if p.requires_grad])
        steps = self.trainer.estimated_stepping_batches
        scheduler = self.hparams.scheduler(optimizer, num_training_steps=steps)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
