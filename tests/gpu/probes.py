"""A plugin that tells the checks where a run computes, and can hold it or kill it."""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch

import dlk

_noted = set()


@dlk.register("model", "probed")
class Probed(torch.nn.Module):
    """Leaves a file in $SEEN for each process, device and precision that it computes in."""

    def __init__(self, facts: dlk.Facts):
        super().__init__()
        self.inputs = facts.inputs
        self.body = torch.nn.Linear(facts.input_width, 32)
        self.head = torch.nn.Linear(32, facts.output_width)

    def forward(self, batch):
        hidden = self.body(torch.stack([batch[name] for name in self.inputs], 1)).tanh()
        seen = f"{os.getpid()} {hidden.device} {hidden.dtype}"
        if seen not in _noted:
            _noted.add(seen)
            Path(os.environ["SEEN"], seen).touch()
        return self.head(torch.nn.functional.dropout(hidden, 0.1, self.training))


@dlk.register("callback", "director")
class Director(pl.Callback):
    """Waits until $MEET runs train at once, and sends `kill -9` to the command in epoch $KILL."""

    def on_train_epoch_end(self, trainer, module):
        deadline = time.monotonic() + 120
        Path(os.environ["SEEN"], f"{os.getpid()} waits here").touch()
        while len([*Path(os.environ["SEEN"]).glob("* waits here")]) < int(os.getenv("MEET", 1)):
            assert time.monotonic() < deadline, "the runs did not train side by side"
            time.sleep(0.05)
        if str(trainer.current_epoch) == os.getenv("KILL"):
            os.killpg(0, signal.SIGKILL)
