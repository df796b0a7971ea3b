"""Who may win, wherever dlk chooses or deletes."""

import json
from pathlib import Path

import pytest

import dlk
from dlk.errors import ConfigError
from dlk.report import cautions, verdict
from dlk.runs import active
from dlk.runs.folder import RunFolder
from dlk.runs.grouping import tuned_key
from dlk.sweep import cleaning
from dlk.weights.locate import find_run

SEEDS_POOLED = {"roles": {"seed": "pooled"}}


def winner(sweep):
    return find_run(sweep.path, for_training=False).name


def order(sweep):
    return [(setting.cells["optimizer.lr"], setting.rank) for setting in sweep.board().settings]


def kept(sweep, keep=1):
    """The rates whose weights `dlk clean` spares."""
    for run, _ in sweep.board().runs:
        if not run.record.cleaned:
            run.folder.checkpoints_dir.mkdir(exist_ok=True)
            run.folder.checkpoint("best").write_text("weights")
    spared = (each.run for each in cleaning.deletions(sweep.path, keep) if each.kept_for)
    return sorted({run.record.params["optimizer.lr"] for run in spared if run.state != "failed"})


@pytest.mark.parametrize(
    ("fate", "spared"),
    [
        ({"state": "failed"}, [0.1, 0.9]),
        ({"state": "interrupted"}, [0.1, 0.9]),
        ({"state": "pruned", "metrics": {"val_loss": 9}}, [0.1]),
        ({"metrics": {"val_loss": None, "test_loss": 1}}, [0.1]),
    ],
)
def test_a_lucky_survivor_ranks_below_every_complete_setting(sweep, cli, fate, spared):
    steady, *_ = sweep.seeds([0.30, 0.31, 0.32], lr=0.1)
    sweep.seeds([0.7, 0.8, 0.9], lr=0.2)
    sweep.add(0.1, lr=0.9)
    for seed in (1, 2):
        sweep.add(lr=0.9, seed=seed, **fate)
    assert order(sweep) == [(0.1, 1), (0.2, 2), (0.9, 3)]
    assert (winner(sweep), kept(sweep)) == (steady.name, spared)
    assert "lr=0.9 has a better mean, but ranks below the winner, with 2 seeds" in sweep.text()
    assert json.loads(cli("table", sweep.path, "--json").stdout)[0]["mean"] == pytest.approx(9.69)
    with pytest.warns(UserWarning, match="ranks below"):
        assert list(dlk.results(sweep.path)["incomplete"]) == [False, False, True]


def test_where_all_lost_replicates_the_one_that_lost_fewest_wins_and_says_so(sweep):
    for lr, losses in [(0.1, [0.1, None, None]), (0.2, [0.5, 0.5, None])]:
        for seed, loss in enumerate(losses):
            sweep.add(loss, lr=lr, seed=seed, state="done" if loss else "failed")
    assert order(sweep) == [(0.2, 1), (0.1, 2)]
    assert "No setting is complete" in sweep.text()


def test_fewer_seeds_win_only_if_no_fuller_setting_is_better_on_them(sweep):
    sweep.seeds([0.3, 0.1, 0.5], lr=0.1)
    sweep.add(0.2, lr=0.2, seed=1)
    assert order(sweep) == [(0.1, 1), (0.2, 2)]
    sweep.add(0.05, lr=0.3, seed=1)
    assert order(sweep) == [(0.3, 1), (0.1, 2), (0.2, 3)]
    assert "has 1 seed, and other settings up to 3" in next(cautions.doubts(sweep.board()))
    assert kept(sweep) == [0.1, 0.3]


def test_nothing_stale_wins_or_pools_while_a_fresh_result_exists(sweep, cli):
    sweep.seeds([0.1, 0.1], lr=0.1, stale=True, started="2")
    sweep.add(0.2, lr=0.2, stale=True)
    sweep.add(lr=0.3, state="failed")
    assert order(sweep)[0] == (0.1, 1)
    assert "The winner is stale" in sweep.text()
    fresh = sweep.add(0.5, lr=0.2, seed=1, started="1")
    assert order(sweep) == [(0.2, 1), (0.3, None), (0.1, None), (0.2, None)]
    assert (winner(sweep), sweep.board().best.n) == (fresh.name, 1)
    assert kept(sweep) == [0.1, 0.2]
    dropped = {each.run.name for each in cleaning.deletions(sweep.path, 1) if not each.kept_for}
    assert dropped == {"run0002"}
    assert "stale" not in json.loads(cli("table", sweep.path, "--json").stdout)[0]


def test_a_winner_without_weights_takes_no_place_from_the_only_ones(sweep):
    sweep.add(0.1, lr=0.1, cleaned="2025-01-01")
    sweep.add(0.2, lr=0.2)
    sweep.add(0.3, lr=0.3)
    assert kept(sweep) == [0.2]


def test_clean_spares_a_setting_whose_next_seed_has_not_begun(sweep):
    *_, last = (sweep.add(lr, lr=lr, **SEEDS_POOLED) for lr in (0.1, 0.2, 0.3))
    stopped = active.ActiveSweep(RunFolder(last.path / ".commands"), runs={"next": 0})
    stopped.settings = {"next": tuned_key(last.read_record())}
    stopped.folder.path.mkdir()
    stopped.write()
    assert kept(sweep) == [0.1, 0.3]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        ({"study": "a.hjson"}, {"study": "b.hjson", "params": {"x": 1}}, "different studies"),
        ({"params": {"data_path": "a"}}, {"params": {"data_path": "b"}, "hashes": {}}, "data"),
        ({}, {"score": "last"}, "score"),
        ({}, {"values": {"task.datamodule.config.label": "y"}}, "datamodule.label"),
        ({}, {"values": {"task.imodel.loss.config.label_smoothing": 0.4}}, "label_smoothing"),
    ],
)
def test_scores_of_different_things_have_no_common_winner(sweep, cli, first, second, words):
    sweep.add(0.1, lr=0.1, name="one", **first)
    sweep.add(0.2, lr=0.2, name="other", **second)
    assert (sweep.board().best, kept(sweep)) == (None, [0.1, 0.2])
    with pytest.raises(ConfigError, match=f"(?s){words}.*runs/one.*runs/other"):
        winner(sweep)
    shown = cli("table", sweep.path, "--json")
    assert (json.loads(shown.stdout)[0]["mean"], "No winner" in shown.stderr) == (None, True)


