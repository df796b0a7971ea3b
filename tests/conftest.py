"""A tiny study that trains for real, and ways to drive it as a user would."""

import copy
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")

REPOSITORY = Path(__file__).parent.parent

TINY = {
    "root": {
        "_name": "tiny",
        "config": {"save_dir": "runs", "data_path": "sklearn:iris", "threads": 1},
        "task": {
            "datamodule": {"_name": "basic", "config": {"train_batch_size": 32}},
            "manager": {"_name": "lightning", "config": {"max_epochs": 2}},
            "imodel": {
                "_name": "classifier",
                "model": {"_name": "mlp", "config": {"hidden": [8], "dropout": 0.2}},
                "optimizer": {"_name": "adamw", "config": {"lr": 0.01}},
            },
        },
    }
}


class Lab:
    """A scratch working directory with `config`, a study of four steps an epoch, to edit."""

    def __init__(self, path, capsys):
        self.path, self._capsys = path, capsys
        self.config = copy.deepcopy(TINY)
        self.task = self.config["root"]["task"]
        self._processes = []

    def write(self, name="study.hjson"):
        (self.path / name).write_text(json.dumps(self.config, indent=2))
        return name

    def plugin(self, source, name="plugin.py"):
        (self.path / name).write_text(source)
        self.config["_plugins"] = [name]

    def train(self, *overrides, **options):
        """In this process; returns the results."""
        from dlk import Train

        return Train(self.config, overrides=overrides, **{"workers": 0} | options).run()

    def dlk(self, *arguments):
        """The `dlk` command, in this process; its workers are real forks."""
        from dlk import cli

        self._capsys.readouterr()
        code = cli.run(cli.app, [str(argument) for argument in arguments])
        return SimpleNamespace(code=code, **self._capsys.readouterr()._asdict())

    def spawn(self, *arguments):
        """The `dlk` command, as a process to send signals to."""
        command = [sys.executable, "-m", "dlk", *map(str, arguments)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self._processes.append(
            subprocess.Popen(command, text=True, start_new_session=True, **pipes)
        )
        return self._processes[-1]

    @staticmethod
    def wait_for(condition, seconds=120):
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.02)

    @staticmethod
    def record(folder):
        return json.loads(Path(folder, "run.json").read_text())

    @staticmethod
    def history(folder):
        return [json.loads(line) for line in Path(folder, "history.jsonl").read_text().splitlines()]

    @staticmethod
    def checkpoint(folder, name="last"):
        import torch

        return torch.load(Path(folder, "checkpoints", f"{name}.ckpt"), weights_only=True)

    def assert_same_bits(self, first, second):
        import torch

        for name in ("history.jsonl", "metrics.json"):
            assert Path(first, name).read_text() == Path(second, name).read_text(), name
        for name in ("best", "last"):
            ours, theirs = self.checkpoint(first, name), self.checkpoint(second, name)
            assert ours["global_step"] == theirs["global_step"]
            torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], rtol=0, atol=0)

    def close(self):
        for process in self._processes:
            process.kill()
            process.communicate()


@pytest.fixture
def lab(tmp_path, monkeypatch, capsys):
    from dlk.registry import catalog

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(
        catalog, "_registered", {k: dict(v) for k, v in catalog._registered.items()}
    )
    lab = Lab(tmp_path, capsys)
    yield lab
    lab.close()


@pytest.fixture
def repository():
    return REPOSITORY


@pytest.fixture
def sweep_on(lab):
    """Makes `lab` a study for the launcher of this name; see tests/clusters/sweeps.py."""
    import runpy

    made = []

    def make(launcher):
        sweep = runpy.run_path(str(REPOSITORY / "tests/clusters/sweeps.py"))["Sweep"]
        made.append(sweep(lab, launcher))
        return made[-1]

    yield make
    for sweep in made:
        sweep.close()
