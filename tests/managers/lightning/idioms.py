"""Small modules, one for each way of writing Lightning code. Nothing in them is left to chance.

`arguments` are for the Trainer. `validates_again` marks those whose last weights a stock Trainer
never validates.
"""

# ruff: noqa: RUF012
import itertools

import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning import callbacks
from pytorch_lightning.utilities import CombinedLoader
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset


def rows(size, seed):
    x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, (x[:, :1] - x[:, 1:2] * x[:, 2:]))


def fixed(net):
    generator = torch.Generator().manual_seed(0)
    for parameter in net.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) / 2
    return net


class Plain(pl.LightningModule):
    """Four batches an epoch, the last of them short."""

    arguments = {}
    validates_again = False

    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 0.05, 4
        self.backbone, self.head = fixed(self.make_backbone()), fixed(nn.Linear(4, 1))

    def make_backbone(self):
        return nn.Linear(3, 4)

    def forward(self, x):
        return self.head(self.backbone(x).tanh())

    def loss(self, batch):
        return nn.functional.mse_loss(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self.lr)

    def train_dataloader(self):
        return DataLoader(rows(14, 0), self.batch_size)

    def val_dataloader(self):
        return DataLoader(rows(6, 1), 4)

    def test_dataloader(self):
        return DataLoader(rows(6, 2), 4)


class Normed(Plain):
    def make_backbone(self):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))


def with_arguments(**arguments):
    return type("WithArguments", (Plain,), {"arguments": arguments})


def with_callback(make, base=Plain, **attributes):
    return type("WithCallback", (base,), {"configure_callbacks": lambda self: make(), **attributes})


Accumulation = with_arguments(accumulate_grad_batches=3)
ClippingByNorm = with_arguments(gradient_clip_val=0.1, accumulate_grad_batches=2)
ClippingByValue = with_arguments(gradient_clip_val=0.05, gradient_clip_algorithm="value")
MixedPrecision = with_arguments(precision="bf16-mixed")
DoublePrecision = with_arguments(precision="64-true")
ValidationWithinEpochs = with_arguments(val_check_interval=0.5, num_sanity_val_steps=2)
Overfitting = with_arguments(overfit_batches=2)


class StepBudget(Plain):
    arguments = {"max_steps": 10}
    validates_again = True


class TwoOptimizers(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(batch))
            self.clip_gradients(optimizer, 0.5, "norm")
            optimizer.step()
            self.untoggle_optimizer(optimizer)
        if self.trainer.is_last_batch:
            self.lr_schedulers().step()

    def configure_optimizers(self):
        first = torch.optim.Adam(self.backbone.parameters(), 0.05)
        second = torch.optim.SGD(self.head.parameters(), 0.1, momentum=0.9)
        return [first, second], [lr_scheduler.StepLR(second, 1, 0.5)]


