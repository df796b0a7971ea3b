"""A study in stages: what each run goes on from, and what a repeated command does."""

import json
from pathlib import Path

import pytest

import dlk
from dlk.errors import ConfigError, SweepFailed
from dlk.runs.plan import stages

WALKER = (Path(__file__).parent / "sources/stages_walker.py").read_text()
CONFIRM = {"_weights": False, "_search": {"seed": [100, 101]}}
VARIANTS = {"a": {}, "b": {"manager.goal": 0}}


@pytest.fixture
def study(lab):
    def make(search=None, variants=None, **later):
        root = {"config": {"save_dir": "runs"}, "task": {"manager": {"_name": "walker"}}}
        search = search or {"manager.x": [0, 1], "seed": [0, 1]}
        lab.config = {"root": root | {"_search": search}, "_stages": {"tune": {}, **later}}
        lab.config["_variants"] = variants
        lab.plugin(WALKER)
        return search

    return make


def trails(stage):
    return sorted(file.read_text() for file in Path("runs", stage).glob("[!.]*/*/best.ckpt"))


def trained(results):
    return [f"{run.path.parent.name}/{run.name}" for run in results if run.trained]


def fate(**by_name):
    Path(".cache").mkdir(exist_ok=True)
    Path(".cache/fate").write_text(json.dumps(by_name))


def test_each_group_goes_on_from_its_own_winner(lab, study):
    study(variants=VARIANTS, confirm=CONFIRM)
    assert len(trained(lab.train())) == 12
    assert trails("confirm") == [
        f"variant={setting}_seed={seed}" for setting in ("a_x=1", "b_x=0") for seed in (100, 101)
    ]
    assert stages(Path("runs")) == [Path("runs/tune"), Path("runs/confirm")]
    assert trained(lab.train()) == []


def test_a_run_starts_from_its_own_replicate_and_they_pool(lab, study):
    study(adapt={"manager.x": 5, "_search": {"seed": [1, 7]}}, last={"manager.goal": 9})
    lab.train()
    assert trails("adapt") == ["x=1_seed=0 > x=5_seed=7", "x=1_seed=1 > x=5_seed=1"]
    assert trails("last")[0] == "x=1_seed=0 > x=5_seed=7 > x=5_seed=7"
    assert lab.dlk("train", "runs/last/x=5_seed=7", "seed=8").code == 0
    assert [list(dlk.results(f"runs/{stage}")["n"]) for stage in ("adapt", "last")] == [[2], [3]]


def test_a_new_seed_never_starts_from_another_fold(lab, study):
    study({"manager.fold": [0, 1], "seed": [0]}, again={"_weights": True, "seed": 9})
    lab.train("_pool=manager.fold")
    assert trails("again") == [f"fold={n}_seed=0 > fold={n}_seed=9" for n in (0, 1)]


def test_a_new_winner_sets_aside_what_followed_from_the_old_one_in_its_group(lab, study):
    search = study(variants=VARIANTS, adapt={"manager.x": 5}, confirm=CONFIRM)
    lab.train()
    search["manager.x"].append(2)
    assert len(trained(lab.train(stage="tune"))) == 4
    assert all(trail.startswith("variant=b") for trail in trails("adapt") + trails("confirm"))
    assert len(list(Path("runs").glob("*/.replaced/*/variant=a*"))) == 4
    assert len(trained(lab.train())) == 4
    assert trails("adapt")[0] == "variant=a_x=2_seed=0 > variant=a_x=5_seed=0"


def test_adding_variants_keeps_what_the_study_had(lab, study):
    study(confirm=CONFIRM)
    lab.train()
    lab.config["_variants"] = VARIANTS
    assert len(trained(lab.train("variant=b"))) == 6
    assert not any(run.trained for run in lab.train("variant=a"))


def test_later_stages_follow_a_change_of_roles(lab, study):
    study({"manager.x": [0, 1, 2], "manager.goal": [0, 2]}, confirm=CONFIRM)
    lab.config["_variants"] = {"a": {}}
    lab.train()
    lab.train("_compare=manager.goal")
    assert len(trails("confirm")) == 4
    assert "incomplete" not in lab.dlk("table", "runs/confirm").out
    lab.train("_pool=manager.goal")
    assert len(trails("confirm")) == 4 and len({trail[:13] for trail in trails("confirm")}) == 1
    assert "incomplete" not in lab.dlk("table", "runs/confirm").out


