"""Small modules, one for each way of keeping state that a Lightning checkpoint leaves out."""

# ruff: noqa: RUF012
import collections
import copy
import csv
import dataclasses
import io
import itertools
import logging
import random
import threading

import numpy as np
import pandas as pd
import pytorch_lightning as pl
import torch
import torchmetrics
from idioms import Plain, rows
from sklearn.preprocessing import StandardScaler
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, Dataset, IterableDataset, WeightedRandomSampler


class Scaled(Plain):
    """Each step's loss is scaled by whatever `advance` makes of its state."""

    def advance(self, loss):
        return 1

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        return loss * (1 + float(self.advance(loss.item())) % 1)


@dataclasses.dataclass(slots=True)
class Tally:
    total: float = 0.0


class Containers(Scaled):
    shared = []

    def __init__(self):
        super().__init__()
        self.shared.clear()
        self.count, self.tally, self.ticks = 0, Tally(), itertools.count()
        self.recent, self.long = collections.deque(maxlen=3), [0.0] * 1000
        self.sums, self.seen = collections.defaultdict(lambda: 0.5), set()
        self.alias, self.order = self.recent, iter(range(99))

    def advance(self, loss):
        self.count += 1
        self.tally.total += loss
        self.alias.append(loss)
        self.shared.append(Tally(loss))
        self.long[-self.count] = loss
        self.sums[self.count % 2] += loss
        self.seen.add(self.count % 7)
        sums = sum(self.recent) + sum(self.long) + sum(self.sums.values()) + self.shared[0].total
        counts = self.count + len(self.seen) + next(self.ticks) + next(self.order)
        return self.tally.total + sums + counts / 11


class Arrays(Scaled):
    def __init__(self):
        super().__init__()
        self.table = pd.DataFrame({"total": 0.0, "name": ["a", "b"]}, index=["low", "high"])
        self.both = self.table, np.zeros(4)
        self.tail, self.scaler = self.both[1][2:], StandardScaler()
        self.generators = random.Random(0), np.random.default_rng(0), torch.Generator()
        self.draw = self.generators[0].random
        self.register_buffer("unsaved", torch.zeros(1), persistent=False)
        self.errors = {"mean": torchmetrics.MeanMetric()}

    def advance(self, loss):
        self.table.loc["low", "total"] += loss
        self.both[1][3] += loss
        self.unsaved += loss
        self.scaler.partial_fit([[loss]])
        self.errors["mean"].update(loss)
        if self.global_step == 1:
            self.late = np.random.default_rng(1), pd.Series([loss], [pd.Timestamp(2020, 1, 1)])
        late = self.late[0].random() + self.late[1].sum() if self.global_step else 0
        drawn = (
            self.draw() + self.generators[1].random() + torch.rand((), generator=self.generators[2])
        )
        kept = self.both[0]["total"].sum() + self.tail[1] + self.scaler.mean_[0] + late
        return self.unsaved + self.errors["mean"].compute() + drawn + kept


STEPS = 0


class Elsewhere(Scaled):
    """In a global, a closure, a layer's setting and the Trainer's."""

    def __init__(self):
        global STEPS
        super().__init__()
        STEPS, total = 0, 0.0

        def add(loss):
            nonlocal total
            return (total := total + loss)

        self.add, self.activation = add, nn.LeakyReLU()

    def advance(self, loss):
        global STEPS
        STEPS += 1
        self.activation.negative_slope += 0.1
        if self.global_step == 1:
            self.trainer.gradient_clip_val = 0.1
        return self.add(loss) + STEPS / 7 + self.activation(torch.tensor(-1.0))


class Averaged(Plain):
    def __init__(self):
        super().__init__()
        self.shadow = {name: each.detach().clone() for name, each in self.named_parameters()}

    def on_train_batch_end(self, *_):
        for name, each in self.named_parameters():
            self.shadow[name].lerp_(each.detach(), 0.1)

    def validation_step(self, batch, batch_idx):
        guess = torch.func.functional_call(self, self.shadow, batch[0])
        self.log("val_loss", nn.functional.mse_loss(guess, batch[1]))


class Anchored(Plain):
    """Its start hooks read the initial weights, change them, and register a hook."""

    def on_fit_start(self):
        self.anchor = self.head.weight.detach().clone()

    def on_train_start(self):
        self.head.bias.data.zero_()
        self.teacher = [copy.deepcopy(self.backbone)]
        self.hook = self.head.register_forward_hook(lambda _, __, output: output * 0.9)

    def training_step(self, batch, batch_idx):
        if self.global_step == 8:
            self.hook.remove()
        drift = (self.backbone(batch[0]) - self.teacher[0](batch[0]).detach()).square().mean()
        return self.loss(batch) + drift + (self.head.weight - self.anchor).square().sum()


class Handles(Plain):
    """None of this is state."""

    def __init__(self):
        super().__init__()
        self.lock, self.notes = threading.Lock(), logging.getLogger("notes")
        np.savez("arrays.npz", [1])
        self.arrays, self.table = np.load("arrays.npz"), csv.writer(io.StringIO())

    def on_train_start(self):
        self.files = {"log": open("notes.txt", "a")}  # noqa: SIM115

    def training_step(self, batch, batch_idx):
        print(batch_idx, file=self.files["log"], flush=True)
        return self.loss(batch)


