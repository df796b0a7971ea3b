"""Roles, variants and stages, as far as planning goes."""

import json

import pytest

from dlk.config import load_plan

GRID = "_search: {optimizer.lr: [0.1, 0.2], seed: [0, 1]}"
VARIANTS = """_variants: {
    baseline: {}
    no_dropout: {model.dropout: 0}
    sgd: {optimizer: "sgd", _search: {optimizer.lr: [3, 4]}}
  }"""
STAGES = """_stages: {
    tune: {}
    confirm: {_weights: false, _search: {seed: "range(100, 103)"}}
    adapt: {_from: "tune", data_path: "small.csv", _search: {optimizer.lr: [7, 8]}}
  }"""


def names(plan):
    return [run.name for run in plan.runs]


def imodel(run):
    return run.root["task"]["imodel"]


def winners(plan, **tuned):
    """Each group's replicates whose tuned values include these."""
    found = [
        [run for run in group.runs if all(f"{key}={tuned[key]}" in run.name for key in tuned)]
        for group in plan.by_group()
    ]
    return [runs for runs in found if runs]


def test_the_seed_is_pooled_and_the_rest_is_tuned(configs):
    run = configs.plan(configs.study(GRID)).runs[0]
    assert (run.roles, run.group, run.tuned) == ({"seed": "pooled"}, {}, {"optimizer.lr": 0.1})


def test_listed_paths_get_their_roles_however_they_are_spelled(configs):
    search = '_search: {data_path: ["a", "b"], model.dropout: [0, 1], optimizer.lr: [1, 2]}'
    top = '_compare: ["config.data_path"], _pool: ["task.imodel.model.config.dropout"]'
    plan = configs.plan(configs.study(search, top))
    assert plan.runs[0].roles == {"data_path": "compared", "model.dropout": "pooled"}
    assert [group.runs[0].group for group in plan.by_group()] == [
        {"data_path": "a"},
        {"data_path": "b"},
    ]
    assert plan.warnings == []


def test_roles_follow_links_both_ways(configs):
    search = """_search: {repeat: [0, 1], corpus: ["a", "b"]}
    _link: {repeat: ["seed", "model.rng"], corpus: "data_path"}"""
    run = configs.plan(configs.study(search, '_compare: ["data_path"]')).runs[0]
    assert run.roles == {"repeat": "pooled", "corpus": "compared"}
    assert run.pooled == ("config.repeat", "task.imodel.model.config.rng")


@pytest.mark.parametrize(
    ("axis", "is_pooled"),
    [
        ("manager.fold=[0,1]", True),
        ("model.init_seed=[0,1]", True),
        ("manager.args.random_state=[0,1]", True),
        ("model.fix_seed=[true,false]", False),
    ],
)
def test_the_seed_or_fold_of_any_component_is_pooled_unasked(configs, axis, is_pooled):
    plan = configs.plan(configs.study(), searches=[axis])
    assert list(plan.runs[0].roles.values()) == ["pooled"] * is_pooled and not plan.warnings


def test_what_moves_with_a_pooled_path_is_pooled(configs):
    search = '_search: {"data_path, model.size": [["a", 1], ["b", 2]]}'
    run = configs.plan(configs.study(search, '_pool: ["data_path"]')).runs[0]
    assert run.tuned == {}


def test_a_searched_data_path_without_a_role_gets_a_hint(configs):
    (hint,) = configs.plan(configs.study('_search: {data_path: ["a", "b"]}')).warnings
    assert hint.place.line == 4
    assert '_compare: ["data_path"]' in hint.hint


def test_a_compared_path_that_a_run_does_not_search_still_gives_its_group(configs):
    top = '_compare: ["model.dropout"], _variants: {a: {}, b: {model.dropout: 0.5}}'
    plan = configs.plan(configs.study("", top))
    assert [run.group["model.dropout"] for run in plan.runs] == [0.1, 0.5]
    assert (names(plan), plan.warnings) == (["variant=a", "variant=b"], [])


