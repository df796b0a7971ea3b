"""`dlk status`, `dlk stop` and `dlk clean`. What they do on each launcher is in its tests."""

import dataclasses
import json
import shutil
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest

from dlk import files
from dlk.cli import care
from dlk.runs import recorder
from dlk.runs.folder import RunFolder
from dlk.sweep import status

TRAINER = (Path(__file__).parent / "sources/care_trainer.py").read_text()


@pytest.fixture
def study(lab):
    Path("levels.py").write_text(TRAINER)
    config = {"trainer": "levels.Level", "hyperparameters": {"level": 0}, "max_steps": 2}
    lab.config["root"] = {
        "_search": {"manager.hyperparameters.level": [1, 2, 3]},
        "config": {"save_dir": "runs"},
        "task": {"manager": {"_name": "steps", "config": config}},
    }
    return lab


def with_weights(folder="runs"):
    return sorted(file.parent.parent.name for file in Path(folder).glob("*/checkpoints/best.ckpt"))


def test_status_tells_running_from_queued_and_from_dead(study):
    Path("slow-2").touch()
    command = study.spawn("train", study.write(), "--workers=1", "manager.max_steps=1000")
    study.wait_for(lambda: RunFolder(Path("runs/level=2")).read_progress().get("seconds_left"))
    now = json.loads(study.dlk("status", "runs", "--json").out)
    _, running, _ = now["runs"]
    assert now["counts"] == {"running": 1, "queued": 1, "done": 1}
    assert now["commands"][0]["pid"] == command.pid and running["host"]
    assert running["fraction"] == running["step"] / 1000 and running["metric"] == 2
    assert now["seconds_left"] >= running["seconds_left"] > 90
    assert "1 running, 1 queued, 1 done; about 0:" in study.dlk("status", "runs").out
    assert "Nothing to drop" in study.dlk("clean", "runs", "--keep", 1, "--yes").out
    refusal = study.dlk("stop", "runs", "--only", "level=1")
    assert refusal.code == 2 and "level=2, level=3" in refusal.err

    command.kill()
    study.wait_for(lambda: "1 dead, 1 waiting, 1 done" in study.dlk("status", "runs").out)
    assert study.dlk("stop", "runs").out == "Nothing is running.\n"


