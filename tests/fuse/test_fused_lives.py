"""Stopping, resuming, failing and pruning, where runs share a step."""

import shutil
from pathlib import Path

import pytest
from cloudpickle import dumps, loads

from dlk.errors import SweepFailed
from dlk.fuse import plan
from dlk.fuse.fuser import Fuser
from dlk.fuse.lockstep import Lockstep
from dlk.runs.context import RunContext
from dlk.runs.folder import RunFolder


@pytest.fixture
def intricate(family):
    family.task["imodel"]["scheduler"] = {"_name": "plateau", "config": {"patience": 0}}
    family.task["manager"]["callback"] = {"_name": "early_stopping", "config": {"patience": 5}}
    family.task["manager"]["config"]["max_epochs"] = 3
    return family


def test_one_run_of_a_group_is_stopped_and_the_others_go_on(intricate, monkeypatch):
    unbroken = intricate.train("save_dir=unbroken", fuse=True)
    monkeypatch.setattr("dlk.fuse.lockstep.LONGEST_SECONDS", -1)
    monkeypatch.setattr("dlk.runs.context._ASK_SECONDS", 0)
    real, stopped = Lockstep.advance, RunFolder(Path("runs", unbroken[0].name))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Lockstep, "advance", lambda *both: stopped.request_stop() or real(*both))
        intricate.train(fuse=True)
    assert intricate.checkpoint(stopped.path)["global_step"] == 1
    resumed = intricate.train(fuse=True)
    assert [run.name for run in resumed if run.trained] == [stopped.name]
    intricate.assert_same_bits(stopped.path, unbroken[0].path)


def test_runs_stopped_at_different_steps_resume_to_the_same_bits(intricate, interrupt):
    unbroken = intricate.train("save_dir=unbroken", fuse=True)
    for run, step in zip(unbroken, (3, 4, 9), strict=False):
        interrupt(step, f"save_dir=at{step}")
        folder = Path(f"at{step}", run.name)
        assert intricate.record(folder)["state"] == "interrupted"
        assert intricate.checkpoint(folder)["global_step"] == step
        shutil.copytree(folder, Path("runs", run.name))
    for resumed, run in zip(intricate.train(fuse=True), unbroken, strict=True):
        intricate.assert_same_bits(resumed.path, run.path)
    assert "resuming from step 9" in Path("runs", unbroken[2].name, "log.txt").read_text()


@pytest.mark.parametrize("step", [4, 6])
def test_a_run_begun_fused_goes_on_alone(intricate, interrupt, assert_equal_runs, step):
    interrupt(step)
    resumed = intricate.train()
    assert f"resuming from step {step}" in (resumed[0].path / "log.txt").read_text()
    assert intricate.record(resumed[0].path)["fused"]
    assert_equal_runs(resumed, intricate.train("save_dir=unbroken", fuse=True))


@pytest.mark.parametrize("begins_fused", [False, True])
def test_a_raised_budget_continues_either_way(intricate, assert_equal_runs, begins_fused):
    intricate.train("manager.max_steps=6", fuse=begins_fused)
    longer = intricate.train("manager.max_steps=12", fuse=not begins_fused)
    assert "resuming from step 6" in (longer[0].path / "log.txt").read_text()
    for run in longer:
        (run.path / "checkpoints/best-before-end.ckpt").unlink(missing_ok=True)
    assert_equal_runs(longer, intricate.train("save_dir=whole", "manager.max_steps=12", fuse=True))


@pytest.mark.slow
def test_a_killed_sweep_resumes_to_the_same_bits(family):
    family.task["manager"]["config"] = {"max_epochs": 60, "checkpoint_steps": 7}
    process = family.spawn("train", family.write(), "--fuse", "--workers", 1)
    family.wait_for(lambda: len(list(Path().glob("runs/*/checkpoints/last.ckpt"))) > 1)
    process.kill()
    process.communicate()
    resumed = family.train(fuse=True)
    assert any("resuming from" in (run.path / "log.txt").read_text() for run in resumed)
    family.task["manager"]["config"].pop("checkpoint_steps")
    for run, unbroken in zip(resumed, family.train("save_dir=unbroken", fuse=True), strict=True):
        family.assert_same_bits(run.path, unbroken.path)