def test_a_run_is_trained_anew_once_its_own_replicate_exists(lab, study):
    search = study(adapt={"_weights": True, "_search": {"seed": [1, 2]}})
    lab.train()
    search["seed"].append(2)
    assert trained(lab.train())[2:] == ["adapt/x=1_seed=2"]
    assert trails("adapt") == [f"x=1_seed={n} > x=1_seed={n}" for n in (1, 2)]


def test_a_worse_value_tried_on_the_command_line_undoes_nothing(lab, study):
    study(confirm=CONFIRM)
    lab.train()
    result = lab.dlk("train", lab.write(), "manager.x=9", "--workers", "1")
    assert result.code == 0 and "x=1_seed=0 is better" in result.err
    assert trails("confirm") == ["x=1_seed=100", "x=1_seed=101"]


def test_an_edited_late_stage_is_refused_before_an_earlier_one_trains(lab, study):
    study(confirm=dict(CONFIRM), adapt={"_from": "tune", "manager.goal": 1})
    lab.train()
    lab.config["_stages"]["adapt"]["manager.goal"] = 3
    lab.config["_stages"]["confirm"]["_search"] = {"seed": [5]}
    with pytest.raises(ConfigError, match=r"goal was 1\.0 and is now 3\.0"):
        lab.train()
    assert len(trails("confirm")) == 2
    assert trained(lab.train(stage="adapt", restart=True)) == [
        "adapt/x=1_seed=0",
        "adapt/x=1_seed=1",
    ]


def test_each_stage_says_what_it_goes_on_from_and_the_table_ends_the_study(lab, study):
    study(variants=VARIANTS, confirm=CONFIRM | {"_exclude": [{"variant": "a", "manager.x": 1}]})
    lab.train(stage="tune")
    result = lab.dlk("train", lab.write(), "--workers", "1")
    assert "goes on from tune/variant=b_x=0_seed=0" in result.err
    assert "_exclude drops every run that would go on from tune/variant=a_x=1_seed=0" in result.err
    del lab.config["_stages"]["confirm"]["_exclude"]
    last = lab.dlk("train", lab.write(), "--workers", "1").out.splitlines()[-5:]
    assert last[:3] == lab.dlk("table", "runs/confirm").out.splitlines()[:3]


def test_a_stage_that_only_changes_a_compared_value_leaves_no_group_behind(lab, study):
    study(far={"_search": {"manager.goal": [5, 6]}})
    lab.config["root"]["task"]["manager"]["config"] = {"goal": 2}
    lab.train("_compare=manager.goal")
    assert "no runs for" not in lab.dlk("table", "runs").out


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"_search": {"seed": [7, 8]}}, "only changes seeds or folds"),
        ({"seed": 0}, "only changes seeds or folds"),
        ({"seed": 7, "threads": 2, "manager.max_epochs": 2}, "only changes seeds or folds"),
        ({"seed": 7, "manager.max_epochs": 3}, None),
        ({"datamodule.folds": 2}, "these runs validate on"),
        ({"_search": {"seed": [7, 8]}, "_weights": True}, None),
        (
            {"_search": {"datamodule.fold": [1, 2]}, "_weights": True},
            "these runs validate on",
        ),
        ({"_search": {"datamodule.fold": [1, 2]}, "_weights": False}, None),
        ({"datamodule.folds": None, "datamodule.fold": 0}, "these runs validate on"),
        ({"datamodule.fold": 1}, None),
    ],
)
def test_weights_that_would_flatter_a_stage_are_refused(lab, stage, words):
    lab.task["datamodule"] = {"_name": "basic", "config": {"folds": 3}}
    lab.config["root"]["_search"] = {"datamodule.fold": [0, 1]}
    lab.config["_stages"] = {"tune": {}, "next": stage}
    result = lab.dlk("train", lab.write(), "--dry-run")
    assert result.code == (2 if words else 0), result.err
    assert words in result.err if words else "warning" not in result.err


def test_a_seed_of_another_name_is_no_reason_to_go_on_from_weights(lab, study):
    study({"manager.x": [0, 1], "manager.fold": [0]}, again={"_search": {"manager.fold": [5, 6]}})
    with pytest.raises(ConfigError, match="add _weights: false"):
        lab.train("_pool=manager.fold")
    lab.config["_stages"]["again"]["manager.x"] = 0  # which may not be the winner's
    assert len(trained(lab.train("_pool=manager.fold"))) == 4


