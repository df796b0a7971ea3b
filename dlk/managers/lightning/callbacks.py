"""Callbacks for early stopping and weight averaging, with few and checked settings."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, Any, Literal

import pytorch_lightning as pl
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pytorch_lightning import callbacks
from torch import Tensor
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn


class EarlyStopping(callbacks.EarlyStopping):
    """Ends a run after `patience` validations in which `monitor` got no better."""

    def __init__(
        self,
        patience: PositiveInt = 3,
        min_delta: NonNegativeFloat = 0.0,
        monitor: str = "val_loss",
        mode: Literal["min", "max"] = "min",
    ) -> None:
        on_epoch_end = monitor.startswith("train")
        super().__init__(
            monitor, min_delta, patience, mode=mode, check_on_train_epoch_end=on_epoch_end
        )


class WeightAveraging(pl.Callback):
    """Validates, saves and tests an average of the weights from step `start` on.

    It is an exponential average with this `decay`, or an even one if that is null.
    """

    # Lightning 2.6 has a callback of this name, whose checkpoints are laid out in the same way.
    average: AveragedModel

    def __init__(
        self, decay: Annotated[float, Field(gt=0, lt=1)] | None = 0.99, start: NonNegativeInt = 0
    ) -> None:
        self.decay, self.start = decay, start
        self.step = 0

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if stage == "fit":
            pl_module.configure_model()
            how = get_ema_avg_fn(self.decay) if self.decay else None
            self.average = AveragedModel(pl_module, pl_module.device, how, use_buffers=True)

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, *batch: Any) -> None:
        if trainer.global_step > self.step:
            self.step = trainer.global_step
            if self.step <= self.start + 1:  # until then, the average follows the weights
                self.average.n_averaged.zero_()
            self.average.update_parameters(pl_module)

    def on_validation_epoch_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if trainer.state.fn == "fit":
            for averaged, current in self._pairs(pl_module):
                spare = averaged.clone()
                averaged.copy_(current)
                current.copy_(spare)

    on_validation_epoch_end = on_validation_epoch_start

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        for averaged, current in self._pairs(pl_module):
            current.copy_(averaged)

    def state_dict(self) -> dict[str, Any]:
        return {"latest_update_step": self.step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.step = state_dict["latest_update_step"]

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        checkpoint["current_model_state"] = checkpoint["state_dict"]
        checkpoint["state_dict"] = self.average.module.state_dict()
        checkpoint["averaging_state"] = {"n_averaged": self.average.n_averaged}

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if "current_model_state" in checkpoint:
            self.average.module.load_state_dict(checkpoint["state_dict"])
            self.average.n_averaged.copy_(checkpoint["averaging_state"]["n_averaged"])
            pl_module.load_state_dict(checkpoint["current_model_state"])

    def _pairs(self, module: pl.LightningModule) -> Iterator[tuple[Tensor, Tensor]]:
        both = (chain(each.parameters(), each.buffers()) for each in (self.average.module, module))
        return ((averaged.data, current.data) for averaged, current in zip(*both, strict=False))
