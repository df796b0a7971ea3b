"""Your own components. A constructor's typed parameters are what the config may set."""

import torch
from torch import nn

import dlk


@dlk.register("model", "my_net")
class MyNet(nn.Module):
    """One hidden layer. `facts` brings the sizes from the data, so the config needs none."""

    def __init__(self, facts: dlk.Facts, hidden: int = 128, dropout: float = 0.1) -> None:
        super().__init__()
        assert facts.input_width, "my_net reads the columns of a table"
        self.inputs = facts.inputs
        self.body = nn.Sequential(
            nn.Linear(facts.input_width, hidden), nn.GELU(), nn.Dropout(dropout)
        )
        self.head = nn.Linear(hidden, facts.output_width)

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        columns = [batch[name].reshape(len(batch[name]), -1).float() for name in self.inputs]
        return self.head(self.body(torch.cat(columns, dim=1)))
