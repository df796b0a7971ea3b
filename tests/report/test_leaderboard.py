import re
import shutil
import statistics

import pytest

from dlk.errors import ConfigError
from dlk.report import cautions, leaderboard
from dlk.weights.locate import find_run

OPTIMIZER = "task.imodel.optimizer"


def find_winner(path, skip_descendants=False):
    return find_run(path, for_training=skip_descendants)


def labels(board):
    return [column.label for column in board.columns]


def test_the_best_mean_wins_with_its_lowest_seed_whatever_the_test_metrics_say(sweep):
    sweep.seeds([0.1, 0.9], lr=0.1)
    sweep.add(0.3, lr=0.01, seed=10, name="a")
    sweep.add(0.4, lr=0.01, seed=2, name="b")
    board = sweep.board()
    assert board.winner.name == "b"
    assert board.best.score == pytest.approx((0.35, statistics.stdev([0.3, 0.4]), 2))


def test_max_mode_ranks_the_largest_first(sweep):
    for lr, accuracy in [(0.1, 0.8), (0.2, 0.9)]:
        sweep.add(lr=lr, name=str(lr), metrics={"val/acc": accuracy}, monitor="val/acc", mode="max")
    assert sweep.board().winner.name == "0.2"


@pytest.mark.parametrize("state", ["failed", "pruned", "interrupted", "running"])
def test_a_run_that_is_not_done_neither_wins_nor_moves_a_mean(sweep, state):
    sweep.add(0.0, lr=0.1, state=state)
    sweep.add(0.0, lr=0.2, state=state)
    done = sweep.add(0.5, lr=0.2, seed=1)
    board = sweep.board()
    assert board.winner.name == done.name
    assert board.best.score == (0.5, None, 1)
    assert "mean leaves out 1 seed" in sweep.text()


def test_a_killed_run_is_interrupted_and_a_live_one_is_running(sweep):
    sweep.add(lr=0.1, state="running", name="killed")
    sweep.add(0.5, lr=0.3, name="done")
    with sweep.add(lr=0.2, state="running", name="live").locked():
        states = {run.name: run.state for run, _ in sweep.board().runs}
        assert "Best so far" in sweep.text()
    assert states == {"killed": "interrupted", "live": "running", "done": "done"}


def test_names_restrict_the_board(sweep):
    sweep.add(0.1, lr=0.1, name="a")
    sweep.add(0.2, lr=0.2, name="b")
    assert leaderboard.load(sweep.path, ["b", "never-started"]).winner.name == "b"


def test_a_copied_folder_is_not_another_seed(sweep):
    folder = sweep.add(0.1)
    shutil.copytree(folder.path, sweep.path / "copy")
    assert sweep.board().best.score.n == 1


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("run.json", "{"),
        ("run.json", '{"format": 99}'),
        ("run.json", '{"format": 1, "values": []}'),
        ("run.json", '{"format": 1, "state": "asleep"}'),
        ("metrics.json", "[]"),
    ],
)
def test_a_damaged_folder_is_named_and_hides_no_other(sweep, file, text):
    (sweep.add(0.1, lr=0.1, name="broken").path / file).write_text(text)
    sweep.add(0.2, lr=0.2, name="whole")
    (sweep.path / "notes").mkdir()
    board = sweep.board()
    assert board.winner.name == "whole"
    assert ["broken" in str(fault) for fault in board.damaged] == [True]
    assert "Left out" in sweep.text()


def test_a_run_from_before_an_axis_was_added_pools_with_its_setting(sweep):
    sweep.add(0.1, seed=0)
    sweep.add(0.3, lr=0.001, seed=1)
    sweep.add(0.4, lr=0.01)
    best = sweep.board().best
    assert (best.cells["optimizer.lr"], best.score.n) == (0.001, 2)


def test_a_value_that_varies_gets_a_column_even_if_it_moves_with_a_searched_one(sweep):
    sweep.add(0.1, lr=0.1, values={"task.datamodule.config.batch": 32})
    sweep.add(0.2, lr=0.2, values={"task.datamodule.config.batch": 64})
    assert labels(sweep.board()) == ["optimizer.lr", "datamodule.batch", "seed"]


def test_one_and_one_point_zero_are_different_settings(sweep):
    for limit in (1, 1.0):
        sweep.add(0.1, values={"task.manager.config.limit_train_batches": limit})
    assert len(sweep.board().settings) == 2


def test_what_a_link_implies_gets_no_column_and_a_linked_seed_still_pools(sweep):
    for width in (8, 16):
        for seed in (0, 1):
            linked = {"task.imodel.model.config.size": width, "task.datamodule.config.seed": seed}
            folder = sweep.add(0.1, seed=seed, params={"width": width}, values=linked)
            folder.write_config({"_run": {"links": {"config.width": [*linked][:1]}}})
    board = sweep.board()
    assert labels(board) == ["width", "seed"]
    assert [setting.score.n for setting in board.settings] == [2, 2]


def test_a_value_that_only_happens_to_equal_a_searched_one_keeps_its_column(sweep):
    for width in (8, 16):
        sweep.add(0.1, params={"width": width}, values={"task.imodel.model.config.size": width})
    assert labels(sweep.board()) == ["width", "model.size", "seed"]


