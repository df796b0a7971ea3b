"""Digits, costs, several metrics, figures and histories."""

import io
import json
import re
from pathlib import Path

import pytest

import dlk
from dlk.errors import ConfigError
from dlk.report import curves, figure
from dlk.report.digits import Digits
from dlk.report.noise import Stat


@pytest.mark.parametrize(
    ("metric", "stats", "options", "shown"),
    [
        (
            "mse",
            [(0.00121, 2e-6), (0.00124, 2e-6)],
            {},
            ["0.001210 ± 0.000002", "0.001240 ± 0.000002"],
        ),
        ("acc", [(0.91231, None), (0.91234, None)], {}, ["0.91231", "0.91234"]),
        ("acc", [(0.25, None), (0.25000003, None)], {}, ["0.2500", "0.2500"]),
        (
            "mse",
            [(1.211e-5, 1e-9), (1.214e-5, 0.0)],
            {},
            ["1.211e-05 ± 1.000e-09", "1.214e-05 ± 0"],
        ),
        ("acc", [(0.5, 1e-9)], {}, ["0.5000 ± 1e-09"]),
        ("acc", [(0.98, 0.0081), (1.0, 0.0)], {"percent": True}, ["98.00 ± 0.81", "100.00 ± 0.00"]),
        ("acc", [(0.98, 0.0081)], {"percent": True, "decimals": 1}, ["98.0 ± 0.8"]),
        ("seconds", [(12.34, 0.5)], {"percent": True}, ["12.3 ± 0.5"]),
        ("parameters", [(0.25, None), (4.0, None)], {}, ["0.2500", "4.0000"]),
        ("epoch", [(7.33, 1.5)], {"decimals": 2}, ["7"]),
    ],
)
def test_digits_tell_cells_apart_and_no_deviation_reads_as_zero(metric, stats, options, shown):
    stats = [Stat(mean, sd, 3) for mean, sd in stats]
    assert list(map(Digits.of(metric, stats, **options).stat, stats)) == shown


def test_each_cell_knows_how_many_settings_were_tried_through_all_its_stages(sweep, cli):
    tune, confirm = sweep.stages("tune", "confirm")
    for variant, rates in [("ours", [0.1, 0.2, 0.3]), ("base", [0.1])]:
        for lr in rates:
            tune.cell([lr], variant, lr=lr, state="pruned" if lr == 0.3 else "done")
        origin = {"stage": "tune", "group": {"variant": variant}, "setting": "x"}
        confirm.cell([0.1, 0.2], variant, lr=0.1, follows=[origin])
    assert [cell["tried"] for cell in json.loads(cli("table", confirm.path, "--json").stdout)] == [
        3,
        1,
    ]
    assert "more: ours from 3, base from 1." in cli("table", confirm.path, "--latex").stdout
    assert "ours from 3, base from 1." in cli("table", confirm.path, "--columns=variant").stdout
    for lr in (0.2, 0.3):
        tune.cell([lr], "base", lr=lr)
    assert "different numbers" not in cli("table", sweep.path).stdout


def test_several_metrics_and_costs_lie_side_by_side_each_with_its_own_best(sweep, cli):
    for variant, size in [("small", 1), ("large", 2)]:
        metrics = {"test_f1": 0.4 * size, "test_spin": size}
        sweep.cell([0.1], variant, metrics=metrics, elapsed=3.0 * size, parameters=1000 * size)
    named = [f"--metric={name}" for name in ("test_f1", "test_spin", "seconds", "parameters")]
    shown = cli("table", sweep.path, *named, "--mode=max", "--percent", "--digits=1").stdout
    assert [re.split("  +", line) for line in shown.splitlines()[:3]] == [
        ["variant", "test_f1", "test_spin", "seconds", "parameters"],
        ["small", "40.0", "100.0", "3.0 *", "1000 *"],
        ["large", "80.0 *", "200.0 *", "6.0", "2000"],
    ]
    cells = json.loads(cli("table", sweep.path, *named[::2], "--json").stdout)
    assert [(cell["metric"], cell["mean"]) for cell in cells[:2]] == [
        ("test_f1", 0.4),
        ("seconds", 3),
    ]


def test_a_real_run_records_its_costs_outside_its_metrics_and_gives_its_history(lab):
    short, long = lab.train(search=["manager.max_epochs=[2,3]"])
    frame = dlk.results("runs", per_run=True).set_index("name")
    assert list(frame["parameters"]) == [4 * 8 + 8 + 8 * 3 + 3] * 2
    assert not {"seconds", "parameters"} & {*json.loads((long.path / "metrics.json").read_text())}
    # One of the two takes its first steps over from the other, and their time too.
    (taker,) = (r for r in (lab.record(short.path), lab.record(long.path)) if r["shared_steps"])
    assert frame["seconds"][taker["name"]] > taker["elapsed"]
    assert "parameters  seconds" in lab.dlk("results", "runs").out

    history = dlk.history("runs")
    assert list(history.columns[:4]) == ["name", "manager.max_epochs", "step", "epoch"]
    ours = history[history["name"] == long.name]
    assert list(ours["val_loss"]) == [row["val_loss"] for row in lab.history(long.path)]
    assert set(ours["manager.max_epochs"]) == {3}


@pytest.fixture
def grid(sweep):
    for lr, width, loss in [(0.1, 1, 0.5), (0.1, 2, 0.3), (0.01, 1, 0.4), (0.01, 2, 0.45)]:
        for seed in (0, 1):
            own = loss + seed / 50
            folder = sweep.add(own, lr=lr, seed=seed, params={"$w": width}, parameters=10 * width)
            rows = [
                {"step": 5 * e + 5, "epoch": e, "val_loss": own + 1 / (e + 1)} for e in range(3)
            ]
            folder.write_history(rows[: 3 - seed])
    sweep.add(0.0, lr=0.5, params={"$w": 1}, parameters=1, stale=True)
    return sweep


