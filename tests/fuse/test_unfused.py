"""What cannot fuse trains as it would without --fuse, and one line says why."""

import subprocess
import sys

import pytest

from dlk import Train
from dlk.fuse import plan

MODEL = """
import random
import dlk, torch
from torch import nn

@dlk.register("model", "odd")
class Odd(nn.Module):
    def __init__(self, facts: dlk.Facts):
        super().__init__()
        self.head = nn.Linear(4, 3)
        {init}

    def forward(self, batch):
        x = batch.matrix
        {forward}
        return self.head(x)
"""

IMODEL = """
import dlk
from dlk.imodels.classifier import Classifier

@dlk.register("imodel", "odd")
class Odd(Classifier):
    def batch_loss(self, batch):
        self.log("seen", 1.0, batch_size=1)
        return super().batch_loss(batch)
"""


@pytest.fixture
def reason(lab, capsys):
    """Train two seeds with --fuse, see that they did not, and return the line that says why."""
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    lab.task["manager"]["config"]["max_epochs"] = 1

    def train(driver=Train, was_fused=False):
        runs = driver(lab.config, fuse=True).run()
        assert all(run.state == "done" for run in runs)
        assert all(lab.record(run.path)["fused"] == was_fused for run in runs)
        (line,) = [line for line in capsys.readouterr().err.splitlines() if "unfused" in line]
        return line

    return train


@pytest.mark.parametrize(
    ("init", "forward", "words"),
    [
        ("self.lstm = nn.LSTM(4, 4)", "x = self.lstm(x)[0]", "LSTM"),
        ("", "x = x * 2 if x.sum() > 0 else x", "data-dependent control flow"),
        ("self.mix = torch.randn(4, 4)", "x = x @ self.mix", "models differ"),
        ("self.gain = 1 + random.random() / 1e6", "x = x * self.gain", "models differ"),
        ("self.seen = {'calls': 0}", "self.seen['calls'] += 1", "neither a parameter"),
        ("self.own = random.Random(0)", "x = x * (self.own.random() < 1)", "neither a parameter"),
        ("self.register_buffer('m', torch.ones(4))", "self.m = x.mean(0)", "assigns to model.m"),
        ("self.head.bias.register_hook(lambda g: g.clamp(-9, 9))", "", "hook on its gradient"),
        (
            "self.block = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))",
            "x = self.block(x)",
            "model.block.0.bias on rounding errors",
        ),
        ("self.head = nn.LazyLinear(3)", "", "lazy layer"),
        ("", "x = nn.functional.dropout(torch.stack([x, x], 1).mT).mean(2)", "other numbers"),
        ("self.calls = 0", "self.calls += 1", "neither a parameter nor a buffer"),
        ("", "x = x * (random.random() if self.training else 1)", "draws random numbers"),
        ("", "x = x * torch.empty(4).uniform_(1, 1)", "draws random numbers"),
    ],
)
def test_a_model_that_vmap_cannot_copy(lab, reason, init, forward, words):
    lab.plugin(MODEL.format(init=init, forward=forward))
    lab.task["imodel"]["model"] = {"_name": "odd"}
    assert words in reason()


def test_a_step_that_fails_later_goes_on_alone_from_the_last_checkpoint(lab, reason):
    lab.plugin(MODEL.format(init="", forward="len(x) == 32 or x.sum().item()"))
    lab.task["imodel"]["model"] = {"_name": "odd"}
    lab.task["manager"]["config"]["checkpoint_steps"] = 2
    assert "their group raised RuntimeError" in reason(was_fused=True)
    assert "resuming from step 2" in (lab.path / "runs/seed=1/log.txt").read_text()


def test_an_imodel_that_logs_where_no_trainer_is(lab, reason):
    lab.plugin(IMODEL)
    lab.task["imodel"]["_name"] = "odd"
    assert "logs" in reason()


def test_an_overridden_driver_step(reason):
    class Driver(Train):
        def dump_config(self, config, name):
            super().dump_config(config, name)

    assert "2 runs train unfused, because the driver overrides dump_config" in reason(Driver)


def test_another_trainer_argument(lab, reason):
    lab.task["manager"]["config"]["accumulate_grad_batches"] = 2
    assert "accumulate_grad_batches" in reason()


def test_another_callback(lab, reason):
    lab.task["manager"]["callback"] = {"_name": "weight_averaging"}
    assert "WeightAveraging has the hook on_train_batch_end" in reason()


def test_another_optimizer(lab, reason):
    lab.task["imodel"]["optimizer"]["_name"] = "torch.optim.RMSprop"
    assert "RMSprop" in reason()


def test_runs_without_kin(lab, reason):
    lab.config["root"]["_search"] = {"model.hidden": [[4], [8]]}
    assert "no other run" in reason()


def test_runs_too_large_for_a_group(reason, monkeypatch):
    monkeypatch.setattr(plan, "MOST_BYTES", 1000)
    assert "would take more than" in reason()


def test_the_plain_path_imports_nothing_of_it():
    code = "import sys, dlk.train; assert not {'dlk.fuse', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
