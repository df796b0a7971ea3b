"""The kernel-based ranking model of Xiong and others (2017)."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from dlk.facts import Facts, require_task


class KNRM(nn.Module):
    """Counts, for each query word, the document's words at each of `kernels` similarities."""

    centres: Tensor
    spreads: Tensor

    def __init__(
        self,
        facts: Facts,
        embedding: PositiveInt = 128,
        kernels: Annotated[int, Field(ge=2)] = 11,
    ) -> None:
        require_task(facts, 'the model "knrm"', "ranking")
        super().__init__()
        self.embedding = nn.Embedding(facts.vocabulary_size or 0, embedding)
        self.output = nn.Linear(kernels, 1)
        self.unknown_id = facts.preprocessing["tokenizer"]["unknown_id"]
        # One narrow kernel counts exact matches; the others share the range of the cosine.
        half = 1 / (kernels - 1)
        centres = F.pad(torch.linspace(half - 1, 1 - half, kernels - 1), (0, 1), value=1.0)
        self.register_buffer("centres", centres, persistent=False)
        self.register_buffer("spreads", torch.where(centres < 1, half, 1e-3), persistent=False)

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        vectors = F.normalize(self.embedding(batch["input_ids"]), dim=-1)
        # Two unknown words are no match.
        segments = batch["segments"] * (batch["input_ids"] != self.unknown_id)
        rows, places = (segments == 1).nonzero(as_tuple=True)
        reach = int(places.max()) + 1 if len(places) else 1
        cosines = (vectors[:, :reach] @ vectors.transpose(1, 2))[rows, places]
        closeness = torch.exp(-0.5 * ((cosines[..., None] - self.centres) / self.spreads) ** 2)
        counts = (closeness * (segments == 2)[rows, :, None]).sum(1)
        pooled = counts.new_zeros(len(vectors), len(self.centres)).index_add(
            0, rows, counts.log1p()
        )
        # The sums run to the tens, which would make the first scores far too confident.
        scores: Tensor = self.output(pooled * 0.1)
        return scores