def test_variants_override_and_replace_axes(configs):
    plan = configs.plan(configs.study(GRID, VARIANTS))
    assert names(plan)[::4] == [
        "variant=baseline_lr=0.1_seed=0",
        "variant=no_dropout_lr=0.1_seed=0",
        "variant=sgd_lr=3_seed=0",
    ]
    assert len(plan.runs) == 12
    assert imodel(plan.runs[4])["model"]["config"] == {"dropout": 0}
    assert imodel(plan.runs[9])["optimizer"] == {"_name": "sgd", "config": {"lr": 4}}
    assert plan.runs[9].params == {"variant": "sgd", "optimizer.lr": 4, "seed": 0}
    assert plan.runs[9].group == {"variant": "sgd"}


def test_the_command_line_picks_variants_and_wins_over_them(configs):
    study = configs.study(GRID, VARIANTS)
    assert configs.names(study, "variant=sgd") == configs.names(study)[8:]
    assert configs.names(study, searches=["variant=[sgd,baseline]"])[::4] == [
        "variant=baseline_lr=0.1_seed=0",
        "variant=sgd_lr=3_seed=0",
    ]
    assert configs.names(study, "variant=sgd", "optimizer.lr=4", "seed=1") == [
        "variant=sgd_lr=4_seed=1"
    ]
    plan = configs.plan(study, "variant=no_dropout", "model.dropout=0.3")
    assert imodel(plan.runs[0])["model"]["config"] == {"dropout": 0.3}
    assert 'replaces the "model.dropout" of the variant' in plan.warnings[0].message
    assert 'Did you mean "sgd"' in configs.faults(study, "variant=sdg")[0].hint


def test_variants_named_by_numbers_are_told_apart(configs):
    study = configs.study(GRID, '_variants: {"1": {}, "1.0": {}, "0.50": {}}')
    for name in ("1", "1.0", "0.50"):
        assert configs.plan(study, f"variant={name}").runs[0].params["variant"] == name


def test_without_variants_the_word_is_a_variable_like_any_other(configs):
    study = configs.study('_search: {variant: ["a", "b"]}\n_link: {variant: "model.kind"}')
    (run,) = configs.plan(study, "variant=b").runs
    assert (imodel(run)["model"]["config"]["kind"], run.roles) == ("b", {})


def test_two_variants_may_share_a_run(configs):
    top = "_variants: {all: {}, none: {model.dropout: 0}}"
    assert configs.names(configs.study("_search: {model.dropout: [0, 0.5]}", top)) == [
        "variant=all_dropout=0",
        "variant=all_dropout=0.5",
        "variant=none_dropout=0",
    ]


def test_exclusions_and_focus_know_the_variant(configs):
    top = VARIANTS.replace("baseline: {}", "baseline: {_exclude: [{seed: 1}]}")
    top += '\n_exclude: [{variant: "sgd", optimizer.lr: 3}, {variant: "no_dropout"}]'
    plan = configs.plan(configs.study(GRID, top + '\n_focus: {optimizer.lr: "lr", seed: "s"}'))
    assert names(plan) == [
        "variant=baseline_lr0.1_s0",
        "variant=baseline_lr0.2_s0",
        "variant=sgd_lr4_s0",
        "variant=sgd_lr4_s1",
    ]
    assert plan.warnings == []


@pytest.mark.parametrize(
    "search",
    [
        GRID,
        '_search: {optimizer: [{_name: "a"}, {_name: "b"}], model.dropout: [1, 2]}',
        '_search: {"optimizer.lr, model.dropout": [[1, 2], [3, 4]], model.sizes: [[1], [2]]}',
        '_search: {optimizer._name: ["a", "b"]}\n_link: {width: "model.width"}',
    ],
)
@pytest.mark.parametrize(
    "changes",
    [
        {"model.dropout": 0, "width": 3},
        {"optimizer": "sgd", "optimizer.momentum": 1},
        {"optimizer": None},
        {"optimizer._name": "sgd", "optimizer.lr": 5},
        {"model": {"_name": "cnn"}, "scheduler": "cosine"},
    ],
)
def test_a_variant_means_what_the_command_line_does(configs, search, changes):
    typed = configs.plan(
        configs.study(search), *(f"{k}={json.dumps(v)}" for k, v in changes.items())
    )
    study = configs.study(search, f"_variants: {json.dumps({'v': changes})}")
    written = configs.plan(study)
    assert [run.root for run in written.runs] == [run.root for run in typed.runs]


