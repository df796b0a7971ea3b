"""A run that is stopped at any step ends with the same bits as one that never was."""

import os
import signal
from pathlib import Path

import pytest

import dlk

LISTENER = (Path(__file__).parent / "sources/resume_listener.py").read_text()

OWN_MODULE = """
import random
import numpy as np
import torch, torchmetrics
from torch.utils.data import DataLoader, Dataset, IterableDataset

class Noisy(Dataset):
    def __len__(self): return 26
    def __getitem__(self, i):
        noise = torch.randn(3) + random.random() + np.random.rand()
        return torch.tensor([i, i % 2, 1.0]) / 9 + noise / 9, i % 2

class OwnOrder:
    def __init__(self): self.chance = random.Random(0)
    def __len__(self): return 26
    def __iter__(self): return iter(self.chance.sample(range(26), 26))

class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[i] for i in torch.randperm(26).tolist())

@dlk.register("imodel", "own")
class Own(pl.LightningModule):
    def __init__(self, num_workers=0, stream=False, manual=False, sampler=False):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = not manual
        self.generator = torch.Generator().manual_seed(3)
        nn = torch.nn
        self.net = nn.Sequential(nn.Linear(3, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.Linear(6, 2))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def on_train_epoch_start(self):
        self.net[2].p = 0.2 * (self.current_epoch + 1)
        self.losses = []
        if self.current_epoch == 1:
            self.net[0].requires_grad_(False)
            self.net[1].eval()

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        loss = torch.nn.functional.cross_entropy(logits, batch[1])
        self.losses.append(loss.item())
        self.accuracy(logits, batch[1])
        self.log("train_loss", loss, on_step=True, on_epoch=True, sync_dist=True)
        self.log("train_worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("train_accuracy", self.accuracy, on_step=False, on_epoch=True)
        if self.hparams.manual:
            self.optimizers().zero_grad()
            self.manual_backward(loss)
            self.optimizers().step()
        return loss

    def validation_step(self, batch, index):
        self.log("val_loss", torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1]))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.05)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    def train_dataloader(self):
        if self.hparams.stream:
            return DataLoader(Stream(), batch_size=8)
        if self.hparams.sampler:
            return DataLoader(Noisy(), batch_size=8, sampler=OwnOrder())
        if self.trainer.reload_dataloaders_every_n_epochs:
            subset = torch.utils.data.Subset(Noisy(), torch.randperm(26)[:20].tolist())
            return DataLoader(subset, 5, shuffle=True, generator=self.generator)
        return DataLoader(Noisy(), batch_size=8, shuffle=True, num_workers=self.hparams.num_workers)

    def val_dataloader(self):
        return DataLoader(Noisy(), batch_size=16)
"""

BUILT_IN = {
    "plain": [],
    "accumulation and cosine": ["manager.accumulate_grad_batches=3", "scheduler=cosine"],
    "plateau and early stop": [
        "manager.max_epochs=6",
        "optimizer.lr=0.5",
        'scheduler={"_name": "plateau", "config": {"patience": 0}}',
        'task.manager.callback={"_name": "early_stopping", "config": {"patience": 2}}',
    ],
    "max_steps and itersize": ["manager.max_steps=7", "manager.itersize=96"],
    "weight averaging and workers": [
        'task.manager.callback={"_name": "weight_averaging", "config": {"decay": 0.5}}',
        "datamodule.num_workers=1",
    ],
    "rare validation": ["manager.max_epochs=3", "manager.check_val_every_n_epoch=2"],
}
OWN = {
    "plain": [],
    "workers and max_steps": ["imodel.num_workers=2", "manager.max_steps=6"],
    "own sampler": ["imodel.sampler=true"],
    "reloaded loader": ["manager.reload_dataloaders_every_n_epochs=2", "manager.max_epochs=4"],
    "iterable": ["imodel.stream=true"],
    "manual optimisation": ["imodel.manual=true"],
}


def stop_each_attempt(monkeypatch, stop_by):
    """End each attempt as soon as it has made progress, with no hook that Lightning can see."""
    monkeypatch.setenv("STOP_BY", stop_by)
    due, began_at, rank_zero = dlk.RunContext.checkpoint_due, {}, os.getpid()

    def checkpoint_due(context, step, every):
        taken = step - began_at[context]
        if stop_by == "signal" and taken and os.getpid() == rank_zero:
            os.kill(rank_zero, signal.SIGTERM)
        if stop_by == "crash" and taken > 1:
            raise RuntimeError("crash")
        return due(context, step, every)

    def resume(context, step, history, resume=dlk.RunContext.resume):
        began_at[context] = step
        resume(context, step, history)

    monkeypatch.setattr(dlk.RunContext, "checkpoint_due", checkpoint_due)
    monkeypatch.setattr(dlk.RunContext, "resume", resume)


