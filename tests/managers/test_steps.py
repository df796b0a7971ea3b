import json
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from dlk import ConfigError, SweepFailed, Train
from dlk.managers.steps.manager import has_row
from dlk.train import make_sweep

TRAINERS = (Path(__file__).parent / "sources/steps_trainers.py").read_text()
TORCH = (Path(__file__).parent / "sources/steps_torch.py").read_text()
RUN = Path("runs/tiny")
LAST = RUN / "checkpoints/last.ckpt"


@pytest.fixture
def lab(lab):
    """With `settings`, the manager's config. The trainers' module is no plugin."""
    Path("walks.py").write_text(TRAINERS)
    lab.settings = {"trainer": "walks.Walk", "hyperparameters": {"rate": 0.5}, "max_steps": 10}
    lab.settings["ignore_state"] = ["calls"]
    lab.config["root"]["task"] = {"manager": {"_name": "steps", "config": lab.settings}}
    del lab.config["root"]["config"]["data_path"]
    yield lab
    sys.modules.pop("walks", None)


def outcome(folder):
    return [Path(folder, name).read_text() for name in ("history.jsonl", "metrics.json")]


def saved(path=LAST):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("progress.json"))


def calls():
    count, sys.modules["walks"].calls = sys.modules["walks"].calls, 0
    return count


@pytest.mark.parametrize("fate", ["die", "kill"])
def test_a_broken_run_resumes_from_its_latest_checkpoint_to_the_same_result(lab, fate):
    lab.settings["checkpoint_steps"] = 3
    lab.train("save_dir=unbroken")
    Path(fate).write_text("8")
    assert lab.dlk("train", lab.write()).code == 1
    assert saved()["step"] == 6
    Path(fate).unlink()
    calls()
    lab.train(accept_stale=True)
    assert calls() == 4
    assert outcome(RUN) == outcome("unbroken/tiny")


@pytest.mark.parametrize("first, total", [(5, 11), (1013, 1045)])
def test_max_steps_is_a_total_and_the_last_metrics_are_the_runs(lab, first, total):
    (unbroken,) = lab.train("save_dir=unbroken", f"manager.max_steps={total}")
    assert unbroken.metrics["n"] == total - 1
    lab.train(f"manager.max_steps={first}")
    assert lab.history(RUN)[-1]["step"] == first
    calls()
    lab.train(f"manager.max_steps={total}")
    assert calls() == total - first
    assert outcome(RUN) == outcome("unbroken/tiny")
    assert LAST.read_bytes() == (RUN / "checkpoints/best.ckpt").read_bytes()


def test_without_max_steps_it_trains_until_stopped_and_goes_on(lab):
    lab.settings |= {"max_steps": None, "checkpoint_steps": 500}
    step = 0
    for _ in range(2):
        process = lab.spawn("train", lab.write())
        lab.wait_for(lambda: LAST.exists() and saved()["step"] > step)  # noqa: B023
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        step = saved()["step"]
    assert lab.record(RUN)["state"] == "interrupted"
    lab.train("save_dir=unbroken", f"manager.max_steps={step}")
    assert outcome(RUN) == outcome("unbroken/tiny")

    refused = lab.dlk("train", lab.write(), "manager.max_steps=5")
    assert refused.code == 2 and f"it is 5, and tiny has taken {step} steps" in refused.err
    assert lab.record(RUN)["state"] == "interrupted"
    assert lab.train(f"manager.max_steps={step}")[0].state == "done"
    assert outcome(RUN) == outcome("unbroken/tiny")


def test_the_history_thins_out():
    assert all(map(has_row, range(1, 1001)))
    assert sum(map(has_row, range(1, 10**6 + 1))) == 3700


def test_divergence_is_seen_at_a_step_that_has_no_row(lab):
    Path("nan").write_text("1003")
    with pytest.raises(SweepFailed, match="train_loss is nan at step 1003"):
        lab.train("manager.max_steps=2000")
    assert lab.record(RUN)["diverged"] and lab.history(RUN)[-1]["train_loss"] is None


def test_a_pruned_run_keeps_its_metrics_and_its_state(lab):
    lab.config["_pruner"] = {"_name": "asha", "config": {"grace": 2}}
    best, *others = lab.train(search=["manager.hyperparameters.rate=[1, 2, 3, 4, 5, 6]"])
    pruned = [run for run in others if run.state == "pruned"]
    assert best.state == "done" and pruned
    for run in pruned:  # at its second validation
        assert run.metrics["n"] == saved(run.path / "checkpoints/best.ckpt")["step"] == 4