class PrunedByHand(Plain):
    def on_train_epoch_end(self):
        if self.current_epoch < 2:
            prune.l1_unstructured(self.backbone, "weight", 0.2)

    def on_validation_start(self):
        if not prune.is_pruned(self.backbone):
            prune.identity(self.backbone, "weight")


class Growing(Plain):
    def on_train_epoch_start(self):
        if self.current_epoch == 0 and self.global_step == 0:
            self.head = nn.Sequential(nn.Linear(4, 4), self.head)
            self.trainer.optimizers[0].add_param_group({"params": self.head[0].parameters()})


class Lazy(Plain):
    def __init__(self):
        super().__init__()
        self.head = nn.LazyLinear(1)


class KeptGradients(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 3 == 1:
            self.optimizers().step()
            self.optimizers().zero_grad()


class Reweighted(Plain):
    """Its steps set the weights by which the next epoch is drawn."""

    def train_dataloader(self):
        self.sampler = WeightedRandomSampler(torch.ones(14), 14, generator=torch.Generator())
        return DataLoader(rows(14, 0), 4, sampler=self.sampler)

    def training_step(self, batch, batch_idx):
        self.sampler.weights[self.global_step] *= 30
        return self.loss(batch)


class Curriculum(Plain):
    arguments = {"reload_dataloaders_every_n_epochs": 1}

    def train_dataloader(self):
        self.size = getattr(self, "size", 10) + 2 + self.current_epoch
        return DataLoader(rows(self.size, 0), 4)


class Noisy(Dataset):
    def __init__(self):
        self.rows, self.noise = rows(14, 0), np.random.default_rng(0)

    def __len__(self):
        return 14

    def __getitem__(self, index):
        return self.rows[index][0] + self.noise.random(), self.rows[index][1]


class NoisyData(Plain):
    workers = 0

    def train_dataloader(self):
        return DataLoader(Noisy(), 4, num_workers=self.workers)

    val_dataloader = train_dataloader


class NoisyInWorkers(NoisyData):
    workers = 1
    val_dataloader = Plain.val_dataloader


class Shuffling(IterableDataset):
    def __init__(self):
        self.order = random.Random(0)

    def __iter__(self):
        return iter(self.order.sample([*rows(14, 0)], 14))


class ShuffledStream(Plain):
    def train_dataloader(self):
        return DataLoader(Shuffling(), 4)


class Decay(pl.Callback):
    factor = 1.0

    def on_after_backward(self, trainer, module):
        self.factor *= 0.8
        module.head.weight.grad *= self.factor


class InACallback(Plain):
    def configure_callbacks(self):
        return Decay()


def tick():
    tick.count += 1
    return tick.count


class InMetrics(Scaled):
    """In the plain attributes of metrics, and of a function."""

    def __init__(self):
        super().__init__()
        self.extremes = torchmetrics.wrappers.MinMaxMetric(torchmetrics.MeanMetric())
        self.recent = torchmetrics.wrappers.Running(torchmetrics.SumMetric(), 3)
        tick.count = 0

    def advance(self, loss):
        self.extremes.update(loss)
        self.recent.update(loss)
        return sum(self.extremes.compute().values()) + self.recent.compute() + tick() / 7


class Forgetful(torch.optim.lr_scheduler.LambdaLR):
    calls = 0

    def get_lr(self):
        self.calls += 1
        return [rate / self.calls for rate in super().get_lr()]

    def state_dict(self):
        return {k: v for k, v in super().state_dict().items() if k != "calls"}


class InASchedule(Plain):
    def configure_optimizers(self):
        optimizer, noise = torch.optim.SGD(self.parameters(), 0.1), random.Random(0)
        scheduler = Forgetful(optimizer, lambda _: noise.random())
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Rewiring(InASchedule):
    """After its first epoch, it changes all that no checkpoint can bring back."""

    def on_train_epoch_end(self):
        if self.current_epoch == 0:
            self.head.weight.register_hook(lambda gradient: gradient / 10)
            slower = torch.optim.lr_scheduler.ExponentialLR(self.trainer.optimizers[0], 0.5)
            self.trainer.lr_scheduler_configs[0].scheduler = slower
            self.trainer.fit_loop.max_epochs = 2


RESUMABLE = [
    *(Containers, Arrays, Elsewhere, Averaged, Anchored, Handles, PrunedByHand, Growing, Lazy),
    *(KeptGradients, Reweighted, Curriculum, NoisyData, NoisyInWorkers, ShuffledStream),
    *(InACallback, InMetrics, InASchedule),
]


class Hardest:
    def __init__(self):
        self.priority = torch.full((14,), 1e9)

    def __len__(self):
        return 4

    def __iter__(self):
        for _ in range(4):
            yield self.priority.argsort(descending=True, stable=True)[:4].tolist()


class Replaying(Plain):
    def train_dataloader(self):
        self.sampler = Hardest()
        return DataLoader(
            [(*row, i) for i, row in enumerate(rows(14, 0))], batch_sampler=self.sampler
        )

    def training_step(self, batch, batch_idx):
        losses = (self(batch[0]) - batch[1]).square()[:, 0]
        self.sampler.priority[batch[2]] = losses.detach()
        return losses.mean()


class Generating(Scaled):
    def __init__(self):
        super().__init__()
        self.scales = (step / 7 for step in range(99))

    def advance(self, loss):
        return next(self.scales)


class GeneratingWithHooks(Generating):
    def on_load_checkpoint(self, checkpoint):
        self.scales = (step / 7 for step in range(checkpoint["global_step"], 99))
