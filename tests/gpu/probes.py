"""A plugin that tells the checks where a run computes, and can hold it or kill it."""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch

import dlk

_noted = set()
if os.getenv("START_CUDA"):
    torch.cuda.init()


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


@dlk.register("callback", "noisy")
class Noisy(pl.Callback):
    """Adds noise that it keeps on the device, and draws there, to the gradient of the last bias."""

    def on_train_start(self, trainer, module):
        self.generator = torch.Generator(module.device).manual_seed(0)
        self.noise = torch.zeros(10, device=module.device)

    def on_after_backward(self, trainer, module):
        if not trainer.global_step:
            self.scale = float(Path("noise.txt").read_text())
        self.noise += torch.randn(10, generator=self.generator, device=module.device)
        [*module.parameters()][-1].grad += self.scale * self.noise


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
