"""Text in, text out, judged by corpus BLEU."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from dlk.data.language.tokenizer import Tokenizer
from dlk.errors import ConfigError
from dlk.extras import require
from dlk.facts import Facts, require_task
from dlk.files import replacing
from dlk.imodels.base import Batch, IModel
from dlk.optim.losses import IGNORED


class Output(NamedTuple):
    row: int
    text: str
    references: list[str]
    loss: float
    pieces: int


class Seq2Seq(IModel):
    """Trains on the next piece, and writes the test split's outputs to `test.txt`.

    Testing and `predict` decode with `beams`, validation with `val_beams`; 1 is greedy.
    """

    reports = ("loss", "bleu")

    def __init__(
        self,
        facts: Facts,
        model: nn.Module,
        optimizer: Callable[..., Optimizer] | None = None,
        scheduler: Callable[..., Any] | None = None,
        label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        beams: PositiveInt = 4,
        val_beams: PositiveInt = 1,
        bleu_tokenizer: Literal["13a", "intl", "zh", "char", "none"] = "13a",
    ) -> None:
        require_task(facts, 'the imodel "seq2seq"', "parallel_text")
        if not hasattr(model, "generate"):
            raise ConfigError('the model of "seq2seq" needs generate(batch, beams, max_length).')
        require("sacrebleu", "BLEU")
        super().__init__(facts, model, optimizer, scheduler)
        self.tokenizer = Tokenizer(facts.preprocessing["tokenizer"])
        self.label_smoothing = label_smoothing
        self.beams = beams
        self.val_beams = val_beams
        self.bleu_tokenizer = bleu_tokenizer

    def batch_loss(self, batch: Batch) -> tuple[Tensor, int]:
        logits, labels = self.model(batch).flatten(0, 1), batch["label"].flatten()
        loss = F.cross_entropy(logits, labels, label_smoothing=self.label_smoothing)
        return loss, int((labels != IGNORED).sum())

    def _row_losses(self, batch: Batch, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(batch).flatten(0, 1).float()
        losses = F.cross_entropy(logits, labels.flatten(), reduction="none").view_as(labels)
        return losses.sum(1), (labels != IGNORED).sum(1)

    def _generate(self, batch: Batch, beams: int) -> tuple[Tensor, list[str]]:
        """Ids, with `IGNORED` after each end token, and their texts."""
        ids = self.model.generate(batch, beams, self.tokenizer.max_length)  # type: ignore[operator]
        ends = (ids == self.tokenizer.state["end_id"]).long()
        ids = ids.masked_fill(ends.cumsum(1) > ends, IGNORED)
        return ids, [self.tokenizer.decode(row[row != IGNORED].tolist()) for row in ids]

    def evaluate_batch(self, batch: Batch) -> list[Output]:
        _, texts = self._generate(batch, self.beams if self.trainer.testing else self.val_beams)
        losses, pieces = self._row_losses(batch, batch["label"])
        rows = batch["rows"].tolist()
        return list(map(Output, rows, texts, batch["references"], losses.tolist(), pieces.tolist()))

    def evaluate(self, outputs: list[Any]) -> Mapping[str, float]:
        rows = list(itertools.chain(*outputs))
        # `force` only silences a warning about text that looks tokenised.
        bleu = require("sacrebleu", "BLEU").BLEU(tokenize=self.bleu_tokenizer, force=True)
        references = list(zip(*(row.references for row in rows), strict=True))
        return {
            "loss": sum(row.loss for row in rows) / sum(row.pieces for row in rows),
            "bleu": bleu.corpus_score([row.text for row in rows], references).score,
        }

    def on_test_epoch_end(self) -> None:
        with replacing(Path(self.trainer.default_root_dir, "test.txt")) as file:
            file.writelines(f"{o.text}\n".encode() for o in sorted(itertools.chain(*self._outputs)))
        super().on_test_epoch_end()

    def predict_step(self, batch: Batch) -> list[dict[str, Any]]:
        ids, texts = self._generate(batch, self.beams)
        start = torch.full_like(ids[:, :1], self.tokenizer.state["start_id"])
        previous = torch.cat([start, ids[:, :-1]], 1)
        previous[previous == IGNORED] = self.tokenizer.pad_id
        losses, pieces = self._row_losses({**batch, "decoder_input_ids": previous}, ids)
        scores = torch.exp(-losses / pieces).tolist()
        return [{"prediction": t, "score": s} for t, s in zip(texts, scores, strict=True)]
