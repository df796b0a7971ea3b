"""The user's code is part of the record."""

import importlib
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import pytest

import dlk
from dlk.usercode.outdated import is_outdated

SEEDS = "--search", "seed=[0, 1]"


@pytest.mark.parametrize("edit", ["stride", "bonus"])
def test_an_edit_to_any_imported_module_stops_the_command(climb, edit):
    climb.train("seed=0")
    getattr(climb, edit)(5)

    file = {"stride": "gear/stride.py", "bonus": "gear/late.py"}[edit]
    for arguments in (["seed=0"], ["seed=1"], ["seed=0", "manager.max_steps=3"], SEEDS):
        assert f"{file} has changed since seed=0 trained" in climb.refusal(*arguments)
    assert climb.heights() == {"seed=0": 2}


def test_the_runs_that_only_leaves_out_are_marked_until_the_edit_is_undone(climb):
    climb.train(*SEEDS)
    climb.stride(5)
    climb.train(*SEEDS, "--restart-stale", "--only", "seed=1")
    assert climb.heights() == {"seed=0": [2], "seed=1": 10}

    climb.stride(1)
    climb.train("seed=0")
    assert climb.heights() == {"seed=0": 2, "seed=1": [10]}


def test_an_accepted_run_keeps_its_own_code_and_notices_the_next_edit(climb):
    climb.train("seed=0")
    climb.stride("2 - 1")
    climb.train("seed=1", "--accept-stale")
    climb.stride("2 - 1  # a remark")
    climb.train(*SEEDS)

    assert climb.heights() == {"seed=0": 2, "seed=1": 2}
    assert Path("runs/seed=0/plugins/gear/stride.py").read_text() == "LENGTH = 1\n"
    climb.stride(5)
    assert "since seed=0, seed=1 trained" in climb.refusal(*SEEDS)


def test_folders_put_together_by_hand_are_compared_when_they_are_read(climb):
    climb.train("seed=0", "save_dir=first")
    climb.stride(5)
    climb.train("seed=1")
    shutil.move("first/seed=0", "runs")

    assert climb.heights() == {"seed=0": [2], "seed=1": 10}


def test_comments_docstrings_layout_and_other_files_are_no_change(climb):
    Path("plot.py").write_text("WIDTH = 1\n")
    climb.train("seed=0")
    Path("plot.py").write_text("WIDTH = 2\n")
    Path("gear/late.py").write_text(
        '"""Why."""\n\n\ndef bonus(\n):\n  "How."\n  return (0)  # so\n'
    )

    assert "warning" not in climb.train(*SEEDS).err
    assert climb.heights() == {"seed=0": 2, "seed=1": 2}


def test_restart_stale_also_sets_aside_the_runs_that_the_command_does_not_name(climb):
    climb.train(*SEEDS)
    climb.stride(5)

    assert "no part of this command: seed=0" in climb.train("seed=1", "--restart-stale").err
    assert climb.heights() == {"seed=1": 10}
    assert sorted(path.name for path in Path("runs/.replaced").glob("*/*")) == ["seed=0", "seed=1"]


def test_a_run_is_not_stale_for_another_runs_module(climb):
    other = "def make(hyperparameters):\n    return lambda: {'val_loss': -%d}\n"
    Path("other.py").write_text(other % 7)
    both = "--search", 'manager.trainer=["climber.Climber", "other.make"]'
    climb.train(*both)
    Path("other.py").write_text(other % 8)

    assert "since trainer=other.make trained" in climb.refusal(*both)
    climb.train("--search", 'manager.trainer=["climber.Climber"]')


@pytest.mark.parametrize("how", ["fork", "spawn", "inline"])
@pytest.mark.parametrize("act", ["write_text('def bonus(): return 9')", "unlink()"])
def test_all_runs_train_from_the_code_as_the_command_found_it(climb, monkeypatch, how, act):
    climb.at_next_step(f"Path('gear/late.py').{act}; Path('gear/stride.py').{act}")
    if how == "spawn":
        monkeypatch.setattr("dlk.process.devices.can_fork", lambda threads: False)
    climb.lab.train(search=["seed=[0, 1]"]) if how == "inline" else climb.train(*SEEDS)

    assert climb.heights() == {"seed=0": 2, "seed=1": 2}
    assert Path("runs/seed=1/plugins/gear/late.py").read_text().endswith("return 0\n")


