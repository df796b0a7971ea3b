import json
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from dlk import Train
from dlk.config import Distribution
from dlk.errors import ConfigError, SweepFailed
from dlk.sweep.search import sampled
from dlk.sweep.search.space import TrialOutcome, rounded
from dlk.train import make_sweep

BOWL = (Path(__file__).parent / "sources/samplers_bowl.py").read_text()
X = {"manager.x": "uniform(0, 1)"}


@pytest.fixture
def study(lab):
    def make(search, sampler="tpe", **settings):
        settings = {"trials": 6} | ({"startup": 2} if sampler == "tpe" else {}) | settings
        lab.config = {
            "_sampler": {"_name": sampler, "config": settings},
            "root": {
                "_search": dict(search),
                "config": {"save_dir": "runs"},
                "task": {"manager": {"_name": "bowl", "config": {}}},
            },
        }
        lab.plugin(BOWL)
        return lab.config["root"]["task"]["manager"]["config"]

    return make


def started():
    return (
        Path(".cache/started").read_text().splitlines() if Path(".cache/started").exists() else []
    )


def numbered(save_dir="runs"):
    records = [json.loads(file.read_text()) for file in Path(save_dir).glob("[!.]*/run.json")]
    return sorted((record["trial"], record["name"], record["state"]) for record in records)


def names(results):
    return [result.name for result in results]


def test_each_trial_runs_every_listed_seed_within_the_ranges(lab, study):
    study(X | {"manager.n": "randint(1, 3)", "manager.kind": ["a", "b"], "seed": [0, 1]})
    results = lab.train()

    assert [trial for trial, _, _ in numbered()] == sorted([*range(6)] * 2)
    for first, second in zip(results[::2], results[1::2], strict=True):
        assert first.params | {"seed": 1} == second.params
        assert 0 <= first.params["manager.x"] == round(first.params["manager.x"], 4) <= 1
        assert first.params["manager.n"] in (1, 2, 3)
    assert len({result.params["manager.x"] for result in results}) == 6


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_raising_trials_continues_as_an_unbroken_study_does(lab, study, sampler):
    study(X | {"manager.kind": ["a", "b"]}, sampler, trials=8)
    lab.train("save_dir=whole")
    lab.train("_sampler.trials=3")
    results = lab.train()

    assert [result.trained for result in results] == [False] * 3 + [True] * 5
    assert numbered() == numbered("whole")
    assert not any(result.trained for result in lab.train())
    assert set(names(lab.train("_sampler.seed=1", "save_dir=other"))).isdisjoint(names(results))


def test_a_killed_study_loses_no_trial_and_repeats_only_the_run_in_hand(lab, study):
    study(X | {"seed": [0, 1]})
    command = [sys.executable, "-m", "dlk", "train", lab.write(), "--workers", "1"]
    Path("kill-at-8").touch()
    assert subprocess.run(command, capture_output=True, start_new_session=True).returncode == -9
    lab.train()
    order = started()
    lab.train("save_dir=whole")

    assert numbered() == numbered("whole")
    assert order[:8] + order[9:] == started()[13:] and order[7] == order[8]


@pytest.mark.parametrize("takes", [7, 8], ids=["before its first seed", "between its seeds"])
def test_a_trial_that_was_proposed_is_kept(lab, study, monkeypatch, takes):
    study(X | {"seed": [0, 1]})
    take, calls = sampled.TrialQueue.take, []

    def take_and_die(self):
        calls.append(take(self))
        if len(calls) == takes:
            raise SystemExit
        return calls[-1]

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(sampled.TrialQueue, "take", take_and_die)
        lab.train()
    results = lab.train("_sampler.seed=5")  # which would propose something else

    assert results[takes - 1].name == calls[-1][0].name
    assert sorted(started()) == sorted(names(results)) and len(results) == 12


@pytest.mark.parametrize(("mode", "goal"), [("min", 0.3), ("max", 1)])
def test_tpe_homes_in_on_the_best_values(lab, study, mode, goal):
    study(X, trials=24, startup=6)
    late = [result.params["manager.x"] for result in lab.train(f"mode={mode}")[12:]]

    assert statistics.median(abs(x - goal) for x in late) < 0.15


