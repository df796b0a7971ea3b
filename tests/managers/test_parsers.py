"""A script gets the value that the run records, whatever parses its flags."""

import json
import shutil
from pathlib import Path

import pytest

import dlk

SCRIPTS = Path(__file__).with_name("scripts")
LIBRARIES = ["argparse", "click", "typer", "fire", "tyro", "jsonargparse", "absl", "hydra"]
DEFAULTS = {"learning_rate": 0.1, "amp": True, "sizes": [8], "name": "plain"}


@pytest.fixture(autouse=True)
def seen(lab):
    """What each start of the script that came as far as training was given."""
    shutil.copy(SCRIPTS / "seen.py", ".")
    file = Path("seen.jsonl")
    return lambda: [*map(json.loads, file.read_text().splitlines())] if file.exists() else []


@pytest.fixture(params=LIBRARIES)
def parsing(request, script):
    pytest.importorskip(request.param)
    command = ["python", "train.py", *["train"] * (request.param == "click")]
    return script(f"with_{request.param}.py", command=command)


def line_of(text):
    return Path("study.hjson").read_text().partition(text)[0].count("\n") + 1


def test_each_parser_holds_the_runs_values(lab, parsing, seen):
    parsing["args"] = {"learning_rate": -1e-5, "amp": False, "sizes": [16, 32], "name": "1.10"}
    lab.train()
    assert seen() == [parsing["args"]]


def test_a_misspelt_flag_is_refused_at_its_line_before_anything_trains(lab, parsing, seen):
    parsing["args"] = {"amp": True, "lerning_rate": 1}
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and not seen() and not Path("runs").exists()
    assert f"study.hjson:{line_of('lerning')}: args.lerning_rate" in result.err
    assert 'Did you mean "learning_rate"' in result.err.replace("-", "_")


@pytest.mark.slow
def test_the_study_that_init_writes_changes_no_default(lab, parsing, seen):
    assert lab.dlk("init", "--script", "train.py", ".").code == 0
    assert not seen()
    dlk.Train("study.hjson").run()
    assert seen() == [DEFAULTS]


def test_however_a_flag_is_declared_it_gets_its_value(lab, script, seen):
    args = {"naive": False, "word": True, "count": False, "flip": False, "tags": ["a", "-b"]}
    args |= {"steps": [1, 2], "depth": 1e3, "n": -3, "shuffle": False}
    script("awkward_flags.py", args=args)
    lab.train()
    assert {key: seen()[0][key] for key in args} == args


@pytest.mark.parametrize(
    ("key", "values", "words"),
    [
        ("stuck", [True, False], "no words give the script False"),
        ("text", ["yes", False], "it has 'False'"),
        ("naive", [True, "false"], "it has True"),
        ("tag", ["wide", "64_32"], "it has 6432"),
        ("whole", [1, 0.5], "it has 0"),
        ("depth", [2, None], "with no flag, it has 8"),
        ("norm", ["batch", "lyer"], "invalid choice: 'lyer'"),
        ("dep", [1, 2], 'Did you mean "depth"'),
    ],
)
def test_a_value_that_would_not_arrive_is_refused_up_front(lab, script, seen, key, values, words):
    script("awkward_flags.py")
    lab.config["root"]["_search"] = {f"manager.args.{key}": values}
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and f"args.{key}: " in result.err and words in result.err
    assert not seen()


def test_a_null_arrives_also_where_it_is_the_only_value(lab, script, seen):
    source = "import argparse, ast, seen\nparser = argparse.ArgumentParser()\n"
    source += "parser.add_argument('--top', type=ast.literal_eval, default=5)\n"
    script(source + "seen.report(**vars(parser.parse_args()))", env={"PYTHONPATH": None})
    lab.train(search=["manager.args.top=[null]"])
    assert seen() == [{"top": None}]


def test_a_parser_that_is_not_given_the_command_line_is_refused(lab, script):
    source = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr')\n"
    script(source + "parser.parse_args([]); print('val loss 1')", args={"lr": 0.1})
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and "args.lr" in result.err and "is not given" in result.err


