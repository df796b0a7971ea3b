import torch
from gates import gate

import dlk


@dlk.register("model", "gated")
class Gated(torch.nn.Module):
    def __init__(self, facts: dlk.Facts, hidden: int = 4):
        super().__init__()
        self.inputs = facts.inputs
        self.body = torch.nn.Linear(facts.input_width, hidden)
        self.head = torch.nn.Linear(hidden, facts.output_width)

    def forward(self, batch):
        return self.head(gate(self.body(torch.column_stack([batch[n] for n in self.inputs]))))
