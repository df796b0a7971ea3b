"""Trainers for the `steps` manager that keep their state outside a `state_dict`."""

import numpy as np


class Counting:
    def __init__(self, hyperparameters):
        self.losses, self.weights, self.noise = [], np.ones(2), np.random.default_rng(0)

    def __call__(self):
        self.weights *= self.noise.random(2)
        self.losses.append(self.weights.sum())
        return {"val_loss": np.mean(self.losses)}


class Forgetful(Counting):
    def state_dict(self):
        return {"weights": self.weights}

    def load_state_dict(self, state):
        self.weights = state["weights"]


def closure(hyperparameters):
    loss = 1.0

    def step():
        nonlocal loss
        loss /= 2
        return {"val_loss": loss}

    return step


class Generating:
    def __init__(self, hyperparameters):
        self.losses = (1 / (step + 1) for step in range(hyperparameters.get("steps", 99)))

    def __call__(self):
        return {"val_loss": next(self.losses)}


class Late:
    def __init__(self, hyperparameters):
        import torch

        self.seed = torch.initial_seed()

    def __call__(self):
        return {"val_loss": 0, "seed": self.seed}
