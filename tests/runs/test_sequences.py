"""Whatever a researcher does, in any order, a command that ends well has only true results."""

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
    *("edit_meanwhile", "change_data", "move", "restart", "restart_stale", "restart_stale"),
    *("edit_read_file", "change_variable", "accept", "clean"),
]
BONUS = """import os


def bonus():
    with open("bonus.cfg") as file:
        return int(file.read()) + int(os.environ["BONUS"])
"""


class Researcher:
    def __init__(self, climb, home):
        self.climb, self.home, self.moves = climb, home, 0
        self.seeds, self.steps = 2, 2
        self.finished = set()
        self.is_fresh = False
        """Whether nothing that counts has changed since a command ended well."""
        climb.root["config"] |= {"save_dir": "runs", "data_path": "data"}
        Path("data").mkdir()
        Path("data/a.txt").write_text("100")
        Path("bonus.cfg").write_text("10")
        Path("gear/late.py").write_text(BONUS)
        os.environ["BONUS"] = "1000"

    @property
    def stride(self):
        return eval(Path("gear/stride.py").read_text().partition("=")[2])

    @property
    def true_height(self):
        files = sum(int(Path(name).read_text()) for name in ("data/a.txt", "bonus.cfg"))
        return self.steps * (self.stride + files + int(os.environ["BONUS"]))

    def run(self, **options):
        climb, true = self.climb, self.true_height
        climb.values["max_steps"] = self.steps
        climb.root["_search"] = {"seed": list(range(self.seeds))}
        try:
            climb.lab.train(**options)
        except dlk.ConfigError as refusal:
            assert "stale" in str(refusal) and not self.is_fresh and not options
        except (SystemExit, dlk.SweepFailed):
            self.is_fresh = False
        else:
            assert climb.heights() == {f"seed={seed}": true for seed in range(self.seeds)}
            self.is_fresh = true == self.true_height
        finally:
            Path(".cache/act").unlink(missing_ok=True)

    def act(self, act):
        climb = self.climb
        if act in ("interrupt", "crash", "edit_meanwhile"):
            edit = f"Path('gear/stride.py').write_text('LENGTH = {self.stride + 1}')"
            stop = "import os; os.kill(os.getpid(), 15)"
            climb.at_next_step({"interrupt": stop, "crash": "1 / 0", "edit_meanwhile": edit}[act])
            self.run()
        elif act in ("edit", "undo", "change_data", "edit_read_file", "change_variable"):
            self.change(act)
        elif act == "accept":
            if self.is_fresh:  # and so the edit is harmless, as the researcher says
                Path("gear/stride.py").write_text(Path("gear/stride.py").read_text().strip() + "+0")
                self.run(accept_stale=True)
        elif act == "comment":
            with open("climber.py", "a") as file:
                file.write("# a remark\n")
        elif act == "clean":
            climb.lab.dlk("clean", "runs", "--yes")
        elif act == "move":
            self.moves += 1
            os.rename(Path.cwd(), self.home / f"moved{self.moves}")
            os.chdir(self.home / f"moved{self.moves}")
            climb.lab.path = Path.cwd()
        else:
            self.seeds += act == "widen"
            self.steps += act == "extend"
            self.run(**({act: True} if act.startswith("restart") else {}))
        if act.startswith("restart"):
            self.finished.clear()

    def change(self, act):
        self.is_fresh = False
        if act in ("edit", "undo"):
            self.climb.stride(self.stride + 1 if act == "edit" else 1)
        elif act == "change_variable":
            os.environ["BONUS"] = str(int(os.environ["BONUS"]) + 1000)
        else:
            file = Path("data/a.txt" if act == "change_data" else "bonus.cfg")
            file.write_text(str(int(file.read_text()) * 2))

    def check(self):
        """No result is lost, and those that are not marked agree on what a step gains."""
        if not list(Path("runs").glob("*/run.json")):
            return
        items = json.loads(self.climb.lab.dlk("results", "runs", "--json", "--per-run").out)
        done = [item for item in items if item["state"] == "done"]
        assert self.finished <= {item["name"] for item in done}, "a finished result was lost"
        self.finished = {item["name"] for item in done}
        gains = set()
        for item in (item for item in done if not item.get("stale")):
            folder = Path("runs", item["name"])
            earlier = folder / ".finished" / item["name"]
            record = self.climb.lab.record(earlier if earlier.exists() else folder)
            gains.add(
                item["metrics"]["val_loss"] / record["values"]["task.manager.config.max_steps"]
            )
        assert len(gains) <= 1, "results of different code or data stand side by side, unmarked"


@pytest.mark.slow
def test_every_result_is_true_or_marked(climb, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("BONUS", "0")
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
