"""Pooled and compared axes, as the leaderboard, samplers and pruners meet them."""

from collections import Counter
from pathlib import Path

import pytest

from dlk import ConfigError
from dlk.report import leaderboard
from dlk.runs.grouping import group

SCORER = (Path(__file__).parent / "sources/roles_scorer.py").read_text()
DATA = {"data_path": ["easy", "hard"]}


@pytest.fixture
def study(lab):
    Path("easy").write_text("0")
    Path("hard").write_text("50")

    def make(search, link=None, **beside):
        root = {"config": {"save_dir": "runs"}, "task": {"manager": {"_name": "scorer"}}}
        link = link or ({"data_path": "manager.file"} if "data_path" in search else {})
        lab.config = {"root": root | {"_search": search, "_link": link}, **beside}
        lab.plugin(SCORER)

    return make


def settings():
    """Each setting's group, its x and its number of runs."""
    found = leaderboard.load(Path("runs")).settings
    records = [(each.runs[0].record, len(each.runs)) for each in found]
    return sorted((str(group(r)), r.values["task.manager.config.x"], n) for r, n in records)


def test_what_a_link_fills_from_the_seed_is_pooled(lab, study):
    study({"manager.x": [1, 2], "seed": [0, 1, 2]}, {"seed": "manager.rng"})
    lab.train()
    assert settings() == [("{}", 1, 3), ("{}", 2, 3)]


def test_stored_runs_take_on_a_changed_role_without_training(lab, study):
    study({"manager.x": [1, 2]} | DATA)
    lab.train()
    assert not any(run.trained for run in lab.train("_pool=data_path", "manager.x=1"))
    assert settings() == [("{}", 1, 2), ("{}", 2, 2)]
    lab.train("_compare=data_path")
    hard = "{'data_path': 'hard'}"
    assert settings()[2:] == [(hard, 1, 1), (hard, 2, 1)]
    assert lab.dlk("train", "runs/x=2_data_path=hard", "seed=1").code == 0
    assert settings()[2:] == [(hard, 1, 1), (hard, 2, 2)]


def test_runs_on_an_older_version_of_a_pooled_data_set_are_not_pooled_with_new_ones(lab, study):
    study(DATA, _pool=["data_path"])
    lab.train()
    Path("hard").write_text("60")
    with pytest.raises(ConfigError, match="hard has changed"):
        lab.train("seed=1")
    lab.train("seed=1", restart_stale=True)
    assert [n for *_, n in settings()] == [3]


def test_a_variant_adopts_the_runs_of_a_study_without_variants_but_never_anothers(lab, study):
    study({"seed": [0, 1]})
    lab.train()
    lab.config["_variants"] = {"old": {}, "same": {"manager.x": 0}}
    assert not any(run.trained for run in lab.train("variant=old"))
    assert all(run.trained for run in lab.train("variant=same"))
    assert settings() == [("{'variant': 'old'}", 0, 2), ("{'variant': 'same'}", 0, 2)]


def test_each_group_has_its_own_trials(lab, study):
    variants = {"low": {}, "high": {"_search": {"manager.x": "uniform(5, 6)"}}}
    sampler = {"_name": "tpe", "config": {"trials": 3, "startup": 2}}
    search = {"manager.x": "uniform(0, 1)"} | DATA
    study(search, _compare=["data_path"], _variants=variants, _sampler=sampler)
    alone = [run.name for run in lab.train("variant=high", "save_dir=alone")]
    results = lab.train()
    assert set(Counter((r.params["variant"], r.params["data_path"]) for r in results).values()) == {
        3
    }
    assert all((r.params["manager.x"] > 1) == (r.params["variant"] == "high") for r in results)
    assert set(alone) == {run.name for run in results if run.params["variant"] == "high"}
    assert [run.trained for run in lab.train()] == [False] * 12


def test_a_sampler_runs_every_value_of_a_seed_behind_a_link(lab, study):
    sampler = {"_name": "random", "config": {"trials": 2}}
    study({"manager.x": "uniform(0, 1)", "again": [0, 1, 2]}, {"again": "seed"}, _sampler=sampler)
    assert Counter(run.params["again"] for run in lab.train()) == {0: 2, 1: 2, 2: 2}


def test_a_group_is_pruned_against_itself(lab, study):
    study({"manager.x": [0, 1, 2]}, _variants={"a": {}, "b": {"manager.rng": 9}}, _pruner="asha")
    lab.train(only="*x=0")
    states = {run.name: run.state for run in lab.train()}
    assert [name for name in states if states[name] == "done"] == ["variant=a_x=0", "variant=b_x=0"]


def test_a_setting_is_judged_against_its_rivals_on_the_same_pooled_data(lab, study):
    study({"manager.x": [0, 1], "data_path": ["hard", "easy"]}, _pool="data_path", _pruner="asha")
    lab.train(only="x=1*")
    assert {run.state for run in lab.train()} == {"done"}


def test_settings_that_validate_at_other_intervals_are_no_rivals(lab, study):
    study({"manager.x, manager.itersize": [[0, 32], [1, 4]]}, _pruner="asha")
    lab.train(only="x=0*")
    assert {run.state for run in lab.train()} == {"done"}