class Closure(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class OwnOptimizerStep(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.param_groups[0]["lr"] = self.lr * min(1, (self.global_step + 1) / 6)
        optimizer.step(closure=optimizer_closure)


class HookBeforeStep(Plain):
    def configure_optimizers(self):
        def decay(optimizer, arguments, keywords):
            self.head.weight.data.mul_(0.9)

        optimizer = super().configure_optimizers()
        optimizer.register_step_pre_hook(decay)
        return optimizer


class StepReplaced(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        step = optimizer.step
        optimizer.step = lambda closure: [step(closure), step(closure)]
        return optimizer


class SkippedBatches(Plain):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else {"loss": self.loss(batch), "size": len(batch[0])}


class Plateau(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
        return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


class OneCycle(Plain):
    arguments = {"accumulate_grad_batches": 2}

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class GroupAddedOnTheWay(Plain):
    def configure_optimizers(self):
        return torch.optim.Adam(self.head.parameters(), self.lr)

    def on_train_epoch_start(self):
        if self.current_epoch == 1:
            self.trainer.optimizers[0].add_param_group({"params": [self.backbone.bias]})

    def training_step(self, batch, batch_idx):
        if self.global_step == 5:
            self.trainer.optimizers[0].add_param_group({"params": [self.backbone.weight]})
        return self.loss(batch)


class OptimizerReplaced(Plain):
    def training_step(self, batch, batch_idx):
        if self.global_step == 5:
            self.trainer.optimizers = [torch.optim.SGD(self.parameters(), 0.1)]
        return self.loss(batch)


class TwoValidationLoaders(Plain):
    def val_dataloader(self):
        return [DataLoader(rows(6, seed), 4) for seed in (1, 3)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        self.log("val_error", self.loss(batch))
        if dataloader_idx == 0:
            self.log("val_loss", self.loss(batch), add_dataloader_idx=False)


class TwoTrainingLoaders(Plain):
    arguments = {"reload_dataloaders_every_n_epochs": 1}

    def setup(self, stage):
        loaders = {"long": DataLoader(rows(14, 0), 4), "short": DataLoader(rows(6, 3), 2)}
        self.both = CombinedLoader(loaders, "max_size_cycle")

    def train_dataloader(self):
        return self.both

    def training_step(self, batch, batch_idx):
        return sum(map(self.loss, batch.values()))


class Stream(IterableDataset):
    def __iter__(self):
        return iter(rows(14, 0))


class IterableData(Plain):
    def train_dataloader(self):
        return DataLoader(Stream(), 4)


class Endless:
    def __len__(self):
        return 16

    def __iter__(self):
        return itertools.cycle(range(14))


class EndlessSampler(Plain):
    def train_dataloader(self):
        return DataLoader(rows(14, 0), 4, sampler=Endless())


def halve_inputs(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.tensors = dataset.tensors[0] / 2, dataset.tensors[1]


class WorkerInit(Plain):
    def train_dataloader(self):
        workers = {"num_workers": 1, "persistent_workers": True, "worker_init_fn": halve_inputs}
        return DataLoader(rows(14, 0), 4, **workers)


class DataloaderIter(Plain):
    def training_step(self, dataloader_iter):
        return self.loss(next(dataloader_iter)[0])


class LoaderReadInHooks(Plain):
    def on_train_start(self):
        assert isinstance(self.trainer.train_dataloader, DataLoader)
        self.scale = torch.cat([y for _, y in self.trainer.train_dataloader]).std()

    def training_step(self, batch, batch_idx):
        first = next(iter(self.trainer.train_dataloader))
        return (self.loss(batch) + self.loss(first)) / self.scale


class TransferHooks(Plain):
    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2, batch[1]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] + self.trainer.training


class Pair:
    def __init__(self, items):
        self.items = items

    def to(self, device):
        return [torch.stack(column).to(device) for column in zip(*self.items, strict=True)]


class BatchWithItsOwnTo(Plain):
    def train_dataloader(self):
        return DataLoader(rows(14, 0), 4, collate_fn=Pair)


class MetricObjects(Plain):
    def __init__(self):
        super().__init__()
        self.train_error = torchmetrics.MeanAbsoluteError()
        self.val_error = torchmetrics.MeanAbsoluteError()

    def training_step(self, batch, batch_idx):
        self.train_error(self(batch[0]), batch[1])
        self.log("train_error", self.train_error, on_step=True, on_epoch=True)
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.val_error(self(batch[0]), batch[1])
        self.log_dict({"val_loss": self.loss(batch), "val_error": self.val_error})


class UsesTheLogger(Plain):
    def on_validation_epoch_end(self):
        self.logger.log_metrics({"norm": self.head.weight.norm()}, self.global_step)


class ConfigureModel(Plain):
    def make_backbone(self):
        return nn.Identity()

    def configure_model(self):
        if isinstance(self.backbone, nn.Identity):
            self.backbone = fixed(nn.Linear(3, 4))


class Compiled(Plain):
    def setup(self, stage):
        if stage == "fit":
            self.backbone = torch.compile(self.backbone, backend="eager")


class Thaw(callbacks.BaseFinetuning):
    def freeze_before_training(self, pl_module):
        self.freeze(pl_module.backbone)

    def finetune_function(self, pl_module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(pl_module.backbone, optimizer)


def averaging():
    return callbacks.StochasticWeightAveraging(0.2, swa_epoch_start=1, annealing_epochs=2)


EarlyStopping = with_callback(lambda: callbacks.EarlyStopping("val_loss", 9, patience=1))
Finetuning = with_callback(Thaw, Normed)
BackboneFinetuning = with_callback(lambda: callbacks.BackboneFinetuning(1))
AccumulationSchedule = with_callback(lambda: callbacks.GradientAccumulationScheduler({1: 3}))
StochasticAveraging = with_callback(averaging, validates_again=True)
StochasticAveragingWithNorm = with_callback(averaging, Normed)
Pruning = with_callback(lambda: callbacks.ModelPruning("l1_unstructured", amount=0.2))
LearningRateFinder = with_callback(lambda: callbacks.LearningRateFinder(1e-3, 0.3, 14))
BatchSizeFinder = with_callback(lambda: callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=1))
Lambda = with_callback(
    lambda: callbacks.LambdaCallback(on_after_backward=lambda _, it: it.head.bias.grad.mul_(-1))
)
Watchers = with_callback(
    lambda: [
        callbacks.LearningRateMonitor(),
        callbacks.DeviceStatsMonitor(cpu_stats=False),
        callbacks.ModelSummary(),
        callbacks.TQDMProgressBar(),
        callbacks.Timer(),
        callbacks.ThroughputMonitor(lambda batch: 4),
        callbacks.SpikeDetection(warmup=99),
    ],
)
if hasattr(callbacks, "WeightAveraging"):
    WeightAveraging = with_callback(callbacks.WeightAveraging, Normed)

ALL = {
    name: value
    for name, value in list(globals().items())
    if isinstance(value, type) and issubclass(value, Plain)
}
