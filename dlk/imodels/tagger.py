"""A tag for every word, judged by whole entities."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from dlk.facts import Facts, require_task
from dlk.imodels.base import Batch, IModel


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """(start, end, type) of each entity, in BIO, BIOES or BILOU, as conlleval reads them.

    An I- with nothing to continue starts an entity, and a tag without a prefix is one by itself.
    """
    found: list[tuple[int, int, str]] = []
    open_kind = None
    for place, tag in enumerate(tags):
        if tag in ("B", "I"):
            prefix, kind = tag, ""
        else:
            prefix, kind = (
                (tag[0], tag[2:]) if tag[1:2] == "-" and tag[0] in "BIESLU" else ("S", tag)
            )
        if kind == open_kind and prefix in "IEL":
            found[-1] = (found[-1][0], place + 1, kind)
        elif tag != "O":
            found.append((place, place + 1, kind))
        open_kind = kind if prefix in "BI" else None
    return found


class Tagger(IModel):
    """Tags each word from its first piece. An entity is right if its type and both ends are."""

    reports = ("loss", "accuracy", "precision", "recall", "f1")

    def __init__(
        self,
        facts: Facts,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
    ) -> None:
        require_task(facts, 'the imodel "tagger"', "tokens")
        super().__init__(facts, model, optimizer, scheduler)

    def forward(self, batch: Batch) -> Tensor:
        """One row of logits per word, the batch's sentences end to end."""
        logits: Tensor = self.model(batch)[batch["word_rows"], batch["word_places"]]
        return logits

    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        return F.cross_entropy(self(batch), batch["label"]), len(batch["label"])

    def _by_sentence(self, indices: Tensor, batch: Batch) -> list[list[str]]:
        sentences = indices.split(batch["word_counts"].tolist())
        return [[self.facts.classes[i] for i in sentence.tolist()] for sentence in sentences]

    def evaluate_batch(self, batch: Batch) -> Tensor:
        logits, labels = self(batch), batch["label"]
        chosen = logits.argmax(1)
        found, wanted = (
            {
                (row, entity)
                for row, tags in enumerate(self._by_sentence(indices, batch))
                for entity in entities(tags)
            }
            for indices in (chosen, labels)
        )
        loss = F.cross_entropy(logits, labels, reduction="sum").item()
        right = (chosen == labels).sum().item()
        sums = [loss, right, len(labels), len(found & wanted), len(found), len(wanted)]
        return torch.tensor(sums, dtype=torch.float64)

    def evaluate(self, outputs: list[Any]) -> Mapping[str, float]:
        loss, right, words, hits, found, wanted = torch.stack(outputs).sum(0).tolist()
        return {
            "loss": loss / words,
            "accuracy": right / words,
            "precision": hits / max(found, 1),
            "recall": hits / max(wanted, 1),
            "f1": 2 * hits / max(found + wanted, 1),
        }

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        scores, chosen = self(batch).float().softmax(1).max(1)
        sentences = zip(
            batch["words"],
            self._by_sentence(chosen, batch),
            scores.split(batch["word_counts"].tolist()),
            strict=True,
        )
        return [
            {
                "prediction": tags,
                "scores": certainty.tolist(),
                "words": words,
                "entities": [
                    {"type": kind, "start": start, "end": end, "text": " ".join(words[start:end])}
                    for start, end, kind in entities(tags)
                ],
            }
            for words, tags, certainty in sentences
        ]
