"""Losses. Each takes a model's outputs and the targets, and returns the batch's mean."""

from __future__ import annotations

from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

IGNORED = -100
"""The class index that torch's losses skip, such as a padded token's."""


class CrossEntropy(nn.Module):
    """For classes. `label_smoothing` spreads that share of each label over all the classes."""

    def __init__(self, label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0) -> None:
        super().__init__()
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if not self.label_smoothing:
            return F.cross_entropy(logits, labels)
        # torch's own smoothing selects by mask, which vmap cannot batch.
        log_p = F.log_softmax(logits, dim=1)
        counted = labels != IGNORED
        uniform = -(log_p.mean(dim=1) * counted).sum() / counted.sum()
        return torch.lerp(F.nll_loss(log_p, labels), uniform, self.label_smoothing)


class Focal(nn.Module):
    """For classes, where most rows are easy: those weigh less the larger `gamma` is."""

    def __init__(self, gamma: NonNegativeFloat = 2.0) -> None:
        super().__init__()
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        surprise = F.cross_entropy(logits, labels, reduction="none")
        # At exactly 0, a power below 1 has an infinite slope.
        doubt = (-torch.expm1(-surprise)).clamp_min(torch.finfo(surprise.dtype).tiny)
        return (doubt.pow(self.gamma) * surprise).sum() / (labels != IGNORED).sum()


class MSE(nn.Module):
    """For numbers: the mean squared error."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(values, targets)


class L1(nn.Module):
    """For numbers: the mean absolute error."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return F.l1_loss(values, targets)


class Huber(nn.Module):
    """For numbers: squared up to an error of `delta`, in the label's units, and linear beyond."""

    def __init__(self, delta: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.delta = delta

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return F.huber_loss(values, targets, delta=self.delta)