def test_a_null_is_inherited_from_the_runs_own_checkpoint(lab):
    lab.settings["hyperparameters"] = {"rate": 0.5, "deep": {"a": 1, "b": None}}
    lab.train("save_dir=unbroken")
    lab.train("manager.max_steps=4")
    lab.settings["hyperparameters"] = {"rate": None, "deep": {"a": None, "b": None}}
    assert lab.dlk("train", lab.write()).code == 0
    assert outcome(RUN) == outcome("unbroken/tiny")
    dumped = json.loads((RUN / "config.json").read_text())["root"]["task"]["manager"]["config"]
    assert dumped["hyperparameters"] == {"rate": 0.5, "deep": {"a": 1, "b": None}}
    assert not lab.train()[0].trained


def test_a_restart_inherits_nothing(lab):
    lab.train()
    lab.settings["hyperparameters"] = {"rate": None}
    [job] = make_sweep(Train(lab.config, restart=True)).jobs
    assert job.spec.values["task.manager.config.hyperparameters.rate"] is None


def test_a_searched_null_is_a_value_like_any_other(lab):
    lab.settings |= {"trainer": "walks.constant", "hyperparameters": {"value": 1}}
    lab.train(search=["manager.hyperparameters.value=[7]"])
    _, null = lab.train(search=["manager.hyperparameters.value=[7, null]"])
    assert null.trained and saved(null.path / "checkpoints/last.ckpt")["returned"] is None


def test_ckpt_gives_the_state_and_the_nulls_to_a_run_that_starts_at_step_0(lab):
    lab.train()
    source = LAST.read_bytes()
    lab.settings |= {"hyperparameters": {"rate": None}, "max_steps": 2}
    for _ in range(2):
        assert lab.dlk("train", lab.write(), "--ckpt", "runs").code == 0
    (tuned,) = Path("runs").glob("tiny_ft-*")
    assert [row["step"] for row in lab.history(tuned)] == [1, 2]
    assert (lab.history(tuned)[-1]["n"], lab.history(tuned)[-1]["rate"]) == (12, 0.5)
    assert lab.record(tuned)["attempts"] == 1 and LAST.read_bytes() == source


def test_ckpt_refuses_contradictions_up_front_with_both_values(lab):
    lab.settings["hyperparameters"] = {"rate": 0.5, "deep": {"a": 1}, "gone": "x"}
    lab.train()
    lab.settings["hyperparameters"] = {"rate": 0.25, "deep": {"a": 2}, "new": 1}
    result = lab.dlk("train", lab.write(), "save_dir=tuned", "--ckpt", RUN)
    line = Path("study.hjson").read_text().partition("0.25")[0].count("\n") + 1
    assert result.code == 2 and not Path("tuned").exists()
    assert f"study.hjson:{line}: hyperparameters.rate: 0.25 here, but 0.5 in" in result.err
    assert "deep.a: 2 here, but 1 in" in result.err and 'not set here, but "x"' in result.err
    assert ".new" not in result.err


@pytest.mark.parametrize("damage", ["empty", "cut", "flipped"])
def test_a_damaged_checkpoint_is_named_and_never_trained_over(lab, damage):
    lab.train("manager.max_steps=4")
    whole = LAST.read_bytes()
    at = whole.index(b"numpy")
    damaged = {"empty": b"", "cut": whole[:-40], "flipped": whole[:at] + b"N" + whole[at + 1 :]}
    LAST.write_bytes(damaged[damage])
    history = lab.history(RUN)
    for _ in range(2):
        with pytest.raises(SweepFailed, match=r"(?s)last\.ckpt: .* damaged.*--restart"):
            lab.train()
    assert LAST.read_bytes() == damaged[damage] and lab.history(RUN) == history
    with pytest.raises(ConfigError, match=r"last\.ckpt: .* damaged"):
        lab.train(ckpt=LAST)


@pytest.mark.parametrize("value", [[1, {"a": "b"}], "text", {"weights": [1, 2], "loss": 3}])
def test_a_step_may_return_any_json_state(lab, value):
    lab.settings |= {"trainer": "walks.constant", "hyperparameters": {"value": value}}
    (result,) = lab.train()
    assert result.metrics == ({"loss": 3} if isinstance(value, dict) else {})
    assert json.loads((RUN / "output/state.json").read_text()) == value
    assert "nothing is ranked" in lab.record(RUN)["notices"][0]


