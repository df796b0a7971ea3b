"""A user's own LightningModule gives the same runs fused as alone, whatever its habits."""

import logging
import shutil
from pathlib import Path

import numpy as np
import pytest

from dlk import Train
from dlk.errors import SweepFailed
from dlk.managers.lightning import internals
from dlk.optim.quick import has_torchs_bits

MODULE = """
import contextlib, functools, random
import pytorch_lightning as pl, torch, torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, TensorDataset

def rows(count, seed):
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x[:, :3].argmax(1))

class Noisy(Dataset):
    def __init__(self, noise):
        self.rows, self.noise, self.reads = rows(44, 0), noise, 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        x, y = self.rows[index]
        return x + self.noise(self), y

class Base(pl.LightningModule):
    def __init__(self, lr: float = 0.01, alpha: float = 1.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 3))
        self.make(alpha)

    def make(self, alpha):
        pass

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y)

    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def test_step(self, batch):
        self.log("test_loss", F.cross_entropy(self.net(batch[0]), batch[1]))

    def predict_step(self, batch):
        return self.net(batch[0]).argmax(1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)

    def train_dataloader(self):
        return DataLoader(rows(44, 0), 8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(rows(18, 1), 4)

    test_dataloader = predict_dataloader = val_dataloader

class Own(Base):
"""

LOGS = """
    def training_step(self, batch, batch_idx):
        loss = self.loss(*batch)
        hits = (self.net(batch[0]).argmax(1) == batch[1]).sum()
        self.log("train_loss", loss, prog_bar=True, on_step=True, on_epoch=True)
        self.log("share", hits.item() / len(batch[1]), on_step=False, on_epoch=True, batch_size=3)
        for how in ("min", "max", "sum"):
            values = {how: loss, f"{how}_of_steps": self.global_step}
            self.log_dict(values, on_epoch=True, reduce_fx=how)
        if batch_idx == 2:
            self.log("once", loss.double()[None], on_epoch=True)
        return {"loss": loss * (1 + self.current_epoch)}
"""

TEMPLATE = """
    def make(self, alpha):
        self.net = nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), self.net[3])
        self.train_loss, self.best = torchmetrics.MeanMetric(), torchmetrics.MaxMetric()
        self.train_acc, self.val_acc = (
            torchmetrics.Accuracy("multiclass", num_classes=3) for _ in range(2)
        )
        f1 = torchmetrics.F1Score("multiclass", num_classes=3)
        self.more = torchmetrics.MetricCollection({"f1": f1})
        self.each = torchmetrics.Precision("multiclass", num_classes=3, average="macro")

    def on_train_start(self):
        self.best.reset()

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self.net(batch[0]), batch[1])
        self.train_loss(loss)
        self.train_acc(logits.argmax(1), batch[1])
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True, prog_bar=True)
        self.log("train/acc", self.train_acc, on_step=True, on_epoch=True)
        self.log("each", self.each(logits, batch[1]), on_epoch=True)
        return loss

    def validation_step(self, batch):
        super().validation_step(batch)
        self.val_acc.update(logits := self.net(batch[0]), batch[1])
        self.more(logits, batch[1])
        self.log("val/acc", self.val_acc)
        self.log_dict(self.more)

    def on_validation_epoch_end(self):
        self.best(self.val_acc.compute())
        self.log("val/acc_best", self.best.compute(), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.trainer.model.parameters(), self.hparams.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": plateau, "monitor": "val_loss"}
"""

SCHEDULED = """
    def configure_optimizers(self):
        groups = [{"params": self.net[0].parameters()}, {"params": self.net[3].parameters()}]
        optimizer = torch.optim.SGD(groups, self.hparams.lr, momentum=0.9, weight_decay=0.1)
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, 10 * self.hparams.lr, steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]
"""

HOOKED = """
    def make(self, alpha):
        self.outputs, self.weight = [], 1.0

    def loss(self, x, y):
        return self.weight * super().loss(x, y) + self.net[0].weight.view(-1)[1] ** 2

    def on_train_epoch_end(self):
        self.weight *= 1 + 10 * self.hparams.lr

    def validation_step(self, batch):
        self.outputs.append(F.cross_entropy(self.net(batch[0]), batch[1]))

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.stack(self.outputs).mean() + torch.rand(()))
        self.outputs.clear()
"""

LATE = """
    def loss(self, x, y):
        return super().loss(x, y) * (self.hparams.alpha if self.global_step > 7 else 1)
"""

