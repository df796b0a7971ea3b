"""Compared axes and stages in the leaderboard, and the table for a paper."""

import csv
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import dlk
from dlk.errors import ConfigError
from dlk.report import leaderboard
from dlk.weights.locate import find_run

NAMES = ["[x] & 50% #1_a", '*{\\}~^$<|>"', "a--b\n`c`", "naïve λ 中文 🙂 ð", "=1+1"]


def around(mean):
    """Three validation losses. The fixture's test loss is 10 less each."""
    return [mean - 0.01, mean, mean + 0.01]


@pytest.fixture
def paper(sweep):
    for variant, losses in [
        ("ours", around(3)),
        ("near", around(2.995)[::-1]),
        ("base", around(1)),
    ]:
        for data, offset in [("easy", 0), ("hard", 5)]:
            for lr in (0.1, 0.2):
                worse = (lr == 0.1) == (data == "hard")
                sweep.cell([offset + worse + loss for loss in losses], variant, data, lr=lr)
    return sweep


def cells(cli, *words):
    lines = cli("table", *words, "--markdown").stdout.splitlines()
    return [
        [cell.strip() for cell in line.split(" | ")]
        for line in (x[2:-2] for x in lines if x[:2] == "| " and x[2:5] != "---")
    ]


def test_each_group_has_its_own_ranking_and_winner(paper, cli):
    shown = cli("results", paper.path, "--json")
    winners = [
        (i["group"], i["params"]["optimizer.lr"])
        for i in json.loads(shown.stdout)
        if i["rank"] == 1
    ]
    assert winners == [
        ({"variant": variant, "data_path": data}, lr)
        for variant in ("ours", "near", "base")
        for data, lr in [("easy", 0.1), ("hard", 0.2)]
    ]
    assert shown.stderr == ""
    assert paper.text().count("Winner: lr=") == 6
    assert "not comparable" not in paper.text()
    frame = dlk.results(paper.path)
    assert list(frame.groupby("group")["rank"].max()) == [2] * 6


def test_a_sweeps_folder_stands_for_no_run_if_it_has_several_winners(paper):
    with pytest.raises(ConfigError, match=r"(?s)6 groups.*variant=ours, data_path=easy: .*run0000"):
        find_run(paper.path, for_training=True)


def test_stages_are_shown_in_turn_and_the_last_gives_the_winner(sweep, cli):
    tune, confirm = sweep.stages("tune", "confirm")
    tune.add(0.1, lr=0.1)
    tune.add(0.2, lr=0.2)
    with pytest.raises(ConfigError, match="last stage, and holds no runs"):
        find_run(sweep.path, for_training=False)
    assert "confirm has no runs yet" in cli("table", sweep.path).stderr

    first, *_ = confirm.seeds(around(0.3), lr=0.1)
    assert find_run(sweep.path, for_training=False).path == first.path
    assert re.search("(?s)Stage tune.*Winner.*Stage confirm.*over 3 seeds", sweep.text())
    items = json.loads(cli("results", sweep.path, "--json").stdout)
    assert [(i["stage"], i["rank"]) for i in items] == [("tune", 1), ("tune", 2), ("confirm", 1)]
    assert list(dlk.results(sweep.path, per_run=True)["stage"]) == ["tune"] * 2 + ["confirm"] * 3
    items = json.loads(cli("table", sweep.path, "--json").stdout)
    assert [(i["stage"], i["n"]) for i in items] == [("tune", 1), ("confirm", 3)]


def test_a_cell_is_chosen_on_validation_and_shown_on_test(paper, cli):
    assert cells(cli, paper.path) == [
        ["variant", "easy", "hard"],
        ["ours", "**7.0000 ± 0.0100**", "**2.0000 ± 0.0100**"],
        ["near", "**7.0050 ± 0.0100**", "**2.0050 ± 0.0100**"],
        ["base", "9.0000 ± 0.0100", "4.0000 ± 0.0100"],
    ]
    assert re.search(
        "test_loss.* n = 3 seeds.*chosen by mean val_loss", cli("table", paper.path).stdout
    )
    assert json.loads(cli("table", paper.path, "--json").stdout)[0] == {
        "group": {"variant": "ours", "data_path": "easy"},
        "params": {"optimizer.lr": 0.1, "variant": "ours", "data_path": "easy"},
        "mean": pytest.approx(7),
        "sd": pytest.approx(0.01),
        "n": 3,
        "tried": 2,
        "runs": ["run0000", "run0001", "run0002"],
    }
    rows = list(csv.DictReader(io.StringIO(cli("table", paper.path, "--csv").stdout)))
    assert [(r["variant"], float(r["mean"]), r["bold"]) for r in rows[::4]] == [
        ("ours", pytest.approx(7), "true"),
        ("base", pytest.approx(9), "false"),
    ]


