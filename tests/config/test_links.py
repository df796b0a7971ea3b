import itertools

import pytest

from dlk.config import load_plan


def test_links_hold_whatever_the_order_of_their_entries():
    entries = [("a", "b"), ("b", ["c", "box.p"]), ("box", "copy"), ("copy.p", "d"), ("z", "copy.q")]
    for order in itertools.permutations(entries):
        config = {"a": 1, "z": 9, "box": {"p": 0, "q": 0}, "_link": dict(order)}
        assert load_plan({"root": {"config": config}}).runs[0].root["config"] == {
            **dict.fromkeys("abcd", 1),
            "z": 9,
            "box": {"p": 1, "q": 0},
            "copy": {"p": 1, "q": 9},
        }


def test_a_link_in_one_run_leaves_the_others_alone(configs):
    runs = configs.values('{box: {p: 0}, _search: {a: [1, 2]}, _link: {a: "box.p"}}')
    assert [run["box"] for run in runs] == [{"p": 1}, {"p": 2}]


def test_a_childs_link_outranks_the_one_it_inherits_through_its_parent(configs):
    configs.preset("model/kit", 'loss: {config: {s: 1, t: 0, _link: {s: "t"}}}')
    text = 'root: {model: {_base: "kit", loss: {config: {x: 7, _link: {x: "t"}}}}}'
    assert configs.plan(text).runs[0].root["model"]["loss"]["config"] == {"s": 7, "t": 7, "x": 7}


def test_a_replaced_block_takes_its_links_with_it(configs):
    configs.preset("model/kit", 'loss: {_name: "a", config: {s: 1, _link: {s: "t"}}}')
    text = 'root: {model: {_base: "kit", loss: {_name: "b"}}}'
    assert configs.plan(text).runs[0].root["model"]["loss"] == {"_name": "b"}


def test_links_take_short_paths_and_mark_their_sources_as_variables(configs):
    run = configs.plan(configs.study('_link: {width: ["model.hidden", "optimizer.lr"]}')).runs[0]
    assert run.root["task"]["imodel"]["model"]["config"]["hidden"] == 8
    assert run.root["task"]["imodel"]["optimizer"]["config"] == {"lr": 8}
    assert run.variables == {"config.width"}


def test_links_can_be_searched(configs):
    runs = configs.values('{a: 1, b: 2, _search: {_link: [{a: "c"}, {b: "c"}]}}')
    assert [run["c"] for run in runs] == [1, 2]


@pytest.mark.parametrize(
    ("links", "word"),
    [
        ('{a: "b", b: "a"}', "cycle"),
        ('{a: "a"}', "cycle"),
        ('{p: "q.x", q: "p.x"}', "cycle"),
        ('{a: "dims.1", b: "dims.-1"}', "twice"),
        ('{a: "b.c"}', "does not exist"),
        ("{a: 3}", "needs a path"),
    ],
)
def test_a_bad_link_is_refused(configs, links, word):
    text = f"root: {{config: {{a: 1, b: 2, p: {{}}, q: {{}}, dims: [0, 0]\n_link: {links}}}}}"
    (fault,) = configs.faults(text)
    assert (word in fault.message, fault.place.line) == (True, 2)


def test_links_that_double_a_value_again_and_again_are_refused(configs):
    boxes = ", ".join(f"k{i}: {{}}" for i in range(41))
    links = ", ".join(f'k{i}: ["k{i + 1}.a", "k{i + 1}.b"]' for i in range(40))
    assert (
        "limit" in configs.faults(f"root: {{config: {{{boxes}, _link: {{{links}}}}}}}")[0].message
    )


def test_a_link_computes_from_paths_and_from_other_links(configs):
    links = '{"4 * width": "config.wide", "[wide // 2 for i in range(sizes.-1)]": "config.all"}'
    text = f"root: {{config: {{_search: {{width: [1, 3]}}, sizes: [9, 2]}}, _link: {links}}}"
    plan = configs.plan(text)
    assert [run.root["config"]["all"] for run in plan.runs] == [[2, 2], [6, 6]]
    [again] = configs.plan(configs.dumped(plan), "width=5").runs
    assert again.root["config"]["all"] == [10, 10]
    assert "Set config.width" in configs.faults(text, "wide=7")[0].hint


def test_a_key_with_a_hyphen_is_still_a_path(configs):
    assert configs.values('{a-b: 1, a: 5, b: 3, _link: {"a-b": "c", "a - b": "d"}}') == [
        {"a-b": 1, "a": 5, "b": 3, "c": 1, "d": 2}
    ]


@pytest.mark.parametrize(
    ("links", "cause"),
    [
        ('"2 * a": "a"', "cycle"),
        ('"2 * c": "b"', '"config.c" does not exist'),
        ('"1 / a": "b"', "division by zero"),
        ('"a.__class__()": "b"', "not allowed"),
    ],
)
def test_a_faulty_formula_is_refused_at_its_line(configs, links, cause):
    [fault] = configs.faults(f"root: {{config: {{a: 0\n_link: {{{links}}}}}}}")
    assert cause in fault.message and fault.place.line == 2


def test_what_is_computed_from_the_seed_is_pooled_with_it(configs):
    plan = configs.plan(configs.study('_search: {seed: [0, 1]}, _link: {"seed + 1": "model.s"}'))
    assert plan.runs[1].pooled == ("task.imodel.model.config.s",)
