"""A throw-away run, so that each forked run does not pay for what torch and Lightning do once."""

from __future__ import annotations

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from dlk.optim.optimizers import AdamW
from dlk.optim.quick import has_torchs_bits
from dlk.process import devices
from dlk.runs.context import RunContext
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record


@functools.cache
def warm_up(manager: Callable[..., Any]) -> None:
    if devices.gpus():  # even a run on the CPU would start CUDA, and no fork could then use it
        return
    with tempfile.TemporaryDirectory(prefix="dlk-") as scratch, devices.one_thread():
        has_torchs_bits()
        folder = RunFolder(Path(scratch))
        with folder.locked():
            context = RunContext(folder, Record(), seed=0)
            manager(context, max_epochs=1, accelerator="cpu").fit(_Toy())


class _Toy(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.layer(batch), batch)

    def validation_step(self, batch: torch.Tensor) -> None:
        self.log("val_loss", self.training_step(batch), batch_size=2)

    def configure_optimizers(self) -> AdamW:
        return AdamW(self.parameters())

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(torch.eye(2))  # type: ignore[arg-type]

    val_dataloader = train_dataloader
