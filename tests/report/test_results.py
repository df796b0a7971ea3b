import csv
import io
import json
import subprocess
import sys

import pytest
from rich.cells import cell_len

import dlk
from dlk.errors import ConfigError

TEXTS = ["<script>", "[bold]", "{x}", "=1+1", ":smile:"]


@pytest.fixture
def grid(sweep):
    sweep.seeds([0.4, 0.6], lr=0.1)
    sweep.seeds([0.25, 0.25], lr=0.01)
    sweep.add(lr=1e30, state="failed", diverged=True, name="huge")
    return sweep


def test_per_run_json_has_the_promised_shape(grid, cli):
    runs = json.loads(cli("results", grid.path, "--per-run", "--json").stdout)
    assert runs[0] == {
        "name": "run0002",
        "state": "done",
        "params": {"optimizer.lr": 0.01, "seed": 0},
        "metrics": {"val_loss": 0.25, "test_loss": 9.75},
    }
    assert (runs[-1]["state"], runs[-1]["diverged"]) == ("failed", True)


def test_pooled_json_has_mean_sd_and_n(grid, cli):
    best, second, last = json.loads(cli("results", grid.path, "--json").stdout)
    assert (best["rank"], best["params"]) == (1, {"optimizer.lr": 0.01})
    assert second["metrics"]["val_loss"] == pytest.approx({"mean": 0.5, "sd": 0.02**0.5, "n": 2})
    assert (last["rank"], last["n"], last["runs"]) == (None, 0, ["huge"])


def test_the_frame_and_the_csv_agree(grid, cli):
    frame = dlk.results(str(grid.path))
    rows = list(csv.DictReader(io.StringIO(cli("results", grid.path, "--csv").stdout)))
    assert list(rows[0]) == list(frame.columns)
    assert (
        list(frame["val_loss"][:2]) == [float(row["val_loss"]) for row in rows[:2]] == [0.25, 0.5]
    )
    assert list(frame["state"]) == ["done", "done", "diverged"]
    assert len(dlk.results(grid.path, per_run=True)) == 5


def test_a_users_name_never_displaces_a_column(sweep):
    sweep.add(0.1, params={"n": 7}, metrics={"state": 3})
    row = dlk.results(sweep.path).iloc[0]
    assert (row["n"], row["params.n"], row["state"], row["metrics.state"]) == (1, 7, "done", 3)


def test_damage_goes_to_stderr_and_leaves_the_json_valid(grid, cli):
    (grid.path / "huge" / "run.json").write_text("")
    result = cli("results", grid.path, "--json")
    assert len(json.loads(result.stdout)) == 2
    assert "huge" in result.stderr
    with pytest.warns(UserWarning, match="huge"):
        dlk.results(grid.path)


def test_one_runs_folder_is_a_board_of_one(grid, cli):
    runs = json.loads(cli("results", grid.path / "huge", "--per-run", "--json").stdout)
    assert [run["name"] for run in runs] == ["huge"]


def test_bad_arguments_are_config_errors(grid, cli, tmp_path):
    with pytest.raises(ConfigError, match="cannot be combined"):
        cli("results", grid.path, "--json", "--csv")
    with pytest.raises(ConfigError, match="does not exist"):
        cli("report", tmp_path / "typo")
    with pytest.raises(ConfigError, match="cannot be written"):
        cli("report", grid.path, "-o", tmp_path)


def test_users_text_stays_text_in_a_terminal_and_a_spreadsheet(sweep, cli):
    for text in [*TEXTS, "a\x1b[2J\nb", "a\rb", -1]:
        sweep.add(0.1, params={"@note": text})
    for tty in (False, True):
        table = sweep.text(tty=tty)
        assert all(text in table for text in [*TEXTS, r"a\x1b[2J\nb"])
        assert "\x1b" not in table
    rows = csv.DictReader(io.StringIO(cli("results", sweep.path, "--csv").stdout, newline=""))
    expected = [*TEXTS[:3], "'=1+1", TEXTS[4], "a\x1b[2J\nb", "a\rb", "-1"]
    assert [row["'@note"] for row in rows] == expected


@pytest.mark.parametrize("per_run", [False, True])
def test_a_pipe_gets_whole_lines_and_a_terminal_lines_that_fit(sweep, per_run):
    for index in range(3):
        params = {f"encoder.parameter_{i}": f"value{index}{i}" for i in range(9)}
        sweep.add(index / 10, params=params, metrics={"val_f1": 0.5, "test_f1": 0.4})
    header, first, *_ = sweep.text(per_run=per_run).splitlines()
    assert "test_f1" in header and "value08" in first and "done" in first
    *lines, _ = sweep.text(tty=True, per_run=per_run).splitlines()
    assert max(map(cell_len, lines)) <= 80
    assert "value28" in "".join(lines)


def test_a_limit_counts_what_it_hides(grid):
    assert "3 more runs (2 done, 1 diverged)" in grid.text(per_run=True, limit=2)


def test_stale_results_are_marked(sweep, cli):
    sweep.add(0.1, stale=True)
    assert "done (stale)" in sweep.text()
    assert json.loads(cli("results", sweep.path, "--json").stdout)[0]["stale"]


def test_results_and_report_import_nothing_heavy(grid):
    code = (
        "import sys, pathlib; from dlk.cli.results import results, report, table;"
        "path = pathlib.Path(sys.argv[1]); results(path); report(path); table(path);"
        "assert not {'torch', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, grid.path], check=True, capture_output=True)


def test_one_long_value_leaves_the_short_ones_in_a_narrow_table(sweep):
    for lr, note in ((0.1, "a" * 60), (0.2, "b")):
        sweep.add(lr, lr=lr, params={"note": note})
    header, first, below, *_ = sweep.text(tty=True).splitlines()
    assert header.split()[:4] == ["#", "lr", "note", "val_loss"]
    assert first.split()[:2] == ["1", "0.1"]
    assert first.split()[2] + below.strip() in "a" * 60
