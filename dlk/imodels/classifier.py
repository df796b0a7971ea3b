"""One class for each row, or any number of them."""

from __future__ import annotations

from collections.abc import Callable
from itertools import compress
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dlk.errors import ConfigError, Diagnostic
from dlk.facts import Facts
from dlk.imodels.base import Batch, IModel
from dlk.optim.losses import L1, MSE, ClassLoss, CrossEntropy, Huber


class Classifier(IModel):
    """Chooses one class a row from the model's logits. The loss is cross-entropy unless given.

    With the datamodule's `label_separator`, it chooses each class whose score is above a half.
    """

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
            raise ConfigError(Diagnostic(message, hint=hint))
        if isinstance(loss, MSE | L1 | Huber):
            message = 'imodel "classifier" needs a loss for classes.'
            raise ConfigError(Diagnostic(message, hint='Use "cross_entropy" or "focal".'))
        if facts.multilabel and isinstance(loss, nn.CrossEntropyLoss | nn.NLLLoss):
            message = "this loss chooses one class a row, but `label_separator` allows several."
            raise ConfigError(Diagnostic(message, hint='Use "cross_entropy" or "focal".'))
        self.loss = CrossEntropy() if loss is None else loss
        if isinstance(self.loss, ClassLoss):
            self.loss.fit(facts)

    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        labels = batch[self.facts.label]
        return self.loss(self.model(batch), labels), labels.shape[0]

    def evaluate_batch(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        logits, labels = self.model(batch), batch[self.facts.label]
        guess = logits > 0 if self.facts.multilabel else logits.argmax(-1)
        return self.loss(logits, labels), guess, labels

    def evaluate(self, outputs: list[Any]) -> dict[str, float]:
        """`f1` is the macro mean over the classes that occur or are predicted."""
        losses, guesses, truths = zip(*outputs, strict=True)
        guess, truth = torch.cat(guesses), torch.cat(truths)
        mass_of = self.loss.mass if isinstance(self.loss, ClassLoss) else len
        masses = [float(mass_of(rows)) for rows in truths]
        total = sum(float(loss) * mass for loss, mass in zip(losses, masses, strict=True))
        if self.facts.multilabel:
            truth = truth.bool()
            either = (guess.sum(0) + truth.sum(0)).cpu()
            hits, right = (guess & truth).sum(0).cpu().double(), (guess == truth).all(1)
        else:
            either, right = torch.bincount(torch.cat([guess, truth])).cpu(), guess == truth
            hits = torch.bincount(truth[right], minlength=len(either)).cpu().double()
        metrics = {
            "loss": total / (sum(masses) or 1),
            "accuracy": int(right.sum()) / len(truth),
            "f1": float((2 * hits / either).nanmean().nan_to_num()),
        }
        if self.facts.multilabel:
            metrics["micro_f1"] = float(2 * hits.sum() / either.sum().clamp(min=1))
        return metrics

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        logits = self.model(batch).float()
        classes = self.facts.classes
        names = [str(name) for name in classes]
        if self.facts.multilabel:
            chosen: list[Any] = [list(compress(classes, row)) for row in (logits > 0).tolist()]
        else:
            chosen = [classes[best] for best in logits.argmax(-1).tolist()]
        scores = logits.sigmoid() if self.facts.multilabel else logits.softmax(-1)
        return [
            {"prediction": prediction, "scores": dict(zip(names, row, strict=True))}
            for prediction, row in zip(chosen, scores.tolist(), strict=True)
        ]