def test_what_a_searched_block_implies_gets_no_column(sweep):
    def add(name, **values):
        values = {f"{OPTIMIZER}.config.{key}": value for key, value in values.items()}
        choice = {"params": {"optimizer": {"_base": name}}, "paths": {"optimizer": OPTIMIZER}}
        sweep.add(0.1, values={f"{OPTIMIZER}._name": name, **values}, **choice)

    add("sgd", momentum=0.9)
    add("adamw", eps=1e-8)
    sweep.add(0.1, seed=1, name="old", values={f"{OPTIMIZER}.config.eps": 1e-8})
    board = sweep.board()
    assert labels(board) == ["optimizer", "seed"]
    assert next(r for r, _ in board.runs if r.name == "old").cells["optimizer"] == {
        "_base": "adamw"
    }
    add("sgd", momentum=0.5)
    assert "optimizer.momentum" in labels(sweep.board())


def test_fine_tuned_runs_can_be_skipped_even_after_the_save_dir_moved(sweep):
    source = sweep.add(0.5, name="source")
    start = str(source.checkpoint("best"))
    sweep.add(0.1, name="tuned", started_from=start, hashes={"data": "d" * 16, "weights": "w"})
    assert [s.cells["started_from"] for s in sweep.board().settings] == ["source", "scratch"]
    moved = sweep.path.rename(sweep.path.with_name("moved"))
    assert find_winner(moved).name == "tuned"
    assert find_winner(moved, skip_descendants=True).name == "source"


def test_a_namesake_of_a_source_elsewhere_is_no_ancestor(sweep):
    start = {"started_from": "other/a/checkpoints/best.ckpt", "hashes": {"weights": "w"}}
    sweep.add(0.5, lr=0.1, name="a", **start)
    sweep.add(0.1, lr=0.2, name="b", **start)
    assert find_winner(sweep.path, skip_descendants=True).name == "b"


def test_without_a_winner_the_error_says_why(sweep):
    with pytest.raises(ConfigError, match="does not exist"):
        find_winner(sweep.path)
    sweep.add(lr=0.1, state="failed", diverged=True)
    with pytest.raises(ConfigError, match="1 diverged"):
        find_winner(sweep.path)
    with pytest.raises(ConfigError, match=r"Did you mean .*my runs"):
        find_winner(sweep.path.parent)
    lone = sweep.add(lr=0.2)
    assert find_winner(sweep.path).name == lone.name
    sweep.add(lr=0.3)
    with pytest.raises(ConfigError, match="no finished run reports val_loss"):
        find_winner(sweep.path)


@pytest.mark.parametrize(
    ("values", "best", "advice"),
    [
        ([1, 2, 3], 3, "larger"),
        ([1, 2, 3], 1, "smaller"),
        ([[1], [2], [3]], [3], "larger"),
        ([1, 2, 3], 2, None),
        ([1, 2], 2, None),
        ([0, 1, 2], 0, None),
        (["a", "b", "c"], "c", None),
        ([1.2**i for i in range(40)], 1.2, "smaller"),
        ([1.2**i for i in range(40)], 1.2**10, None),
    ],
)
def test_a_winner_at_the_edge_of_its_range_is_pointed_out(sweep, values, best, advice):
    for value in values:
        sweep.add(0.1 if value == best else 0.2, params={"x": value})
    notes = cautions.every(sweep.board())
    assert [f"try {advice}" in note for note in notes] == ([True] if advice else [])


@pytest.mark.parametrize(
    ("ranges", "drawn", "advice"),
    [
        ({"x": ["uniform", 100, 200]}, [142.0, 160.0, 190.0], None),
        ({"x": ["uniform", 100, 200]}, [197.0, 160.0, 120.0], "(100 to 200): try larger"),
        ({"x": ["loguniform", 1e-5, 1]}, [0.001, 0.01, 0.5], None),
        ({"x": ["list", 1, 2, 3, 4, 5]}, [2, 3, 5], None),
        ({"x": ["list", 1, 2, 3, 4, 5]}, [1, 3], "(1 to 5): try smaller"),
        ({}, [142.0, 160.0, 190.0], None),
    ],
)
def test_under_a_sampler_the_edge_is_that_of_the_range_not_of_the_draws(
    sweep, ranges, drawn, advice
):
    for trial, value in enumerate(drawn):
        sweep.add(trial, params={"x": value}, trial=trial)
    sweep.plan({"ranges": ranges})
    notes = cautions.every(sweep.board())
    assert [advice in note for note in notes] == ([True] if advice else [])


def test_whoever_takes_a_sweeps_winner_hears_if_it_is_stale_or_not_final(sweep, capsys):
    sweep.add(0.1, lr=0.1, stale=True)
    sweep.add(lr=0.2, state="interrupted")
    find_winner(sweep.path)
    assert re.search("(?s)is stale.*may yet change.*1 interrupted", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("path", "monitor", "is_doubted"),
    [
        ("task.imodel.loss._name", "val/loss", True),
        ("task.imodel.config.aux_loss_weight", "val_loss", True),
        ("task.imodel.loss._name", "val_error", False),
        ("task.imodel.model.config.glossary", "val_loss", False),
    ],
)
def test_ranking_by_different_losses_is_doubted(sweep, path, monitor, is_doubted):
    for value in (0, 1):
        sweep.add(values={path: value}, monitor=monitor, metrics={monitor: value})
    notes = cautions.doubts(sweep.board())
    assert ["cannot be compared" in note for note in notes] == [True] * is_doubted
