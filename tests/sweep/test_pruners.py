import json
import pickle
import random
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from dlk import Train
from dlk.errors import SweepFailed
from dlk.runs.folder import RunFolder
from dlk.sweep.search.pruners import ASHA, Median, Rival, likely_budget
from dlk.train import make_sweep

SLOPE = (Path(__file__).parent / "sources/pruners_slope.py").read_text()


@pytest.fixture
def study(lab):
    def make(levels, pruner="asha", search=(), **fixed):
        lab.config = {
            "_pruner": pruner,
            "root": {
                "_search": {"manager.level": levels, **dict(search)},
                "config": {"save_dir": "runs"},
                "task": {"manager": {"_name": "slope", "config": fixed}},
            },
        }
        lab.plugin(SLOPE)

    return make


def epochs(results):
    return {result.name: len(RunFolder(result.path).read_history()) for result in results}


def states(results):
    return {result.name: result.state for result in results}


def fate(**runs):
    Path("fate").write_text(json.dumps({f"level={name[1:]}": end for name, end in runs.items()}))


@pytest.mark.parametrize("goal", [[], ["monitor=val_gain", "mode=max"]])
@pytest.mark.parametrize(("pruner", "share"), [("asha", 0.5), ("median", 0.65)])
def test_a_grid_that_improves_as_written_is_pruned_and_keeps_its_winner(
    lab, study, pruner, share, goal
):
    study("range(23, -1, -1)", pruner, max_epochs=27)
    results = lab.train(*goal)

    assert [result.params["manager.level"] for result in results] == [*range(23, -1, -1)]
    assert results[-1].state == "done" and {*states(results).values()} == {"done", "pruned"}
    assert sum(epochs(results).values()) <= share * 24 * 27
    assert not any(result.trained for result in lab.train(*goal))


@pytest.mark.parametrize("tells", [True, False], ids=["by its manager", "by the finished runs"])
def test_the_rungs_lie_at_a_ninth_and_a_third_of_each_runs_own_budget(lab, study, tells):
    study([0], tells=tells)
    lab.config["root"]["_search"] = {
        "manager.level, manager.max_epochs": [[0, 18], [5, 90], [6, 27]]
    }
    lab.train(only="level=0*")

    assert [*epochs(lab.train()).values()] == [18, 10, 3]


@pytest.mark.parametrize(
    ("done", "budget"),
    [
        ([], 0),
        ([(10, 10)], 40),
        ([(10, 20), (15, 30)], 80),
        ([(10, 20)], 20),
        ([(10, 7), (15, 12)], 12),
    ],
)
def test_the_finished_runs_tell_a_scripts_budget(done, budget):
    runs = [({"epochs": epochs, "lr": 0.1}, count) for epochs, count in done]
    assert likely_budget({"epochs": 40, "lr": 0.1}, runs) == budget


def test_a_setting_that_breaks_the_requirement_crowds_out_no_other(lab, study):
    study("range(8)")
    lab.config["_require"] = "val_level >= 6"
    lab.train(only="level=[0-5]")

    assert states(lab.train())["level=6"] == "done"


def test_a_sampler_goes_on_beside_a_damaged_history(lab, study):
    study("uniform(0, 1)")
    lab.config["_sampler"] = {"_name": "tpe", "config": {"trials": 6, "startup": 3}}
    pruned = next(result for result in lab.train() if result.state == "pruned")
    (pruned.path / "history.jsonl").write_bytes(bytes(20) + b"\n")

    assert len(lab.train("_sampler.trials=8")) == 8


@pytest.mark.parametrize("race", [False, True])
def test_the_setting_that_a_sampler_starts_from_is_never_pruned(lab, study, race):
    study("uniform(0, 1)", level=5)
    lab.config |= {"_sampler": {"_name": "random", "config": {"trials": 4}}, "_race": race}
    lab.train()

    assert [r.state for r in lab.train("_sampler.start=config") if r.trained] == ["done"]


def test_the_order_follows_the_pruners_seed(lab, study):
    study("range(8)")
    first = epochs(lab.train())

    assert epochs(lab.train("save_dir=same")) == first
    assert epochs(lab.train("save_dir=other", "_pruner.seed=1")) != first


@pytest.mark.parametrize("name", ["asha", "median"])
def test_the_rules_decide_as_optunas_do(name):
    import optuna

    ours, theirs = {
        "asha": (ASHA(grace=2), optuna.pruners.SuccessiveHalvingPruner(2, 3)),
        "median": (Median(grace=2, startup=5), optuna.pruners.MedianPruner(5, 2)),
    }[name]
    study, rng, curves = optuna.create_study(pruner=theirs), random.Random(0), []
    for _ in range(60):
        trial, curve, stop = study.ask(), [], False
        for step in range(1, 21):
            curve.append(min([*curve, rng.randint(0, 100)]))
            trial.report(curve[-1], step)
            rivals = [Rival(c[step - 1], done) for c, done in curves if len(c) >= step]
            rung = ours.rung(step, 0, 0)
            stop = bool(rung) and ours.loses(curve[-1], rivals, rung)
            assert stop == trial.should_prune()
            if stop:
                break
        curves.append((curve, not stop))
        study.tell(trial, state=optuna.trial.TrialState.PRUNED) if stop else study.tell(trial, 0)
    assert len({done for _, done in curves}) == 2


