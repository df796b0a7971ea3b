import shutil
import statistics

import pytest
from scipy import stats

from dlk.errors import ConfigError
from dlk.report import leaderboard, verdict
from dlk.report.leaderboard import Stat, find_winner

OPTIMIZER = "task.imodel.optimizer"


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
    assert "leaves out some of its seeds" in sweep.text()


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
            sweep.add(0.1, seed=seed, params={"width": width}, values=linked)
    board = sweep.board()
    assert labels(board) == ["width", "seed"]
    assert [setting.score.n for setting in board.settings] == [2, 2]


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


@pytest.mark.parametrize("other", [{"hashes": {"data": "e" * 16}}, {"monitor": "val_error"}])
def test_runs_that_are_not_comparable_are_ranked_apart_and_the_latest_win(sweep, other):
    sweep.add(0.1, lr=0.1, started="2025-01-01", metrics={"val_error": 0.1}, **other)
    latest = sweep.add(0.5, lr=0.1, started="2025-02-01")
    board = sweep.board()
    assert board.winner.name == latest.name
    assert [setting.rank for setting in board.settings] == [1, 1]
    assert "not comparable" in sweep.text()


def test_a_search_over_data_is_one_ranking_with_a_caution(sweep):
    for name, loss in [("a", 0.1), ("b", 0.2)]:
        sweep.add(loss, name=name, params={"data_path": name}, hashes={"data": name}, started=name)
    assert sweep.board().winner.name == "a"
    assert "not comparable" in sweep.text()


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


def test_seed_noise_agrees_with_scipys_t_test():
    for freedom in (*range(1, 60), 1000):
        assert verdict.critical_t(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=0.002)
    a = [0.10, 0.12, 0.11]
    for shift in range(12):
        b = [0.10 + shift / 100, 0.13 + shift / 100]
        same = stats.ttest_ind(a, b).pvalue > 0.05
        assert verdict.within_noise(Stat.of(a), Stat.of(b)) == same


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ([0.10, 0.12], [0.11, 0.13], "by 0.0100, which is within seed noise"),
        ([0.10, 0.11], [0.50, 0.51], "by 0.4000, more than the seeds explain"),
        ([0.1], [0.2], "with one seed each"),
    ],
)
def test_the_answer_weighs_the_lead_against_the_seeds(sweep, first, second, words):
    sweep.seeds(first, lr=0.1)
    sweep.seeds(second, lr=0.2)
    assert words in sweep.text()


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
    notes = verdict.cautions(sweep.board())
    assert [f"try {advice}" in note for note in notes] == ([True] if advice else [])
