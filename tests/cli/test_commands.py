import json
import subprocess
import sys
from pathlib import Path

import pytest

import dlk
from dlk.config import list_presets


@pytest.mark.slow
def test_the_digits_study_trains_twelve_runs_and_ends_with_its_winner(lab, repository):
    command = lab.spawn("train", repository / "configs/digits.hjson")
    out, err = command.communicate()
    assert command.returncode == 0, err
    assert "\x1b" not in out + err and "GPU available" not in err and "Warning" not in err
    runs = json.loads(lab.dlk("results", "runs/digits", "--per-run", "--json").out)
    assert len(runs) == 12 and runs[0]["metrics"]["test_accuracy"] > 0.95
    assert runs[0]["name"] in out.splitlines()[1] and "Winner" in out

    ckpt = "runs/digits/lr=0.01_hidden=128_seed=0"
    tuned = dlk.Train(repository / "configs/finetune.hjson", ckpt).run()
    assert max(run.metrics["test_accuracy"] for run in tuned) > 0.95


def test_a_users_own_module_is_swept_unchanged(lab, repository):
    runs = dlk.Train(repository / "configs/own_module/study.hjson").run()
    assert len(runs) == 4 and max(run.metrics["test_accuracy"] for run in runs) > 0.9
    from spirals import Spirals

    assert Spirals.load_from_checkpoint(runs[0].path / "checkpoints/best.ckpt").hparams.width == 16


def test_a_dry_run_shows_what_varies_and_writes_nothing(lab):
    lab.train(search=["seed=[1]"])
    result = lab.dlk("train", lab.write(), "--search", "seed=[1, 2]", "--dry-run")
    assert [line.split() for line in result.out.splitlines()] == [
        ["run", "seed", "action"],
        ["seed=1", "1", "skip"],
        ["seed=2", "2", "train"],
        ["2", "runs"],
    ]
    assert not Path("runs/seed=2").exists()


def test_an_unchecked_dry_run_imports_neither_torch_nor_plugins(lab):
    lab.plugin("raise SystemExit('imported')")
    script = "import sys, dlk.cli as c; c.run(c.train_app); assert 'torch' not in sys.modules"
    arguments = [lab.write(), "--dry-run", "--json", "--no-check"]
    out = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, check=True
    )
    assert json.loads(out.stdout) == [{"name": "tiny", "config": {"root": lab.config["root"]}}]


def test_only_trains_a_subset(lab):
    arguments = ["train", lab.write(), "--search", "seed=[1, 2, 21]", "--only"]
    assert lab.dlk(*arguments, "seed=2*").code == 0
    assert sorted(path.name for path in Path("runs").iterdir()) == ["seed=2", "seed=21"]
    assert lab.dlk(*arguments, "seed=3").code == 2


def test_debug_keeps_nothing(lab):
    result = lab.dlk("train", lab.write(), "--search", "seed=[1, 2]", "--debug")
    assert result.code == 0 and "seed=1" in result.out and "seed=2" not in result.out
    assert not Path("runs").exists()


def test_a_failed_run_gives_exit_1_and_the_table_all_the_same(lab):
    result = lab.dlk("train", lab.write(), "--search", "optimizer.lr=[1e30, 0.01]")
    assert result.code == 1 and "diverged" in result.out and "Winner: lr=0.01" in result.out


@pytest.mark.parametrize(
    "arguments",
    [
        ["--workers", "0"],
        ["--json"],
        ["--launcher", "slrum"],
        ["--ckpt", "nothing"],
        ["seed"],
        ["-x"],
    ],
)
def test_a_bad_flag_gives_exit_2(lab, arguments):
    assert lab.dlk("train", lab.write(), *arguments).code == 2
    assert not Path("runs").exists()


def test_list_shows_parameters_types_and_defaults(lab):
    assert "adamw" in lab.dlk("list").out
    lines = [line.split() for line in lab.dlk("list", "optimizer", "adamw").out.splitlines()]
    assert ["lr", "0.001", "float", ">=", "0"] in lines
    assert "precision" in lab.dlk("list", "manager", "lightning").out
    assert 'Did you mean "adamw"' in lab.dlk("list", "optimizer", "adamww").err


@pytest.mark.parametrize(
    ("kind", "name"), [(kind, name) for kind, files in list_presets([]).items() for name in files]
)
def test_every_preset_trains(lab, kind, name):
    (lab.task if kind == "imodel" else lab.task["imodel"])[kind] = name
    [run] = lab.train()
    first, last = lab.history(run.path)
    assert last["val_loss"] < first["val_loss"]


def test_init_never_overwrites(lab):
    assert lab.dlk("init", "project").code == 0
    Path("project/study.hjson").write_text("mine")
    assert lab.dlk("init", "project").code == 2
    assert Path("project/study.hjson").read_text() == "mine"


def test_a_module_written_for_the_package_lightning_trains_unchanged(lab, repository):
    source = (repository / "configs/own_module/spirals.py").read_text()
    imports = "import lightning as pl\nfrom lightning.pytorch.callbacks import EarlyStopping"
    Path("modern.py").write_text(source.replace("import pytorch_lightning as pl", imports))
    lab.config["root"] = {
        "config": {"monitor": "val_accuracy", "mode": "max"},
        "task": {"imodel": {"_name": "modern.Spirals"}, "manager": lab.task["manager"]},
    }
    assert lab.train()[0].metrics["test_accuracy"] > 0.5