def test_a_stage_that_lacks_its_weights_says_so_and_blames_nothing_else(lab, study):
    search = study({"seed": [0]}, longer={"manager.x": 3})
    lab.train(stage="tune")
    next(Path("runs/tune").glob("*/checkpoints/best.ckpt")).unlink()
    search["seed"].append(1)
    result = lab.dlk("train", lab.write(), "--workers", "1")
    assert result.code == 1 and "which is not there" in result.err
    assert "_exclude" not in result.err


@pytest.mark.parametrize("sampler", [None, {"_name": "random", "config": {"trials": 2}}])
def test_stages_that_are_added_to_a_finished_sweep_take_over_its_runs(lab, study, sampler):
    study({"manager.x": "uniform(0, 1)" if sampler else [0, 1], "seed": [0, 1]}, confirm=CONFIRM)
    added, lab.config["_sampler"] = lab.config.pop("_stages"), sampler
    before = sorted(run.name for run in lab.train())
    lab.config["_stages"] = added
    assert "4 stored runs will move" in lab.dlk("train", lab.write(), "--dry-run").err
    assert not Path("runs/tune").exists()
    assert [name.split("/")[0] for name in trained(lab.train())] == ["confirm"] * 2
    assert sorted(path.name for path in Path("runs/tune").glob("x=*")) == before
    assert trained(lab.train()) == [] and not any(Path("runs").glob("x=*"))
    assert lab.dlk("train", f"runs/tune/{before[0]}", "seed=2").code == 0
    assert len(trails("tune")) == 5


def test_a_first_stage_takes_no_run_with_other_values(lab, study):
    study({"manager.x": [0, 1]}, confirm=CONFIRM)
    added = lab.config.pop("_stages")
    lab.train()
    lab.config["_stages"] = added | {"tune": {"manager.goal": 0}}
    assert len(trained(lab.train())) == 4 and len([*Path("runs").glob("x=*")]) == 2


def test_a_finished_study_writes_nothing(lab, study):
    study(variants=VARIANTS, confirm=CONFIRM)
    lab.train()
    written = {file: file.stat().st_mtime_ns for file in Path("runs").rglob("*.json")}
    lab.train()
    assert written == {file: file.stat().st_mtime_ns for file in Path("runs").rglob("*.json")}


def test_a_checkpoint_from_another_fold_is_refused(lab):
    lab.task["datamodule"] = {"_name": "basic", "config": {"folds": 3}}
    (run,) = lab.train()
    for fold in (0, 1):
        words = f"datamodule.fold={fold}", "--ckpt", run.path, "--dry-run"
        result = lab.dlk("train", lab.write(), *words)
        assert (result.code, "validate on" in result.err) == (2 * fold, bool(fold))


def test_a_variant_that_changes_nothing_is_pointed_out(lab, study):
    study(variants=VARIANTS | {"c": {"manager.goal": 2}})
    said = lab.dlk("train", lab.write(), "--dry-run").err
    assert said.count("trains the same runs") == 1 and '"c" trains the same runs as "a"' in said


def test_a_stopped_study_goes_on_where_it_was(lab, study):
    study(confirm=CONFIRM)
    fate(**{"x=1_seed=0": "stop"})
    with pytest.raises(KeyboardInterrupt):
        lab.train()
    assert trails("confirm") == []
    fate()
    assert trained(lab.train())[-2:] == ["confirm/x=1_seed=100", "confirm/x=1_seed=101"]


def test_a_group_waits_if_each_of_its_settings_has_lost_a_seed(lab, study):
    study(variants=VARIANTS, confirm=CONFIRM, last={})
    fate(**{f"variant=a_x={x}_seed=1": "fail" for x in (0, 1)})
    with pytest.raises(SweepFailed, match="confirm waits for a winner of tune with variant=a") as e:
        lab.train()
    late = {(run.params["variant"], run.state) for run in e.value.records[8:]}
    assert late == {("a", "waiting"), ("b", "done")}
    assert "1 group not started" in lab.dlk("table", "runs/confirm", "--markdown").out
    fate()
    assert len(trained(lab.train())) == 6


def test_a_stage_goes_on_from_a_complete_setting_and_not_from_a_lucky_survivor(lab, study):
    study(confirm=CONFIRM)
    fate(**{"x=1_seed=1": "fail"})
    with pytest.raises(SweepFailed) as failure:
        lab.train()
    assert [run.name for run in failure.value.records[-2:]] == ["x=0_seed=100", "x=0_seed=101"]