@pytest.mark.parametrize("workers", [1, 3])
def test_the_seeds_of_a_setting_share_one_fate(lab, study, workers):
    study("range(6)", search={"seed": [0, 1, 2]}, luck=2)
    ends = defaultdict(set)
    for result in (results := lab.train(workers=workers)):
        ends[result.params["manager.level"]].add((result.state, *epochs([result]).values()))

    assert all(len(each) == 1 for each in ends.values())
    assert {*states(results).values()} == {"done", "pruned"}


def test_a_seed_added_later_follows_its_setting(lab, study):
    study([5], search={"seed": [0]})
    lab.train()
    study([5, 0], search={"seed": [0, 1]})

    assert {*states(lab.train()).values()} == {"done"}


def test_a_resumed_run_is_not_judged_again_at_rungs_that_it_has_passed(lab, study):
    study([5, 0], {"_name": "asha", "config": {"grace": 2}})
    for stop in (4, 1):  # the second attempt cuts the history back to before the rung
        fate(_5=["stop", stop])
        with pytest.raises(KeyboardInterrupt):
            lab.train(only="level=5")
    fate()
    lab.train(only="level=0")
    results = lab.train(only="level=5")

    assert states(results) == {"level=5": "pruned"} and epochs(results) == {"level=5": 6}
    assert "1 of 1 other settings" in (results[0].path / "log.txt").read_text()


def test_a_failed_run_crowds_out_no_other(lab, study):
    study([0, 5])
    fate(_0=["fail", 8])
    with pytest.raises(SweepFailed):
        lab.train(only="level=0")

    assert states(lab.train(only="level=5")) == {"level=5": "done"}


def test_runs_outside_the_sweep_are_no_rivals(lab, study):
    study([0, 1])
    lab.train()
    study([7, 8])

    assert states(lab.train())["level=7"] == "done"


@pytest.mark.parametrize(
    "axis", [{"data_path": ["a", "b"]}, {"manager.check_val_every_n_epoch": [1, 2]}]
)
def test_runs_with_other_data_or_another_cadence_are_no_rivals(lab, study, axis):
    ((key, (first, second)),) = axis.items()
    for name in "ab":
        (lab.path / name).write_text(name)
    study([0])
    lab.config["root"]["_search"] = {f"manager.level, {key}": [[0, first], [5, second]]}
    lab.train(only="level=0*")

    assert {*states(lab.train()).values()} == {"done"}


def test_a_larger_budget_continues_only_the_survivors(lab, study):
    study("range(6)", max_epochs=4)
    before = states(lab.train())
    results = lab.train("manager.max_epochs=9")

    assert [r.name for r in results if r.trained] == [n for n in before if before[n] == "done"]
    assert results[0].state == "done" and epochs(results)["level=0"] == 9


def test_a_job_carries_the_finished_curves_to_another_machine(lab, study, monkeypatch):
    study("range(12)")
    lab.train()
    study("range(13)")
    sweep = make_sweep(Train(lab.config))
    (job,) = pickle.loads(pickle.dumps(sweep.queue().take()))
    reads, read = Counter(), RunFolder.read_history
    monkeypatch.setattr(RunFolder, "read_history", lambda f: reads.update([f.name]) or read(f))
    sweep.work((job,))

    assert job.folder.read_record().state == "pruned" and set(reads) <= {job.name}


def test_a_sampler_counts_pruned_trials_and_resumes_as_if_unbroken(lab, study):
    study("uniform(0, 1)", search={"seed": [0, 1]})
    lab.config["_sampler"] = {"_name": "tpe", "config": {"trials": 8, "startup": 3}}
    whole = epochs(lab.train("save_dir=whole"))
    lab.train("_sampler.trials=5")

    assert epochs(lab.train()) == whole and len(whole) == 16 and 1 in whole.values()


def test_a_bad_setting_is_refused_with_its_line(lab, study):
    study([1], {"_name": "asha", "config": {"factor": 1}})
    run = lab.dlk("train", lab.write())

    assert run.code == 2 and 'study.hjson:5: pruner "asha" cannot take 1' in run.err


def test_the_asha_example_runs(lab, repository):
    small = ["manager.max_epochs=3", "model.hidden=[32]", "model.dropout=0"]
    run = lab.dlk("train", repository / "configs/asha.hjson", *small, "--workers", 1)
    ends = {lab.record(f)["state"]: f for f in Path("runs/asha").glob("lr=*")}

    assert run.code == 0 and "Winner: lr=0.01" in run.out
    assert len(lab.history(ends["pruned"])) == 1 and len(lab.history(ends["done"])) == 3


def test_a_fused_group_is_pruned_by_setting(lab):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.03, 3e-3, 1e-3, 1e-4, 1e-5], "seed": [0, 1]}
    lab.config["_pruner"] = {"_name": "asha", "config": {"grace": 1}}
    results = lab.train("manager.max_epochs=3", fuse=True)
    ends = [(result.params["optimizer.lr"], result.state) for result in results]

    assert all(lab.record(result.path)["fused"] for result in results)
    assert len(set(ends)) == 5 and (0.03, "done") in ends and "pruned" in dict(ends).values()
