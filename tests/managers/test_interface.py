"""What holds whichever manager trains a run."""

import json
import shutil
import sys
import threading
from pathlib import Path

import pytest

from dlk import ConfigError, Train
from dlk.process import signals

# Each trainer ends with val_loss near `level`. Files in its run's output folder make it misbehave.
MISBEHAVE = """
def misbehave(output):
    import os, sys, time
    if os.path.exists(f"{output}/raise"):
        raise OSError("the trainer broke")
    if os.path.exists(f"{output}/hold"):
        open(f"{output}/holding", "w").close()
        while not ("dlk" in sys.modules and sys.modules["dlk.process.signals"].received()):
            time.sleep(0.01)
"""
LIGHTNING = """
import dlk, pytorch_lightning as pl, torch

@dlk.register("imodel", "level")
class Level(pl.LightningModule):
    def __init__(self, level: float):
        super().__init__()
        self.level, self.weight = level, torch.nn.Parameter(torch.rand(()) / 10)
    def training_step(self, batch, index):
        if index == 1:
            misbehave("runs/tiny/output")
        return (self.weight - torch.rand(()) / 10) ** 2
    def validation_step(self, batch, index):
        self.log("val_loss", self.level + self.weight, batch_size=1)
    def train_dataloader(self):
        return torch.utils.data.DataLoader(range(4))
    val_dataloader = train_dataloader
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""
STEPS = """
import random

class Level:
    def __init__(self, hyperparameters):
        self.level, self.state = float(hyperparameters["level"]), {"step": 0, "sum": 0}
    def __call__(self):
        if self.state["step"] == 1:
            misbehave("runs/tiny/output")
        self.state["step"] += 1
        self.state["sum"] += random.random() / 100
        return {"val_loss": self.level + self.state["sum"]}
    def state_dict(self):
        return self.state
    def load_state_dict(self, state):
        self.state = state
"""
CONTAINER = """
import json, random, sys
args = json.loads(sys.argv[2])
misbehave("/output")
loss = float(args["opts"]["level"]) + random.Random(args["seed"]).random() / 10
with open("/output/metrics.json", "w") as file:
    json.dump({"val_loss": loss}, file)
"""
COMMAND = """
import os, random, sys
misbehave(os.environ["DLK_OUTPUT"])
print("val loss", float(sys.argv[2]) + random.Random(os.environ["DLK_SEED"]).random() / 10)
"""
FUNCTION = """
import random

def level(level, output):
    misbehave(output)
    yield {"val_loss": float(level) + random.random() / 10}
"""
RUN = Path("runs/tiny")


@pytest.fixture(params=["lightning", "steps", "command", "function", "container"])
def study(request, lab):
    """The lab, with `values` that hold the level, and `level`, the path to it."""
    del lab.config["root"]["config"]["data_path"]
    lab.task.clear()
    lab.values = {"level": 1.0}
    if request.param == "lightning":
        lab.plugin(MISBEHAVE + LIGHTNING)
        lab.task["imodel"] = {"_name": "level", "config": lab.values}
        config, lab.level = {"max_epochs": 2}, "imodel.level"
    elif request.param == "steps":
        lab.plugin(MISBEHAVE + STEPS, "levels.py")
        config = {"trainer": "levels.Level", "hyperparameters": lab.values, "max_steps": 4}
        lab.level = "manager.hyperparameters.level"
    elif request.param == "command":
        Path("train.py").write_text(MISBEHAVE + COMMAND)
        config = {"command": [sys.executable, "train.py"], "metrics": {"val_loss": "loss (.+)"}}
        config["args"], lab.level = lab.values, "manager.args.level"
    elif request.param == "function":
        Path("levels.py").write_text(MISBEHAVE + FUNCTION)
        config, lab.level = {"function": "levels.level", "args": lab.values}, "manager.args.level"
    else:
        request.getfixturevalue("engine").image("level", MISBEHAVE + CONTAINER)
        config, lab.level = {"image": "level", "opts": lab.values}, "manager.opts.level"
    lab.task["manager"] = {"_name": request.param, "config": config}
    return lab


def plant(study, name):
    """Leave a failed attempt in the run's folder, and then the file of this name."""
    driver = Train(study.config)
    driver.get_manager = lambda config, name: 1 / 0
    with pytest.raises(ZeroDivisionError):
        driver.run_oneturn(driver.configs[0], "tiny")
    (RUN / "output").mkdir()
    (RUN / "output" / name).touch()