def test_a_run_of_no_known_study_goes_with_any_and_a_later_search_replaces_an_earlier(sweep):
    old = sweep.add(0.1, lr=0.1, started="1")
    sweep.add(0.2, lr=0.2, study="a.hjson", started="2")
    assert winner(sweep) == old.name
    later = sweep.add(0.5, params={"data_path": "new"}, hashes={"data": "new"}, started="3")
    assert winner(sweep) == later.name


def test_a_race_and_a_requirement_decide_before_the_mean(sweep, cli):
    for lr, losses, latency in [
        (0.1, [0.1, 0.2, 0.9], 9),
        (0.2, [0.2, 0.3, 0.9], 1),
        (0.3, [0.3, 0.3, 0.9], 1),
        (0.4, [0.4, 0.4], 1),
    ]:
        race = {"race": 5, "dropped_out": len(losses) < 3, "require": "val_latency < 5"}
        sweep.seeds(losses, lr=lr, metrics={"val_latency": latency}, **race)
    board = sweep.board()
    assert order(sweep) == [(0.2, 1), (0.3, 2), (0.4, 3), (0.1, None)]
    assert ([lead.looks for lead in board.leads.values()], kept(sweep)) == ([4], [0.2])
    assert [verdict.why_out(board, each) for each in board.settings[2:]] == [
        "0.1500 behind the leader on its 2 seeds",
        "val_latency 9",
    ]
    assert all(each in sweep.text() for each in ("dropped out after 2 seeds", "breaks _require"))
    *_, dropped, slow = json.loads(cli("results", sweep.path, "--json").stdout)
    assert dropped["dropped_out"] and slow["infeasible"] and "incomplete" not in dropped
    assert "incomplete" not in json.loads(cli("table", sweep.path, "--json").stdout)[0]


def test_a_run_that_breaks_the_requirement_has_no_place_and_a_failure_is_no_dropping_out(sweep):
    race = {"race": 3, "require": "seconds < 5"}
    sweep.add(0.1, lr=0.1, elapsed=9.0, dropped_out=True, **race)
    sweep.seeds([0.2, 0.3], lr=0.2, elapsed=1.0, **race)
    for seed, state in enumerate(["done", "failed"]):
        sweep.add(0.4, lr=0.3, seed=seed, state=state, elapsed=1.0, dropped_out=True, **race)
    text = sweep.text(per_run=True)
    first, _, _, slow = text.splitlines()[1:5]
    assert first.split()[:2] == ["1", "0.2"] and "dropped out" not in text
    assert slow.split()[0] == "0.1" and "breaks _require" in slow


def test_a_tie_also_counts_the_others_that_are_within_noise(sweep):
    for lr, losses in enumerate([[1, 2, 3], [3, 2, 1], [3, 1, 2.1]]):
        sweep.seeds(losses, lr=lr)
    assert "ties with the runner-up (lr=1). The test cannot rule out 1 more" in sweep.text()


def test_a_lone_setting_that_breaks_the_requirement_does_not_win(sweep):
    sweep.add(0.1, lr=0.1, elapsed=7.0, require="seconds < 5")
    assert 'no setting meets _require "seconds < 5". The best has seconds 7' in sweep.text()
    assert kept(sweep) == [0.1]


@pytest.mark.parametrize(("order_by", "fold"), [("day", 2), (None, 0)])
def test_of_folds_in_time_the_latest_stands_for_the_winner(sweep, capsys, order_by, fold):
    path = "task.datamodule.config.fold"
    for each in range(3):
        pooled = {"paths": {"fold": path}, "roles": {"fold": "pooled"}, "pooled": [path]}
        values = {"task.datamodule.config.order_by": order_by}
        sweep.add(0.1, name=str(each), params={"fold": each}, values=values, **pooled)
    assert winner(sweep) == str(fold)
    assert f"datamodule.fold={fold}" in capsys.readouterr().err


def test_a_search_over_the_loss_is_refused_until_the_monitor_is_one_that_all_share(lab):
    lab.task["imodel"]["loss"] = {"_name": "cross_entropy"}
    search = ["train", lab.write(), "--dry-run", "--search", "loss.label_smoothing=[0,0.4]"]
    for more in ([], ["monitor=val_loss"]):
        refusal = lab.dlk(*search, *more)
        assert refusal.code == 2 and "cannot be compared by val_loss" in refusal.err
    assert lab.dlk(*search, "monitor=val_accuracy", "mode=max").code == 0


def test_a_value_that_is_only_named_like_a_loss_needs_the_monitor_written_out(lab):
    Path("mine.py").write_text("def train(loss_scale: int):\n    return {'val_loss': 1}\n")
    lab.config["root"] = {
        "_search": {"manager.args.loss_scale": [1, 2]},
        "config": {"save_dir": "runs"},
        "task": {"manager": {"_name": "function", "config": {"function": "mine.train"}}},
    }
    assert 'say so with monitor: "val_loss"' in lab.dlk("train", lab.write(), "--dry-run").err
    assert lab.dlk("train", lab.write(), "--dry-run", "monitor=val_loss").code == 0
