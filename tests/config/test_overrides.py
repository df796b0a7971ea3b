import json

import pytest

GRID = "_search: {optimizer.lr: [0.1, 0.2], seed: [0, 1]}"
INNER = """root: {task: {imodel: {
    optimizer: {_name: "adamw", config: {_search: {lr: [0.1, 0.2]}}}
}}, config: {_search: {seed: [0, 1]}}}"""


def imodel(run):
    return run.root["task"]["imodel"]


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("runs/epoch=1-step=40/d.pkl", "runs/epoch=1-step=40/d.pkl"),
        ("sklearn:wine", "sklearn:wine"),
        ("[64,32]", [64, 32]),
        ("[relu, 'a,b', \"c]\", [1.0], null]", ["relu", "a,b", "c]", [1.0], None]),
        ('{"a": [1]}', {"a": [1]}),
        ("1.0", 1.0),
        ("true", True),
        ('"7"', "7"),
        *((text, text) for text in ["", "007", "1,2", "NaN", "{x}", "=1+1", "[a]/b", "<script>"]),
    ],
)
def test_a_value_is_read_as_meant(configs, text, value):
    run = configs.plan(configs.study(), f"data_path={text}").runs[0]
    assert json.dumps(run.root["config"]["data_path"]) == json.dumps(value)


@pytest.mark.parametrize("path", ["optimizer.lr", "task.imodel.optimizer.config.lr"])
@pytest.mark.parametrize("is_inner", [False, True])
def test_an_override_picks_the_sweeps_own_runs(configs, path, is_inner):
    text = INNER if is_inner else configs.study(GRID)
    assert configs.plan(text, f"{path}=0.2").runs == configs.plan(text).runs[1::2]
    assert configs.names(text, f"{path}=0.2", "seed=0") == ["lr=0.2_seed=0"]


@pytest.mark.parametrize("values", ["[1,2]", "range(1, 3)", "[2**i for i in range(2)]", "1,2"])
def test_search_replaces_an_axis_where_it_stands(configs, values):
    names = configs.names(INNER, searches=[f"imodel.optimizer.config.lr={values}"])
    assert names == ["lr=1_seed=0", "lr=2_seed=0", "lr=1_seed=1", "lr=2_seed=1"]


def test_search_adds_axes_alone_or_paired(configs):
    names = configs.names(configs.study(), searches=["model.act=[relu,gelu]"])
    assert names == ["act=relu", "act=gelu"]
    names = configs.names(configs.study(GRID), searches=["width,seed=[[1,5],[2,6]]"])
    assert names == [f"lr={lr}_seed={s}_width={s - 4}" for lr in (0.1, 0.2) for s in (5, 6)]


def test_an_override_of_one_paired_value_leaves_the_other_searched(configs):
    text = configs.study('_search: {"width, seed": [[1, 5], [2, 6]]}')
    assert configs.names(text, "seed=0") == ["width=1_seed=0", "width=2_seed=0"]
    assert configs.names(text, "seed=0", "width=3") == ["width=3_seed=0"]


@pytest.mark.parametrize(
    ("override", "name"),
    [
        ("model.dropout=0.3", "dropout=0.3"),
        ("model.dropout=0.1", "study"),
        ("manager.max_epochs=40", "study"),
        ("save_dir=elsewhere", "study"),
        ("manager.logger=false", "study"),
        ("logger=csv", "study"),
        ("_name=other", "other"),
        ('loss={"_name": "a", "config": {"w": 1}}', "loss=a,w-1"),
    ],
)
def test_only_an_override_that_changes_the_result_is_in_the_name(configs, override, name):
    assert configs.names(configs.study(), override) == [name]


def test_a_variable_that_only_feeds_the_budget_is_not_in_the_name(configs):
    text = configs.study('_link: {width: "manager.max_epochs"}')
    assert configs.names(text, "width=40") == ["study"]


def test_the_last_override_of_a_path_wins_however_it_is_spelled(configs):
    names = configs.names(INNER, "imodel.optimizer.lr=5", "optimizer.lr=6", "seed=0")
    assert names == ["lr=6_seed=0"]


def test_a_block_is_swapped_added_or_removed_by_name(configs):
    configs.preset("optimizer/quick", "_name: sgd\nconfig: {momentum: 0.9, lr: 1}")
    text = configs.study(GRID)
    run = configs.plan(text, "optimizer=quick", "scheduler=my.Ramp", "model=null").runs[0]
    assert imodel(run) == {
        "_name": "classifier",
        "optimizer": {"_name": "sgd", "config": {"momentum": 0.9, "lr": 0.1}},
        "scheduler": {"_name": "my.Ramp"},
    }
    run = configs.plan(text, "optimizer._name=sgd").runs[0]
    assert run.name == "lr=0.1_seed=0_optimizer=sgd"
    assert imodel(run)["optimizer"] == {"_name": "sgd", "config": {"lr": 0.1}}


