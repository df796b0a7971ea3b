"""A stack of linear layers over all of a row's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Annotated, Literal

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dlk.errors import ConfigError, Diagnostic
from dlk.facts import Facts

ACTIVATIONS = {"relu": nn.ReLU, "gelu": nn.GELU, "silu": nn.SiLU, "tanh": nn.Tanh}


class MLP(nn.Module):
    """Linear layers over every input column, flattened and joined. `hidden: []` is linear."""

    def __init__(
        self,
        facts: Facts,
        hidden: Sequence[PositiveInt] = (128,),
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        activation: Literal["relu", "gelu", "silu", "tanh"] = "relu",
    ) -> None:
        super().__init__()
        if not facts.input_width:
            hint = "Use it with the datamodule `basic`, or with `text` and its `encoder`."
            raise ConfigError(Diagnostic('model "mlp" needs rows of a fixed width.', hint=hint))
        self.inputs = facts.inputs
        self.lengths: dict[str, int] = facts.preprocessing.get("lengths", {})
        widths = [facts.input_width, *hidden]
        self.layers = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.activation = ACTIVATIONS[activation]()
        self.dropout = nn.Dropout(dropout) if dropout else None
        self.head = nn.Linear(widths[-1], facts.output_width)

    def forward(self, batch: Mapping[str, Tensor]) -> Tensor:
        values = self._joined(batch)
        for layer in self.layers:
            values = self.activation(layer(values))
            if self.dropout is not None:
                values = self.dropout(values)
        logits: Tensor = self.head(values)
        return logits

    def _joined(self, batch: Mapping[str, Tensor]) -> Tensor:
        # `basic` has already joined a table's plain columns, which come first among the inputs.
        matrix = getattr(batch, "matrix", None)
        parts = [] if matrix is None else [matrix]
        for name in self.inputs[len(getattr(batch, "layout", ())) :]:
            part = batch[name][:, : self.lengths[name]] if name in self.lengths else batch[name]
            part = part if part.ndim == 2 else part.reshape(len(part), -1)
            parts.append(part if part.is_floating_point() else part.to(self.head.weight.dtype))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
