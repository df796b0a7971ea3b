"""What has finished stays readable, and a fine-tune keeps its source."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import dlk

INTERRUPT = "import os; os.kill(os.getpid(), 15)"


@pytest.mark.parametrize("end", ["raise OSError", INTERRUPT, "import os; os.kill(os.getpid(), 9)"])
def test_an_extension_that_does_not_finish_leaves_the_finished_result(climb, end):
    climb.train()
    climb.at_next_step(end)
    climb.train("manager.max_steps=5", code=1)
    assert climb.heights() == {"climb": 2}

    [run] = climb.lab.train()
    assert (run.state, run.trained, run.metrics) == ("done", False, {"val_loss": -2})
    [tuned] = climb.lab.train("save_dir=tuned", ckpt="runs/climb")
    assert tuned.metrics == {"val_loss": -4}

    climb.train("manager.max_steps=5")
    assert climb.heights() == {"climb": 5} and len(dlk.results("runs")) == 1


def test_a_run_without_its_last_checkpoint_says_that_it_starts_over(climb):
    climb.train()
    os.remove("runs/climb/checkpoints/last.ckpt")

    assert (
        "starts over, as its checkpoints/last.ckpt is gone"
        in climb.train("manager.max_steps=3").err
    )
    assert climb.heights() == {"climb": 3}


@pytest.mark.parametrize("fate", ["extended", "restarted", "deleted", "moved"])
def test_a_fine_tune_keeps_its_source(climb, monkeypatch, fate):
    climb.train()
    climb.again("runs/climb", "seed=1", ckpt="runs/climb")
    if fate == "deleted":
        shutil.rmtree("runs/climb")
    elif fate == "moved":
        os.rename(Path.cwd(), moved := f"{Path.cwd()}-moved")
        monkeypatch.chdir(moved)
    else:
        climb.train("manager.max_steps=7", *["--restart"] * (fate == "restarted"))

    assert not climb.again("runs/seed=1")[0].trained
    [run] = climb.again("runs/seed=1", "seed=2")
    assert run.metrics == {"val_loss": -4}
    assert "runs/climb/checkpoints" in climb.lab.record(run.path)["started_from"]


def test_a_fine_tune_whose_source_is_lost_is_refused(climb):
    climb.train()
    climb.again("runs/climb", "seed=1", ckpt="runs/climb")
    os.remove("runs/seed=1/start.ckpt")
    climb.train("manager.max_steps=7")

    with pytest.raises(dlk.ConfigError, match=r"best\.ckpt: these starting weights are gone"):
        climb.again("runs/seed=1")


def test_a_sweep_folder_stands_for_its_winner_though_that_is_fine_tuned(climb, capsys):
    climb.train()
    climb.again("runs", "seed=1", ckpt="runs")
    [run] = climb.again("runs", "seed=2")

    assert run.metrics == {"val_loss": -4}
    assert "runs stands for seed=1, its winner" in capsys.readouterr().err


def test_only_sees_through_a_name_that_was_cut(climb):
    climb.root["_search"] = {"manager.hyperparameters.word": ["a", "long" * 40], "seed": [0, 1]}
    climb.values["hyperparameters"] = {}

    assert [run.params["seed"] for run in climb.lab.train(only="*seed=0")] == [0, 0]


def test_a_sweep_goes_on_when_nobody_reads_its_output(climb):
    command = climb.lab.spawn("train", climb.lab.write(), "--search", "seed=[0, 1, 2]")
    command.stdout.close()
    command.stderr.close()

    assert command.wait() == 0 and len(climb.heights()) == 3
    climb.lab._processes.clear()


def test_a_repeated_sigterm_ends_a_hung_run(climb):
    climb.at_next_step("Path('hung').touch(); import time; time.sleep(600)")
    command = climb.lab.spawn("train", climb.lab.write())
    climb.lab.wait_for(Path("hung").exists)
    for _ in range(200):
        command.send_signal(signal.SIGTERM)
        time.sleep(0.2)
        if command.poll() is not None:
            break

    assert command.returncode == 143
    assert climb.lab.record("runs/climb")["state"] == "interrupted"
