"""A family of four tiny runs, and a way to hold fused runs against solo ones."""

import json
import signal
from pathlib import Path

import pytest
import torch

from dlk.fuse.stack import Stack
from dlk.process import signals


@pytest.fixture
def family(lab):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.01, 0.03], "seed": [0, 1]}
    del lab.task["imodel"]["optimizer"]["config"]["lr"]
    return lab


@pytest.fixture
def interrupt(lab, monkeypatch):
    """Train the study fused, with a SIGTERM during this step."""
    real = Stack.descend

    def train(step, *overrides):
        def signalling(stack, gradients):
            real(stack, gradients)
            if stack._count == step:
                signals.request(signal.SIGTERM)

        with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
            patch.setattr(Stack, "descend", signalling)
            lab.train(*overrides, fuse=True)

    return train


@pytest.fixture
def assert_equal_runs(lab):
    """The same files with the same numbers, up to rounding."""

    def check(ours, theirs):
        for first, second in zip(ours, theirs, strict=True):
            assert (first.name, first.state) == (second.name, second.state)
            assert files(first.path) == files(second.path)
            assert first.metrics == pytest.approx(second.metrics, rel=1e-4)
            assert lab.history(first.path) == [
                pytest.approx(row, rel=1e-4) for row in lab.history(second.path)
            ]
            for name in ("best", "last"):
                one, other = (lab.checkpoint(each.path, name) for each in (first, second))
                assert (one.keys(), one["dlk"].keys()) == (other.keys(), other["dlk"].keys())
                assert (one["epoch"], one["global_step"]) == (other["epoch"], other["global_step"])
                close(one["state_dict"], other["state_dict"])
            close(one["optimizer_states"][0]["state"], other["optimizer_states"][0]["state"])
            assert rates(one) == rates(other)

    def close(one, other):
        torch.testing.assert_close(one, other, rtol=1e-3, atol=2e-5)

    def rates(checkpoint):
        return json.dumps(checkpoint["optimizer_states"][0]["param_groups"], sort_keys=True)

    def files(path):
        return sorted(str(file.relative_to(path)) for file in Path(path).rglob("[!.]*"))

    return check


@pytest.fixture
def assert_fuses(lab, assert_equal_runs):
    """Train the study both ways. Returns the fused runs."""

    def check(*overrides, **options):
        fused = lab.train("save_dir=fused", *overrides, fuse=True, **options)
        assert [lab.record(run.path)["fused"] for run in fused] == [True] * len(fused)
        assert [lab.record(run.path)["attempts"] for run in fused] == [1] * len(fused)
        assert_equal_runs(fused, lab.train("save_dir=solo", *overrides, share=False, **options))
        return fused

    return check
