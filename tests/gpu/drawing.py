"""A function that forks a loader's worker, and tells its seed and what seeding costs an LSTM."""

import time

import torch

from dlk.process.seeds import reseed


def draw():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    seed = torch.cuda.initial_seed() if device == "cuda" else torch.initial_seed()
    assert [*torch.utils.data.DataLoader([7], num_workers=1, collate_fn=lambda x: x)] == [[7]]
    lstm = torch.nn.LSTM(32, 32, num_layers=2, dropout=0.1).to(device)
    rows = torch.ones(16, 8, 32, device=device)

    def seconds(seeds):
        began = time.perf_counter()
        for step in range(20):
            if seeds:
                reseed(step)
            lstm(rows)[0].sum().item()
        return time.perf_counter() - began

    seconds(seeds=False)  # to warm up
    return {"val_loss": seconds(seeds=True) / seconds(seeds=False), "seed": seed}