def test_each_variant_has_its_own_distributions(configs):
    top = VARIANTS.replace("[3, 4]", '"uniform(3, 4)"') + '\n_sampler: "tpe"'
    plan = configs.plan(configs.study('_search: {optimizer.lr: "uniform(0, 1)"}', top))
    groups = plan.by_group()
    assert [group.distributions["optimizer.lr"].low for group in groups] == [0, 0, 3]
    assert [run.name for run in groups[2].trial({"optimizer.lr": 3.5})] == ["variant=sgd_lr=3.5"]


def test_a_later_stage_goes_on_from_each_winner(configs):
    tune = configs.plan(configs.study(GRID, f"{VARIANTS}\n{STAGES}"))
    _, confirm, adapt = tune.stages
    won = winners(tune, lr=0.2)[:1] + winners(tune, lr=3)
    plan = tune.after(confirm, won)
    assert names(plan) == [
        f"variant={setting}_seed={seed}"
        for setting in ("baseline_lr=0.2", "sgd_lr=3")
        for seed in (100, 101, 102)
    ]
    assert imodel(plan.runs[-1])["optimizer"] == {"_name": "sgd", "config": {"lr": 3}}
    assert (plan.runs[-1].follows, confirm.takes_weights) == (won[1], False)
    plan = tune.after(adapt, won[:1])
    assert sorted(names(plan)) == [
        f"variant=baseline_lr={x}_seed={s}" for x in (7, 8) for s in (0, 1)
    ]
    assert plan.runs[0].root["config"]["data_path"] == "small.csv"
    assert [p.runs[0].root["config"]["save_dir"] for p in (tune, plan)] == [
        "runs/tune",
        "runs/adapt",
    ]
    assert names(tune.previews["confirm"])[0] == "variant=baseline_lr=best_seed=100"


def test_a_variant_wins_over_the_first_stage_whose_overrides_carry_on(configs):
    top = """_variants: {a: {}, b: {model.dropout: 0}}
    _stages: {tune: {manager.max_epochs: 3, _search: {model.dropout: [1, 2]}}, again: {seed: 9}}"""
    plan = configs.plan(configs.study("", top))
    assert names(plan) == ["variant=a_dropout=1", "variant=a_dropout=2", "variant=b_dropout=0"]
    assert plan.previews["again"].runs[0].root["task"]["manager"]["config"] == {"max_epochs": 3}


def test_the_command_line_changes_the_first_stage_and_a_later_one_keeps_its_own(configs):
    study = configs.study(GRID, STAGES)
    plan = configs.plan(
        study, "_stages.confirm._search.seed=[5]", searches=["optimizer.lr=[1,2,3]"]
    )
    assert len(plan.runs) == 6
    assert names(plan.previews["confirm"]) == ["lr=best_seed=5"]
    assert {run.params["optimizer.lr"] for run in plan.previews["adapt"].runs} == {7, 8}
    assert ['the stage "adapt" replaces' in warning.message for warning in plan.warnings] == [True]


def test_groups_stay_apart_when_a_stage_replaces_their_axis(configs):
    top = '_compare: ["data_path"], _stages: {tune: {}, adapt: {data_path: "c"}}'
    plan = configs.plan(configs.study('_search: {data_path: ["a", "b"]}', top)).previews["adapt"]
    assert names(plan) == ["tune.data_path=a_data_path=c", "tune.data_path=b_data_path=c"]
    assert plan.runs[1].group == {"tune.data_path": "b", "data_path": "c"}


def test_a_group_of_one_run_keeps_its_values_in_its_name(configs):
    top = '_compare: ["data_path"], _stages: {tune: {}, again: {seed: 3}}'
    plan = configs.plan(configs.study('_search: {data_path: ["a", "b"]}', top))
    assert names(plan.previews["again"]) == ["data_path=a", "data_path=b"]


def test_a_sampled_winner_is_fixed_and_a_stage_with_nothing_to_tune_has_no_sampler(configs):
    stages = STAGES.replace("[7, 8]}", '"uniform(7, 8)"}, _sampler.trials: 3')
    search = '_search: {optimizer.lr: "uniform(0, 1)"}'
    tune = configs.plan(configs.study(search, f'_sampler: "tpe"\n{stages}'))
    won = [tune.trial({"optimizer.lr": 0.25})]
    confirm, adapt = (tune.after(stage, won) for stage in tune.stages[1:])
    assert (confirm.sampler, names(confirm)[0]) == (None, "lr=0.25_seed=100")
    assert adapt.sampler.config == {"trials": 3}
    assert [run.name for run in adapt.trial({"optimizer.lr": 7.5})] == ["lr=7.5"]


