"""A manager whose score is its level and a little noise, for the tests of races."""

import json
import random
from pathlib import Path

import dlk


@dlk.register("manager", "noisy")
class Noisy:
    def __init__(
        self,
        context: dlk.RunContext,
        level: float = 0,
        first: float = 0,
        later: float = 0,
        fails: list[float] | None = None,
    ):
        """`first` is added on the first two seeds, and `later` on the others."""
        self.run, self.fails = [level, context.seed], fails
        noise = random.Random(str(self.run)).gauss(sigma=0.05)
        loss = level + noise + (first if context.seed < 2 else later)
        self.metrics = {"val_loss": loss, "val_level": level}

    def fit(self, model, datamodule):
        if Path(".cache/stop").exists() and json.loads(Path(".cache/stop").read_text()) == self.run:
            raise KeyboardInterrupt
        if self.run == self.fails:
            raise RuntimeError("broke")

    def test(self, model, datamodule):
        return self.metrics