def test_a_switch_of_clicks_that_is_on_by_default_is_never_left_on(lab, script, seen):
    source = "import click, seen\n@click.command()\n"
    source += "@click.option('--amp', is_flag=True, default=True)\n"
    script(source + "def main(amp): seen.report(amp=amp)\nmain()", args={"amp": False})
    result = lab.dlk("train", lab.write())
    # Under older versions, the flag turns it off.
    assert (result.code, seen()) in [(2, []), (0, [{"amp": False}])]


def test_a_later_stages_flag_is_refused_before_the_first_trains(lab, script, seen):
    script("with_argparse.py")
    lab.config["_stages"] = {"tune": {}, "confirm": {"manager.args.apm": True}}
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and "args.apm" in result.err and not seen()


def test_a_dry_run_and_a_finished_sweep_start_nothing(lab, script):
    source = "import argparse\nopen('starts', 'a').write('.')\n"
    script(source + (SCRIPTS / "with_argparse.py").read_text(), args={"amp": False})
    assert lab.dlk("train", lab.write(), "--dry-run").code == 0 and not Path("starts").exists()
    lab.train()
    lab.train()
    assert Path("starts").read_text() == ".."  # to ask, and to train


@pytest.mark.parametrize("command", [["python", "train.py"], ["sh", "-c", "touch began"]])
@pytest.mark.parametrize("value", [False, [1, 2]])
def test_without_a_parser_a_doubtful_value_is_refused(lab, script, command, value):
    script("open('began', 'w'); print('val loss 1')", command=command, args={"amp": value})
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and "args.amp: dlk finds no parser" in result.err
    assert not Path("began").exists()


def test_behind_a_shell_and_a_launcher_the_run_itself_asks(lab, script, seen):
    Path("run.sh").write_text('python launch.py --name launcher train.py "$@"')
    shutil.copy(SCRIPTS / "launch.py", ".")
    config = script("with_argparse.py", command=["sh", "run.sh"], args={"amp": False, "name": "a"})
    lab.train()
    assert seen() == [DEFAULTS | config["args"]]
    config["args"] = {"apm": False}
    result = lab.dlk("train", lab.write(), "--restart")
    assert result.code == 2 and f"study.hjson:{line_of('apm')}: args.apm" in result.err
    assert 'Did you mean "amp"' in result.err and not Path("runs/tiny").exists()
    assert len(seen()) == 1


def test_seeds_that_the_script_would_not_get_are_refused_and_its_own_are_pooled(lab, script):
    script("awkward_flags.py")
    result = lab.dlk("train", lab.write(), "--search", "seed=[0,1]")
    assert result.code == 2 and 'Add seed: "{seed}"' in result.err
    lab.train(search=["manager.args.seed=[0,1]"])
    assert len(dlk.results("runs")) == 1


def test_init_points_only_what_is_saved_at_the_output(lab, script, seen, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "made-up")
    script("awkward_flags.py")
    assert lab.dlk("init", "--script", "train.py", ".").code == 0
    assert "made-up" not in Path("study.hjson").read_text()
    output = dlk.Train("study.hjson").run()[0].path / "output"
    expected = {"seed": 7, "save": f"{output}/best.pt", "log_dir": str(output), "token": "made-up"}
    expected |= {"data_dir": "data", "model_path": "bert-base", "output": "logits"}
    assert "output-dir" not in Path("study.hjson").read_text()
    assert {key: seen()[0][key] for key in expected} == expected
    assert lab.dlk("init", "--script", "absent.py", "other").code == 2


def test_init_for_a_script_that_overrides_its_globals(lab, script):
    script("with_globals.py")
    shutil.copy(SCRIPTS / "configurator.py", ".")
    assert lab.dlk("init", "--script", "train.py", ".").code == 0
    overrides = ["manager.args.compile=false", "manager.args.dropout=2"]
    (run,) = dlk.Train("study.hjson", overrides=overrides).run()
    assert run.metrics == {"val_loss": 2} and "=" in run.name
    assert (run.path / "output/ckpt.pt").exists()
    assert "dropout" in lab.dlk("train", "study.hjson", "manager.args.dropuot=0").err
