import torch
from torch import nn

import dlk


@dlk.register("model", "habits")
class Habits(nn.Module):
    def __init__(self, facts: dlk.Facts):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(3, 4, padding_idx=0), nn.LayerNorm(4)
        self.head = nn.Linear(4, facts.output_width)
        self.drift = nn.Parameter(torch.zeros(4), requires_grad=False)
        self.register_buffer("validations", torch.zeros(()))

    def forward(self, batch):
        x = batch.matrix
        # Only an epoch's short last batch has padding, so no trial step sees any.
        ids = torch.randint(int(len(x) == 32), 3, [len(x)])
        x = self.norm(x + self.embedding(ids))
        if self.training:
            self.drift.add_(x.detach().mean(0))
            return self.head(x + x[torch.randperm(len(x))] / 9)
        self.validations += 1
        x = nn.functional.dropout(x) + self.drift / self.validations
        return self.head(x) / self.head.weight.view(-1).norm()
