"""A fused run is its solo run, up to rounding, whoever shares its group."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest

OWN_MODEL = (Path(__file__).parent / "sources/fused_equals_solo_own_model.py").read_text()

HABITS_MODEL = (Path(__file__).parent / "sources/fused_equals_solo_habits_model.py").read_text()

EMBEDDING_MODEL = (
    Path(__file__).parent / "sources/fused_equals_solo_embedding_model.py"
).read_text()


def test_seeds_and_rates_with_dropout(family, assert_fuses):
    fused = assert_fuses()
    assert len({run.metrics["val_loss"] for run in fused}) == 4
    config = json.loads((fused[0].path / "config.json").read_text())
    assert config["root"]["config"]["seed"] == 0


@pytest.mark.parametrize(
    ("name", "axes"),
    [
        ("adamw", {"optimizer.betas, optimizer.eps": [[[0.5, 0.9], 1e-3], [[0.9, 0.99], 1e-8]]}),
        ("adam", {"optimizer.weight_decay": [0.0, 0.1]}),
        ("sgd", {"optimizer.momentum, optimizer.nesterov": [[0.0, False], [0.9, True]]}),
    ],
)
def test_each_optimizer_with_groups_and_frozen_weights(lab, assert_fuses, name, axes):
    groups = [{"match": "model.head.bias", "lr": 0.2, "weight_decay": 0.3}]
    lab.task["imodel"]["optimizer"] = {"_name": name, "config": {"lr": 0.05, "groups": groups}}
    lab.config["root"]["config"]["freeze"] = "model.layers.0.bias"
    lab.config["root"]["_search"] = axes
    assert_fuses()


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("constant", {"warmup": 5}),
        ("linear", {"warmup": 0.2}),
        ("cosine", {}),
        ("warmup_decay", {"decay_type": "linear", "decay": 0.5}),
        ("plateau", {"patience": 0, "monitor": "val_loss", "mode": "max"}),
        ("torch.optim.lr_scheduler.StepLR", {"step_size": 1}),
    ],
)
def test_each_run_has_its_own_schedule(lab, assert_fuses, name, config):
    lab.task["imodel"]["scheduler"] = {"_name": name, "config": config}
    lab.config["root"]["_search"] = {"manager.max_epochs": [3, 4]}
    fused = assert_fuses()
    assert lab.record(fused[0].path)["depends_on_budget"] == (name in ("linear", "cosine"))


def test_each_run_has_its_own_clipping(lab, assert_fuses):
    axis = "manager.gradient_clip_val, manager.gradient_clip_algorithm"
    lab.config["root"]["_search"] = {axis: [[0.05, "norm"], [0.01, "value"], [0, "norm"]]}
    lab.task["imodel"]["optimizer"]["_name"] = "sgd"
    assert len({run.metrics["val_loss"] for run in assert_fuses()}) == 3


def test_each_run_stops_early_by_itself(lab, assert_fuses):
    lab.task["manager"]["callback"] = {"_name": "early_stopping", "config": {"min_delta": 5.0}}
    lab.config["root"]["_search"] = {"callback.patience": [1, 2, 9]}
    fused = assert_fuses("manager.max_epochs=4")
    assert [len(lab.history(run.path)) for run in fused] == [2, 3, 4]


def test_max_steps_ends_with_a_validation(lab, assert_fuses):
    lab.config["root"]["_search"] = {"manager.max_steps": [3, 4, 6]}
    assert [lab.history(run.path)[-1]["step"] for run in assert_fuses()] == [3, 4, 6]


def test_a_regressor_without_validation(lab, assert_fuses):
    x = np.random.default_rng(0).normal(size=(50, 3)).astype("float32")
    Path("d.pkl").write_bytes(pickle.dumps({"data": {"train": {"x": x, "label": x.sum(1)}}}))
    lab.task["imodel"]["_name"] = "regressor"
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    assert_fuses("data_path=d.pkl")


def test_a_model_of_ones_own_with_noise_buffers_and_tied_weights(family, assert_fuses):
    family.plugin(OWN_MODEL)
    family.task["imodel"]["model"] = {"_name": "own"}
    assert_fuses()


@pytest.mark.parametrize("steps", [6, 8])
def test_a_model_with_padding_side_effects_and_noise_in_validation(lab, assert_fuses, steps):
    lab.plugin(HABITS_MODEL)
    lab.task["imodel"]["model"] = {"_name": "habits"}
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    assert_fuses(f"manager.max_steps={steps}")


def test_momentum_from_a_cyclic_schedule_is_saved(lab, assert_fuses):
    config = {"base_lr": 0.01, "max_lr": 0.1, "step_size_up": 3}
    lab.task["imodel"]["scheduler"] = {
        "_name": "torch.optim.lr_scheduler.CyclicLR",
        "config": config,
    }
    lab.task["imodel"]["optimizer"]["_name"] = "sgd"
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    assert lab.checkpoint(assert_fuses()[0].path)["optimizer_states"][0]["state"]


def test_padded_batches_fuse_within_a_seed(family, assert_fuses):
    rows = [{"ids": [1 + i % 7] * (1 + i * i % 11), "label": i % 2} for i in range(20)]
    Path("d.pkl").write_bytes(pickle.dumps({"data": {"train": rows, "valid": rows[:5]}}))
    family.plugin(EMBEDDING_MODEL)
    family.task["imodel"]["model"] = {"_name": "bag"}
    fused = assert_fuses("data_path=d.pkl", "datamodule.train_batch_size=3")
    assert "in a group of 2" in (fused[0].path / "log.txt").read_text()


def test_fused_checkpoints_start_runs_and_predict(family, assert_fuses):
    first = family.train("save_dir=first", fuse=True)[0]
    weights = family.checkpoint(first.path, "best")["state_dict"].values()
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in weights)
    assert_fuses(ckpt=first.path)
    row = dict.fromkeys(family.checkpoint(first.path)["dlk"]["facts"]["inputs"], 1.0)
    Path("rows.jsonl").write_text(json.dumps(row))
    assert json.loads(family.dlk("predict", first.path, "rows.jsonl").out)["prediction"] in (
        0,
        1,
        2,
    )


def test_the_group_has_no_say_in_the_bits(family):
    together = family.train("save_dir=together", fuse=True)
    assert family.dlk("train", family.write(), "--fuse", "--workers", 4).code == 0
    for run in together:
        assert "in a group of 1" in Path("runs", run.name, "log.txt").read_text()
        family.assert_same_bits(run.path, Path("runs", run.name))


@pytest.mark.parametrize("separator", [None, ";"])
def test_weights_several_labels_a_fold_and_a_dropped_batch(family, assert_fuses, separator):
    rows = (f"{x:.3f},{'a;b' if x > 0.5 else 'b'}\n" for x in np.linspace(-1, 1, 70))
    Path("rows.csv").write_text("x,label\n" + "".join(rows))
    family.config["root"]["_search"] = {"seed": [0, 1]}
    family.task["datamodule"]["config"] |= {"folds": 3, "fold": 1, "drop_last": True}
    family.task["datamodule"]["config"] |= {"train_batch_size": 16, "label_separator": separator}
    loss = {"weight": "balanced", "label_smoothing": 0.1}
    family.task["imodel"]["loss"] = {"_name": "cross_entropy", "config": loss}
    fused = assert_fuses("data_path=rows.csv")
    assert family.history(fused[0].path)[-1]["step"] == 4
