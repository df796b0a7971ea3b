"""Lightning's callbacks for early stopping and weight averaging, with few and checked settings."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from pytorch_lightning import callbacks
from torch.optim.swa_utils import get_ema_avg_fn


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


class WeightAveraging(callbacks.WeightAveraging):
    """Validates, saves and tests an average of the weights from step `start` on.

    It is an exponential average with this `decay`, or an even one if that is null.
    """

    def __init__(
        self, decay: Annotated[float, Field(gt=0, lt=1)] | None = 0.99, start: NonNegativeInt = 0
    ) -> None:
        super().__init__(avg_fn=get_ema_avg_fn(decay) if decay else None)
        self.start = start

    def should_update(self, step_idx: int | None = None, epoch_idx: int | None = None) -> bool:
        if step_idx is not None and step_idx <= self.start and self._average_model is not None:
            # Until the start, the average restarts at each step and so follows the weights.
            self._average_model.n_averaged.zero_()
        return step_idx is not None
