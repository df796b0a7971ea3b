"""A project of a few modules, whose score tells which code and data gave it."""

import json
import sys
from pathlib import Path

import pytest

import dlk

CLIMBER = (Path(__file__).parent / "sources/climber.py").read_text()


class Climb:
    def __init__(self, lab):
        self.lab = lab
        Path("gear").mkdir()
        Path(".cache").mkdir()  # what a run reads there does not count
        Path("gear/__init__.py").touch()
        Path("climber.py").write_text(CLIMBER)
        self.stride(1)
        self.bonus(0)
        self.values = {"trainer": "climber.Climber", "max_steps": 2, "checkpoint_steps": 1}
        self.root = lab.config["root"] = {
            "_name": "climb",
            "config": {"save_dir": "runs", "threads": 1},
            "task": {"manager": {"_name": "steps", "config": self.values}},
        }

    def stride(self, length):
        Path("gear/stride.py").write_text(f"LENGTH = {length}\n")

    def bonus(self, amount):
        Path("gear/late.py").write_text(f"def bonus():\n    return {amount}\n")

    def at_next_step(self, statement):
        Path(".cache/act").write_text(statement)

    def train(self, *arguments, code=0):
        """As the command does, in forks."""
        done = self.lab.dlk("train", self.lab.write(), "--workers", 1, *arguments)
        assert done.code == code, done.err
        return done

    def refusal(self, *arguments):
        return self.train(*arguments, code=2).err

    def heights(self, save_dir="runs"):
        """Of each finished run, by name; a stale one's is in a list."""
        items = json.loads(self.lab.dlk("results", save_dir, "--json", "--per-run").out)
        done = (item for item in items if item["state"] == "done")
        found = {item["name"]: (-item["metrics"]["val_loss"], item.get("stale")) for item in done}
        return {name: [height] if stale else height for name, (height, stale) in found.items()}

    def forget_modules(self):
        """As a new process would not know them."""
        ours = ("climber", "gear", "extra")
        for name in [name for name in sys.modules if name.split(".")[0] in ours]:
            del sys.modules[name]

    @staticmethod
    def again(config, *overrides, **options):
        return dlk.Train(config, overrides=overrides, **options).run()


@pytest.fixture
def climb(lab):
    project = Climb(lab)
    yield project
    project.forget_modules()