@pytest.mark.parametrize("name", ["Counting", "Forgetful", "closure", "Generating"])
def test_what_a_state_dict_leaves_out_goes_on_too(lab, name):
    shutil.copy(Path(__file__).with_name("stateful_steps.py"), "walks.py")
    lab.settings["trainer"] = f"walks.{name}"
    lab.train("save_dir=unbroken")
    lab.train("manager.max_steps=4")
    lab.train("manager.max_steps=10")
    assert outcome(RUN) == outcome("unbroken/tiny")
    assert ("resuming from step 4" in (RUN / "log.txt").read_text()) == (name != "Generating")


def test_a_run_whose_state_was_not_saved_is_not_resumed(lab):
    shutil.copy(Path(__file__).with_name("stateful_steps.py"), "walks.py")
    lab.settings |= {"trainer": "walks.Generating", "checkpoint_steps": 2}
    lab.settings["hyperparameters"] = {"steps": 5}
    for cause in ("StopIteration", r"depends on trainer\.losses"):
        with pytest.raises(SweepFailed, match=cause):
            lab.train()


def test_torch_is_seeded_even_if_the_trainer_imports_it_as_it_is_built(lab):
    shutil.copy(Path(__file__).with_name("stateful_steps.py"), "walks.py")
    lab.settings["trainer"] = "walks.Late"
    lab.config["root"]["config"]["seed"] = 5
    code = "import dlk, sys; dlk.Train(sys.argv[1]).run()"
    subprocess.run([sys.executable, "-c", code, lab.write()], check=True)
    assert [json.loads(f.read_text())["seed"] for f in Path("runs").glob("*/metrics.json")] == [5]


def test_a_monitor_that_is_never_reported_fails_with_what_was(lab):
    with pytest.raises(SweepFailed, match='Did you mean "val_loss"'):
        lab.train("monitor=val_los", "mode=min")


@pytest.mark.parametrize(
    "trainer, code, words",
    [
        ("walks.Wlak", 2, 'Did you mean "Walk"'),
        ("walks.py:Walk", 2, "cannot import"),
        ("walks.no_arguments", 2, "must take one argument"),
        ("walks.no_callable", 1, "must return a callable"),
        ("walks.Half", 1, "has only state_dict"),
    ],
)
def test_a_wrong_trainer_is_explained(lab, trainer, code, words):
    lab.settings["trainer"] = trainer
    result = lab.dlk("train", lab.write())
    assert result.code == code and words in result.err


def test_changed_trainer_source_warns(lab):
    lab.train()
    assert (RUN / "plugins/walks.py").read_text() == TRAINERS
    Path("walks.py").write_text(TRAINERS + "CHANGED = True\n")
    assert "walks.py has changed" in lab.dlk("train", lab.write()).err


@pytest.mark.parametrize("workers", [1, 2])
def test_native_threads_follow_the_run_and_not_the_workers(lab, workers):
    from threadpoolctl import threadpool_limits

    lab.settings |= {"trainer": "walks.threads", "max_steps": 1}
    del lab.config["root"]["config"]["threads"]
    with threadpool_limits(2):
        results = lab.train(search=["seed=[0, 1]"], workers=workers)
    assert [result.metrics["val_loss"] for result in results] == [1, 1]


def test_torch_tensors_are_checkpointed(lab):
    lab.plugin(TORCH, "nets.py")
    lab.settings["trainer"] = "nets.Net"
    lab.train("save_dir=unbroken")
    lab.train("manager.max_steps=4")
    lab.train()
    assert outcome(RUN) == outcome("unbroken/tiny")


def test_a_sweep_imports_neither_torch_nor_pandas(lab):
    script = """
import sys
from dlk import Train, cli
assert cli.run(cli.app, ["train", "study.hjson", "--search", "seed=[0, 1]"]) == 0
Train("study.hjson", ckpt="runs").run()
assert not {"torch", "pandas"} & set(sys.modules)
"""
    lab.write()
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_example_learns_and_resumes_exactly(lab, repository):
    for file in repository.glob("configs/partial_fit.*"):
        shutil.copy(file, ".")
    unbroken = Train("partial_fit.hjson", overrides=["save_dir=unbroken"]).run()
    assert len(unbroken) == 6 and min(run.metrics["val_accuracy"] for run in unbroken) > 0.85
    name = unbroken[0].name
    Train("partial_fit.hjson", overrides=["manager.max_steps=3"], only=name).run()
    (resumed,) = Train("partial_fit.hjson", only=name).run()
    assert outcome(resumed.path) == outcome(unbroken[0].path)
