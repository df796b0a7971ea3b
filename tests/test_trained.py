"""`dlk.load`, `dlk eval` and `dlk predict` use a trained run as its own Trainer did."""

import csv
import json
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import dlk
from dlk.report.predictions import write_predictions

MINE = (Path(__file__).parent / "sources/trained_mine.py").read_text()


@pytest.fixture
def train(lab, monkeypatch):
    monkeypatch.delitem(sys.modules, "lines", raising=False)
    Path("lines.py").write_text(MINE)
    Path("slope.txt").write_text("0.5")
    lab.config["root"]["config"] |= {"data_path": "slope.txt", "seed": 3}
    lab.config["root"]["_link"] = {"data_path": "datamodule.file"}
    lab.task["datamodule"] = {"_name": "lines.Points"}
    lab.task["manager"]["config"]["max_epochs"] = 5

    def train(**config):
        lab.task["imodel"] = {"_name": "lines.Line", "config": config}
        return lab.train()[0]

    return train


def expected(lab, run, rows=10):
    weight, bias = lab.checkpoint(run.path, "best")["state_dict"].values()
    x = 2 * torch.randn(rows, 2, generator=torch.Generator().manual_seed(rows))
    return pytest.approx((x @ weight[0] + bias).tolist(), abs=1e-6)


def content(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("made_in", ["init", "configure_model", "setup", "fit", "compiled"])
def test_the_best_weights_are_used_wherever_the_layers_are_made(lab, train, made_in):
    run = train(made_in=made_in)
    best, last = (lab.checkpoint(run.path, name) for name in ("best", "last"))
    assert best["global_step"] < last["global_step"]
    before, chance = content(run.path), torch.get_rng_state()

    module = dlk.load(run.path)
    assert torch.equal(torch.get_rng_state(), chance)
    assert not any(part.training for part in module.modules())
    torch.testing.assert_close([*module.parameters()], [*best["state_dict"].values()])
    evaluated = lab.dlk("eval", run.path, "--json")
    assert json.loads(evaluated.out) == {"test_loss": run.metrics["test_loss"]}
    assert [row["prediction"] for row in dlk.Predict(run.path).run()] == expected(lab, run)
    assert content(run.path) == before


def test_other_data_reaches_the_users_datamodule(lab, train):
    run = train()
    Path("steep.txt").write_text("9")
    linked = lab.dlk("eval", run.path, "steep.txt", "--json")
    assert json.loads(linked.out)["test_loss"] > 10 * run.metrics["test_loss"]
    assert lab.dlk("eval", run.path, "--set", "data_path=steep.txt", "--json").out == linked.out
    printed = lab.dlk("predict", run.path, "--set", "datamodule.rows=3").out
    assert [json.loads(row)["prediction"] for row in printed.splitlines()] == expected(lab, run, 3)
    refused = lab.dlk("predict", run.path, "steep.txt")
    assert refused.code == 2 and "Leave INPUT out" in refused.err

    Path("slope.txt").write_text("9")
    changed = lab.dlk("eval", run.path)
    assert "is not the data that the run was trained on" in changed.err
    assert f"the run stored {run.metrics['test_loss']:.6g}" in changed.err


def test_data_that_would_not_reach_the_datamodule_is_refused(lab, train):
    del lab.config["root"]["_link"]
    result = lab.dlk("eval", train().path, "slope.txt")
    assert result.code == 2 and "--set datamodule." in result.err


def test_each_form_of_output_gives_a_row_for_each_row_or_is_refused(lab, train):
    run = train()

    def predictions(gives):
        rows = dlk.Predict(run.path, overrides=[f"imodel.gives={gives}"]).run()
        return [row["prediction"] for row in rows]

    plain = predictions("y")
    assert predictions("pair") == [[y, -y] for y in plain]
    assert predictions("dict") == [{"y": y} for y in plain]
    for gives in ("mean", "list"):
        with pytest.raises(dlk.ConfigError, match="a result for each row"):
            predictions(gives)


def test_a_checkpoint_on_its_own_imports_nothing(lab, train):
    checkpoint = lab.checkpoint(train().path, "best")
    inner = {"_name": "mlp", "parts": [{"_name": "lines.Line"}], "task": {"_name": "lines.Points"}}
    checkpoint["dlk"]["root"]["task"] = {"imodel": {"_name": "classifier", "model": inner}}
    torch.save(checkpoint, "alone.ckpt")
    with pytest.raises(dlk.ConfigError, match=r"not loaded: .*lines\.Line.*lines\.Points"):
        dlk.load("alone.ckpt")


def test_eval_says_that_it_cannot_repeat_a_subclasss_steps(lab):
    class Half(dlk.Train):
        def get_datamodule(self, config, data):
            return super().get_datamodule(config, data | {"test": data["test"][::2]})

    assert "overrode get_datamodule" in lab.dlk("eval", Half(lab.config).run()[0].path).err


def test_a_table_is_tested_on_its_split_or_on_a_whole_file(lab, repository):
    shutil.copy(repository / "configs" / "samples" / "customers.csv", "all.csv")
    lab.config["root"]["config"]["data_path"] = "all.csv"
    lab.task["datamodule"]["config"]["label"] = "outcome"
    lab.task["datamodule"]["config"]["predict_batch_size"] = 8
    (run,) = lab.train("manager.limit_test_batches=2")
    stored = {name: value for name, value in run.metrics.items() if name.startswith("test_")}
    assert json.loads(lab.dlk("eval", "runs", "--json").out) == stored

    frame = pd.read_csv("all.csv").query("outcome == 'left'").head(30)
    frame.to_csv("new.csv", index=False)
    Path("all.csv").unlink()
    assert "--set data_path" in lab.dlk("eval", "runs").err
    for name, read in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
        assert lab.dlk("predict", "runs", "new.csv", "-o", name).code == 0
        assert list(read(name)) == ["prediction", "scores.left", "scores.stayed"]
    accuracy = json.loads(lab.dlk("eval", "runs", "new.csv", "--json").out)["test_accuracy"]
    assert accuracy == pytest.approx((pd.read_csv("out.csv").prediction == "left").mean())

    frame.assign(outcome="paused").to_csv("new.csv", index=False)
    assert "new.csv:2" in lab.dlk("eval", "runs", "new.csv").err
    assert "Name a file as INPUT" in lab.dlk("predict", "runs").err


def test_a_csv_keeps_labels_as_they_are_and_formulas_as_text(tmp_path):
    rows = [{"prediction": text} for text in ("-1", "+", "=A1", "a\rb,é")]
    with open(tmp_path / "out.csv", "wb") as file:
        write_predictions([*rows, {"prediction": [1, 2], "extra": {"a": True}}], file, ".CSV")
    with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
        assert list(zip(*csv.reader(file), strict=True)) == [
            ("prediction", "-1", "+", "'=A1", "a\rb,é", "[1, 2]"),
            ("extra.a", "", "", "", "", "true"),
        ]
