"""Whatever comes in, a plan or a placed ConfigError comes out. DLK_FUZZ=20 tries 20 times more."""

import json
import os
import random

import pytest

from dlk.config import load_plan, safe_name
from dlk.errors import ConfigError

ROUNDS = 1500 * int(os.environ.get("DLK_FUZZ", "1"))
SAMPLER = '_sampler: {_name: "tpe"}'
SEARCH = """_search: {optimizer.lr: "logspace(-2, -1, 2)", "seed, width": [[0, 1], [1, 2]]
    loss: ["a", {_base: "a", config: {_search: {w: [1, 2]}}}]}
    _link: {width: ["model.hidden"]}, _exclude: [{seed: 1, loss: "a"}]"""
TEXT_PIECES = [*"{}[],:\"'#\n\\.@ \0é-", "/*", "*/", "//", "'''", "*@*", "1e999", "null", "\\u"]
EXPRESSION_PIECES = [
    *"()[],+-*/%<{}:",
    *["**", "i", " for i in ", " if ", " else ", " in ", "not ", "0", "3", "0.5", "1e308", "'a'"],
    *["range(", "list(", "linspace(", "logspace(", "uniform(", "randint(", "None", "[1,2]", "99"],
]
KEYS = [
    *["root", "config", "task", "imodel", "model", "loss", "optimizer", "loss@b", "seed", "w"],
    *["width", "lr", "hidden", "0", "-1", "_name", "_base", "_link", "_search", "_exclude"],
]
TOP_KEYS = ["_focus", "_plugins", "_sampler", "_run", "_link", "_search", "_exclude"]


def plans_or_refuses(config, context, **options):
    try:
        plan = load_plan(config, **options)
        plan.trial({key: distribution.high for key, distribution in plan.distributions.items()})
    except ConfigError as problem:
        assert problem.faults
        assert all(fault.place for fault in problem.faults), context
        return False
    except Exception as problem:
        raise AssertionError(context) from problem
    assert plan.runs, context
    for run in plan.runs:
        assert run.name == safe_name(run.name), context
        json.dumps(plan.dump(run), allow_nan=False)
    return True


def some_path(rng):
    return ".".join(rng.choices(KEYS, k=rng.choice([1, 1, 2, 2, 3])))


def some_value(rng, depth=0):
    kind = rng.randrange(8 if depth < 4 else 4)
    if kind < 3:
        return rng.choice([0, 1.5, None, True, "a", "*@*", "", "range(2)", "uniform(0, 1)", {}])
    if kind == 3:
        return some_path(rng)
    if kind < 6:
        return [some_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {some_path(rng): some_value(rng, depth + 1) for _ in range(rng.randrange(1, 3))}


def objects_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from objects_in(item)


@pytest.mark.slow
def test_damaged_text(configs):
    rng = random.Random(0)
    configs.preset("loss/a", "_name: a")
    planned = 0
    for _ in range(ROUNDS):
        text = configs.study(SEARCH, SAMPLER)
        for _ in range(rng.randrange(1, 4)):
            at = rng.randrange(len(text) + 1)
            text = text[:at] + rng.choice(TEXT_PIECES) + text[at + rng.choice([0, 0, 1, 9, 999]) :]
        configs.file.write_text(text, "utf-8")
        planned += plans_or_refuses(configs.file, text)
    assert 0 < planned < ROUNDS


@pytest.mark.slow
def test_random_expressions():
    rng = random.Random(0)
    planned = 0
    for _ in range(4 * ROUNDS):
        text = "".join(rng.choices(EXPRESSION_PIECES, k=rng.randrange(1, 7)))
        text += ")" * (text.count("(") - text.count(")"))
        search = {"x": rng.choice([text, f"[{text}]"])}
        config = {"root": {"config": {"_search": search}}, "_sampler": "tpe"}
        planned += plans_or_refuses(config, search)
    assert planned


@pytest.mark.slow
def test_random_overrides(configs):
    rng = random.Random(0)
    configs.preset("loss/a", "_name: a")
    dump = configs.folder / "config.json"
    dump.write_text(configs.dumped(configs.plan(configs.study(SEARCH, SAMPLER))))

    def edit(is_list):
        value = [some_value(rng), some_value(rng)] if is_list else some_value(rng)
        text = rng.choice([json.dumps(value)] * 3 + ["".join(rng.choices(TEXT_PIECES, k=3))])
        path = rng.choice([some_path(rng)] * 6 + [f"{rng.choice(TOP_KEYS)}.{some_path(rng)}"])
        return f"{rng.choice([path] * 5 + [f'seed,{path}'])}={text}"

    planned = 0
    for _ in range(ROUNDS):
        edits = {
            "overrides": [edit(False) for _ in range(rng.randrange(3))],
            "searches": [edit(True) for _ in range(rng.randrange(2))],
        }
        file = rng.choice([configs.file, dump])
        planned += plans_or_refuses(file, (file.name, edits), **edits)
    assert 0 < planned < ROUNDS


@pytest.mark.slow
def test_random_structure(configs):
    rng = random.Random(0)
    configs.preset("loss/a", "_name: a")
    dump = configs.dumped(configs.plan(configs.study(SEARCH)))
    planned = 0
    for _ in range(2 * ROUNDS):
        config = json.loads(dump)
        if rng.random() < 0.7:
            del config["_run"]
        for _ in range(rng.randrange(1, 3)):
            target = rng.choice(list(objects_in(config)))
            key, value = rng.choice(
                [
                    (rng.choice([*KEYS, *TOP_KEYS, *target]), some_value(rng)),
                    ("_search", {some_path(rng): [some_value(rng), some_value(rng)]}),
                    ("_link", {some_path(rng): some_path(rng)}),
                ]
            )
            target[key] = value
        planned += plans_or_refuses(config, config, presets=[configs.folder / "presets"])
    assert 0 < planned < 2 * ROUNDS
