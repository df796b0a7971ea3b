"""Each row of "what dlk finds, and what it does"."""

import json
import resource
import shutil
import signal
from pathlib import Path

import pytest

import dlk
from dlk.runs.folder import RunFolder


def trained(results):
    return [run.name for run in results if run.trained]


def snapshot(folder="runs"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def write_table(path, rows=40):
    Path(path).write_text("x,label\n" + "".join(f"{i},{i % 2}\n" for i in range(rows)))


def test_a_new_value_trains_only_the_new_run(lab):
    lab.train(search=["optimizer.lr=[0.001, 0.01]"])
    before = snapshot()
    assert trained(lab.train(search=["optimizer.lr=[0.03, 0.01, 1e-3]"])) == ["lr=0.03"]
    assert before.items() <= snapshot().items()


def test_a_new_axis_finds_old_runs_under_their_old_names(lab):
    lab.train(search=["optimizer.lr=[0.001, 0.01]"])
    results = lab.train(search=["optimizer.lr=[0.001, 0.01]", "optimizer.weight_decay=[0.01, 0]"])
    assert trained(results) == ["lr=0.001_weight_decay=0", "lr=0.01_weight_decay=0"]
    assert len(list(Path("runs").iterdir())) == 4


def test_a_changed_value_is_refused_with_both_values_and_nothing_is_touched(lab):
    lab.train()
    before = snapshot()
    lab.task["imodel"]["model"]["config"]["dropout"] = 0.3
    refusal = lab.dlk("train", lab.write())
    assert refusal.code == 2 and snapshot() == before
    assert "dropout was 0.2 and is now 0.3" in refusal.err
    assert "study.hjson:" in refusal.err and "--restart" in refusal.err


def test_restart_sets_the_old_folder_aside(lab):
    lab.train()
    old = sorted(snapshot().values())
    lab.task["imodel"]["model"]["config"]["dropout"] = 0.3
    assert trained(lab.train(restart=True)) == ["tiny"]
    assert sorted(snapshot("runs/.replaced").values()) == old
    assert len(dlk.results("runs")) == 1


def test_data_counts_by_its_content_and_not_its_path(lab):
    write_table("a.csv")
    lab.config["root"]["config"]["data_path"] = "a.csv"
    lab.train()
    shutil.move("a.csv", "b.csv")
    lab.config["root"]["config"]["data_path"] = "b.csv"
    assert trained(lab.train("datamodule.num_workers=1", "manager.checkpoint_steps=3")) == []
    write_table("b.csv", rows=42)
    with pytest.raises(dlk.ConfigError, match="the data changed"):
        lab.train()


def test_a_smaller_budget_or_a_schedule_on_the_total_is_another_run(lab):
    lab.train()
    with pytest.raises(dlk.ConfigError, match="max_epochs was 2 and is now 1"):
        lab.train("manager.max_epochs=1")
    lab.train("scheduler=cosine")
    with pytest.raises(dlk.ConfigError, match="depends on the total"):
        lab.train("scheduler=cosine", "manager.max_epochs=3")


def test_a_search_over_budgets_keeps_each_point(lab):
    lab.train(search=["manager.max_epochs=[1]"])
    assert trained(lab.train(search=["manager.max_epochs=[2, 1]"])) == ["max_epochs=2"]
    assert lab.checkpoint("runs/max_epochs=1")["global_step"] == 4


def test_a_parameter_added_later_matches_at_its_default_only(lab):
    [run] = lab.train()
    record = lab.record(run.path)
    del record["values"]["task.imodel.optimizer.config.eps"]
    (run.path / "run.json").write_text(json.dumps(record))
    lab.task["imodel"]["optimizer"]["config"]["eps"] = 0.1
    with pytest.raises(dlk.ConfigError, match="eps was not set"):
        lab.train()
    del lab.task["imodel"]["optimizer"]["config"]["eps"]
    assert trained(lab.train()) == []
    assert lab.record(run.path)["values"]["task.imodel.optimizer.config.eps"] == 1e-8


def test_a_locked_run_is_left_to_its_owner(lab):
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    with RunFolder(lab.path / "runs/seed=0").locked():
        assert [run.state for run in lab.train()] == ["running", "done"]
    assert trained(lab.train()) == ["seed=0"]


def test_a_changed_plugin_is_refused_until_it_is_accepted(lab):
    lab.plugin("RATE = 1\n")
    lab.train()
    lab.plugin("RATE = 2\n")
    with pytest.raises(dlk.ConfigError, match=r"plugin\.py has changed"):
        lab.train()
    assert trained(lab.train(accept_stale=True)) == trained(lab.train()) == []


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_never_trained_over(lab, damage):
    [run] = lab.train()
    last = run.path / "checkpoints/last.ckpt"
    content = bytearray(last.read_bytes())
    weights = lab.checkpoint(run.path)["state_dict"]["model.head.weight"].numpy().tobytes()
    content[content.index(weights)] ^= 1
    last.write_bytes(content[:500] if damage == "cut" else content)
    damaged = last.read_bytes()
    with pytest.raises(dlk.SweepFailed, match=r"last\.ckpt: this checkpoint is damaged"):
        lab.train("manager.max_epochs=3")
    assert last.read_bytes() == damaged


def test_a_full_disk_fails_the_run_and_keeps_the_previous_checkpoint(lab):
    wide = "model.hidden=[512]"
    [unbroken] = lab.train(wide, "manager.max_epochs=3", "save_dir=unbroken")
    [run] = lab.train(wide)
    before = snapshot(run.path / "checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (15_000, limits[1]))
    try:
        with pytest.raises(dlk.SweepFailed, match=r"File too large.*\.ckpt"):
            lab.train(wide, "manager.max_epochs=3")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert snapshot(run.path / "checkpoints") == before
    lab.assert_same_bits(unbroken.path, lab.train(wide, "manager.max_epochs=3")[0].path)


def test_a_folder_that_cannot_be_made_fails_only_its_run(lab):
    Path("runs").mkdir()
    Path("runs/seed=0").write_text("in the way")
    with pytest.raises(dlk.SweepFailed, match="File exists") as failure:
        lab.train(search=["seed=[0, 1]"])
    assert [run.state for run in failure.value.records] == ["failed", "done"]


def test_a_folder_that_is_not_dlks_is_not_written_into(lab):
    Path("runs/tiny").mkdir(parents=True)
    Path("runs/tiny/thesis.tex").write_text("precious")
    with pytest.raises(dlk.ConfigError, match=r"no run\.json"):
        lab.train()


def test_a_folder_from_a_newer_release_is_refused_by_name(lab):
    [run] = lab.train()
    (run.path / "run.json").write_text(json.dumps(lab.record(run.path) | {"format": 99}))
    with pytest.raises(dlk.ConfigError, match="format 99"):
        lab.train()


def test_a_larger_budget_continues_a_renamed_run_but_never_another_studys(lab):
    lab.train()
    lab.config["root"]["_name"] = "long"
    assert trained(lab.train("manager.max_epochs=3")) == ["long"]
    assert trained(lab.train("manager.max_epochs=4", search=["seed=[0, 1]"])) == ["long", "seed=1"]
    assert lab.checkpoint("runs/tiny")["global_step"] == 8


def test_lost_metrics_come_back_and_a_lost_best_checkpoint_is_named(lab):
    [run] = lab.train()
    (run.path / "metrics.json").write_text("{")
    assert lab.train()[0].metrics == run.metrics
    (run.path / "checkpoints/best.ckpt").unlink()
    with pytest.raises(dlk.SweepFailed, match=r"best\.ckpt: this checkpoint is missing"):
        lab.train("manager.max_epochs=3")