def test_diverged_trials_count_and_tpe_keeps_away_from_them(lab, study):
    study({"manager.x": "uniform(-1, 1)"}, trials=24, startup=8)["cliff"] = 0
    with pytest.raises(SweepFailed) as failure:
        lab.train("mode=max")
    states = [result.state for result in failure.value.records]

    assert len(states) == 24 and "failed" in states[:8] and states[8:].count("failed") <= 4
    with pytest.raises(SweepFailed) as again:
        lab.train("mode=max")
    assert names(again.value.records) == names(failure.value.records)


@pytest.mark.parametrize(("workers", "is_told"), [(1, False), (3, True)])
def test_tpe_says_when_it_had_no_results_to_learn_from(lab, study, capsys, workers, is_told):
    study(X, trials=3)
    lab.train(workers=workers)

    assert ("is a random one" in capsys.readouterr().err) == is_told


def test_a_larger_budget_continues_the_same_trials(lab, study):
    study(X, trials=3)
    first = lab.train()
    results = lab.train("manager.max_epochs=2")

    assert names(results) == names(first) and started() == names(first) * 2


def test_a_trial_scores_the_mean_of_its_seeds(lab, study):
    study(X | {"seed": [0, 4]}, trials=1)
    results = lab.train()
    (trial,) = make_sweep(Train(lab.config)).search.by_point.values()

    mean = statistics.fmean(result.metrics["val_loss"] for result in results)
    assert trial.outcome(None, None) == TrialOutcome(trial.point, "done", mean)


def test_lists_alone_are_sampled_without_repeats_until_none_is_left(lab, study, capsys):
    study({"manager.x, manager.n": [[0.1, 1], [0.2, 2]], "manager.kind": ["a", "b"]}, trials=9)
    lab.config["root"]["_exclude"] = [{"manager.n": 2, "manager.kind": "b"}]
    lab.train()

    assert sorted(started()) == ["x=0.1_n=1_kind=a", "x=0.1_n=1_kind=b", "x=0.2_n=2_kind=a"]
    assert "no more than 3 points" in capsys.readouterr().err


def test_excluded_and_impossible_points_are_passed_over(lab, study, capsys):
    study({"manager.n": "randint(10, 14)"})
    lab.config["root"]["_exclude"] = [{"manager.n": 10}]
    lab.train()

    assert sorted(started()) == ["n=11", "n=12", "n=14"]
    assert "passing over manager.n=13" in capsys.readouterr().err


def test_a_distribution_inside_one_candidate_is_drawn_only_beside_it(lab, study):
    study({}, trials=8)
    plain = {"_name": "bowl", "config": {"kind": "b"}}
    Path("presets/manager").mkdir(parents=True)
    Path("presets/manager/plain.hjson").write_text(json.dumps(plain))
    tuned = {"_name": "bowl", "_search": {"config.x": "uniform(0, 1)"}, "config": {"x": 0}}
    Path("presets/manager/tuned.hjson").write_text(json.dumps(tuned))
    lab.config["root"]["task"] = {"manager": "plain", "_search": {"manager": ["plain", "tuned"]}}
    results = Train(lab.write()).run()

    assert sorted(len(result.params) for result in results) == [1] + [2] * 7
    assert not any(result.trained for result in Train(lab.write()).run())


def test_the_runs_of_an_earlier_grid_are_not_trained_again(lab, study):
    study({"manager.n": [1, 2, 3]}, trials=2)
    lab.train("_sampler=null")
    first = lab.train()

    assert len(started()) == 3 and [result.state for result in first] == ["done"] * 2
    assert Train(lab.config).config_names == names(first)


@pytest.mark.parametrize(
    ("search", "words"),
    [
        ({"manager.x": "uniform(0, 2)"}, 'cannot take 2.0 for "x"'),
        ({"manager.n": "uniform(0, 10000)"}, 'cannot take 4321.5 for "n"'),
        ({"manager.x": "uniform(-1e308, 1e308)"}, "too wide"),
    ],
)
def test_a_bad_range_joins_the_one_report(lab, study, search, words):
    study(search, trails=3)
    run = lab.dlk("train", lab.write())

    assert run.code == 2 and words in run.err and 'Did you mean "trials"' in run.err
    assert "study.hjson:" in run.err and not Path("runs").exists()


def test_names_that_hide_a_sampled_value_and_several_save_dirs_are_refused(lab, study):
    study(X | {"manager.n": "randint(1, 3)"})
    with pytest.raises(ConfigError, match="share one save_dir"):
        lab.train(search=["save_dir=[a,b]"])
    lab.config["_focus"] = {"manager.x": "x="}
    with pytest.raises(ConfigError, match=r'differ in "manager\.n"'):
        lab.train()