def test_the_axes_and_the_metric_can_be_chosen(paper, cli):
    turned = cells(cli, paper.path, "--rows", "data_path")
    assert turned[0] == ["data_path", "ours", "near", "base"]
    assert turned == cells(cli, paper.path, "--columns", "variant")
    assert "used different data" in cli("table", paper.path, "--rows", "data_path").stdout
    assert cells(cli, paper.path, "--metric", "val_loss")[3][1] == "**1.0000 ± 0.0100**"
    for words, message in {
        "--rows optimizer.lr": "compared axes are: variant, data_path",
        "--rows variant --columns variant": "both the rows and the columns",
        "--metric test_los": 'Did you mean "test_loss"',
        "--latex --csv": "cannot be combined",
    }.items():
        with pytest.raises(ConfigError, match=message):
            cli("table", paper.path, *words.split())


def test_bold_follows_the_metrics_own_direction_or_is_left_out(sweep, cli):
    for variant, value in [("low", 1), ("high", 2)]:
        sweep.cell([0.1], variant, metrics={"test_f1": value, "test_spin": value})

    def bold(*words):
        return [name for name, cell in cells(cli, sweep.path, "--metric", *words) if "**" in cell]

    assert (bold("test_f1"), bold("test_spin"), bold("test_spin", "--mode", "min")) == (
        ["high"],
        [],
        ["low"],
    )


def test_each_data_set_can_have_its_own_monitor(sweep, cli):
    for variant, value in [("a", 1), ("b", 2)]:
        sweep.cell([value], variant, "prices")
        metrics = {"val_f1": value, "test_f1": value}
        sweep.cell([None], variant, "labels", metrics=metrics, monitor="val_f1", mode="max")
    assert cells(cli, sweep.path)[1:] == [["a", "9", "1"], ["b", "**8**", "**2**"]]
    items = json.loads(cli("table", sweep.path, "--json").stdout)
    assert [item["metric"] for item in items] == ["test_loss", "test_f1"] * 2
    assert "mixes metrics" in cli("table", sweep.path, "--columns", "variant").stdout


def test_a_cell_that_is_not_final_says_so_and_is_never_bold(sweep, cli):
    sweep.cell(around(1), "whole")
    sweep.cell(around(0)[:2], "unstarted")
    sweep.cell(around(0), "tuning")
    sweep.cell([None], "tuning", lr=0.5, state="interrupted")
    sweep.cell([None] * 3, "dead", state="failed")
    *_, last = sweep.cell(around(0), "lucky")
    last.write_metrics({"val_loss": None})
    sweep.cell([1, 1.01], "short", stale=True)
    sweep.plan({"group": {"variant": "whole"}}, {"group": {"variant": "unstarted"}, "runs": ["x"]})
    assert cells(cli, sweep.path)[1:] == [
        ["whole", "**9.0000 ± 0.0100 (n=3)**"],
        ["unstarted", "*10.0050 ± 0.0071 (incomplete: 1 run to go)*"],
        ["tuning", "*10.0000 ± 0.0100 (incomplete: 1 run to go)*"],
        ["dead", "*incomplete: 3 failed*"],
        ["lucky", "*10.0050 ± 0.0071 (incomplete: 2 of 3 seeds)*"],
        ["short", "8.9950 ± 0.0071 (n=2; stale)"],
    ]
    items = json.loads(cli("table", sweep.path, "--json").stdout)
    assert [item.get("incomplete") for item in items] == [None, True, True, True, True, None]
    assert (items[3]["mean"], items[3]["n"], items[5]["stale"]) == (None, 0, True)
    assert "**" not in cli("table", sweep.path, "--markdown", "--mode", "max").stdout