def outcome(folder):
    return [Path(folder, name).read_text() for name in ("history.jsonl", "metrics.json")]


def test_a_run_leaves_the_same_folder_and_is_not_trained_twice(study):
    driver = Train(study.config)
    manager = driver.get_manager(driver.configs[0]["root"], "tiny")
    assert callable(manager.fit) and callable(manager.test)
    (result,) = study.train()
    assert result.state == study.record(RUN)["state"] == "done"
    assert result.metrics["val_loss"] == pytest.approx(1.05, abs=0.05)
    assert {"step", "epoch", "val_loss"} <= study.history(RUN)[-1].keys()
    assert "attempt 1" in (RUN / "log.txt").read_text()
    assert not study.train()[0].trained

    assert study.dlk("train", RUN / "config.json", "save_dir=again").code == 0
    assert outcome("again/tiny") == outcome(RUN)


def test_a_sweep_is_ranked_and_a_diverged_run_never_wins(study):
    result = study.dlk("train", study.write(), "--search", f'{study.level}=[3, "nan", 2]')
    assert result.code == 1 and "diverged" in result.err
    runs = json.loads(study.dlk("results", "runs", "--per-run", "--json").out)
    assert [run["params"][study.level] for run in runs] == [2, 3, "nan"]


def test_another_run_under_the_name_is_refused_with_both_values(study):
    study.train()
    study.values["level"] = 2.5
    with pytest.raises(ConfigError, match=r"level was 1\.0 and is now 2\.5"):
        study.train()
    assert study.train(restart=True)[0].metrics["val_loss"] > 2.5


def test_a_misspelt_parameter_is_refused_before_anything_is_written(study):
    study.task["manager"]["config"]["max_stepz"] = 1
    result = study.dlk("train", study.write())
    assert result.code == 2 and "study.hjson:" in result.err and "max_stepz" in result.err
    assert not Path("runs").exists()


def test_a_failed_run_says_why_and_is_tried_again(study):
    plant(study, "raise")
    result = study.dlk("train", study.write())
    assert result.code == 1 and "the trainer broke" in study.record(RUN)["error"]
    assert "Traceback" in (RUN / "log.txt").read_text()
    shutil.rmtree(RUN / "output")
    assert study.train()[0].state == "done"


def test_a_signal_interrupts_and_the_same_command_ends_as_if_unbroken(study):
    study.train("save_dir=unbroken")
    plant(study, "hold")

    def interrupt():
        study.wait_for((RUN / "output/holding").exists)
        signals.request()

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(SystemExit, match="143"):
        study.train()
    assert study.record(RUN)["state"] == "interrupted"

    shutil.rmtree(RUN / "output")
    study.train()
    assert outcome(RUN) == outcome("unbroken/tiny")


def test_debug_keeps_nothing(study):
    assert study.dlk("train", study.write(), "--debug").code == 0
    assert not Path("runs").exists()


def test_the_manager_in_the_manual_works(lab, repository):
    manual = (repository / "docs/managers.md").read_text()
    lab.plugin(manual.split("```python\n")[-1].split("```")[0])
    del lab.config["root"]["config"]["data_path"]
    lab.config["root"]["task"] = {"manager": {"_name": "bisect", "config": {"square": 2}}}
    assert lab.train()[0].metrics["root"] == pytest.approx(2**0.5)
    with pytest.raises(ConfigError, match="negative"):
        lab.train("manager.square=-1")