def test_a_changed_fixed_value_is_refused_until_restart(lab, study):
    fixed = study(X, trials=3)
    lab.train()
    fixed["shift"] = 1
    with pytest.raises(ConfigError, match=r"shift was 0.* and is now 1"):
        lab.train()
    results = lab.train(restart=True)

    assert len(results) == 3 and all(r.trained and r.metrics["val_loss"] > 3 for r in results)
    assert len(list(Path("runs/.replaced").glob("*/*"))) == len(numbered()) == 3


def test_changed_data_is_refused(lab, study):
    study(X, trials=2)
    lab.config["root"]["config"]["data_path"] = "data.txt"
    Path("data.txt").write_text("1")
    lab.train()
    Path("data.txt").write_text("2")
    with pytest.raises(ConfigError, match="the data changed"):
        lab.train("_sampler.trials=4")


def test_an_override_is_a_study_of_its_own_and_a_narrower_range_keeps_what_fits(lab, study, capsys):
    study(X)
    first = lab.train()
    assert [result.trained for result in lab.train("manager.shift=1")] == [True] * 6
    assert "do not count as trials" in capsys.readouterr().err

    narrow = lab.train(search=["manager.x=uniform(0, 0.4)"])
    inside = [result.name for result in first if result.params["manager.x"] <= 0.4]
    assert 0 < len(inside) < 6 and len(narrow) == 6
    assert [result.name for result in narrow if not result.trained] == inside


def test_a_damaged_record_is_never_passed_over(lab, study):
    study(X, trials=2)
    (lab.train()[0].path / "run.json").write_text("{")
    with pytest.raises(ConfigError, match="cannot be read"):
        lab.train()
    assert [result.trained for result in lab.train(restart=True)] == [True] * 2


def test_a_moved_study_goes_on(lab, study):
    study(X)
    lab.train("_sampler.trials=4")
    shutil.copytree("runs", "moved", ignore=shutil.ignore_patterns(".*"))

    assert sum(result.trained for result in lab.train("save_dir=moved")) == 2


def test_two_commands_share_the_trials(lab, study):
    study(X, trials=7)
    Path("hold").touch()
    commands = [lab.spawn("train", lab.write(), "--workers", 2) for _ in range(2)]
    lab.wait_for(lambda: len(started()) == 4)
    Path("hold").unlink()

    assert [command.wait() for command in commands] == [0, 0]
    assert [(trial, state) for trial, _, state in numbered()] == [(n, "done") for n in range(7)]
    assert len(started()) == 7


@pytest.mark.parametrize("flags", [[], ["--no-check"]])
def test_a_dry_run_lists_the_trials_known_so_far(lab, study, flags):
    study(X | {"seed": [0, 1]})

    def planned():
        run = lab.dlk("train", lab.write(), "--dry-run", "--json", *flags)
        return [row["name"] for row in json.loads(run.out)]

    assert planned() == [] and not Path("runs").exists()
    results = lab.train("_sampler.trials=3")
    files = set(Path("runs").rglob("*"))
    assert planned() == names(results) and set(Path("runs").rglob("*")) == files


def test_only_and_debug_propose_nothing(lab, study):
    study(X)
    (tried,) = lab.train(debug=True)
    assert not Path("runs").exists()
    with pytest.raises(ConfigError, match="proposed so far"):
        lab.train(only="*")
    first, second = lab.train("_sampler.trials=2")
    before = numbered()

    assert tried.name == first.name
    assert [(r.name, r.trained) for r in lab.train(only=second.name, restart=True)] == [
        (second.name, True)
    ]
    assert numbered() == before


def test_train_lists_the_known_trials_and_refuses_edits_to_them(lab, study, capsys):
    study(X, trials=2)
    train = Train(lab.config, fuse=True)
    assert train.configs == train.config_names == []
    results = train.run()

    assert train.config_names == names(results) and len(train.configs) == 2
    assert "--fuse is not used" in capsys.readouterr().err
    train.configs.pop(), train.config_names.pop()
    with pytest.raises(ConfigError, match="chooses the runs"):
        train.run()


