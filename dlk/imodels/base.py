"""What the built-in imodels share: the step, the epoch means and the optimizer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torchmetrics import Metric

from dlk.facts import Facts
from dlk.optim.wiring import configure

Batch = Mapping[str, Any]


class WeightedMean(Metric):
    """A mean of batch means, weighted by batch size. torchmetrics' own costs 100 us a step."""

    total: Tensor
    weight: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("weight", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, mean: Tensor, weight: int) -> None:
        self.total.add_(mean.detach(), alpha=weight)
        self.weight.add_(weight)

    def update_many(self, means: Tensor, weights: Sequence[int]) -> None:
        """Update with each in turn, for the cost of one call. `--fuse` looks for this method."""
        terms = means.numpy(force=True) * np.array(weights, np.float32)
        terms[0] += np.float32(self.total.item())
        self.update(torch.zeros_like(self.total), sum(weights))
        self.total.fill_(float(terms.cumsum()[-1]))

    def compute(self) -> Tensor:
        return self.total / self.weight


class IModel(pl.LightningModule, ABC):
    """Trains a model on a loss. Metrics are logged once an epoch: `self.log` is slow."""

    reports: ClassVar[tuple[str, ...]] = ("loss",)
    """The metrics of `evaluate`, without their prefix: `monitor` is checked against them."""

    def __init__(
        self,
        facts: Facts,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] | None,
        scheduler: Callable[..., Any] | None,
    ) -> None:
        super().__init__()
        self.facts = facts
        self.model = model
        self.make_optimizer = optimizer
        self.make_scheduler = scheduler
        self.train_loss = WeightedMean()
        self._outputs: list[Any] = []

    @abstractmethod
    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        """A training batch's mean loss, and how many items that is the mean of."""

    @abstractmethod
    def evaluate_batch(self, batch: Batch) -> Any:
        """Whatever `evaluate` needs from one validation or test batch."""

    @abstractmethod
    def evaluate(self, outputs: list[Any]) -> Mapping[str, float | Tensor]:
        """A whole split's metrics, without their prefix."""

    @abstractmethod
    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        """One JSON object per row, with `prediction` in the user's own terms."""

    def training_step(self, batch: Batch) -> Tensor:
        loss, size = self.batch_loss(batch)
        self.train_loss.update(loss, size)
        return loss

    def on_train_epoch_end(self) -> None:
        self.log("train_loss", self.train_loss.compute())
        self.train_loss.reset()

    def on_validation_epoch_start(self) -> None:
        self._outputs = []

    def validation_step(self, batch: Batch) -> None:
        self._outputs.append(self.evaluate_batch(batch))

    def on_validation_epoch_end(self) -> None:
        self._log_split("val")

    def on_test_epoch_start(self) -> None:
        self._outputs = []

    def test_step(self, batch: Batch) -> None:
        self._outputs.append(self.evaluate_batch(batch))

    def on_test_epoch_end(self) -> None:
        self._log_split("test")

    def _log_split(self, prefix: str) -> None:
        for name, value in self.evaluate(self._outputs).items():
            self.log(f"{prefix}_{name}", value, batch_size=1)
        self._outputs = []

    def configure_optimizers(self) -> Any:
        return configure(self, self.make_optimizer, self.make_scheduler)
