"""Losses. Each takes a model's outputs and the targets, and returns the batch's mean."""

from __future__ import annotations

import math
from typing import Annotated, Literal

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional as F

from dlk.errors import ConfigError, Diagnostic
from dlk.facts import Facts

IGNORED = -100
"""The class index that torch's losses skip, such as a padded token's."""

Weight = Literal["balanced"] | list[NonNegativeFloat] | dict[str, NonNegativeFloat]


class ClassLoss(nn.Module):
    """A loss for classes, which `fit` tells about the data."""

    weights: Tensor | None

    def __init__(self, weight: Weight | None) -> None:
        super().__init__()
        self.weight = weight
        self.multilabel = False
        listed = torch.tensor(weight, dtype=torch.float32) if isinstance(weight, list) else None
        # Not in the state dict: they follow from the config and the data.
        self.register_buffer("weights", listed, persistent=False)

    def fit(self, facts: Facts) -> None:
        self.multilabel = facts.multilabel
        if self.weight is not None:
            self.weights = torch.tensor(_weights(self.weight, facts), dtype=torch.float32)

    def mass(self, labels: Tensor) -> Tensor | int:
        """What a batch's mean is taken over, and so its part in a split's mean."""
        return len(labels) if self.weight is None or self.multilabel else self._each(labels).sum()

    def _each(self, labels: Tensor) -> Tensor:
        counted = labels != IGNORED
        if self.weight is None:
            return counted
        return self._known().gather(0, (labels * counted).flatten()).view_as(labels) * counted

    def _known(self) -> Tensor:
        if self.weights is None:
            raise ConfigError(f"the loss's weight {self.weight!r} needs loss.fit(facts) first.")
        return self.weights

    def _mean(self, total: Tensor, labels: Tensor) -> Tensor:
        mass = self._each(labels).sum()
        return total / (mass if self.weight is None else mass.where(mass > 0, 1))

    def _binary(self, present: Tensor, absent: Tensor, targets: Tensor) -> Tensor:
        """From what each label would cost if it were present, and if it were absent."""
        present = present if self.weights is None else present * self.weights
        return (targets * present + (1 - targets) * absent).mean()


def _weights(weight: Weight, facts: Facts) -> list[float]:
    names = [str(name) for name in facts.classes]
    if isinstance(weight, dict) and set(names) <= {"True", "False"}:
        weight = {name.capitalize(): value for name, value in weight.items()}
    if isinstance(weight, str):
        if "counts" not in facts.preprocessing:
            raise _bad_weight('"balanced" needs a built-in datamodule.', "Give a list.")
        rows = facts.preprocessing["rows"]
        counts = [max(count, 1) for count in facts.preprocessing["counts"]]
        if facts.multilabel:
            return [max(rows - count, 1) / count for count in counts]
        return [rows / (len(counts) * count) for count in counts]
    hint = f"The classes are, in order: {', '.join(names[:20])}{', ...' * (len(names) > 20)}."
    if isinstance(weight, dict):
        if unknown := [name for name in weight if name not in names]:
            raise _bad_weight(f'there is no class "{unknown[0]}".', hint)
        weight = [weight.get(name, 1.0) for name in names]
    if len(weight) != len(names):
        raise _bad_weight(
            f"it has {len(weight)} numbers, and there are {len(names)} classes.", hint
        )
    if not 0 < max(weight) < math.inf:
        raise _bad_weight("the numbers must be finite, and not all 0.")
    return weight


def _bad_weight(message: str, hint: str = "") -> ConfigError:
    return ConfigError(Diagnostic.at("task.imodel.loss.config.weight", f"weight: {message}", hint))


class CrossEntropy(ClassLoss):
    """For classes. `label_smoothing` spreads that share of each label over all the classes.

    `weight` is a number for each class, listed in order or by name, or "balanced".
    """

    def __init__(
        self,
        label_smoothing: Annotated[float, Field(ge=0, le=1)] = 0.0,
        weight: Weight | None = None,
    ) -> None:
        super().__init__(weight)
        self.label_smoothing = label_smoothing

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.multilabel:
            targets = labels + self.label_smoothing * (0.5 - labels)
            return self._binary(F.softplus(-logits), F.softplus(logits), targets)
        if not self.label_smoothing and self.weight is None:
            return F.cross_entropy(logits, labels)
        # torch's own smoothing and weights take steps that vmap cannot batch.
        log_p = F.log_softmax(logits, dim=1)
        if self.weight is None:
            chosen, spread = F.nll_loss(log_p, labels), log_p.mean(dim=1)
        else:
            surprise = F.nll_loss(log_p, labels, reduction="none")
            chosen = self._mean((surprise * self._each(labels)).sum(), labels)
            spread = (log_p.movedim(1, -1) * self._known()).mean(dim=-1)
        uniform = self._mean(-(spread * (labels != IGNORED)).sum(), labels)
        return torch.lerp(chosen, uniform, self.label_smoothing)


class Focal(ClassLoss):
    """For classes, where most rows are easy: those weigh less the larger `gamma` is.

    `weight` is as for `cross_entropy`.
    """

    def __init__(self, gamma: NonNegativeFloat = 2.0, weight: Weight | None = None) -> None:
        super().__init__(weight)
        self.gamma = gamma

    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.multilabel:
            present, absent = self._focused(F.softplus(-logits)), self._focused(F.softplus(logits))
            return self._binary(present, absent, labels)
        costs = self._focused(F.cross_entropy(logits, labels, reduction="none"))
        return self._mean((costs * self._each(labels)).sum(), labels)

    def _focused(self, surprise: Tensor) -> Tensor:
        # At exactly 0, a power below 1 has an infinite slope.
        doubt = (-torch.expm1(-surprise)).clamp_min(torch.finfo(surprise.dtype).tiny)
        return doubt.pow(self.gamma) * surprise


class MSE(nn.Module):
    """For numbers: the mean squared error."""

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(values, targets)


class L1(nn.Module):
    """For numbers: the mean absolute error."""

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return F.l1_loss(values, targets)


class Huber(nn.Module):
    """For numbers: squared up to an error of `delta`, in the label's units, and linear beyond."""

    def __init__(self, delta: PositiveFloat = 1.0) -> None:
        super().__init__()
        self.delta = delta

    def forward(self, values: Tensor, targets: Tensor) -> Tensor:
        return F.huber_loss(values, targets, delta=self.delta)