def test_a_samplers_trials_to_come_are_queued_and_one_can_be_stopped(study):
    study.config["_sampler"] = {"_name": "random", "config": {"trials": 3}}
    study.config["root"]["task"]["manager"]["config"]["max_steps"] = 1000
    slow = [Path(f"slow-{level}") for level in (1, 2, 3)]
    for file in slow:
        file.touch()
    seen = []

    def from_another_shell():
        study.wait_for(lambda: any(Path("runs").glob("*/history.jsonl")))
        seen.append(now := status.read(Path("runs")))
        status.stop([now], now.runs[0].name)
        study.wait_for(lambda: not now.folder(now.runs[0]).is_live())
        for file in slow:
            file.unlink()

    threading.Thread(target=from_another_shell, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        study.train()
    assert seen[0].counts == {"running": 1, "queued": 2}
    assert status.read(Path("runs")).counts == {"interrupted": 1, "done": 2}
    assert [run.state for run in study.train()] == ["done"] * 3


@pytest.fixture
def hung(lab):
    """A command whose run hangs, and the processes of that run."""
    shutil.copy(Path(__file__).with_name("hanging.py"), ".")
    manager = {"_name": "steps", "config": {"trainer": "hanging.make", "max_steps": 1}}
    lab.config["root"] = {"config": {"save_dir": "runs"}, "task": {"manager": manager}}
    command = lab.spawn("train", lab.write())
    lab.wait_for(Path("pids").exists)
    time.sleep(0.2)
    processes = [psutil.Process(int(pid)) for pid in Path("pids").read_text().split()]
    yield command, processes
    for process in filter(is_alive, processes):
        process.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a process with its parent")
def test_a_hung_run_and_all_that_it_started_end_with_a_killed_command(lab, hung):
    command, processes = hung
    command.kill()
    lab.wait_for(lambda: not any(map(is_alive, processes)), seconds=60)
    assert [(run.state, run.trained) for run in lab.train()] == [("done", True)]


@pytest.mark.parametrize("only", [[], ["--only", "*"]])
def test_stop_kills_a_run_that_does_not_save(lab, hung, only):
    command, processes = hung
    stopped = lab.dlk("stop", "runs", "--wait", 0.5, *only)
    assert stopped.code == 0 and "did not save within 0.5 s" in stopped.out
    assert command.wait(60) == 130
    lab.wait_for(lambda: not any(map(is_alive, processes)), seconds=60)
    assert status.read(Path("runs")).counts == {"interrupted": 1}
    assert [run.state for run in lab.train()] == ["done"]


def test_stop_fails_if_a_run_cannot_be_ended(study, monkeypatch):
    monkeypatch.setattr(care, "_KILL_SECONDS", 0)
    folder = RunFolder(study.train()[0].path)
    recorder.write(folder, dataclasses.replace(folder.read_record(), state="running"))
    with folder.locked():
        stopped = study.dlk("stop", "runs", "--wait", 0)
    assert stopped.code == 1 and "Still running: level=1" in stopped.err


def test_a_shell_that_cannot_write_still_sees_that_a_run_is_live(tmp_path, monkeypatch):
    def refuse(self, patience):
        raise PermissionError

    folder = RunFolder(tmp_path)
    with folder.locked():
        monkeypatch.setattr(RunFolder, "locked", refuse)
        assert folder.is_live()
    assert not folder.is_live()


@pytest.mark.parametrize("command", ["status", "stop", "clean"])
def test_a_folder_without_runs_is_refused(lab, command):
    result = lab.dlk(command, "absent")
    assert result.code == 2 and "absent: does not exist" in result.err


def test_clean_lists_first_and_keeps_every_result_and_each_groups_best(study):
    study.config["root"]["_search"] |= {"manager.hyperparameters.size": [1, 2], "seed": [0, 1]}
    study.config["_compare"] = ["manager.hyperparameters.size"]
    study.train()
    before = study.dlk("results", "runs", "--json").out
    listed = study.dlk("clean", "runs", "--keep", 2).out
    assert listed.count("level=3") == 4 and "4 runs" in listed and len(with_weights()) == 12

    assert "Dropped the checkpoints of 8 runs" in study.dlk("clean", "runs", "--yes").out
    assert len(with_weights()) == 4 and all("level=1" in name for name in with_weights())
    assert study.dlk("results", "runs", "--json").out == before
    assert not any(run.trained for run in study.train())


def test_what_needs_cleaned_weights_says_what_happened_to_them(study):
    study.train()
    study.dlk("clean", "runs", "--yes")
    for arguments in (["predict"], ["eval"], ["train", study.write(), "--ckpt"]):
        result = study.dlk(*arguments, "runs/level=2")
        assert result.code == 2 and "`dlk clean` dropped the checkpoints of level=2" in result.err
    assert study.dlk("train", "runs/level=2/config.json", "--restart").code == 0
    assert with_weights() == ["level=1", "level=2"]
    longer = study.dlk("train", study.write(), "manager.max_steps=3")
    assert "level=3 starts over, as `dlk clean` dropped" in longer.err
    assert len(study.history("runs/level=3")) == 3 and not study.record("runs/level=3")["cleaned"]


def test_clean_spares_what_is_unfinished_and_what_a_fine_tune_started_from(study):
    study.config["root"]["_search"]["manager.hyperparameters.level"] += [4, 5]
    study.train()
    for name, more in (("level=2", []), ("level=3", ["save_dir=elsewhere"])):
        tuned = study.dlk("train", f"runs/{name}", "--ckpt", f"runs/{name}", *more)
        assert tuned.code == 0, tuned.err
    Path("raise-4").touch()
    assert study.dlk("train", study.write(), "--only=level=4", "manager.max_steps=3").code == 1
    shutil.move("runs", "moved")
    study.dlk("clean", "moved", "--keep", 0, "--yes")
    assert with_weights("moved") == ["level=2", "level=3", "level=4"]


def test_clean_spares_what_a_later_stage_needs(study):
    study.config["_stages"] = {"tune": {}, "confirm": {"_weights": True, "seed": 5}}
    assert study.dlk("train", study.write(), "--stage", "tune").code == 0
    shown = study.dlk("status", "runs").out
    assert "Stage tune: 3 done" in shown and "Stage confirm: not begun" in shown
    assert "a later stage" in study.dlk("clean", "runs/tune", "--keep", 0, "--yes").out
    assert study.dlk("train", study.write()).code == 0
    study.dlk("clean", "runs", "--keep", 0, "--yes")
    assert (with_weights("runs/tune"), with_weights("runs/confirm")) == (["level=1"], [])
    assert study.dlk("train", study.write()).code == 0


def test_clean_drops_branch_points_once_no_run_waits_for_them(lab):
    lab.config["root"]["_search"] = {"manager.max_epochs": [1, 2, 3]}
    short = RunFolder(lab.train()[0].path)
    shutil.rmtree(short.checkpoints_dir)
    recorder.write(short, dataclasses.replace(short.read_record(), state="interrupted"))
    points = Path("runs/max_epochs=3/.branches")
    assert "may branch from it" in lab.dlk("clean", "runs", "--keep", 3, "--yes").out

    assert lab.record(lab.train()[0].path)["shared_steps"]
    assert ".branches" in lab.dlk("clean", "runs", "--keep", 3).out and points.exists()
    assert "Dropped the branch points" in lab.dlk("clean", "runs", "--keep", 3, "--yes").out
    assert not points.exists() and not lab.record(points.parent)["cleaned"]
    assert len(with_weights()) == 3


def test_clean_drops_starting_weights_and_the_checkpoints_in_output(study, monkeypatch):
    def link(source, target, real=files.link):
        if "pretrained" in str(source):
            raise OSError("another disk")
        real(source, target)

    study.train("save_dir=pretrained")
    for module in (files, recorder):
        monkeypatch.setattr(module, "link", link)
    study.config["root"]["_search"] = {"seed": [0, 1]}
    study.config["root"]["task"]["manager"]["config"]["hyperparameters"]["level"] = 1
    first, _ = study.train(ckpt="pretrained/level=1")
    going = ["ckpt.pt", "checkpoint-5/model.safetensors", "epoch=1.ckpt"]
    staying = ["checkpoint-5/state.json", "predictions.pt"]
    for file in (first.path / "output" / name for name in going + staying):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("x" * 10_000)
    shared = RunFolder(first.path).shared_start(RunFolder(first.path).read_record())
    assert shared.exists() and "output/ckpt.pt" in study.dlk("clean", "runs", "--keep", 0).out

    study.dlk("clean", "runs", "--keep", 0, "--yes")
    assert not shared.exists() and not any(Path("runs").rglob("*.ckpt"))
    left = [file for file in (first.path / "output").rglob("*") if file.is_file()]
    assert sorted(left) == [first.path / "output" / name for name in staying]
    assert study.dlk("train", first.path / "config.json", "--restart").code == 0
    assert "set aside in runs/.replaced" in study.dlk("clean", "runs").out