DERIVED = """
    def make(self, alpha):
        self.criterion = functools.partial(F.cross_entropy, label_smoothing=alpha / 4)
        self.gain, self.offset = lambda x: x * alpha, torch.ones(4)

    def loss(self, x, y):
        penalty = sum(p.square().sum() for p in self.parameters() if p.requires_grad)
        return self.criterion(self.net(self.gain(x) + self.offset), y) + 1e-5 * penalty
"""

SUBSET = """
    def train_dataloader(self):
        return DataLoader(torch.utils.data.random_split(rows(50, 0), [44, 6])[0], 8, shuffle=True)
"""

LOADER = """
    def train_dataloader(self):
        alpha, own = self.hparams.alpha, random.Random(0)

        def counted(data):
            data.reads += 1
            return data.reads / 100

        return DataLoader(Noisy({}), 8, shuffle=True)
"""

CACHED = """
    load = staticmethod(functools.cache(lambda: Noisy(None)))

    def {}_dataloader(self):
        data, alpha = self.load(), self.hparams.alpha
        data.noise = lambda _: alpha
        return DataLoader(data, 8)
"""

COMMON = """
    def make(self, alpha, given=nn.CrossEntropyLoss()):
        global ACT
        self.criterion = given
        {}

    def loss(self, x, y):
        return self.criterion(self.net(ACT(x)), y) + CRITERION(self.net(x), y)

ACT, CRITERION = F.relu, nn.CrossEntropyLoss()
"""


@pytest.fixture
def own(lab):
    def make(body, **axes):
        lab.plugin(MODULE + body, "own.py")
        lab.config["root"]["config"].pop("data_path", None)
        lab.task.pop("datamodule", None)
        lab.task["imodel"] = {"_name": "own.Own"}
        axes = {f"imodel.{key}": values for key, values in axes.items()}
        lab.config["root"]["_search"] = {"seed": [0, 1]} | (axes or {"imodel.lr": [0.01, 0.03]})
        return lab

    return make


def log_of(run):
    return (run.path / "log.txt").read_text()


@pytest.mark.parametrize(
    "body", [LOGS, TEMPLATE, SCHEDULED + SUBSET], ids=["logs", "template", "scheduled"]
)
def test_all_steps_are_shared(own, assert_fuses, body):
    own(body)
    for run in assert_fuses("manager.gradient_clip_val=0.5"):
        assert "in a group of 4" in log_of(run) and "--fuse" not in log_of(run)


def test_the_benchmarks_module(lab, assert_fuses, repository, monkeypatch):
    np.savez("splits", train=np.arange(150), valid=np.arange(150, 200), test=np.arange(200, 250))
    monkeypatch.setenv("SPLITS", "splits.npz")
    lab.config = str(repository / "scripts/peers/dlk_own.hjson")
    search = ["imodel.lr=[0.01,0.03]", "imodel.hidden=[4,8]"]
    for run in assert_fuses("manager.max_epochs=2", search=search):
        assert "in a group of 2" in log_of(run) and "--fuse" not in log_of(run)


def test_a_built_in_imodel_with_a_logger(family, assert_fuses):
    family.task["manager"]["logger"] = {"_name": "pytorch_lightning.loggers.CSVLogger"}
    assert_fuses()


def test_hooks_run_for_each_run_and_may_set_them_apart(own, assert_fuses):
    own(HOOKED)
    for run in assert_fuses():
        assert "--fuse" not in log_of(run)


@pytest.mark.parametrize(
    "body",
    [
        LATE,
        DERIVED,
        LOADER.format("lambda _: alpha * torch.randn(4)"),
        LOADER.format("lambda _: own.random()"),
        LOADER.format("counted") + LATE,
    ],
    ids=["late", "derived", "noise", "generator", "counter"],
)
def test_no_run_gets_the_values_of_another(own, assert_fuses, body):
    own(body, alpha=[1.0, 3.0])
    assert not any("unfused" in log_of(run) for run in assert_fuses())


def test_the_trainers_settings_callbacks_and_loggers_apply(own, assert_fuses):
    lab = own(LOGS)
    lab.config["root"]["_search"] = {"seed": [0, 1], "manager.max_steps": [9, 12]}
    lab.task["manager"]["config"] |= {"val_check_interval": 4, "log_every_n_steps": 5}
    lab.task["manager"]["callback"] = {"_name": "early_stopping"}
    lab.task["manager"]["logger"] = {"_name": "pytorch_lightning.loggers.CSVLogger"}
    for run in assert_fuses():
        (fused,), (solo,) = (Path(d, run.name).rglob("*.csv") for d in ("fused", "solo"))
        ours, theirs = (np.genfromtxt(file, delimiter=",")[1:] for file in (fused, solo))
        np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def test_a_validation_that_reads_its_earlier_outputs_runs_alone(own, assert_fuses):
    own(HOOKED.replace("batch[1]))", "batch[1]) + sum(self.outputs))"))
    for run in assert_fuses():
        assert "validation_step is called for this run alone" in log_of(run)