def test_a_saved_config_keeps_its_name_roles_and_folder(configs):
    search = '_search: {data_path: ["a", "b"], model.size: [1, 2]}\n_link: {save_dir: "model.log"}'
    top = f'_compare: ["data_path", "width"], _pool: ["model.size"]\n{VARIANTS}\n{STAGES}'
    tune = configs.plan(configs.study(search, top))
    for plan in (tune, tune.previews["adapt"]):
        run = plan.runs[-1]
        saved = json.loads(json.dumps(plan.dump(run)))
        again = load_plan(saved)
        assert (again.runs, again.warnings) == ([run], [])
        (other,) = load_plan(saved, overrides=["seed=4"]).runs
        assert (other.name, other.group) == (f"{run.name}_seed=4", run.group)
    assert imodel(run)["model"]["config"]["log"] == "runs/adapt"


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ('_compare: ["sed"]', 'Did you mean "seed"'),
        ('_pool: ["optimiser.lr"]', "is not searched"),
        ("_pool: [3]", "lists paths"),
        ('_pool: ["optimizer.lr"], _compare: ["optimizer.lr"]', "both pooled and compared"),
        ('_pool: ["variant"], _variants: {a: {}}', "both pooled and compared"),
        ('_variants: {a: {_search: {seed: "randint(0, 9)"}}}, _sampler: "tpe"', "never sampled"),
        ("_variants: {a: {_search: {seed: [3, 3]}}}", "lists 3 twice"),
        ("_stages: {a: {}, b: {_exclude: [{seed: 0}, {seed: 1}]}}", 'every run of the stage "b"'),
        ('_stages: {a: {}, b: {seed: "range(3)"}}', '_search: {seed: "range(3)"}'),
        (
            '_variants: {v: {}, w: {}}, _stages: {a: {variant: "v"}, b: {variant: "w"}}',
            "no runs of",
        ),
        ("_variants: []", "an entry for each variant"),
        ("_variants: {a: 1}", "an object of overrides"),
        ("_variants: {a: {}, A: {}}", "only in case"),
        ("_variants: {a: {modle.dropout: 0}}", 'Did you mean "model"'),
        ('_variants: {a: {_from: "b"}}', "cannot sit in a variant"),
        ("_variants: {a: {seed: 1, _search: {seed: [2]}}}", "the same path"),
        ('_variants: {a: {}}, _link: {width: "seed"}, _search: {config.variant: [1]}', "Rename"),
        ('_stages: {"a/b": {}}', "name of a stage"),
        ('_stages: {a: {_from: "b"}, b: {}}', "no earlier stage"),
        ('_stages: {a: {}, b: {_weights: "no"}}', "true or false"),
        ("_stages: {a: {}, b: {_wieghts: false}}", 'Did you mean "_weights"'),
        ("_stages: {a: {}, b: {}, c: {optimiser.lr: 1}}", 'Did you mean "optimizer"'),
        ('_stages: {a: {}, b: {_search: {seed: "rang(3)"}}}', "rang"),
        ('_stages: {a: {}, b: {save_dir: "elsewhere"}}', "one save_dir"),
        ('_stages: {a: {}, b: {variant: "x"}}', "no _variants"),
        ('_stages: {a: {}, b: {_search: {model.size: "uniform(0, 1)"}}}', "needs a _sampler"),
    ],
)
def test_a_mistake_is_given_with_its_line(configs, mistake, words):
    (fault,) = configs.faults(configs.study(GRID, mistake))
    assert (fault.place.line, words in str(fault)) == (15, True), fault


def test_a_late_stage_is_planned_after_every_winner_that_could_break_it(configs):
    search = "_search: {model.sizes: [[1, 2], [1]]}"
    (fault,) = configs.faults(configs.study(search, "_stages: {a: {}, b: {model.sizes.1: 5}}"))
    assert (fault.place.line, "leads nowhere" in fault.message) == (15, True)


def test_a_cycle_of_links_is_spelled_out(configs):
    (fault,) = configs.faults('root: {config: {a: 1, b: 1, c: 1, _link: {a: "b", b: "c", c: "a"}}}')
    assert '"config.b" -> "config.c" -> "config.a" -> "config.b"' in fault.message
