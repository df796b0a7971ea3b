import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlk.config import load_plan, safe_name, with_suffix
from dlk.errors import NameCollision


def names_of(values, **top):
    plan = load_plan({"root": {"config": {"_search": {"v": values}}}, **top})
    return [run.name for run in plan.runs]


def assert_safe(name):
    assert 0 < len(name.encode()) <= 120
    assert name.isprintable()
    assert not re.search(r'[<>:"/\\|?*]|^[. ]|[. ]$', name)
    assert name.split(".")[0].upper() not in {"CON", "PRN", "AUX", "NUL", "COM1", "LPT1"}


@pytest.mark.parametrize("top", [{}, {"_focus": {"v": ""}}])
def test_awkward_values_get_distinct_safe_folders(top):
    values = ["org/a", "org_a", "org%2Fa", "../b", "CON", "nul.txt", ".", "a ", "a", "\x1b[0m"]
    values += [letter * 300 + end for letter in "x学" for end in "12"]
    names = names_of(values, **top)
    assert len({name.lower() for name in names}) == len(values)
    for name in names:
        assert_safe(name)


def test_names_are_the_same_in_every_release():
    assert names_of(["org/a", "a b", [64, 32], None, 2e-5, "x" * 300]) == [
        "v=org%2Fa",
        "v=a%20b",
        "v=64-32",
        "v=None",
        "v=2e-05",
        "v=" + "x" * 107 + "-a04b627933",
    ]


def test_values_that_print_alike_get_distinct_names():
    assert len(set(names_of([1, "1", [1], 1.0, True]))) == 5


@pytest.mark.parametrize("top", [{}, {"_focus": {"v": "v"}}])
def test_names_that_differ_only_in_case_collide(top):
    with pytest.raises(NameCollision, match=r"config\.v"):
        names_of(["Adam", "adam"], **top)


def test_a_focus_takes_short_paths_and_a_collision_lists_what_differs(configs):
    search = "_search: {optimizer.lr: [0.1], seed: [0, 1]}"
    text = configs.study(search, '_focus: {optimizer.lr: "lr", seed: "s"}')
    assert configs.names(text) == ["lr0.1_s0", "lr0.1_s1"]
    with pytest.raises(NameError, match=r"differ in: task\.imodel\.model\.config\.dropout\."):
        configs.plan(text, searches=["model.dropout=[0,0.5]"])


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(max_size=200), st.from_regex(r"-[a-f0-9]{1,12}", fullmatch=True))
def test_any_text_becomes_one_safe_folder(text, suffix):
    name = safe_name(text)
    assert_safe(name)
    assert safe_name(name) == name
    longer = with_suffix(name * 3, suffix)
    assert_safe(longer)
    assert longer.endswith(suffix)
