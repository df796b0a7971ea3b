"""`dlk compare`, `dlk-train --against`, and the error rates of their test."""

import json
import random
import shutil
import statistics
import sys
from pathlib import Path

import pytest

from dlk.report.comparison import Differences
from dlk.report.noise import paired_verdict
from dlk.runs.folder import RunFolder


def sequential(rng, gain, most, draw):
    """The verdict at which `--against` would stop. `draw` gives the noise of a pair."""
    a, b = [], []
    for _ in range(most):
        old, new = draw(rng)
        a.append(old)
        b.append(new + gain)
        if (verdict := paired_verdict(a, b, "max")).word != "undecided":
            break
    return verdict


def independent(draw, ratio=1):
    return lambda rng: (draw(rng), ratio * draw(rng))


def correlated(r):
    return lambda rng: (x := rng.gauss(), r * x + (1 - r * r) ** 0.5 * rng.gauss())


NOISES = {
    "normal": correlated(0),
    "skewed": independent(lambda rng: rng.expovariate(1)),
    "discrete": independent(lambda rng: sum(rng.random() < 0.9 for _ in range(20)) / 20),
    "doubled": independent(random.Random.gauss, 2),
    "shared": correlated(0.9),
    "opposed": correlated(-0.3),
}


@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.slow
def test_an_edit_that_changes_only_the_noise_rarely_gets_a_verdict(noise):
    rng = random.Random(0)
    verdicts = [sequential(rng, 0, 20, NOISES[noise]).word for _ in range(4000)]
    rate = 1 - verdicts.count("undecided") / len(verdicts)
    print(f"{noise} noise: false verdicts {rate:.3f}")
    assert rate <= (0.08 if noise == "opposed" else 0.05)  # the manual states that limit


@pytest.mark.parametrize(
    ("noise", "gain", "seeds", "most_pairs", "edits"),
    [
        ("normal", 1.5, 10, 8, 20_000),  # so near the target, it takes many
        ("normal", 1.5, 16, 9, 2000),
        ("shared", 1.5, 10, 6, 2000),
        ("shared", 1.5 * 0.2**0.5, 10, 8, 2000),
    ],
    ids=["1.5 sd of a score", "with more seeds", "with shared noise", "1.5 sd of a difference"],
)
@pytest.mark.slow
def test_a_gain_is_found_four_times_in_five_on_few_seeds(noise, gain, seeds, most_pairs, edits):
    rng = random.Random(0)
    verdicts = [sequential(rng, gain, seeds, NOISES[noise]) for _ in range(edits)]
    rate = statistics.fmean(each.word == "better" for each in verdicts)
    pairs = statistics.fmean(each.n for each in verdicts)
    print(f"{noise} noise, a gain of {gain:.2f}, {seeds} seeds: {rate:.3f} on {pairs:.1f} pairs")
    assert rate >= 0.8 and pairs <= most_pairs
    assert statistics.fmean(each.word == "worse" for each in verdicts) < 0.001


def test_the_verdict_follows_the_mode_and_the_margin():
    a = [1.0, 1.3, 0.8, 1.1, 0.9, 1.2]
    b = [value + 0.5 + index / 100 for index, value in enumerate(a)]
    assert [paired_verdict(a, b, mode).word for mode in ("max", "min")] == ["better", "worse"]
    assert [paired_verdict(a, b, "max", margin).word for margin in (0.5, 1)] == ["better", "same"]
    assert [paired_verdict(a, a, "max", margin).word for margin in (None, 0)] == [
        "undecided",
        "same",
    ]
    assert paired_verdict([1.0] * 9, [2.0] * 9, "max") == ("undecided", 1, None, 9)


@pytest.fixture
def study(lab):
    shutil.copy(Path(__file__).with_name("noisy.py"), ".")
    manager = {"_name": "function", "config": {"function": "noisy.train", "args": {"width": 1}}}
    lab.config["root"] = {
        "_search": {"seed": "range(12)"},
        "config": {"save_dir": "runs"},
        "task": {"manager": manager},
    }
    lab.go = lambda *words: lab.dlk("train", lab.write(), *words)
    return lab


def edit(old, new):
    Path("noisy.py").write_text(Path("noisy.py").read_text().replace(old, new))


def calls():
    return Path("calls.txt").read_text().splitlines()


