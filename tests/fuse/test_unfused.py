"""What cannot fuse trains as it would without --fuse, and one line says why."""

import subprocess
import sys

import pytest

from dlk import Train
from dlk.fuse import plan

MODEL = """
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


@pytest.fixture
def reason(lab, capsys):
    """Train two seeds with --fuse, see that they did not, and return the line that says why."""
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    lab.task["manager"]["config"]["max_epochs"] = 1

    def train(driver=Train):
        runs = driver(lab.config, workers=0, fuse=True).run()
        assert all(run.state == "done" for run in runs)
        assert not any(lab.record(run.path)["fused"] for run in runs)
        (line,) = [line for line in capsys.readouterr().err.splitlines() if "unfused" in line]
        return line

    return train


@pytest.mark.parametrize(
    ("init", "forward", "words"),
    [
        ("self.lstm = nn.LSTM(4, 4)", "x = self.lstm(x)[0]", "LSTM"),
        ("", "x = x * 2 if x.sum() > 0 else x", "data-dependent control flow"),
        ("self.mix = torch.randn(4, 4)", "x = x @ self.mix", "reads self.model.mix"),
        ("self.seen = {'calls': 0}", "self.seen['calls'] += 1", "keeps state in self.model.seen"),
        ("self.register_buffer('m', torch.ones(4))", "self.m = x.mean(0)", "assigns to m"),
        ("self.head.bias.register_hook(lambda g: g.clamp(-9, 9))", "", "hook on its gradient"),
        ("self.head = nn.LazyLinear(3)", "", "lazy layer"),
        ("", "x = nn.functional.dropout(torch.stack([x, x], 1).mT).mean(2)", "went otherwise"),
        ("", "x = x * torch.empty(4).uniform_(1, 1)", "draws random numbers"),
    ],
)
def test_a_model_that_vmap_cannot_copy(lab, reason, init, forward, words):
    lab.plugin(MODEL.format(init=init, forward=forward))
    lab.task["imodel"]["model"] = {"_name": "odd"}
    assert words in reason()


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


def test_runs_that_are_like_no_other(lab, reason):
    lab.config["root"]["_search"] = {"model.hidden": [[4], [8]]}
    assert "no other run" in reason()


def test_runs_too_large_for_a_group(reason, monkeypatch):
    monkeypatch.setattr(plan, "MOST_BYTES", 1000)
    assert "would take more than" in reason()


def test_the_plain_path_imports_nothing_of_it():
    code = "import sys, dlk.train; assert not {'dlk.fuse', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