def test_only_chooses_in_every_stage_and_an_unfinished_group_waits(lab, study):
    study(variants=VARIANTS, confirm=CONFIRM)
    results = lab.train(only="*seed=*0")
    assert [run.state for run in results] == ["done"] * 4 + ["waiting"] * 2
    assert len(trained(lab.train(only="variant=b*"))) == 4
    assert len(trained(lab.train(only="tune/*"))) == 2
    with pytest.raises(ConfigError, match="matches no run"):
        lab.train(only="variant=c*")
    with pytest.raises(ConfigError, match='Did you mean "confirm"'):
        lab.train(stage="confrim")


def test_samplers_search_the_stages_that_have_something_to_tune(lab, study):
    adapt = {"_from": "tune", "_search": {"manager.goal": "uniform(0, 1)"}, "_sampler.trials": 2}
    study({"manager.x": "uniform(0, 4)"}, VARIANTS, confirm=CONFIRM, adapt=adapt)
    lab.config["_sampler"] = {"_name": "random", "config": {"trials": 3}}
    results = lab.train()
    assert [len(trails(stage)) for stage in ("tune", "confirm", "adapt")] == [6, 4, 4]
    best = min(results[1:6:2], key=lambda run: run.metrics["val_loss"])
    assert all(trail.startswith(f"{best.name} > {best.name}_goal") for trail in trails("adapt")[2:])
    assert trained(lab.train()) == []


def test_a_dry_run_shows_what_waits_and_writes_nothing(lab, study):
    study(confirm=CONFIRM)
    for flags in ([], ["--no-check"]):
        lines = lab.dlk("train", lab.write(), "--dry-run", *flags).out.splitlines()
        assert lines[-2].split() == ["confirm/x=best_seed=101", "best", "101", "wait"]
    assert not Path("runs").exists()
    lab.train(stage="tune")
    last = json.loads(lab.dlk("train", "study.hjson", "--dry-run", "--json").out)[-1]
    assert (last["stage"], last["name"]) == ("confirm", "x=1_seed=101")


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ({"optimizer.learning_rate": 1}, 'no parameter "learning_rate"'),
        ({"data_path": "missing.csv"}, "missing.csv"),
        ({"model.hidden": [9]}, "do not fit the model"),
        ({"reinit": ["model.nothing*"]}, "reinit"),
        ({"_pruner": "ashes"}, "ashes"),
    ],
)
def test_a_late_mistake_is_found_before_anything_trains(lab, stage, words):
    lab.config["_stages"] = {"first": {}, "second": {}, "third": stage}
    result = lab.dlk("train", lab.write())
    line = Path("study.hjson").read_text().splitlines().index('    "third": {') + 1
    assert result.code == 2 and words in result.err and f"study.hjson:{line}:" in result.err
    assert not Path("runs").exists()


def test_a_shared_line_that_is_wrong_for_one_variant_names_it(lab):
    lab.config["root"]["_search"] = {"optimizer.betas": [[0.9, 0.99], [0.8, 0.9]]}
    lab.config["_variants"] = {"adam": {}, "plain": {"optimizer": "sgd"}}
    said = lab.dlk("train", lab.write()).err
    assert 'no parameter "betas"' in said and said.count("That is in the variant") == 1
    assert 'the variant "plain"' in said


def test_fused_runs_start_from_the_winners_weights(lab):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.001, 0.05], "seed": [0, 1]}
    still = {"optimizer.lr": 0, "_search": {"manager.max_epochs": [1, 2]}}
    lab.config["_stages"] = {"tune": {}, "still": still}
    result = lab.dlk("train", lab.write(), "--fuse", "--workers", "1")
    assert result.code == 0, result.err
    for seed in (0, 1):
        before, after = (
            Path(f"runs/tune/lr=0.05_seed={seed}"),
            Path(f"runs/still/lr=0_seed={seed}_max_epochs=1"),
        )
        assert lab.record(after)["fused"]
        weights = [lab.checkpoint(folder, "best")["state_dict"] for folder in (before, after)]
        assert all(weights[0][key].equal(weights[1][key]) for key in weights[0])


def test_what_a_late_stage_caches_beside_the_data_is_no_change_to_an_earlier_one(lab, study):
    study(confirm=CONFIRM)
    Path("data").mkdir()
    Path("data/rows").write_text("1")
    lab.config["root"]["config"]["data_path"] = "data"
    caching = 'Path("data", f"cache{context.seed}").touch()\n        start = '
    lab.plugin(WALKER.replace("start = ", caching))
    lab.train()
    assert trained(lab.train()) == []