def test_a_swapped_block_loses_its_own_search_but_not_an_override(configs):
    assert configs.names(INNER, "optimizer=x") == ["seed=0_optimizer=x", "seed=1_optimizer=x"]
    run = configs.plan(INNER, "optimizer.lr=5", "optimizer=x").runs[0]
    assert imodel(run)["optimizer"] == {"_name": "x", "config": {"lr": 5}}


@pytest.mark.parametrize("override", ["optimizer=b", "optimizer._name=b"])
def test_an_override_picks_a_searched_block_by_name(configs, override):
    text = configs.study('_search: {optimizer: [{_name: "a"}, {_name: "b", config: {m: 1}}]}')
    assert configs.plan(text, override).runs == configs.plan(text).runs[1:]


def test_an_override_picks_a_searched_base(configs):
    for name in "ab":
        configs.preset(f"loss/{name}", f"_name: {name}")
    text = 'root: {loss: {config: {w: 1}, _search: {_base: ["a", "b"]}}}'
    assert configs.plan(text, "loss=b").runs == configs.plan(text).runs[1:]


def test_an_override_fills_a_required_value_or_block(configs):
    text = 'root: {config: {data_path: "*@*"}, task: {imodel: {model: "*@*"}}}'
    assert len(configs.faults(text)) == 2
    run = configs.plan(text, "data_path=d", "model.h=1", "model=net").runs[0]
    assert imodel(run)["model"] == {"_name": "net", "config": {"h": 1}}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("seed", "PATH=VALUE"),
        ("a..b=1", "not a path"),
        ("optimiser.lr=1", 'Did you mean "optimizer"'),
        ("lr=1", 'Did you mean "optimizer.lr"'),
        ("scheduler.warmup=1", 'no "scheduler"'),
        ("model.dropout.p=1", "leads nowhere"),
        ("model.dropout=0.5", "Set config.width instead"),
        ("optimizer={_name: sgd}", "not JSON"),
        ("optimizer=3", "must be an object"),
        ("seed=1e999", "too large"),
        ("seed=" + "9" * 5000, "too large"),
        ("seed=" + "[" * 2000, "nested too deeply"),
        ("seed=" + '{"a":' * 2000, "nested too deeply"),
        ("_sampler.trials=3", "_name"),
    ],
    ids=lambda text: text[:30],
)
def test_an_override_that_cannot_take_effect_is_refused(configs, override, words):
    text = configs.study(f'{GRID}, _link: {{width: "model.dropout"}}')
    (fault,) = configs.faults(text, override)
    assert words in str(fault)
    assert str(fault.place) == "command line"


def test_a_path_is_not_both_overridden_and_searched(configs):
    (fault,) = configs.faults(configs.study(), "seed=1", searches=["config.seed=[2,3]"])
    assert "same path" in fault.message


def test_overrides_reach_the_top_level_sections(configs):
    text = configs.study(top='_sampler: {_name: "tpe", config: {trials: 4, seed: 1}}')
    plan = configs.plan(text, "_sampler.trials=60", "_pruner=asha")
    assert (plan.sampler.name, plan.sampler.config) == ("tpe", {"trials": 60, "seed": 1})
    assert (str(plan.sampler.place("trials")), plan.sampler.place("seed").line) == (
        "command line",
        15,
    )
    assert (plan.pruner.name, plan.pruner.config, plan.launcher) == ("asha", {}, None)
    assert plan.runs[0].name == "study"


@pytest.mark.parametrize(
    ("overrides", "name", "config"),
    [
        (["_launcher._name=local"], "local", {}),
        (["_launcher._name=slurm"], "slurm", {"minutes": 5, "cpus": 4}),
        (["_launcher.address=h:1", "_launcher._name=ray"], "ray", {"address": "h:1"}),
        (["_launcher._name=ray", "_launcher.address=h:1"], "ray", {"address": "h:1"}),
        (["_launcher.cpus=4", "_launcher._name=ray"], "ray", {"cpus": 4}),
    ],
)
def test_another_launcher_drops_the_files_settings_and_keeps_the_typed(
    configs, overrides, name, config
):
    text = configs.study(top='_launcher: {_name: "slurm", config: {minutes: 5, cpus: 4}}')
    launcher = configs.plan(text, *overrides).launcher
    assert (launcher.name, launcher.config) == (name, config)


def test_another_sampler_keeps_the_number_of_trials(configs):
    text = configs.study(top='_sampler: {_name: "tpe", config: {trials: 4}}')
    assert configs.plan(text, "_sampler._name=random").sampler.config == {"trials": 4}
