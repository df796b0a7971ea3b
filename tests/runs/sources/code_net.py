import torch
from parts import shift

import dlk


@dlk.register("model", "shifted")
class Shifted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.line = torch.nn.Linear(1, 1)

    def forward(self, batch):
        from parts.scale import SCALE

        return self.line(batch["x"][:, None]) * SCALE + shift.SHIFT