def test_fusion_leaves_torch_unpatched(own):
    lab = own("""
    def loss(self, x, y):
        assert nn.Module.__getattr__.__module__ == "torch.nn.modules.module"
        return super().loss(x, y) * self.hparams.alpha
""")
    assert all(lab.record(run.path)["fused"] for run in lab.train("manager.max_steps=1", fuse=True))


def test_a_step_that_turns_odd_goes_on_alone_from_there(own, assert_fuses):
    own("""
    def make(self, alpha):
        self.seen = []

    def loss(self, x, y):
        if self.global_step > 7:
            self.seen.append(x.mean())
        return super().loss(x, y) * (1 + len(self.seen))
""")
    for run in assert_fuses():
        assert "unfused, because its training_step keeps state in self.seen" in log_of(run)


@pytest.mark.parametrize(
    ("make", "loss", "words"),
    [
        ("self.n = 0", "self.n += 1", "keeps state in self.n"),
        ("self.n = 0", "self.n = 1", "keeps state in self.n"),
        ("self.some = list(self.parameters())", "self.some", "reaches weights through self.some"),
        ("self.f = lambda x: self.net(x)", "self.f(x)", "reaches weights through self.f"),
        ("self.w = self.net[0].weight.data", "self.w", "reaches weights through self.w"),
        ("self.own = random.Random(0)", "self.own.random()", "holds a random generator"),
        ("pass", "random.random()", "draws random numbers"),
        ("pass", "self.optimizers()", "uses self.trainer"),
        ("pass", "x.sum().item() > 0", "for more than logging"),
        ("pass", "with contextlib.suppress(Exception): self.optimizers()", "uses self.trainer"),
        ("pass", "print(x.sum().item())", "for more than logging"),
        ("pass", "self.net[0].weight.grad", "reads a gradient"),
        ("pass", "self.trainer.should_stop = False", "sets self.trainer.should_stop"),
        ("Own.kept = []", "self.kept.append(1)", "keeps state in self.kept"),
        ("Own.n = 0", "Own.n += 1", "changes the global own.Own.n"),
        ("Own.gain = random.random()", "Own.gain", "changes the global own.Own.gain"),
        ("pass", "isinstance(self.net[0].bias, nn.Parameter) and x.sum()", "went otherwise"),
        ("self.on_after_backward = print", "pass", "has the hook on_after_backward"),
        ("self.net[1] = nn.BatchNorm1d(8)", "pass", "net.0.bias on rounding errors"),
        ("self.gain = torch.rand(())", "self.gain", "no other run is like it"),
    ],
)
def test_what_cannot_be_shared_says_why(own, capsys, make, loss, words):
    lab = own(f"""
    def make(self, alpha):
        {make}

    def loss(self, x, y):
        {loss}
        return super().loss(x, y)
""")
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    runs = lab.train("manager.max_steps=1", fuse=True)
    assert [lab.record(run.path)["fused"] for run in runs] == [False, False]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "unfused" in line]
    assert "2 runs train unfused" in line and words in line


@pytest.mark.parametrize("write", ["with torch.no_grad(): w.mul_(0.5)", "w.detach().mul_(0.5)"])
def test_a_late_write_to_the_weights_is_made_once(own, assert_fuses, write):
    own(f"""
    def loss(self, x, y):
        w = self.net[0].weight
        if self.global_step == 8:
            {write}
        return super().loss(x, y)
""")
    assert all("writes to the weights" in log_of(run) for run in assert_fuses())


def test_a_metrics_name_may_hold_a_slash(own, assert_fuses):
    own("""
    def make(self, alpha):
        self.all = nn.ModuleDict({"val/acc": torchmetrics.Accuracy("multiclass", num_classes=3)})
        self.more = torchmetrics.MetricCollection({"val/mean": torchmetrics.MeanMetric()})

    def validation_step(self, batch):
        super().validation_step(batch)
        self.all["val/acc"](self.net(batch[0]), batch[1])
        self.more["val/mean"](batch[0])
        self.log_dict({"val/acc": self.all["val/acc"], "val/mean": self.more["val/mean"]})
""")
    assert not any("--fuse" in log_of(run) for run in assert_fuses())


