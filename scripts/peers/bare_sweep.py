"""A bare torch loop, which writes no run's files: `bare_sweep.py GRID_AS_JSON`.

Several runs get a process per core, and a lone one gets every core. On a GPU they take turns.
"""

from __future__ import annotations

import copy
import itertools
import json
import math
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

import torch
from digits import DEVICE, load_splits, mlp
from torch.nn import functional as F

from dlk.process.seeds import derive_seed

SHAPES = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "sqrt": lambda progress: 1 - math.sqrt(progress),
}


def train(config: dict[str, Any]) -> float:
    """The test accuracy of the weights with the best validation loss."""
    torch.manual_seed(config["seed"])
    net = mlp([config["hidden"]] * config.get("depth", 1)).to(DEVICE)
    optimizer = torch.optim.AdamW(net.parameters(), lr=config["lr"], fused=True)
    (x, y), (valid_x, valid_y), (test_x, test_y) = (SPLITS[s] for s in ("train", "valid", "test"))
    lowest, best = math.inf, None
    size = config.get("batch", 32)
    total, steps = config["epochs"] * math.ceil(len(x) / size), itertools.count()
    for epoch in range(config["epochs"]):
        if "shape" in config:  # dlk's order, as two seeds are too few to average it out
            torch.manual_seed(derive_seed("order", config["seed"], epoch, 0, 0))
        for rows in torch.randperm(len(x), device=DEVICE).split(size):
            if "shape" in config:  # the last tenth cools down
                progress = max(10 * next(steps) / total - 9, 0)
                optimizer.param_groups[0]["lr"] = config["lr"] * SHAPES[config["shape"]](progress)
            optimizer.zero_grad()
            F.cross_entropy(net(x[rows]), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            loss = float(F.cross_entropy(net(valid_x), valid_y))
        if loss < lowest:
            lowest, best = loss, copy.deepcopy(net.state_dict())
    net.load_state_dict(best)
    with torch.no_grad():
        return float((net(test_x).argmax(1) == test_y).float().mean())


if __name__ == "__main__":
    grid = json.loads(sys.argv[1])
    configs = [dict(zip(grid, point, strict=True)) for point in itertools.product(*grid.values())]
    cores = len(os.sched_getaffinity(0))
    torch.set_num_threads(cores if len(configs) == 1 else 1)
    SPLITS = {name: (x.to(DEVICE), y.to(DEVICE)) for name, (x, y) in load_splits().items()}
    if len(configs) == 1 or DEVICE != "cpu":
        accuracies = list(map(train, configs))
    else:
        with multiprocessing.get_context("fork").Pool(cores) as pool:
            accuracies = pool.map(train, configs, chunksize=1)
    Path("accuracies.json").write_text(json.dumps(accuracies))
