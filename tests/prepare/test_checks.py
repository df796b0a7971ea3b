"""Mistakes are reported together, each once and with its line, and nothing is written."""

import sys
from pathlib import Path

import pytest

import dlk

MISTAKES = """{
  root: {
    _search: {seed: [0, 1, 2], optimizer.lr: [0.1, -1]}
    config: {
      save_dir: "runs"
      data_path: "sklearn:irs"
      monitor: "val_acc"
      sede: 1
    }
    task: {
      manager: {_name: "lightning", config: {max_epoch: 3}}
      imodel: {
        _name: "classifier"
        model: {_name: "mlp", config: {hiden: [32]}}
        optimizer: {_name: "adamw"}
        scheduler: {_name: "cosin"}
      }
    }
  }
}
"""


def test_every_fault_comes_once_with_its_line_and_the_nearest_name(lab):
    Path("study.hjson").write_text(MISTAKES)
    result = lab.dlk("train", "study.hjson")
    assert (result.code, result.out) == (2, "")
    lines = [line.split(":")[1] for line in result.err.splitlines() if line.startswith("study")]
    assert lines == ["3", "6", "7", "8", "11", "14", "16"]
    for name in ("iris", "val_accuracy", "seed", "max_epochs", "hidden", "cosine"):
        assert f'Did you mean "{name}"?' in result.err
    assert [path.name for path in lab.path.iterdir()] == ["study.hjson"]


def test_a_typo_in_a_preset_is_placed_in_the_preset(lab):
    Path("presets/model").mkdir(parents=True)
    Path("presets/model/wide.hjson").write_text('{\n_name: "mlp"\nconfig: {hiden: [9]}\n}')
    lab.task["imodel"]["model"] = "wide"
    assert "wide.hjson:3:" in lab.dlk("train", lab.write()).err


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("manager.precision=17", "precision"),
        ("manager.max_epochs=true", "max_epochs"),
        ("manager.max_epochs=2.5", "max_epochs"),
        ("manager.limit_train_batches=1.5", "limit_train_batches"),
        ("manager.devices=0", "devices"),
        ("manager.devices=foo", "devices"),
        ("manager.accumulate_grad_batches=0", "accumulate_grad_batches"),
        ("manager.strategy=fsdp", "strategy"),
        ("datamodule.shuffle=maybe", "shuffle"),
        ("datamodule.label=species", "species"),
        ("monitor=test_accuracy", "cannot choose by"),
        ("mode=best", "'min' or 'max'"),
        ('optimizer={"_name": "sgd", "config": {"nesterov": true}}', "momentum"),
        ('optimizer.groups=[{"match": "encoder", "lr": 1}]', "no parameter matches 'encoder'"),
        ('optimizer.groups=[{"match": "bias", "rate": 1}]', "rate"),
        ("optimizer=torch.optim.RMSProp", 'Did you mean "RMSprop"'),
        ("task.imodel=torch.nn.Identity", "no pytorch_lightning.LightningModule"),
        ('task.imodel.encoder={"_name": "torch.nn.ReLU"}', "no place for the block"),
        ('task.model={"_name": "mlp"}', 'nothing uses a "model" block'),
        ("save_dir=study.hjson/runs", "is a file"),
    ],
)
def test_a_bad_value_is_refused_up_front(lab, override, message):
    result = lab.dlk("train", lab.write(), override)
    assert result.code == 2 and message in result.err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("part", "message"),
    [("imodel", "no imodel"), ("model", 'needs the block "model"'), ("data_path", "data_path")],
)
def test_a_missing_part_is_named(lab, part, message):
    for block in (lab.task["imodel"], lab.task, lab.config["root"]["config"]):
        block.pop(part, None)
    with pytest.raises(dlk.ConfigError, match=message):
        lab.train()


def test_a_plugin_that_raises_is_reported_at_its_own_line(lab):
    lab.plugin("x = 1\nimport not_installed\n")
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and "plugin.py:2:" in result.err and "Traceback" not in result.err


def test_a_backwards_mode_warns(lab):
    result = lab.dlk("train", lab.write(), "monitor=val_accuracy", "mode=min", "--dry-run")
    assert result.code == 0 and "the lowest val_accuracy wins" in result.err


def test_a_monitor_that_is_no_loss_needs_a_mode(lab):
    result = lab.dlk("train", lab.write(), "monitor=val_accuracy", "--dry-run")
    assert result.code == 2 and 'mode: "max"' in result.err
    stopper = {"_name": "early_stopping", "config": {"monitor": "val_accuracy"}}
    lab.task["manager"]["callback"] = stopper
    result = lab.dlk("train", lab.write(), "--dry-run")
    assert result.code == 2 and 'mode: "max"' in result.err


def test_runs_that_have_trained_keep_the_mode_that_they_stored(lab):
    lab.plugin("def score():\n    return {'score': 1}\n", "scoring.py")
    manager = {"_name": "function", "config": {"function": "scoring.score"}}
    lab.config["root"] = {
        "config": {"save_dir": "runs", "monitor": "score"},
        "task": {"manager": manager},
    }
    assert lab.dlk("train", lab.write()).code == 2
    assert lab.dlk("train", lab.write(), "mode=min").code == 0
    assert lab.dlk("train", lab.write()).code == 0


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *[(name, "min") for name in ("val/recon_loss_epoch", "reward_model_loss", "loss_val")],
        *[(name, "max") for name in ("val_f1_macro", "val_acc_top5", "val_recall@10")],
        *[(name, None) for name in ("neg_log_loss", "loss_reduction", "survival_time", "val")],
    ],
)
def test_only_a_plain_name_tells_which_way_is_better(name, mode):
    from dlk.runs.record import usual_mode

    assert usual_mode(name) == mode


def test_a_logger_whose_package_is_missing_is_refused_up_front(lab, monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    lab.task["manager"]["logger"] = {"_name": "mlflow"}
    with pytest.raises(dlk.ConfigError, match="pip install mlflow"):
        lab.train()
