"""Whatever a researcher does, in any order, each result shown is true or is marked."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import dlk

ACTS = [
    *("run", "run", "interrupt", "crash", "widen", "extend", "edit", "undo", "comment"),
    *("edit_meanwhile", "change_data", "move", "restart", "restart_stale"),
]


class Researcher:
    def __init__(self, climb, home):
        self.climb, self.home, self.moves = climb, home, 0
        self.seeds, self.steps, self.stride, self.data = 2, 2, 1, 100
        self.gains = {}
        """What the data adds to each step, by its hash."""
        self.finished = set()
        climb.root["config"] |= {"save_dir": "runs", "data_path": "data"}
        Path("data").mkdir()
        Path("data/a.txt").write_text("100")

    def run(self, **options):
        climb = self.climb
        climb.values["max_steps"], climb.root["_search"] = self.steps, {"seed": self.seed_list}
        try:
            results = climb.lab.train(**options)
        except dlk.ConfigError as refusal:
            assert "the data changed" in str(refusal) and not options.get("restart")
            return None
        except (SystemExit, dlk.SweepFailed):
            results = None
        finally:
            Path("act").unlink(missing_ok=True)
        for name in self.names:
            if Path("runs", name, "run.json").exists():
                self.gains.setdefault(climb.lab.record(f"runs/{name}")["hashes"]["data"], self.data)
        return results

    @property
    def seed_list(self):
        return list(range(self.seeds))

    @property
    def names(self):
        return [f"seed={seed}" for seed in self.seed_list]

    def act(self, act):
        climb = self.climb
        if act in ("interrupt", "crash", "edit_meanwhile"):
            edit = f"Path('gear/stride.py').write_text('LENGTH = {self.stride + 1}')"
            stop = "import os; os.kill(os.getpid(), 15)"
            climb.at_next_step({"interrupt": stop, "crash": "1 / 0", "edit_meanwhile": edit}[act])
            self.run()
            self.stride = int(Path("gear/stride.py").read_text().split()[2])
        elif act in ("edit", "undo"):
            self.stride = self.stride + 1 if act == "edit" else 1
            climb.stride(self.stride)
        elif act == "comment":
            with open("climber.py", "a") as file:
                file.write("# a remark\n")
        elif act == "change_data":
            self.data += 100
            Path("data/a.txt").write_text(str(self.data))
        elif act == "move":
            self.moves += 1
            os.rename(Path.cwd(), self.home / f"moved{self.moves}")
            os.chdir(self.home / f"moved{self.moves}")
            climb.lab.path = Path.cwd()
        else:
            self.seeds += act == "widen"
            self.steps += act == "extend"
            options = {act: True} if act.startswith("restart") else {}
            if self.run(**options):
                self.check_against_today(everything=bool(options))
        if act.startswith("restart"):
            self.finished.clear()

    def check_against_today(self, everything):
        """After a command that ended well, what is unmarked is what today's project gives."""
        heights, true = self.climb.heights(), self.steps * (self.stride + self.data)
        for name in self.names:
            assert heights[name] == true or (isinstance(heights[name], list) and not everything)

    def check(self):
        if not list(Path("runs").glob("*/run.json")):
            return
        items = json.loads(self.climb.lab.dlk("results", "runs", "--json", "--per-run").out)
        done = [item for item in items if item["state"] == "done"]
        assert self.finished <= {item["name"] for item in done}, "a finished result was lost"
        self.finished = {item["name"] for item in done}
        strides = set()
        for item in (item for item in done if not item.get("stale")):
            folder = Path("runs", item["name"])
            earlier = folder / ".finished" / item["name"]
            folder = earlier if earlier.exists() else folder
            record = self.climb.lab.record(folder)
            stride = int((folder / "plugins/gear/stride.py").read_text().split()[2])
            steps = record["values"]["task.manager.config.max_steps"]
            assert -item["metrics"]["val_loss"] == steps * (
                stride + self.gains[record["hashes"]["data"]]
            )
            strides.add(stride)
        assert len(strides) <= 1, "results of different code stand side by side, unmarked"


@pytest.mark.slow
def test_every_result_is_true_or_marked(climb, tmp_path_factory):
    template = Path.cwd()

    @settings(
        max_examples=int(os.environ.get("DLK_TEST_SEQUENCES", 15)),
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.sampled_from(ACTS), min_size=6, max_size=14))
    def play(acts):
        home = tmp_path_factory.mktemp("sequence")
        os.chdir(shutil.copytree(template, home / "project"))
        climb.lab.path = Path.cwd()
        researcher = Researcher(climb, home)
        for act in ["run", *acts, "run"]:
            researcher.act(act)
            researcher.check()

    play()
