import argparse
import copy
import os
import shutil
from pathlib import Path

import pytest
import torch
from torch import nn

import dlk
from dlk.weights.start import freeze


@pytest.fixture
def source(lab):
    return lab.train("save_dir=source", search=["optimizer.lr=[0.1, 0.001]"])[0].path


def weights(lab, folder, name="last"):
    return lab.checkpoint(folder, name)["state_dict"]


@pytest.mark.parametrize("form", ["file", "run", "sweep", "lightning", "bare", "inner"])
def test_with_no_learning_a_run_ends_with_its_starting_weights(lab, source, form):
    best = weights(lab, source, "best")
    saved = {
        "lightning": {"state_dict": best, "hyper_parameters": argparse.Namespace(at=Path("x"))},
        "bare": best,
        "inner": {name.removeprefix("model."): value for name, value in best.items()},
    }
    ckpt = {"file": source / "checkpoints/best.ckpt", "run": source, "sweep": "source"}.get(form)
    if ckpt is None:
        torch.save(saved[form], ckpt := "weights.pt")
    [run] = lab.train("optimizer.lr=0", "seed=5", ckpt=ckpt)
    torch.testing.assert_close(weights(lab, run.path), best, rtol=0, atol=0)


def test_a_fine_tune_starts_a_new_optimizer_at_step_zero_and_says_where_from(lab, source):
    [run] = lab.train("optimizer.lr=0.002", "manager.max_epochs=1", ckpt=source)
    last = lab.checkpoint(run.path)
    assert last["global_step"] == last["optimizer_states"][0]["state"][0]["step"] == 4
    assert last["optimizer_states"][0]["param_groups"][0]["lr"] == 0.002
    assert lab.record(run.path)["started_from"] == str(source / "checkpoints/best.ckpt")
    [again] = dlk.Train(run.path, overrides=["save_dir=again"]).run()
    lab.assert_same_bits(run.path, again.path)


def test_the_winner_is_fine_tuned_beside_itself_and_only_once(lab, source):
    command = ("train", "source", "--ckpt", "source", "--search", "optimizer.lr=[0.1, 0.01]")
    assert lab.dlk(*command).code == 0
    names = sorted(os.listdir("source"))
    assert len(names) == 4 and any(name.startswith("lr=0.1_ft-") for name in names)
    assert "0 runs to train" in lab.dlk(*command).err
    assert sorted(os.listdir("source")) == names


def test_misfitting_tensors_are_listed_before_anything_trains(lab, source):
    with pytest.raises(dlk.ConfigError, match=r"head.weight is \[3, 8\] .* and \[3, 9\]"):
        lab.train("model.hidden=[9]", ckpt=source)
    assert not Path("runs").exists()


def test_a_new_head_trains_on_a_frozen_body(lab, source):
    lab.config["root"]["config"] |= {"reinit": ["head"], "freeze": "layers"}
    [run] = lab.train(ckpt=source)
    before, after = weights(lab, source, "best"), weights(lab, run.path)
    assert {name for name in before if not torch.equal(before[name], after[name])} == {
        "model.head.weight",
        "model.head.bias",
    }


@pytest.mark.parametrize("key", ["freeze", "reinit"])
def test_a_pattern_that_matches_nothing_is_refused(lab, source, key):
    with pytest.raises(dlk.ConfigError, match=f"{key}: no parameter matches 'hed'"):
        lab.train(f"{key}=hed", ckpt=source)


def test_scaling_travels_with_the_weights(lab):
    for name, shift in (("a.csv", 0), ("b.csv", 500)):
        Path(name).write_text("x,label\n" + "".join(f"{i + shift},{i % 2}\n" for i in range(40)))
    [first] = lab.train("data_path=a.csv")
    [second] = lab.train("data_path=b.csv", ckpt=first.path)
    assert lab.checkpoint(second.path)["dlk"]["facts"] == lab.checkpoint(first.path)["dlk"]["facts"]


def test_loading_a_checkpoint_runs_no_code(lab, source):
    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch.save({"state_dict": weights(lab, source), "extra": Trap()}, "trap.ckpt")
    with pytest.raises(dlk.ConfigError, match=r"trap\.ckpt"):
        lab.train(ckpt="trap.ckpt")

    named = lab.checkpoint(source, "best")
    named["dlk"]["root"]["task"]["imodel"] = {"_name": "os.mkdir", "config": {"path": "ran"}}
    torch.save(named, "named.ckpt")
    with pytest.raises(dlk.ConfigError, match="needs code that is not loaded"):
        dlk.Predict("named.ckpt").run([{}])
    assert not Path("ran").exists()


def test_a_moved_run_predicts_with_its_own_copy_of_the_plugin(lab, monkeypatch):
    assert lab.dlk("init", "project").code == 0
    monkeypatch.chdir("project")
    [run] = dlk.Train("study.hjson", only="lr=0.01_hidden=32_seed=0").run()
    monkeypatch.chdir(lab.path)
    shutil.move(run.path, "moved")
    shutil.rmtree("project")
    from sklearn.datasets import load_digits

    digits = load_digits(as_frame=True)
    predicted = [row["prediction"] for row in dlk.Predict("moved").run(digits.data[:5])]
    assert predicted == list(range(5))


def test_a_fine_tune_grows_in_its_folder_and_a_shorter_one_gets_another(lab):
    [source] = lab.train()
    names = [lab.train(f"manager.max_epochs={n}", ckpt=source.path)[0].name for n in (2, 3, 1)]
    assert source.name != names[0] == names[1] != names[2]


@pytest.mark.parametrize("norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_frozen_layer_keeps_the_vectors_of_its_spectral_norm(norm):
    model = nn.Sequential(norm(nn.Linear(9, 9)), nn.Linear(9, 1))
    before = copy.deepcopy(model.state_dict())
    freeze(model, ["0"])
    model.train()(torch.ones(2, 9))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