def count_full_steps(monkeypatch):
    """A list that grows whenever Lightning's own training step runs in place of the lean one."""
    from pytorch_lightning.loops import _TrainingEpochLoop

    calls, advance = [], _TrainingEpochLoop.advance

    def counted(*arguments):
        calls.append(None)
        advance(*arguments)

    monkeypatch.setattr(_TrainingEpochLoop, "advance", counted)
    return calls


def assert_resumes_exactly(lab, monkeypatch, step, stop_by, overrides):
    if step == "full":
        lab.task["manager"]["callback@listener"] = {"_name": "listener"}
    lab.task["manager"]["config"]["checkpoint_steps"] = 1 if stop_by == "crash" else 1000
    full_steps = count_full_steps(monkeypatch)
    [unbroken] = lab.train("save_dir=unbroken", *overrides)

    stop_each_attempt(monkeypatch, stop_by)
    for stops in range(40):  # noqa: B007
        try:
            [resumed] = lab.train("save_dir=broken", *overrides)
            break
        except (SystemExit, dlk.SweepFailed) as stop:
            assert getattr(stop, "code", 0) == 143 or "crash" in str(stop)
    # The lean step is stopped between steps, and after the last one the run just ends.
    uncut = 2 if (step, stop_by) == ("lean", "crash") else 1
    assert stops >= lab.checkpoint(unbroken.path)["global_step"] - uncut
    assert resumed.state == "done"
    assert bool(full_steps) == (step == "full")
    lab.assert_same_bits(unbroken.path, resumed.path)


def use_own_module(lab):
    lab.plugin(LISTENER + OWN_MODULE)
    lab.task["imodel"] = {"_name": "own"}
    del lab.task["datamodule"], lab.config["root"]["config"]["data_path"]


def each_way(cases):
    """Every case on both steps and by both stops; the plain ones in all four combinations."""
    ways = []
    for case in cases:
        is_lean = case not in ("weight averaging and workers", "manual optimisation")
        ways.append((case, "lean" if is_lean else "full", "signal"))
        ways.append(pytest.param(case, "full", "crash", marks=pytest.mark.slow))
        if case in ("plain", "accumulation and cosine"):
            ways += [(case, "lean", "crash"), (case, "full", "signal")]
    return pytest.mark.parametrize(("case", "step", "stop_by"), ways)


@each_way(BUILT_IN)
@pytest.mark.slow
def test_built_ins_resume_exactly_from_every_step(lab, monkeypatch, case, step, stop_by):
    lab.plugin(LISTENER)
    assert_resumes_exactly(lab, monkeypatch, step, stop_by, BUILT_IN[case])


@each_way(OWN)
def test_a_users_own_module_resumes_exactly_from_every_step(lab, monkeypatch, case, step, stop_by):
    use_own_module(lab)
    assert_resumes_exactly(lab, monkeypatch, step, stop_by, OWN[case])


@pytest.mark.parametrize("devices", [2, 3])
@pytest.mark.slow
def test_several_devices_resume_exactly(lab, monkeypatch, devices):
    use_own_module(lab)
    lab.task["manager"]["config"] |= {"devices": devices, "accelerator": "cpu"}
    assert_resumes_exactly(lab, monkeypatch, "full", "signal", [])


def test_loader_workers_do_not_change_the_result(lab):
    use_own_module(lab)
    [alone] = lab.train("save_dir=alone")
    [helped] = lab.train("save_dir=helped", "imodel.num_workers=2")
    lab.assert_same_bits(alone.path, helped.path)


@pytest.mark.parametrize(
    ("short", "long"),
    [
        ("max_epochs=2", "max_epochs=4"),
        ("max_steps=3", "max_steps=8"),
        ("max_steps=6", "max_steps=7"),
    ],
)
def test_a_raised_budget_ends_where_the_longer_run_would(lab, short, long):
    lab.task["manager"]["config"]["max_epochs"] = 9
    [unbroken] = lab.train("save_dir=unbroken", f"manager.{long}")
    lab.train("save_dir=raised", f"manager.{short}")
    [raised] = lab.train("save_dir=raised", f"manager.{long}")
    assert "resuming from step" in (raised.path / "log.txt").read_text()
    lab.assert_same_bits(unbroken.path, raised.path)


def test_several_devices_report_the_metrics_of_the_whole_split_once(lab):
    still = ["optimizer.lr=0", "datamodule.predict_batch_size=5"]
    [one] = lab.train(*still)
    [two] = lab.train(*still, "manager.devices=2", "manager.accelerator=cpu", workers=2)
    assert two.metrics == one.metrics
    assert lab.checkpoint(two.path)["global_step"] == lab.checkpoint(one.path)["global_step"] / 2