def test_a_module_imported_by_a_computed_name_counts_even_if_the_run_is_killed(climb):
    Path("extra.py").write_text("")
    kill = "Path('.cache/act').write_text('import os; os.kill(os.getpid(), 9)')"
    climb.at_next_step(f"import pydoc; pydoc.locate('ext' + 'ra'); {kill}")
    climb.train(code=1)
    Path("extra.py").write_text("CHANGED = True")

    assert "extra.py has changed" in climb.refusal()


def test_a_failed_run_that_saved_nothing_is_fresh_after_the_fix(climb):
    climb.bonus("1 / 0")
    climb.train(code=1)
    climb.bonus(2)
    climb.train()

    assert climb.heights() == {"climb": 6}


OPTIONAL = "try:\n    from extra import LENGTH\nexcept ImportError:\n    LENGTH = 1\n"
ELSEWHERE = """def bonus():
    import sys
    sys.path.append("vendor")
    import extra
    return extra.LENGTH - 1
"""
ROUTES = {
    "a library imports it": (
        {"gear/stride.py": "import pydoc\nLENGTH = pydoc.locate('extra.LENGTH')", "extra.py": 1},
        {"extra.py": 5},
    ),
    "an optional import appears": ({"gear/stride.py": OPTIONAL}, {"extra.py": 5}),
    "an optional import goes": (
        {"gear/stride.py": OPTIONAL.replace("= 1", "= 5"), "extra.py": 1},
        {"extra.py": None},
    ),
    "a module becomes a package": (
        {},
        {"gear/late.py": None, "gear/late/__init__.py": "def bonus(): return 4"},
    ),
    "the run adds its folder": (
        {"gear/late.py": ELSEWHERE, "vendor/extra.py": 1},
        {"vendor/extra.py": 5},
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_counts_however_the_module_comes_in(climb, route):
    for files, code in zip(ROUTES[route], (0, 2), strict=True):
        for file, text in ((Path(name), text) for name, text in files.items()):
            file.parent.mkdir(exist_ok=True)
            content = f"LENGTH = {text}" if isinstance(text, int) else text
            file.write_text(content) if content else file.unlink()
        for _ in range(2):
            climb.forget_modules()
            climb.train(code=code)

    assert climb.heights() == {"climb": 2}


def test_each_plugin_counts_even_beside_a_namesake(climb):
    def restarts(*plugins):
        climb.lab.config["_plugins"] = [f"{folder}/setup.py" for folder in plugins]
        climb.train("--restart-stale")
        return len(list(Path("runs").glob(".replaced/*/*")))

    for folder in "ab":
        Path(folder).mkdir()
        Path(folder, "setup.py").write_text(f"import gear\ngear.NAME = '{folder}'")
    assert [restarts("a"), restarts("a", "b"), restarts("a", "b")] == [0, 1, 1]
    Path("a/setup.py").write_text("import gear\ngear.NAME = 'c'")
    assert [restarts("a", "b"), restarts("a")] == [2, 3]


def test_a_plugin_that_offers_another_choice_leaves_the_earlier_runs_fresh(climb):
    climb.train()
    Path("extra.py").write_text("WIDTH = 3\n")
    offer = 'import dlk, extra\n\n@dlk.register("model", "wide")\nclass Wide:\n    pass\n'
    for plugins in (["offer.py"], []):
        Path("offer.py").write_text(offer)
        climb.lab.config["_plugins"] = plugins
        climb.train("seed=1" if plugins else "seed=2")
    climb.train("seed=1")

    assert climb.heights() == {"climb": 2, "seed=1": 2, "seed=2": 2}


def test_a_file_name_does_not_bring_in_the_module_of_that_name(climb):
    climb.values["hyperparameters"] = {"notes": "extra.txt"}
    climb.train()
    Path("extra.py").write_text("WIDTH = 3\n")
    sys.path.insert(0, os.getcwd())
    importlib.import_module("extra")
    climb.train()

    assert climb.heights() == {"climb": 2}


def test_a_kill_does_not_lose_the_folder_that_a_run_imported_from(climb):
    Path("vendor").mkdir()
    Path("vendor/extra.py").write_text("LENGTH = 1")
    Path("gear/late.py").write_text(ELSEWHERE)
    kill = "import os; os.kill(os.getpid(), 9)"
    climb.at_next_step(f"Path('.cache/act').write_text({kill!r})")
    climb.train(code=1)
    climb.train()

    assert climb.heights() == {"climb": 2}


NOTEBOOKS = "LR = 1\ndef old(): ...\nclass Net:\n    def step(self):\n        return 1\n"


@pytest.mark.parametrize(
    ("was", "now", "reloads", "expected"),
    [
        ("def old(): ...", "def new(): return 2", True, False),
        ("return 1", "'A docstring.'\n        return 1", False, False),
        ("LR = 1", "LR = 1\nfrom math import pi as LR", True, False),
        ("return 1", "return 1\n    def on_epoch_end(self): ...", False, True),
        ("return 1", "return 2", False, True),
    ],
)
def test_which_edits_outdate_a_module_in_memory(tmp_path, was, now, reloads, expected):
    file, module = tmp_path / "net.py", types.ModuleType("net")
    file.write_text(text := NOTEBOOKS.replace(was, now))
    for each in [NOTEBOOKS, text][: 1 + reloads]:
        exec(compile(each, str(file), "exec"), vars(module))

    assert is_outdated(module, str(file), text.encode()) == expected


def test_runs_share_one_copy_of_each_file(climb):
    climb.train(*SEEDS)
    assert Path("runs/seed=0/plugins/climber.py").samefile("runs/seed=1/plugins/climber.py")
    assert sorted(os.listdir("runs")) == ["seed=0", "seed=1"]


NET = (Path(__file__).parent / "sources/code_net.py").read_text()


@pytest.fixture
def shifted(lab):
    Path("parts").mkdir()
    Path("parts/shift.py").write_text("SHIFT = 0\n")
    Path("parts/scale.py").write_text("SCALE = 1\n")
    Path("rows.csv").write_text("x,label\n" + "".join(f"{i / 7},{i / 3}\n" for i in range(30)))
    lab.plugin(NET, "net.py")
    lab.config["root"]["config"]["data_path"] = "rows.csv"
    lab.task["imodel"] = {"_name": "regressor", "model": {"_name": "shifted"}}
    yield lab
    for name in ("parts", "parts.shift", "parts.scale"):
        sys.modules.pop(name, None)


def test_a_folder_predicts_with_its_own_code(shifted):
    [run] = shifted.train()
    before = dlk.Predict(run.path).run([{"x": 1.0}])
    Path("parts/shift.py").write_text("SHIFT = 1000\n")
    Path("parts/scale.py").write_text("SCALE = 1000\n")
    [edited] = shifted.train("save_dir=edited")

    assert dlk.Predict(run.path).run([{"x": 1.0}]) == before
    assert dlk.Predict(edited.path).run([{"x": 1.0}]) != before
    shutil.rmtree("parts")
    os.remove("net.py")
    assert dlk.Predict(run.path).run([{"x": 1.0}]) == before


def test_predicting_says_when_the_folders_copy_was_edited(shifted, capsys):
    [run] = shifted.train()
    (run.path / "plugins/parts/shift.py").write_text("SHIFT = 5\n")
    dlk.Predict(run.path)

    assert "copy of parts/shift.py is gone or edited" in capsys.readouterr().err


def test_a_component_that_moves_to_another_file_is_still_compared(shifted):
    [run] = shifted.train()
    shifted.plugin(NET, "same.py")
    shifted.train()
    assert not shifted.record(run.path)["stale"]

    shifted.plugin(NET.replace("* SCALE", "/ SCALE"), "other.py")
    with pytest.raises(dlk.ConfigError, match="stale"):
        shifted.train()


def test_a_module_that_the_caller_imported_before_an_edit_is_recorded_as_it_runs(climb, capsys):
    sys.path.insert(0, os.getcwd())
    try:
        importlib.import_module("climber")
        climb.lab.train("seed=0")
        climb.stride(5)
        climb.lab.train("seed=1")
    finally:
        sys.path.remove(os.getcwd())

    assert "stride.py changed after this process had imported it" in capsys.readouterr().err
    assert Path("runs/seed=1/plugins/gear/stride.py").read_text() == "LENGTH = 1\n"


@pytest.mark.parametrize("edit", ["stride", "bonus"])
def test_an_edit_between_the_callers_import_and_its_first_run_is_noticed(climb, capsys, edit):
    sys.path.insert(0, os.getcwd())
    try:
        importlib.import_module("climber"), importlib.import_module("gear.late")
        getattr(climb, edit)(5)
        climb.lab.train()
    finally:
        sys.path.remove(os.getcwd())
    assert "changed after this process had imported it" in capsys.readouterr().err

    climb.forget_modules()
    assert "stale" in climb.refusal()


def test_running_a_train_object_again_says_that_it_has_the_old_code(climb, capsys):
    train = dlk.Train(climb.lab.write(), workers=1)
    train.run()
    climb.stride(5)
    train.run()

    assert "stride.py changed after this process had imported it" in capsys.readouterr().err


SCRIPT = """
import functools

import dlk

SCORE = {score}
BONUS = {{"all": [{bonus}]}}


@functools.cache
def score(value=SCORE):
    return value + BONUS["all"][0]


@dlk.register("manager", "here")
class Here:
    def fit(self, model, datamodule):
        self.seeds = None

    def test(self, model, datamodule):
        return {{"val_loss": -score()}}


task, seeds = {{"manager": {{"_name": "here"}}}}, "{seeds}"
dlk.Train({{"root": {{"task": task}}}}, search=["seed={seeds}"], restart_stale=True).run()
"""


def test_a_script_counts_by_what_its_components_use(climb):
    def run(score, seeds, bonus=0):
        Path("script.py").write_text(SCRIPT.format(score=score, seeds=seeds, bonus=bonus))
        done = subprocess.run([sys.executable, "script.py"], check=True, capture_output=True)
        assert b"had imported" not in done.stderr
        return climb.heights()

    run(1, [0])
    assert run(1, [0, 1]) == {"seed=0": 1, "seed=1": 1}
    assert run(2, [0, 1, 2]) == {"seed=0": 2, "seed=1": 2, "seed=2": 2}
    assert run(2, [0], bonus=5) == {"seed=0": 7}


def test_a_copied_project_uses_its_own_files(climb, monkeypatch):
    climb.lab.plugin("import gear.stride\n")
    climb.train()
    home = Path.cwd()
    shutil.copytree(home, home.with_name(f"{home.name}-copy"))
    climb.stride(100)
    monkeypatch.chdir(home.with_name(f"{home.name}-copy"))
    climb.stride(5)
    [beside] = climb.again("runs/climb", "seed=2")
    [run] = climb.again("runs/climb", "seed=1", restart_stale=True)

    assert beside.metrics["val_loss"] == -2  # the code of the run that it is ranked with
    assert run.metrics["val_loss"] == -10
    assert f"{home}/" not in (run.path / "config.json").read_text()


def test_a_folder_without_its_project_trains_with_its_own_code(climb, monkeypatch):
    climb.train()
    away = Path.cwd().with_name(f"{Path.cwd().name}-away")
    shutil.copytree("runs", away / "runs")
    climb.stride(100)
    monkeypatch.chdir(away)

    assert climb.again("runs/climb", "seed=1")[0].metrics["val_loss"] == -2
