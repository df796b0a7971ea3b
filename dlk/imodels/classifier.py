"""One class for each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlk.errors import ConfigError, Fault
from dlk.facts import Facts
from dlk.imodels.base import Batch, IModel
from dlk.optim.losses import L1, MSE, CrossEntropy, Huber


class Classifier(IModel):
    """Chooses one class a row from the model's logits. The loss is cross-entropy unless given."""

    reports = ("loss", "accuracy", "f1")
    target: ClassVar[str] = "classes"
    """What a datamodule whose `target` is "auto" should make of the label for this imodel."""

    def __init__(
        self,
        facts: Facts,
        model: nn.Module,
        loss: nn.Module | None = None,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(facts, model, optimizer, scheduler)
        if not facts.classes:
            message = f'imodel "classifier" needs classes, but "{facts.label}" is read as numbers.'
            hint = 'Use the imodel "regressor", or give the datamodule target: "classes".'
            raise ConfigError(Fault(message, hint=hint))
        if isinstance(loss, MSE | L1 | Huber):
            message = 'imodel "classifier" needs a loss for classes.'
            raise ConfigError(Fault(message, hint='Use "cross_entropy" or "focal".'))
        self.loss = CrossEntropy() if loss is None else loss

    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        labels = batch[self.facts.label]
        return self.loss(self.model(batch), labels), labels.shape[0]

    def evaluate_batch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        logits, labels = self.model(batch), batch[self.facts.label]
        return self.loss(logits, labels), logits.argmax(-1), labels

    def evaluate(self, outputs: list[Any]) -> dict[str, float]:
        """`f1` is the macro mean over the classes that occur or are predicted."""
        losses, guesses, truths = zip(*outputs, strict=True)
        guess, truth = torch.cat(guesses), torch.cat(truths)
        total = sum(float(loss) * len(rows) for loss, rows in zip(losses, truths, strict=True))
        either = torch.bincount(torch.cat([guess, truth])).cpu()
        hits = torch.bincount(truth[guess == truth], minlength=len(either)).cpu().double()
        return {
            "loss": total / len(truth),
            "accuracy": float(hits.sum()) / len(truth),
            "f1": float((2 * hits / either).nanmean()),
        }

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        logits = self.model(batch).float()
        classes = self.facts.classes
        names = [str(name) for name in classes]
        rows = zip(logits.argmax(-1).tolist(), logits.softmax(-1).tolist(), strict=True)
        return [
            {"prediction": classes[best], "scores": dict(zip(names, scores, strict=True))}
            for best, scores in rows
        ]