def test_the_caption_says_what_has_no_cell_to_show_it(sweep, cli):
    tune, confirm = sweep.stages("tune", "confirm")
    for variant in "ab":
        tune.cell([0.1], variant)
    tune.cell([None], "b", lr=0.5, state="failed")
    confirm.cell([0.1], "a", follows=[{"stage": "tune", "group": {"variant": "a"}, "setting": "x"}])
    words = "(?s)did not win, 1 run failed.*Stage confirm.*no runs for 1 group of stage tune"
    assert re.search(words, cli("table", sweep.path).stdout)
    tune.cell([None], "a", lr=0.5, state="interrupted")
    words = "winner in stage tune, chosen by mean val_loss.*stage tune has runs to go in 1 group"
    assert re.search(words, cli("table", confirm.path).stdout)


@pytest.fixture
def study(lab):
    """A real study of two variants, whose runs take no time."""
    Path("toy.py").write_text(
        "def make(h):\n    return lambda: {'val_loss': h['x'] + h['by'], 'test_loss': h['by']}\n"
    )
    steps = {"trainer": "toy.make", "hyperparameters": {"x": 0.0, "by": 0}, "max_steps": 1}
    task = {"manager": {"_name": "steps", "config": steps}}
    lab.config = {
        "_variants": {"zebra": {}, "aardvark": {"manager.hyperparameters.by": 1}},
        "root": {"_name": "toy", "config": {"save_dir": "runs"}, "task": task},
    }
    return lab


def test_a_real_grid_keeps_its_order_and_knows_what_has_not_started(study, cli):
    study.config["root"]["_search"] = {"manager.hyperparameters.x": [1.0, 2.0]}
    assert study.dlk("train", study.write(), "--only", "*zebra*x=2*").code == 0
    assert cells(cli, "runs")[1:] == [["zebra", "*0.0000 (incomplete: 1 run to go)*"]]
    assert "1 group not started" in cli("table", "runs").stdout
    for words in ([], ["variant=aardvark"]):
        assert study.dlk("train", study.write(), *words).code == 0
        assert cells(cli, "runs")[1:] == [["zebra", "**0.0000**"], ["aardvark", "1.0000"]]
    Path("runs/.plan.json").write_text("[{}, 1]")
    assert ".plan.json: cannot be read" in cli("table", "runs").stderr


def test_a_real_sampler_records_its_range_and_its_trials(study, cli):
    study.config["root"]["_search"] = {"manager.hyperparameters.x": "uniform(100, 200)"}
    study.config["_sampler"] = {"_name": "random", "config": {"trials": 2}}
    assert study.dlk("train", study.write()).code == 0
    zebra, _ = leaderboard.load(Path("runs")).groups
    assert zebra.plan.ranges["manager.hyperparameters.x"] == ["uniform", 100, 200]
    shutil.rmtree(zebra.winner.path)
    assert cells(cli, "runs")[1:] == [
        ["zebra", "*0.0000 (incomplete: 1 trial to go)*"],
        ["aardvark", "1.0000"],
    ]


@pytest.fixture
def odd(sweep):
    for name in NAMES:
        sweep.cell([0.1], name, name, metrics={"test_#1%": 1})
    return sweep


def test_names_stay_text_in_every_format(odd, cli):
    assert cells(cli, odd.path)[2][0] == r'\*{\\}\~^\$\<\|\>"'
    assert NAMES[0] in cli("table", odd.path).stdout
    rows = csv.DictReader(io.StringIO(cli("table", odd.path, "--csv").stdout, newline=""))
    assert [row["variant"] for row in rows] == [*NAMES[:-1], "'=1+1"]
    source = cli("table", odd.path, "--latex").stdout
    assert source.isascii()
    assert r"{[}x{]} \& 50\% \#1\_a" in source
    assert r"na{\"\i}ve \ensuremath{\lambda} {[}U+4E2D{]}" in source


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_the_latex_compiles_with_booktabs_alone(odd, cli, tmp_path):
    odd.cell([0.1], "".join(map(chr, range(1, 0x190))), "".join(map(chr, range(0x390, 0x3D0))))
    source = cli("table", odd.path, "--latex", "--metric", "test_#1%").stdout
    (tmp_path / "paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{source}\end{{document}}"
    )
    words = ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(words, cwd=tmp_path, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
