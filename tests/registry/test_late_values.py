"""Values that only a run can tell: a datamodule's attributes, placeholders, a function's result."""

import json
import subprocess
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest
import torch

import dlk

MODULES = str(Path(__file__).with_name("linked_modules.py"))


@pytest.fixture
def project(lab):
    lab.config["_plugins"] = [MODULES]
    lab.config["root"]["config"] = {"save_dir": "runs", "threads": 1}
    lab.config["root"]["_link"] = {"datamodule.vocab_size": "imodel.size"}
    lab.task["datamodule"] = {"_name": "linked_modules.Words", "config": {}}
    lab.task["imodel"] = {"_name": "linked_modules.Bag"}
    return lab


def test_an_attribute_sizes_the_module_also_once_it_is_trained(project, monkeypatch):
    project.config["root"]["config"]["more"] = 2
    project.config["root"]["_link"]["len(datamodule.words) + more"] = "imodel.width"
    [run] = project.train()
    evaluated = project.dlk("eval", run.path, "--json")
    assert json.loads(evaluated.out)["test_loss"] == pytest.approx(run.metrics["test_loss"])
    assert len(dlk.Predict(run.path).run()) == 5
    [wider] = dlk.Train(run.path / "config.json", overrides=["more=3"]).run()
    assert dlk.load(wider.path).table.weight.shape == (5, 8)

    monkeypatch.setattr("dlk.trained.read_attributes", None)  # loading needs no data
    assert dlk.load(run.path).table.weight.shape == (5, 7)


def test_linked_runs_fuse_and_go_on_in_a_stage(project):
    project.config["root"]["_search"] = {"imodel.lr": [0.1, 0.2]}
    project.config["_stages"] = {"tune": {}, "more": {"imodel.lr": 0.01}}
    project.task["datamodule"]["config"]["folder"] = "{output}"
    runs = project.train(fuse=True)
    assert [project.record(run.path)["fused"] for run in runs] == [True, True, False]
    assert [(run.path / "output/index.txt").read_text() for run in runs] == ["5 0"] * 3
    assert runs[2].metrics["val_loss"] < runs[1].metrics["val_loss"]


def test_a_misspelt_attribute_is_refused_at_its_link(project):
    project.config["root"]["_link"] = {"datamodule.vocab_sise": "imodel.size"}
    done = project.dlk("train", project.write())
    line = Path("study.hjson").read_text().split("vocab_sise")[0].count("\n") + 1
    assert done.code == 2 and f"study.hjson:{line}:" in done.err and '"vocab_size"?' in done.err
    assert not Path("runs").exists()


def test_only_the_imodel_can_wait_for_an_attribute(project):
    project.config["root"]["_link"]["datamodule.words"] = "manager.max_steps"
    with pytest.raises(dlk.ConfigError, match="only the imodel can"):
        project.train()


def test_runs_that_pass_their_seed_on_are_replicates_with_their_own_folders(project):
    project.config["root"]["_search"] = {"seed": [3, 4]}
    project.task["datamodule"]["config"] = {"folder": "{output}", "shift": "{seed}"}
    runs = project.train()
    assert [(run.path / "output/index.txt").read_text() for run in runs] == ["5 3", "5 4"]
    assert len(dlk.results("runs")) == 1


def test_a_function_gives_a_number_and_the_class_loads_its_checkpoint(project):
    del project.config["root"]["_link"]
    project.task["imodel"]["size"] = {
        "_name": "linked_modules.count_words",
        "config": {"text": "a b c d e f"},
    }
    [run] = project.train()
    ours = dlk.load(run.path)
    theirs = type(ours).load_from_checkpoint(run.path / "checkpoints/best.ckpt")
    assert theirs.table.num_embeddings == 6 and torch.equal(theirs.table.weight, ours.table.weight)


def test_hyperparameters_that_are_objects_come_with_an_export(project):
    project.task["imodel"]["act"] = {"_name": "torch.nn.GELU", "_partial": True}
    [run] = project.train()
    assert "dlk.export" in project.record(run.path)["notices"][0]
    dlk.export(run.path, "model.ckpt")
    ours = dlk.load(run.path)
    theirs = type(ours).load_from_checkpoint("model.ckpt", weights_only=False)
    assert isinstance(theirs.hparams.act(), torch.nn.GELU)
    assert torch.equal(theirs.table.weight, ours.table.weight)


def test_a_script_gets_quoted_text_as_it_is(lab):
    script = json.dumps("import sys; print(sys.argv[1:]); print('{\"val_loss\": 1}')")
    command = f'[{json.dumps(sys.executable)}, "-c", {script}]'
    args = 'a: "64_32", b: "None", c: 10_000\nd: 64_32\ne: .5\n'
    manager = f'{{_name: "command", config: {{command: {command}, args: {{{args}}}}}}}'
    Path("study.hjson").write_text(f"root: {{task: {{manager: {manager}}}}}")
    [run] = dlk.Train("study.hjson").run()
    given = ["--a", "64_32", "--b", "None", "--c", "10000", "--d", "64_32", "--e", "0.5"]
    assert str(given) in (run.path / "log.txt").read_text()


@pytest.mark.slow
def test_a_notebook_that_imports_lightning_first_trains_its_module(tmp_path):
    if not PathFinder.find_spec("lightning"):
        pytest.skip("the package lightning is not installed")
    command = [sys.executable, Path(__file__).with_name("notebook_with_lightning.py")]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["done", "lightning.pytorch.core.module"]
