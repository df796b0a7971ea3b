"""One number, or several, for each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlk.errors import ConfigError, Diagnostic
from dlk.facts import Facts
from dlk.imodels.base import Batch, IModel
from dlk.optim.losses import MSE, ClassLoss


class Regressor(IModel):
    """Predicts numbers, and reports in the label's own units. The loss is mse unless given.

    The model's outputs count standard deviations from the training mean, and gradients are
    scaled to match, so one learning rate suits prices and probabilities alike.
    """

    reports = ("loss", "rmse")
    target: ClassVar[str] = "numbers"
    """What a datamodule whose `target` is "auto" should make of the label for this imodel."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        facts: Facts,
        model: nn.Module,
        loss: nn.Module | None = None,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(facts, model, optimizer, scheduler)
        if facts.classes:
            message = f'imodel "regressor" needs numbers, but "{facts.label}" is read as classes.'
            hint = 'Use the imodel "classifier", or give the datamodule target: "numbers".'
            raise ConfigError(Diagnostic(message, hint=hint))
        if isinstance(loss, ClassLoss):
            message = 'imodel "regressor" needs a loss for numbers.'
            raise ConfigError(Diagnostic(message, hint='Use "mse", "l1" or "huber".'))
        self.loss = MSE() if loss is None else loss
        scale = facts.preprocessing.get("target", {"mean": [0.0], "std": [1.0]})
        # Not in the state dict: they are stored once, with the facts.
        self.register_buffer("mean", torch.tensor(scale["mean"]), persistent=False)
        self.register_buffer("std", torch.tensor(scale["std"]), persistent=False)
        with torch.no_grad():
            unit = float(self.loss((self.mean + self.std)[None], self.mean[None]))
        self.gradient_scale = 1 / unit if 0 < unit < math.inf else 1.0

    def _values(self, batch: Batch) -> Tensor:
        outputs = self.model(batch)
        outputs = outputs if outputs.ndim == 2 else outputs.reshape(len(outputs), -1)
        return torch.addcmul(self.mean, outputs, self.std)

    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        values = self._values(batch)
        loss = self.loss(values, batch[self.facts.label].reshape(values.shape))
        # The value stays the loss in the label's units; only its gradient is scaled.
        return torch.lerp(loss.detach(), loss, self.gradient_scale), values.shape[0]

    def evaluate_batch(self, batch: Batch) -> tuple[Tensor, Tensor]:
        values = self._values(batch)
        targets = batch[self.facts.label].reshape(values.shape)
        return self.loss(values, targets), values - targets

    def evaluate(self, outputs: list[Any]) -> dict[str, float]:
        errors = torch.cat([error for _, error in outputs]).cpu().double()
        total = sum(float(loss) * len(error) for loss, error in outputs)
        return {"loss": total / len(errors), "rmse": float(errors.square().mean().sqrt())}

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        return [{"prediction": value} for value in self._values(batch).squeeze(1).tolist()]