def compared(lab, *words):
    result = lab.dlk("compare", *words, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def test_compare_shows_the_values_and_the_diff_and_gives_a_verdict(study):
    study.go("--search", "seed=range(6)")
    edit("STREAM = 1", "STREAM = 2")
    study.go("--search", "seed=range(7)", "save_dir=new", "manager.args.width=2")
    found = compared(study, "runs", "new")
    assert (found["verdict"], found["n"], found["files"]) == ("better", 6, ["noisy.py"])
    assert found["values"] == {"task.manager.config.args.width": [1, 2]}
    assert found["interval"][0] < found["difference"] < found["interval"][1] < -0.5
    lines = study.dlk("compare", "new", "runs").out.splitlines()
    assert {"-STREAM = 2", "+STREAM = 1"} <= set(lines)
    assert lines[-3].startswith("runs is worse than new: val_loss ")
    assert lines[-1] == "Changed: noisy.py, manager.args.width 2 -> 1."
    lone = compared(study, "runs/seed=0", next(Path("new").glob("*seed=0*")))
    assert (lone["verdict"], lone["n"], lone["interval"]) == ("undecided", 1, [None, None])


@pytest.mark.parametrize("manager", ["function", "command"])
def test_against_leads_from_stale_runs_to_a_verdict_on_few_seeds(study, manager):
    if manager == "command":
        command = [sys.executable, "noisy.py", "--seed", "{seed}"]
        study.config["root"]["task"]["manager"] = {"_name": manager, "config": {"command": command}}
    assert study.go("--search", "seed=range(2)").code == 0
    edit("GAIN = 0", "GAIN = 2")
    edit("STREAM = 1", "STREAM = 2")
    assert "dlk-train study.hjson --against runs" in study.go().err
    asked = study.go("--against", "runs")
    assert asked.code == 0, asked.err
    assert asked.out.startswith("runs-edit1 is better than runs") and asked.out.count("\n") == 3
    found = compared(study, "runs", "runs-edit1")
    assert found["verdict"] == "better" and 2 < found["n"] < 6
    assert sorted(calls()) == [f"{gain} {seed}" for gain in (0, 2) for seed in range(found["n"])]
    assert json.loads(study.go("--against", "runs", "--json").out) == found
    assert len(calls()) == 2 * found["n"]

    edit("GAIN = 2", "GAIN = 0")
    assert study.go("--against", "runs-edit1").out.startswith("runs-edit2 is worse than runs-edit1")


def test_against_stops_early_where_an_edit_changes_no_bit(study):
    study.go("--search", "seed=range(4)")
    edit("10 - GAIN", "10.0 - GAIN")
    said = study.go("--against", "runs").out
    assert "runs-edit1 scores exactly as runs" in said and "on each of 3 seeds" in said
    assert "is the same as" in study.go("--against", "runs", "--margin", 0.01).out


def test_a_side_that_lost_a_run_cannot_win(study):
    study.go("--search", "seed=range(8)")
    edit("GAIN = 0", "GAIN = 2")
    edit("    return", "    assert seed != 1\n    return")
    assert study.go("--against", "runs", "save_dir=new").code == 1
    assert len(calls()) == 10
    study.go("--search", "seed=range(8)", "save_dir=new")
    assert compared(study, "runs", "new")["verdict"] == "undecided"
    assert compared(study, "new", "runs")["verdict"] == "undecided"
    assert "no score: new/seed=1" in study.dlk("compare", "runs", "new").out


def test_an_edit_that_crashes_keeps_one_folder_until_it_is_mended(study):
    study.go("--search", "seed=range(6)")
    edit("10 - GAIN", "10 / GAIN")
    assert [study.go("--against", "runs").code for _ in range(2)] == [1, 1]
    edit("GAIN = 0", "GAIN = 2")
    assert study.go("--against", "runs").out.startswith("runs-edit1 is better")


def test_a_verdict_says_when_it_favours_a_winner_on_the_seeds_that_chose_it(study):
    study.go("--search", "seed=range(6)", "--search", "manager.args.width=[2,3]")
    same = study.go("--against", "runs", "save_dir=same")
    fresh = study.go("--against", "runs", "save_dir=fresh", "--search", "seed=range(6,12)")
    assert "runs won its sweep on these seeds" in same.out
    assert " is worse " in fresh.out and "flatters" not in fresh.out


def test_a_package_differs_only_by_its_version(study):
    study.go("--search", "seed=[0]")
    a, b = (RunFolder(Path("runs/seed=0")).read_record() for _ in range(2))
    a.reads["packages"], b.reads["packages"] = {"x": "1", "y": "1"}, {"x": "2"}
    assert Differences(a, b).packages == {"x": ["1", "2"]}


def test_other_monitors_or_data_are_refused_before_anything_trains(study):
    study.config["root"]["_search"] = {"seed": [0]}
    study.config["root"]["config"]["data_path"] = "rows.txt"
    Path("rows.txt").write_text("1")
    study.go()
    assert "different monitors" in study.go("--against", "runs", "mode=max").err
    Path("rows.txt").write_text("2")
    refusal = study.go("--against", "runs")
    assert refusal.code == 2 and "--same-validation" in refusal.err and len(calls()) == 1
    assert study.go("--against", "runs", "--same-validation").out.startswith("Undecided")
    assert study.dlk("compare", "runs", "runs-edit1").code == 2


def test_what_the_runs_cache_beside_their_data_is_no_difference(study):
    Path("data").mkdir()
    Path("data/rows").write_text("1")
    study.config["root"]["task"]["manager"]["config"]["inputs"] = ["data"]
    edit("    return", '    open(f"data/cache{GAIN}", "w").close()\n    return')
    study.go("--search", "seed=range(2)")
    edit("GAIN = 0", "GAIN = 2")
    assert study.go("--against", "runs", "--dry-run").code == 0 and not Path("runs-edit1").exists()
    asked = study.go("--against", "runs")
    assert asked.code == 0 and " is better " in asked.out, asked.err


def test_an_edited_settings_file_is_compared_and_an_edited_table_is_refused(study):
    edit("GAIN = 0", "GAIN = 0\nread = lambda name: float(open(name).read())")
    edit("10 - GAIN", 'read("level.yaml") + read("valid.csv")')
    for name in ("level.yaml", "valid.csv"):
        Path(name).write_text("5")
    study.go("--search", "seed=range(6)")
    Path("level.yaml").write_text("1")
    found = json.loads(study.go("--against", "runs", "--json").out)
    assert (found["verdict"], found["files"]) == ("better", ["level.yaml"])
    Path("valid.csv").write_text("4")
    refusal = study.go("--against", "runs")
    assert refusal.code == 2 and "valid.csv" in refusal.err


def test_a_sweep_is_told_how_to_ask_about_its_winner(study):
    study.config["root"]["_search"] = {"manager.args.width": [1, 2], "seed": [0]}
    study.go()
    refusal = study.go("--against", "runs")
    assert refusal.code == 2 and refusal.err.endswith("add: manager.args.width=2\n")