@pytest.mark.parametrize("write", ["self.weights.data[0] *= alpha", "self.y[: int(5 * alpha)] = 0"])
def test_a_write_that_torch_does_not_count_sets_runs_apart(own, assert_fuses, write):
    body = f"""
    def make(self, alpha):
        self.weights, self.y = torch.ones(3), rows(44, 0).tensors[1].numpy()

    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            alpha = self.hparams.alpha
            {write}

    def loss(self, x, y):
        return F.cross_entropy(self.net(x), y, self.weights)

    def train_dataloader(self):
        return DataLoader(TensorDataset(rows(44, 0).tensors[0], torch.from_numpy(self.y)), 8)
"""
    own(body, alpha=[1.0, 3.0])
    assert not any("unfused" in log_of(run) for run in assert_fuses("manager.max_epochs=3"))


@pytest.mark.parametrize(
    "body",
    [
        CACHED.format("train"),
        CACHED.format("val"),
        COMMON.format("given.label_smoothing = alpha / 4"),
        COMMON.format("CRITERION.label_smoothing = alpha / 4"),
        COMMON.format("ACT = F.relu if alpha == 1 else torch.tanh"),
    ],
    ids=["training", "validation", "default", "module", "function"],
)
def test_runs_that_set_up_one_object_otherwise_train_apart(own, assert_fuses, body):
    own(body, alpha=[1.0, 3.0])
    assert all("in a group of 2" in log_of(run) for run in assert_fuses())


def test_planning_shows_no_banner_of_lightning(own, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "handlers", [caplog.handler])
    internals.mismatch.cache_clear()
    with caplog.at_level(logging.INFO, "pytorch_lightning"):
        own("    pass").train("manager.max_steps=1", fuse=True)
    assert "GPU available" not in caplog.text


@pytest.mark.parametrize("body", [LOGS, TEMPLATE], ids=["logs", "template"])
@pytest.mark.slow
def test_runs_stopped_at_different_steps_resume_to_the_same_bits(own, interrupt, body):
    lab = own(body)
    unbroken = lab.train("save_dir=unbroken", fuse=True)
    for run, step in zip(unbroken, (2, 9), strict=False):
        interrupt(step, f"save_dir=at{step}")
        assert lab.checkpoint(Path(f"at{step}", run.name))["global_step"] == step
        shutil.copytree(Path(f"at{step}", run.name), Path("runs", run.name))
    for resumed, run in zip(lab.train(fuse=True), unbroken, strict=True):
        lab.assert_same_bits(resumed.path, run.path)


def test_a_group_of_one_is_fused_and_says_so(own):
    lab = own(LOGS)
    together, apart = lab.train("save_dir=together", fuse=True), lab.train(fuse=True, workers=4)
    for one, other in zip(together, apart, strict=True):
        assert lab.record(other.path)["fused"]
        assert "fused, in a group of 1" in log_of(other)
        lab.assert_same_bits(one.path, other.path)


def test_a_run_begun_fused_goes_on_alone_and_predicts(own, interrupt, assert_equal_runs):
    lab = own(LOGS)
    interrupt(8)
    unbroken = lab.train("save_dir=unbroken", fuse=True)
    assert_equal_runs(lab.train(), unbroken)
    assert len(lab.dlk("predict", unbroken[0].path).out.splitlines()) == 18


def test_pruned_and_diverged_runs_leave_the_others(own):
    lab = own("    pass", lr=[1e30, 0.0, 1e-4, 1e-3, 0.003, 0.03, 0.05])
    del lab.config["root"]["_search"]["seed"]
    lab.config["_pruner"] = {"_name": "asha", "config": {"grace": 2}}
    with pytest.raises(SweepFailed) as failure:
        Train(lab.config, overrides=["manager.max_epochs=3"], fuse=True).run()
    runs = failure.value.records
    assert sorted(run.state for run in runs) == ["done"] * 2 + ["failed"] + ["pruned"] * 4
    assert (runs[0].state, runs[-1].state) == ("failed", "done")
    assert all(lab.record(run.path)["fused"] for run in runs)


@pytest.mark.parametrize("body", [LOGS, TEMPLATE], ids=["logs", "template"])
def test_the_unfused_shortcuts_give_lightnings_own_bits(own, monkeypatch, body):
    lab = own(SUBSET + body)
    del lab.config["root"]["_search"]
    (quick,) = lab.train("save_dir=quick")
    assert has_torchs_bits()
    monkeypatch.setattr("dlk.managers.lightning.loader.holds_tensors", lambda loader: False)
    (stock,) = lab.train("save_dir=stock", "manager.profiler=simple")
    lab.assert_same_bits(quick.path, stock.path)