def drawn(sweep, x=None, y=None, x_mode=None):
    return [
        {
            s.label: [(x, round(y.mean, 2)) for x, y in zip(s.x, s.y, strict=True)]
            for s in panel.series
        }
        for panel in figure.panels(sweep.boards(), x, y, x_mode)
    ]


def test_a_figure_shows_curves_a_value_or_a_front_and_never_a_stale_run_among_fresh(grid):
    (lines,) = drawn(grid)
    assert len(lines) == 4 and lines["lr=0.1, $w=2"] == [(0, 1.31), (1, 0.81)]
    assert drawn(grid, "lr")[0]["best at each value"] == [(0.1, 0.31), (0.01, 0.41)]
    # The test loss is 10 less the validation loss, which still chooses.
    assert drawn(grid, "lr", "test_loss")[0]["best at each value"] == [(0.1, 9.69), (0.01, 9.59)]
    assert drawn(grid, "parameters")[0]["Pareto front"] == [(10, 0.41), (20, 0.31)]
    assert drawn(grid, "parameters", "test_loss")[0]["Pareto front"] == [(10, 9.59), (20, 9.69)]


def test_each_compared_data_set_has_a_panel_and_each_variant_a_line(sweep):
    for variant in "ab":
        for data, loss in [("easy", 0.1), ("hard", 5)]:
            for lr in (1, 2):
                sweep.cell([loss * lr], variant, data, lr=lr)
    assert drawn(sweep, "lr") == [{key: [(1, x), (2, 2 * x)] for key in "ab"} for x in (0.1, 5)]


def test_a_value_is_drawn_from_the_stage_that_tuned_it_even_if_a_metric_has_its_name(sweep):
    tune, confirm = sweep.stages("tune", "confirm")
    for variant, best in [("a", 1), ("b", 2)]:
        for lr in (1, 2):
            tune.cell([abs(lr - best)], variant, lr=lr)
        confirm.cell([0.1, 0.2], variant, lr=best, metrics={"lr": 0})
    assert drawn(sweep, "lr") == [{"a": [(1, 0), (2, 1)], "b": [(2, 0), (1, 1)]}]


def test_a_figure_marks_what_breaks_the_requirement_and_says_what_it_assumes(sweep):
    for lr in (1, 2, 3):
        folder = sweep.add(1 / lr, lr=lr, metrics={"speed": 4 - lr}, require="speed > 1")
        rows = [{"step": step, "epoch": step // 2, "val_loss": 9 - step} for step in range(4)]
        folder.write_history(rows)
    sweep.add(lr=4, state="failed", require="speed > 1")
    assert drawn(sweep, "lr") == [{"": [(2, 0.5), (1, 1)], "breaks _require": [(3, 0.33)]}]
    assert drawn(sweep, "epoch")[0]["lr=3 (breaks _require)"] == [(0, 8), (1, 6)]
    assert drawn(sweep, "speed", x_mode="max")[0]["Pareto front"] == [(3, 1), (2, 0.5), (1, 0.33)]
    left_out, assumed = figure.panels(sweep.boards(), "speed", None)[0].notes
    assert "1 setting" in left_out and "takes speed for a cost" in assumed
    assert "no front" in figure.panels(sweep.boards(), "val_loss", "speed")[0].notes[1]


def test_the_leaderboard_tells_apart_the_means_of_every_metric(sweep):
    for lr, error in [(1, 0.00121), (2, 0.00124)]:
        sweep.add(lr, lr=lr, metrics={"val_error": error})
    assert "0.00121" in sweep.text() and "0.00124" in sweep.text()


def test_seeds_that_report_at_other_steps_still_make_one_mean():
    first = [{"step": 0, "x": 0.0}, {"step": 4, "x": 4.0}]
    second = [{"step": 0, "x": 2.0}, {"step": 1, "x": 3.0}, {"step": 4, "x": 6.0}]
    assert curves.pool([first, second], 10)["x"]["mean"] == [1, 2, 5]


def test_a_figure_fits_a_column_with_its_fonts_embedded(grid, cli, tmp_path):
    image = pytest.importorskip("matplotlib.image")
    for name, x in [("a.pdf", "step"), ("b.svg", "$w"), ("c.PNG", "parameters")]:
        assert cli("plot", grid.path, "-o", tmp_path / name, "--x", x).exit_code == 0
    pdf = (tmp_path / "a.pdf").read_bytes()
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/MediaBox [ 0 0 234 " in pdf
    assert "<text" not in (tmp_path / "b.svg").read_text()
    assert image.imread(io.BytesIO((tmp_path / "c.PNG").read_bytes())).shape[1] == 975


def test_what_cannot_be_drawn_or_written_is_refused(grid, cli, lab):
    for words, message in {
        "plot -o f.jpg": "only .pdf, .svg, .png",
        "report -o f.pdf": "use `dlk plot`",
        "plot -o f.pdf --x lrr": "It can be: step, epoch, optimizer.lr",
        "plot -o f.pdf --y test_loss": "name one of: val_loss",
        "plot -o f.pdf --x lr --y f1": 'no run reports "f1"',
    }.items():
        with pytest.raises(ConfigError, match=message):
            cli(*words.split(), grid.path)
    assert "writes only .jsonl" in lab.dlk("predict", grid.path, "-o", "f.xlsx").err
    assert not list(Path().glob("f.*"))


def test_a_refusal_spells_out_what_a_terminal_would_obey(sweep, lab):
    sweep.add(0.1, metrics={"f1_\x1b[2J": 1})
    assert r"f1_\x1b[2J" in lab.dlk("table", sweep.path, "--metric", "f1").err
