import os
import random
from pathlib import Path

import numpy as np

calls = 0


class Walk:
    """A random walk. A file named die, kill or nan makes that happen at the step that it holds."""

    def __init__(self, hyperparameters):
        self.rate, self.step, self.at = hyperparameters["rate"], 0, np.random.rand(2)
        hyperparameters.clear()
        fates = filter(os.path.exists, ("die", "kill", "nan"))
        self.fate = {int(Path(name).read_text()): name for name in fates}

    def __call__(self):
        global calls
        calls += 1
        self.step += 1
        fate = self.fate.get(self.step)
        if fate == "die":
            raise OSError("died")
        if fate == "kill":
            os.kill(os.getpid(), 9)
        self.at += self.rate * (np.random.rand(2) + random.random())
        metrics = {"train_loss": float("nan") if fate else self.at[0], "rate": self.rate}
        return metrics | ({"val_loss": self.at[1], "n": self.step} if self.step % 2 == 0 else {})

    def state_dict(self):
        return {"step": self.step, "at": self.at}

    def load_state_dict(self, state):
        self.step, self.at = state["step"], state["at"]


def constant(hyperparameters):
    return lambda: hyperparameters["value"]


def threads(hyperparameters):
    from threadpoolctl import threadpool_info

    return lambda: {"val_loss": max(pool["num_threads"] for pool in threadpool_info())}


def no_arguments(): ...


def no_callable(hyperparameters):
    return 3


class Half:
    def __init__(self, hyperparameters): ...
    def __call__(self): ...
    def state_dict(self): ...