def test_a_diverged_run_harms_no_other(family):
    calm = family.train("save_dir=calm", "manager.gradient_clip_val=1", fuse=True)
    family.config["root"]["_search"]["optimizer.lr"].insert(0, 1e30)
    with pytest.raises(SweepFailed) as failure:
        family.train("manager.gradient_clip_val=1", fuse=True)
    wild = [run for run in failure.value.records if run.params["optimizer.lr"] == 1e30]
    assert [family.record(run.path)["diverged"] for run in wild] == [True, True]
    others = [run for run in failure.value.records if run not in wild]
    for run, same in zip(others, calm, strict=True):
        family.assert_same_bits(run.path, same.path)


def test_a_full_disk_fails_only_its_run(family, monkeypatch):
    real = RunContext.saving

    def saving(context, *rest):
        if context.folder.name == "lr=0.01_seed=1":
            raise OSError(28, "No space left on device")
        return real(context, *rest)

    monkeypatch.setattr(RunContext, "saving", saving)
    with pytest.raises(SweepFailed, match="No space left") as failure:
        family.train("manager.checkpoint_steps=3", fuse=True)
    assert [run.state for run in failure.value.records] == ["done", "done", "failed", "done"]


def test_runs_whose_shared_step_fails_go_on_unfused(family, monkeypatch, capsys):
    monkeypatch.setattr(Lockstep, "_validate", lambda lockstep: 1 / 0)
    runs = family.train("manager.checkpoint_steps=3", fuse=True)
    assert "go on unfused, because their group raised ZeroDivisionError" in capsys.readouterr().err
    for run in runs:
        assert run.state == "done" and "resuming from step 3" in (run.path / "log.txt").read_text()


def test_a_locked_run_is_left_to_its_owner(family):
    with RunFolder(Path("runs/lr=0.03_seed=0")).locked():
        assert [run.state for run in family.train(fuse=True)] == ["done", "running", "done", "done"]
    last = family.train(fuse=True)[1]
    assert last.trained and family.record(last.path)["fused"]


def test_the_pruner_ends_losing_runs(lab):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.0, 1e-6, 1e-5, 1e-4, 0.001, 0.03, 0.05]}
    lab.config["_pruner"] = {"_name": "asha"}
    runs = lab.train("manager.max_epochs=12", fuse=True)
    pruned = [run for run in runs if run.state == "pruned"]
    assert pruned and runs[-1].state == "done"
    for run in pruned:
        assert len(lab.history(run.path)) < 12 and lab.record(run.path)["fused"]
        assert run.metrics == lab.checkpoint(run.path, "best")["dlk"]["metrics"]


@pytest.mark.parametrize("order", [0, 1, 2])
def test_pruning_in_a_group_keeps_the_best_whatever_the_order(lab, order):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.0, 1e-4, 1e-3, 0.003, 0.01, 0.03]}
    lab.config["_pruner"] = {"_name": "asha", "config": {"seed": order}}
    runs = lab.train("manager.max_epochs=3", fuse=True)
    assert [run.state for run in runs] == ["pruned"] * 4 + ["done"] * 2


def test_a_lost_best_checkpoint_is_not_replaced_by_a_worse_one(family, interrupt):
    interrupt(6)
    Path("runs/lr=0.01_seed=0/checkpoints/best.ckpt").unlink()
    with pytest.raises(SweepFailed, match="this checkpoint is missing") as failure:
        family.train(fuse=True)
    assert [run.state for run in failure.value.records] == ["failed", "done", "done", "done"]


def test_a_group_is_bounded(family, monkeypatch):
    monkeypatch.setattr(plan, "MOST_MEMBERS", 3)
    for run in family.train(fuse=True):
        assert "in a group of 2" in (run.path / "log.txt").read_text()


def test_more_epochs_continue_to_the_bits_of_a_longer_run(family):
    family.train(fuse=True)
    longer = family.train("manager.max_epochs=3", fuse=True)
    assert "resuming from step 8" in (longer[0].path / "log.txt").read_text()
    whole = family.train("save_dir=whole", "manager.max_epochs=3", fuse=True)
    for run, same in zip(longer, whole, strict=True):
        family.assert_same_bits(run.path, same.path)


def test_a_group_can_be_shipped_to_another_process(family, monkeypatch):
    real = Fuser.__call__
    monkeypatch.setattr(Fuser, "__call__", lambda *both: real(*loads(dumps(both))))
    for run in family.train(fuse=True):
        assert run.state == "done" and family.record(run.path)["fused"]
