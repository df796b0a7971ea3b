from torch import nn

import dlk


@dlk.register("model", "bag")
class Bag(nn.Module):
    def __init__(self, facts: dlk.Facts):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(20, 6), nn.Dropout(0.2)
        self.head = nn.Linear(6, facts.output_width)

    def forward(self, batch):
        return self.head(self.dropout(self.embedding(batch["ids"])).mean(1))
