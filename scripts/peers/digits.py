"""The benchmark's data and network, which all the peers share."""

from __future__ import annotations

import functools
import os
from itertools import pairwise

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn

DEVICE = os.getenv("DEVICE", "cpu")


@functools.cache
def load_splits() -> dict[str, tuple[Tensor, Tensor]]:
    """Standardised, and split by the rows in the file $SPLITS, which are those that dlk takes."""
    x, y = load_digits(return_X_y=True)
    rows = np.load(os.environ["SPLITS"])
    mean, std = x[rows["train"]].mean(0), x[rows["train"]].std(0)
    x = ((x - mean) / np.where(std > 0, std, 1)).astype("float32")
    return {name: (torch.tensor(x[each]), torch.tensor(y[each])) for name, each in rows.items()}


def mlp(hidden: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for pair in pairwise([64, *hidden]):
        layers += [nn.Linear(*pair), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 10))
