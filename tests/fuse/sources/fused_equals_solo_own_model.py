import torch
from torch import nn

import dlk


@dlk.register("model", "own")
class Own(nn.Module):
    def __init__(self, facts: dlk.Facts):
        super().__init__()
        self.inputs = facts.inputs
        self.convolution = nn.Conv1d(1, 4, 2, bias=False)
        self.norm = nn.BatchNorm1d(4)
        self.channels, self.dropout = nn.Dropout1d(0.25), nn.Dropout(0.3, inplace=True)
        self.first, self.second = nn.Linear(12, 12), nn.Linear(12, 12)
        self.second.weight = self.first.weight
        self.head, self.unused = nn.Linear(12, facts.output_width), nn.Linear(2, 2)
        self.register_buffer("offset", torch.randn(12))

    def forward(self, batch):
        x = torch.stack([batch[name] for name in self.inputs], dim=1)
        if self.training:
            x = x + 0.1 * torch.randn_like(x) * torch.rand(4)
        x = self.channels(self.norm(self.convolution(x[:, None]))).flatten(1) + self.offset
        return self.head(self.dropout(self.second(self.first(x).tanh())))
