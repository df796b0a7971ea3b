"""Pairwise training of a model that scores a query with a document."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeFloat
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from dlk.errors import ConfigError
from dlk.extras import require
from dlk.facts import Facts, require_task
from dlk.files import replacing
from dlk.imodels.base import Batch, IModel

_MEASURES = {"map": "AP", "ndcg10": "nDCG@10", "mrr": "RR", "p10": "P@10"}


class Ranked(NamedTuple):
    query: str
    judgements: dict[str, int]
    before: list[str]
    after: list[str]
    loss: float | None


class Reranker(IModel):
    """Learns to score the better of two candidates higher, and writes the test split's `test.run`.

    `first_stage` is the weight of the candidate run's own score, standardised within each query,
    that is added to the model's.
    """

    reports = ("loss", *_MEASURES, *(f"first_stage_{name}" for name in _MEASURES))

    def __init__(
        self,
        facts: Facts,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
        first_stage: NonNegativeFloat = 0.0,
    ) -> None:
        require_task(facts, 'the imodel "reranker"', "ranking")
        _library()
        super().__init__(facts, model, optimizer, scheduler)
        self.first_stage = first_stage

    def forward(self, batch: Batch) -> Tensor:
        scores: Tensor = self.model(batch).float().reshape(-1)
        return scores + self.first_stage * batch["first_stage"] if self.first_stage else scores

    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        better, worse = self(batch).view(-1, 2).unbind(1)
        return F.softplus(worse - better).mean(), len(better)

    def evaluate_batch(self, batch: Batch) -> Ranked:
        """A batch is one query, with its candidates in `parts`."""
        before, judgements = batch["documents"], batch["judgements"]
        scores = [score for part in batch["parts"] for score in self(part).tolist()]
        order = sorted(range(len(scores)), key=lambda i: -scores[i])
        after = [before[i] for i in order] + before[len(scores) :]
        values = Tensor(scores)
        grades = Tensor([max(judgements.get(name, 0), 0) for name in before[: len(scores)]])
        losses = F.softplus(values - values[:, None])[grades[:, None] > grades]
        loss = losses.mean().item() if len(losses) else None
        return Ranked(batch["query"], judgements, before, after, loss)

    def evaluate(self, outputs: list[Any]) -> Mapping[str, float]:
        library = _library()
        measures = {name: library.parse_measure(text) for name, text in _MEASURES.items()}
        qrels = {ranked.query: ranked.judgements for ranked in outputs}
        losses = [ranked.loss for ranked in outputs if ranked.loss is not None]
        metrics = {"loss": sum(losses) / max(len(losses), 1)}
        for prefix, stage in (("", "after"), ("first_stage_", "before")):
            run = {ranked.query: _falling(getattr(ranked, stage)) for ranked in outputs}
            values = library.calc_aggregate(measures.values(), qrels, run)
            metrics |= {prefix + name: values[measure] for name, measure in measures.items()}
        return metrics

    def on_test_epoch_end(self) -> None:
        with replacing(Path(self.trainer.default_root_dir, "test.run")) as file:
            for ranked in self._outputs:
                for rank, (name, score) in enumerate(_falling(ranked.after).items(), 1):
                    file.write(f"{ranked.query} Q0 {name} {rank} {score:.0f} dlk\n".encode())
        super().on_test_epoch_end()

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        if self.first_stage and "first_stage" not in batch:
            raise ConfigError(
                'this run was trained with `first_stage`, so its input needs the column "score".'
            )
        scores = self(batch).tolist()
        return [{"prediction": s, **ids} for s, ids in zip(scores, batch["ids"], strict=True)]


def _library() -> Any:
    return require("ir_measures", "Reranking", "ir-measures")


def _falling(documents: list[str]) -> dict[str, float]:
    """Scores that give exactly this order: TREC's tools ignore ranks and break ties by id."""
    return {name: float(len(documents) - i) for i, name in enumerate(documents)}
