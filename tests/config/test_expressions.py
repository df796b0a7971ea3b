import json

import pytest

SAMPLER = '_sampler: {_name: "tpe", config: {trials: 4}}'


def searching(expression):
    return f"{{_search: {{x: {json.dumps(expression)}}}}}"


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("range(3)", [0, 1, 2]),
        ("range(2),", [0, 1]),
        ("linspace(0.1, 0.5, 5)", [0.1, 0.2, 0.3, 0.4, 0.5]),
        ("linspace(-0.1, 0.2, 4)", [-0.1, 0.0, 0.1, 0.2]),
        ("logspace(-5, -2, 4)", [1e-5, 1e-4, 1e-3, 1e-2]),
        ("[0.1 * i for i in range(2, 5)]", [0.2, 0.3, 0.4]),
        ("[1 / 3, 7 // 2, -2**3]", [1 / 3, 3, -8]),
        ("[[w] * d for w in (8, 9) for d in [1, 2] if w > 8 or d == 1]", [[8], [9], [9, 9]]),
        ("[a + b for a, b in [('x', 'y')]] + [None, true, {'k': 1}]", ["xy", None, True, {"k": 1}]),
    ],
)
def test_an_expression_gives_values_as_a_person_would_type_them(configs, expression, values):
    assert json.dumps([run["x"] for run in configs.values(searching(expression))]) == json.dumps(
        values
    )


@pytest.mark.parametrize(
    "expression",
    [
        "[open('made', 'w')]",
        "[__import__('os').getcwd()]",
        "[().__class__]",
        "[(lambda: 1)()]",
        "[f'{1}']",
        "['%99999999d' % 1]",
        "[[1, 2][0]]",
        "[9**9**9]",
        "[1 << 10**9]",
        "[1 / 0]",
        "[1e999]",
        "[(-1) ** 0.5]",
        "[b'x']",
        "range(10**9)",
        "range(10**30)",
        "[0] * 10**9",
        "[[[0] * 1000] * 1000] * 1000",
        "linspace(0, 1, 10**9)",
        "[1 for a in range(999) for b in range(999) for c in range(999) if false]",
        "-" * 5000 + "1",
        "(" * 500,
        "3",
        "range(0)",
        "uniform(1, 0)",
        "loguniform(-5, -2)",
        "randint(0.5, 2)",
        "[uniform(0, 1)]",
    ],
    ids=lambda expression: expression[:30],
)
def test_anything_else_is_refused_with_its_line_and_never_run(configs, monkeypatch, expression):
    monkeypatch.chdir(configs.folder)
    (fault,) = configs.faults(f"root: {{\nconfig: {searching(expression)}}}\n{SAMPLER}")
    assert fault.place.line == 2
    assert not (configs.folder / "made").exists()


def test_a_trial_is_the_listed_grid_at_the_drawn_values(configs):
    search = (
        '_search: {optimizer.lr: "loguniform(1e-5, 1e-2)", width: "randint(1, 8)", seed: [0, 1]}'
    )
    plan = configs.plan(configs.study(f'{search}, _link: {{width: "model.hidden"}}', SAMPLER))
    assert {key: d[:3] for key, d in plan.distributions.items()} == {
        "optimizer.lr": ("loguniform", 1e-5, 1e-2),
        "width": ("randint", 1, 8),
    }
    assert plan.runs == plan.trial({"optimizer.lr": 1e-5, "width": 1})
    runs = plan.trial({"optimizer.lr": 0.004, "width": 5})
    assert [run.name for run in runs] == ["lr=0.004_width=5_seed=0", "lr=0.004_width=5_seed=1"]
    assert runs[0].root["task"]["imodel"]["model"]["config"]["hidden"] == 5


def test_one_key_sampled_in_two_blocks_is_drawn_twice(configs):
    block = '{config: {_search: {p: "uniform(0, 1)"}}}'
    plan = configs.plan(f"root: {{encoder: {block}, decoder: {block}}}\n{SAMPLER}")
    values = {"encoder.p": 0.25, "decoder.p": 0.5}
    assert list(plan.distributions) == list(values)
    assert plan.trial(values)[0].params == values


def test_a_distribution_needs_a_sampler_unless_an_override_replaces_it(configs):
    text = configs.study('_search: {optimizer.lr: "uniform(0, 1)"}')
    assert "_sampler" in configs.faults(text)[0].message
    assert configs.names(text, "optimizer.lr=0") == ["lr=0"]


def test_a_distribution_on_the_command_line_replaces_a_listed_axis(configs):
    text = configs.study("_search: {optimizer.lr: [1, 2], seed: [0]}", SAMPLER)
    for config in (text, configs.dumped(configs.plan(text))):
        plan = configs.plan(config, "_sampler=random", searches=["optimizer.lr=uniform(0, 1)"])
        assert [run.name for run in plan.trial({"optimizer.lr": 0.5})] == ["lr=0.5_seed=0"]
