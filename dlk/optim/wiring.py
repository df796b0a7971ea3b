"""From the optimizer and scheduler factories to what Lightning's `configure_optimizers` returns."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR, ReduceLROnPlateau

from dlk.optim.optimizers import AdamW, NamedParameters


def configure(
    module: pl.LightningModule,
    make_optimizer: Callable[..., Optimizer] | None,
    make_scheduler: Callable[..., Any] | None,
) -> Any:
    optimizer = (make_optimizer or AdamW)(NamedParameters(module))
    if make_scheduler is None:
        return optimizer
    scheduler = make_scheduler(optimizer)
    usual = "step" if isinstance(scheduler, CyclicLR | OneCycleLR) else "epoch"
    settings = {"scheduler": scheduler, "interval": getattr(scheduler, "interval", usual)}
    if isinstance(scheduler, ReduceLROnPlateau):
        settings["monitor"] = getattr(scheduler, "monitor", "val_loss")
        settings["frequency"] = module.trainer.check_val_every_n_epoch or 1
        # With `itersize`, an epoch can end before the first validation.
        settings["strict"] = module.trainer.check_val_every_n_epoch is not None
    return {"optimizer": optimizer, "lr_scheduler": settings}