@pytest.mark.parametrize(
    ("kind", "low", "high", "value", "short"),
    [
        ("loguniform", 1e-5, 1.0, 0.000123456789, 0.0001235),
        ("uniform", 0.999, 0.9999, 0.99912345678, 0.9991235),
        ("uniform", 0.123456, 1.0, 0.1234561, 0.1235),
        ("uniform", 0.0, 0.99999, 0.99998, 0.99999),
        ("uniform", -1.0, 1.0, -1e-9, 0.0),
    ],
)
def test_drawn_values_are_short_and_stay_in_range(kind, low, high, value, short):
    assert repr(rounded(Distribution(kind, low, high, None), value)) == repr(short)


def test_scores_near_the_largest_float_have_a_mean(lab, study):
    study(X | {"seed": [0, 1, 2]}, trials=3)["shift"] = sys.float_info.max

    assert len(lab.train()) == 9


def test_long_lists_are_drawn_from_and_never_multiplied(lab, study):
    lists = {f"manager.{key}": "range(50)" for key in ("shift", "max_epochs")}
    study(lists | {"manager.cliff": "range(5, 55)", "manager.kind": ["a", "b"], "seed": [0, 1]})
    assert len(make_sweep(Train(lab.config)).search.probes) < 120
    lab.train("_sampler.trials=3")
    results = lab.train()

    assert [result.trained for result in results] == [False] * 6 + [True] * 6
    assert all(result.params["manager.cliff"] >= 5 for result in results)
    assert results[0].name.startswith("shift=") and Train(lab.config).config_names == names(results)
    with pytest.raises(ConfigError, match="13 is unlucky"):
        lab.train(search=["manager.n=range(20)"])


def test_each_group_expands_only_its_own_runs(lab, study):
    study(X | {"manager.n": "range(12)"}, trials=1)
    lab.config["_compare"] = ["manager.n"]
    space = make_sweep(Train(lab.config)).search.spaces[7]

    (run,) = space.plan._grids[0].trial({"manager.x": 0.5}, space.plan.runs[0])
    assert run.name == "x=0.5_n=7"


@pytest.mark.parametrize(
    ("own", "loss"),
    [({"x": 0.3, "kind": "b"}, 1), ({}, 2.04), ({"x": 1.3}, 3), ({"x": 0.3, "kind": "c"}, 2)],
    ids=["written", "the defaults", "beyond the range", "not in the list"],
)
def test_a_search_can_start_from_the_files_own_values(lab, study, own, loss):
    study(X | {"manager.kind": ["a", "b"], "seed": [0, 1]}, trials=4, start="config").update(own)
    results = lab.train()

    assert len(results) == 8 and results[0].metrics["val_loss"] == pytest.approx(loss)
    assert [(r.name, r.trained) for r in lab.train()] == [(r.name, False) for r in results]


def test_a_search_can_start_from_the_winner_of_another(lab, study):
    study({"manager.x": [0.25, 0.9]}, trials=2)
    lab.train("_sampler=null", "save_dir=earlier")
    study(X, trials=2)
    lab.train()
    results = lab.train('_sampler.start=["earlier", "config"]')

    assert [result.name for result in results if result.trained] == ["x=0.25", "x=0.5"]
    with pytest.raises(ConfigError, match='That is for start: "nowhere"'):
        lab.train("_sampler.start=nowhere")


def test_no_trial_starts_after_the_hours_and_a_repeat_adds_none(lab, study, capsys):
    study(X | {"seed": [0, 1]}, hours=1e-9)

    assert [result.state for result in lab.train()] == ["done"] * 2
    assert "hours have passed" in capsys.readouterr().err
    assert not any(result.trained for result in lab.train())
    assert len(lab.train("_sampler.hours=1")) == 12


def test_tpe_steers_towards_what_meets_the_requirement(lab, study):
    study(X, trials=20, startup=5)
    lab.config["_require"] = "val/x > 0.7"
    late = [result.params["manager.x"] for result in lab.train()[10:]]

    assert statistics.median(late) > 0.65


def test_the_sweep_imports_neither_optuna_nor_torch_unasked():
    code = "import sys, dlk.sweep.sweep; assert not {'optuna', 'torch'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_tpe_example_runs(lab, repository):
    small = ["_sampler.trials=2", "_sampler.startup=1", "manager.max_epochs=1"]
    run = lab.dlk("train", repository / "configs/tpe.hjson", *small, "--workers", 1)

    assert run.code == 0 and "over 2 seeds" in run.out
    assert [trial for trial, _, _ in numbered("runs/tpe")] == [0, 0, 1, 1]
