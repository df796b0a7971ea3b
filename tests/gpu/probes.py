"""A plugin that tells the checks where a run computes, and can hold it or kill it.

Its variables begin with DLK_, so that a change in them makes no run stale.
"""

import os
import signal
import time
from pathlib import Path

import pytorch_lightning as pl
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import dlk

if os.getenv("DLK_START_CUDA"):
    torch.cuda.init()


@dlk.register("model", "probed")
class Probed(torch.nn.Module):
    """Leaves a file in $DLK_SEEN for each process, device and precision that it computes in."""

    def __init__(self, facts: dlk.Facts):
        super().__init__()
        self.inputs = facts.inputs
        self.body = torch.nn.Linear(facts.input_width, 32)
        self.head = torch.nn.Linear(32, facts.output_width)

    def forward(self, batch):
        hidden = self.body(torch.stack([batch[name] for name in self.inputs], 1)).tanh()
        Path(os.environ["DLK_SEEN"], f"{os.getpid()} {hidden.device} {hidden.dtype}").touch()
        return self.head(F.dropout(hidden, 0.1, self.training))


@dlk.register("imodel", "masked")
class Masked(pl.LightningModule):
    """A module of one's own, whose validation loader draws its masks on the CPU."""

    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr = lr
        self.net = torch.nn.Sequential(torch.nn.Dropout(0.1), torch.nn.Linear(4, 1))
        x = torch.linspace(-9, 9, 256).sin().view(64, 4)
        self.rows = TensorDataset(x, x.sum(1, keepdim=True))

    def training_step(self, batch):
        loss = F.mse_loss(self.net(batch[0]), batch[1])
        self.log("train_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.mse_loss(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)

    def on_load_checkpoint(self, checkpoint):
        """With this hook, the best checkpoint holds the optimizer's state too."""

    def train_dataloader(self):
        return DataLoader(self.rows, 16, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.rows, 16, collate_fn=mask_half)


def mask_half(rows):
    x, y = torch.utils.data.default_collate(rows)
    return x * (torch.rand_like(x) > 0.5), y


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
    """Waits until $DLK_MEET runs train at once, and kills the command in epoch $DLK_KILL."""

    def on_train_epoch_end(self, trainer, module):
        deadline = time.monotonic() + 120
        Path(os.environ["DLK_SEEN"], f"{os.getpid()} waits here").touch()
        while len([*Path(os.environ["DLK_SEEN"]).glob("* waits here")]) < int(
            os.getenv("DLK_MEET", 1)
        ):
            assert time.monotonic() < deadline, "the runs did not train side by side"
            time.sleep(0.05)
        if str(trainer.current_epoch) == os.getenv("DLK_KILL"):
            os.killpg(0, signal.SIGKILL)
