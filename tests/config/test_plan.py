import json
import math
import subprocess
import sys

from hypothesis import given, settings
from hypothesis import strategies as st

from dlk.config import load_plan

GRID = '_search: {optimizer.lr: [0.1, 0.2], seed: [0, 1]}, _link: {width: "model.hidden"}'

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text("ab/_%=-.1 学", max_size=4)
)
values = scalars | st.lists(scalars, max_size=2) | st.dictionaries(st.sampled_from("xy"), scalars)
axes = st.lists(values, min_size=1, max_size=3, unique_by=lambda v: json.dumps(v, sort_keys=True))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(axes, axes, axes, axes)
def test_a_grid_is_the_product_of_its_axes_and_each_run_dumps_to_itself(a, b, c, d):
    plan = load_plan(
        {
            "root": {
                "_search": {"seed": a, "loss.w": b},
                "model": {"loss": {}, "config": {"_search": {"w": c}}},
                "_link": {"seed": "model.copy"},
            }
        },
        searches=[f"model.extra={json.dumps(d)}"],
    )
    assert len(plan.runs) == math.prod(map(len, (a, b, c, d)))
    assert len({run.name.lower() for run in plan.runs}) == len(plan.runs)
    for run in plan.runs[:3]:
        dumped = json.dumps(plan.dump(run))
        again = load_plan(json.loads(dumped))
        assert again.runs == [run]
        assert json.dumps(again.dump(again.runs[0])) == dumped


def test_a_dump_hands_back_what_was_saved_with_it(configs):
    dumped = configs.dumped(configs.plan(configs.study(GRID)), name="moved", ckpt="a.ckpt")
    plan = configs.plan(dumped, "save_dir=elsewhere", "manager.max_epochs=40", "seed=0")
    assert (plan.runs[0].name, plan.saved["ckpt"]) == ("moved", "a.ckpt")
    assert configs.plan(configs.study()).saved == {}


def test_a_saved_name_cannot_leave_the_save_dir(configs):
    assert configs.names('root: {}\n_run: {name: "../up"}') == ["%2E.%2Fup"]


def test_changes_to_a_dump_keep_the_form_of_its_name(configs):
    dumped = configs.dumped(configs.plan(configs.study(GRID)), 1)
    assert configs.names(dumped, "task.imodel.optimizer.config.lr=0.3") == ["lr=0.3_seed=0"]
    assert configs.names(dumped, searches=["seed=[0,7]"]) == ["lr=0.2_seed=0", "lr=0.2_seed=7"]
    assert configs.names(dumped, "model.dropout=0") == ["lr=0.2_seed=0_dropout=0"]


def test_a_dumped_focus_gains_what_it_does_not_show(configs):
    text = configs.study("_search: {seed: [0, 1]}", '_focus: {seed: "s"}')
    dumped = configs.dumped(configs.plan(text))
    assert configs.names(dumped, "seed=4") == ["s4"]
    assert configs.names(dumped, searches=["optimizer.lr=[1,2]"]) == ["s0_lr=1", "s0_lr=2"]


def test_an_override_of_a_dumped_variable_reaches_its_targets(configs):
    dumped = configs.dumped(configs.plan(configs.study(GRID)))
    run = configs.plan(dumped, "width=99").runs[0]
    assert run.root["task"]["imodel"]["model"]["config"]["hidden"] == 99


def test_a_value_edited_in_a_dump_stands_and_its_variable_is_then_refused(configs):
    edited = configs.dumped(configs.plan(configs.study(GRID))).replace('"hidden": 8', '"hidden": 5')
    plan = configs.plan(edited)
    assert plan.runs[0].root["task"]["imodel"]["model"]["config"]["hidden"] == 5
    assert "no longer follows" in plan.warnings[0].message
    assert "no longer holds" in configs.faults(edited, "width=99")[0].message


def test_plugins_are_handed_over_once_and_add_kinds(configs):
    text = 'root: {head: {}}\n_plugins: ["mine.py", "my.package"]'
    calls = []
    plan = configs.plan(text, plugin_kinds=lambda plugins: calls.append(plugins) or ["head"])
    targets = [str(configs.folder / "mine.py"), "my.package"]
    assert calls == [plan.plugins]
    assert plan.dump(plan.runs[0])["_plugins"] == targets
    assert "no kind" in configs.faults(text, plugin_kinds=lambda plugins: [])[0].message


def test_without_checks_only_a_config_with_plugins_may_use_any_kind(configs):
    assert configs.plan('root: {head: {}}\n_plugins: ["absent.py"]').runs[0].root == {"head": {}}
    assert "no kind" in configs.faults("root: {head: {}}")[0].message


def test_planning_imports_nothing_heavy():
    code = "import sys, dlk.config as c; c.load_plan({'root': {}}); print(*sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not {"torch", "numpy", "pydantic", "loguru", "rich"} & set(output.stdout.split())
