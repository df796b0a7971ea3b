"""Fixtures for the launchers' tests. The clusters exist only under scripts/test-clusters."""

import json
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

VARIABLES = {"ray": "DLK_TEST_RAY", "slurm": "DLK_TEST_SLURM"}


class Sweep:
    """A study of the `counter` plugin, trained by the real command."""

    def __init__(self, lab, launcher):
        if launcher in VARIABLES and VARIABLES[launcher] not in os.environ:
            pytest.skip(f"needs the {launcher} cluster that scripts/test-clusters starts")
        if launcher == "slurm":  # or the tests would submit to, and cancel on, the default cluster
            assert os.environ.get("SLURM_CONF") == os.environ["DLK_TEST_SLURM"]
        self.lab, self.launcher = lab, launcher
        self.settings = {"address": os.environ["DLK_TEST_RAY"]} if launcher == "ray" else {}
        name = "dlk.sweep.launchers.local.Inline" if launcher == "inline" else launcher
        lab.config["_launcher"] = {"_name": name, "config": self.settings}

    def count(self, values, **arguments):
        self.lab.plugin(Path(__file__).with_name("counter.py").read_text(), "counter.py")
        self.lab.config["_focus"] = {"manager.x": "x"}
        self.lab.config["root"] = {
            "_search": {"manager.x": values},
            "config": {"save_dir": "runs", "threads": 1},
            "task": {"manager": {"_name": "counter", "config": {"x": 0, **arguments}}},
        }

    def start(self, *arguments):
        return self.lab.spawn("train", self.lab.write(), *arguments)

    def run(self, *arguments):
        return self.finish(self.start(*arguments))

    @staticmethod
    def finish(process):
        out, err = process.communicate(timeout=200)
        assert "Traceback" not in err, err
        return SimpleNamespace(code=process.returncode, out=out, err=err)

    def of_each(self, key, file="run.json"):
        files = sorted(self.lab.path.glob(f"runs/*/{file}"))
        return {path.parent.name: json.loads(path.read_text())[key] for path in files}

    def await_held(self, process, count=1):
        """The names of the runs that wait half-way, once there are so many."""

        def held():
            assert process is None or process.poll() is None, process.communicate()
            return sorted(path.parent.name for path in self.lab.path.glob("runs/*/held"))

        self.lab.wait_for(lambda: len(held()) >= count)
        return held()

    def close(self):
        self.lab.close()
        if self.launcher == "slurm":
            subprocess.run(["scancel", "--user=root"], check=True)  # on the tests' own controller
            self.lab.wait_for(lambda: not subprocess.check_output(["squeue", "--noheader"]))
