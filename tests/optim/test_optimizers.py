import math

import pytest
import torch

from dlk.optim import optimizers, schedulers


def network():
    torch.manual_seed(0)
    return torch.nn.ModuleDict({"encoder": torch.nn.Linear(3, 3), "head": torch.nn.Linear(3, 1)})


@pytest.mark.parametrize("name", ["Adam", "AdamW", "SGD"])
def test_optimizers_step_as_torchs_do(name):
    ours, theirs = network(), network()
    for net, home in ((ours, optimizers), (theirs, torch.optim)):
        optimizer = getattr(home, name)(net.parameters(), lr=0.1, weight_decay=0.1)
        for _ in range(4):
            optimizer.zero_grad()
            net.head(net.encoder(torch.eye(3))).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_overlapping_groups_each_set_their_own_values():
    net = network()
    groups = [{"match": "bias", "weight_decay": 0}, {"match": "encoder", "lr": 0.5}]
    optimizer = optimizers.AdamW(net.named_parameters(), lr=0.1, weight_decay=0.2, groups=groups)
    values = {p: (g["lr"], g["weight_decay"]) for g in optimizer.param_groups for p in g["params"]}
    assert {name: values[p] for name, p in net.named_parameters()} == {
        "encoder.weight": (0.5, 0.2),
        "encoder.bias": (0.5, 0),
        "head.weight": (0.1, 0.2),
        "head.bias": (0.1, 0),
    }


@pytest.mark.parametrize(
    ("name", "settings", "factors"),
    [
        ("Constant", {"warmup": 2}, [0.5, 1, 1, 1]),
        ("Linear", {"total_steps": 6, "warmup": 2}, [0.5, 1, 1, 0.75, 0.5, 0.25, 0, 0]),
        ("Linear", {"total_steps": 4, "warmup": 0.5, "final": 0.2}, [0.5, 1, 1, 0.6, 0.2]),
        ("Cosine", {"total_steps": 3}, [1, 0.75, 0.25, 0]),
        ("Cooldown", {"total_steps": 8, "warmup": 2, "share": 0.5}, [0.5, 1, 1, 1, 1, 0.75, 0.5]),
        ("Cooldown", {"total_steps": 4, "share": 0.75, "shape": "cosine"}, [1, 1, 0.75, 0.25, 0]),
        ("Cooldown", {"total_steps": 5, "share": 0.8, "shape": "sqrt"}, [1, 1, 0.5]),
        ("Cooldown", {"total_steps": 4, "warmup": 0.5, "share": 1}, [0.5, 1, 1, 0.5, 0, 0]),
        ("Milestones", {"at": [4, 3], "factor": 0.5, "warmup": 2}, [0.5, 1, 1, 0.5, 0.25, 0.25]),
        (
            "WarmupDecay",
            {"steps_per_iteration": 9, "warmup": 2, "decay": 0.5, "decay_steps": 2},
            [0.5, 1, 1, math.sqrt(0.5), 0.5],
        ),
        (
            "WarmupDecay",
            {"steps_per_iteration": 2, "warmup": 1, "decay": 1.0, "decay_type": "linear"},
            [1, 1, 1 / 1.5, 1 / 2],
        ),
    ],
)
def test_schedules(name, settings, factors):
    optimizer = optimizers.SGD(network().parameters(), lr=1.0)
    scheduler = getattr(schedulers, name)(optimizer, **settings)
    for factor in factors:
        assert optimizer.param_groups[0]["lr"] == pytest.approx(factor)
        optimizer.step()
        scheduler.step()


def test_plateau_and_early_stopping_follow_the_studys_monitor(lab):
    lab.config["root"]["config"] |= {"monitor": "val_accuracy", "mode": "max"}
    lab.task["imodel"]["scheduler"] = {"_name": "plateau", "config": {"patience": 0}}
    lab.task["manager"]["callback"] = {"_name": "early_stopping", "config": {"patience": 2}}
    [run] = lab.train("optimizer.lr=1e-6", "manager.max_epochs=9")
    assert len(lab.history(run.path)) == 3
    last = lab.checkpoint(run.path)
    assert last["lr_schedulers"][0]["mode"] == "max"
    assert last["optimizer_states"][0]["param_groups"][0]["lr"] == pytest.approx(1e-6 / 4)


def test_itersize_validates_by_samples_whatever_the_epoch(lab):
    [run] = lab.train("manager.itersize=96", "manager.max_epochs=3")
    assert [row["step"] for row in lab.history(run.path) if "val_loss" in row] == [3, 6, 9, 12]


def test_weight_averaging_saves_the_average_and_resumes_from_the_raw_weights(lab):
    [plain] = lab.train("save_dir=plain")
    lab.task["manager"]["callback"] = {"_name": "weight_averaging", "config": {"decay": None}}
    last = lab.checkpoint(lab.train()[0].path)
    raw = lab.checkpoint(plain.path)["state_dict"]
    torch.testing.assert_close(last["current_model_state"], raw, rtol=0, atol=0)
    assert not torch.equal(last["state_dict"]["model.head.bias"], raw["model.head.bias"])
