"""A bidirectional LSTM, for whole texts or for each word."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from dlk.facts import Facts, require_task


class LSTM(nn.Module):
    """`hidden` units in each direction. A text is summed up by the maximum over time."""

    def __init__(
        self,
        facts: Facts,
        embedding: PositiveInt = 128,
        hidden: PositiveInt = 128,
        layers: PositiveInt = 1,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.3,
    ) -> None:
        require_task(facts, 'the model "lstm"', "text", "tokens")
        super().__init__()
        self.embedding = nn.Embedding(facts.vocabulary_size or 0, embedding)
        nn.init.uniform_(self.embedding.weight, -0.25, 0.25)
        between = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(embedding, hidden, layers, dropout=between, bidirectional=True)
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(2 * hidden, facts.output_width)
        self.pool = facts.task == "text"

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        vectors = self.dropout(self.embedding(batch["input_ids"]))
        lengths = batch["attention_mask"].sum(1).clamp(min=1).cpu()
        packed = pack_padded_sequence(vectors, lengths, batch_first=True, enforce_sorted=False)
        # States lie above -1, so the padding never wins the maximum.
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True, padding_value=-1.0)
        logits: Tensor = self.output(self.dropout(states.amax(1) if self.pool else states))
        return logits
