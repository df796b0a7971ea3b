"""The sentence CNN of Kim (2014)."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F

from dlk.facts import Facts, require_task


class TextCNN(nn.Module):
    """Convolutions, then the maximum over time. `max_norm` caps each row of the last layer."""

    def __init__(
        self,
        facts: Facts,
        embedding: PositiveInt = 300,
        widths: Annotated[Sequence[PositiveInt], Field(min_length=1)] = (3, 4, 5),
        filters: PositiveInt = 100,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.5,
        max_norm: PositiveFloat | None = 3.0,
    ) -> None:
        require_task(facts, 'the model "text_cnn"', "text")
        super().__init__()
        self.embedding = nn.Embedding(facts.vocabulary_size or 0, embedding)
        nn.init.uniform_(self.embedding.weight, -0.25, 0.25)
        self.convolutions = nn.ModuleList(nn.Conv1d(embedding, filters, width) for width in widths)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(filters * len(widths), facts.output_width)
        self.gap = max(widths) - 1
        self.max_norm = max_norm

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        # The texts are joined into one line with zeros between them. No time goes on padding,
        # and a text's result does not depend on the others in its batch.
        real = F.pad(batch["attention_mask"], (self.gap, 0)).bool()
        kept = F.pad(batch["attention_mask"], (self.gap, 0), value=1).bool()
        vectors = self.embedding(F.pad(batch["input_ids"], (self.gap, 0))[kept]) * real[kept, None]
        line = F.pad(vectors.T, (0, self.gap))
        maps = torch.cat([layer(line)[:, : len(vectors)] for layer in self.convolutions]).T
        owner = kept.nonzero()[:, :1].expand_as(maps)
        # Starting from zero makes this the maximum after ReLU.
        features = maps.new_zeros(len(kept), maps.shape[1]).scatter_reduce(0, owner, maps, "amax")
        weight: Tensor = self.output.weight
        if self.max_norm is not None:
            weight = weight.renorm(2, 0, self.max_norm)
        return F.linear(self.dropout(features), weight, self.output.bias)
