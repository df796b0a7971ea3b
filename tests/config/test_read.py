import copy
import json
from pathlib import Path

import numpy as np
import pytest

from dlk.config import load_plan
from dlk.errors import ConfigError


def in_config(*lines):
    """A file whose given lines start at line 3."""
    return "\n".join(["root: {", "config: {", *lines, "}", "}"])


def test_a_float_stays_a_float_through_a_dump(configs):
    plan = configs.plan(in_config("a: 1.0", "b: 1e5", "c: 1", "d: [2.0, -0.0]"))
    for loaded in (plan, configs.plan(configs.dumped(plan))):
        text = json.dumps(loaded.runs[0].root["config"])
        assert text == '{"a": 1.0, "b": 100000.0, "c": 1, "d": [2.0, -0.0]}'


def test_a_file_saved_on_windows_reads_like_a_clean_one(configs):
    text = in_config("path: données/a", "text: '''", "  x", "  y", "  '''", "n: 1")
    clean = configs.plan(text).runs[0]
    windows = configs.plan(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()).runs[0]
    assert windows == clean
    assert windows.place(["config", "n"]).line == 8


@pytest.mark.parametrize(
    ("lines", "value", "line"),
    [
        (["v: [", "relu,", "gelu", "]"], ["relu,", "gelu"], 4),
        (["v: adam # best"], "adam # best", 3),
    ],
)
def test_a_comma_or_comment_in_unquoted_text_is_kept_with_a_warning(configs, lines, value, line):
    plan = configs.plan(in_config(*lines))
    assert plan.runs[0].root["config"]["v"] == value
    assert [(w.place.line, "quotes" in w.hint) for w in plan.warnings] == [(line, True)]


def test_valid_hjson_gives_no_warning(configs):
    plan = configs.plan(
        in_config("url: https://a.b/c#d", "late:", "  text", "o:", "{", "}", "x: a[0]")
    )
    assert plan.runs[0].root["config"] == {
        "url": "https://a.b/c#d",
        "late": "text",
        "o": {},
        "x": "a[0]",
    }
    assert plan.warnings == []


def test_a_key_written_twice_keeps_the_last_and_names_both_lines(configs):
    plan = configs.plan(in_config("_search: {a: [1, 2]}", "_search: {b: [3, 4]}"))
    assert [run.params for run in plan.runs] == [{"b": 3}, {"b": 4}]
    assert "lines 3 and 4" in plan.warnings[0].message


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        (in_config("path: *@*,"), 3, "required"),
        (in_config("act: [relu, gelu]", "h: [", "16", "]"), 3, "swallows"),
        (in_config("o: {name: adam}", "b: 1"), 3, "swallows"),
        (in_config("act: [", "relu]", "b: {}"), 4, "swallows"),
        (in_config("a:", "b: 2"), 3, "no value"),
        (in_config("a:", '"b": 2'), 3, "no value"),
        (in_config("a:"), 3, "no value"),
        (in_config("dir: //nas/d", "q: 1"), 3, "no value"),
        (in_config("a: 1", "lr = 0.1", "b: 2"), 4, "colon"),
        (in_config("a: 1", "/* note", "b: 2"), 4, "never closed"),
        (in_config("a: 1", "b: '''", "text"), 4, "never closed"),
        (in_config("a: 1", 'b: "text', "c: 1"), 4, "control character"),
        (in_config('a: "C:\\data"'), 3, "backslash"),
        (in_config("a: 1e999"), 3, "too large"),
        (in_config("a: " + "9" * 5000), 3, "too large"),
        (in_config('a: "\\ud800"'), 3, "escape"),
        (in_config("a: " + "[" * 1000 + "]" * 1000), 3, "nested too deeply"),
        (in_config("a: n" + "," * 20_000), 3, "too long"),
        ("{\nroot: {\n}", 1, "never closed"),
        ("{root: {}}\n}", 2, "after the closing brace"),
        ("act: [relu]", 1, "swallows"),
        ("", 1, "empty"),
        ("\ufeff", 1, "empty"),
        ("[1]", 1, "list"),
        ("lr = 0.1", 1, "colon"),
        ("\nlr: 0.1", 2, '"root"'),
        ("root: {}\n# caf\xe9".encode("latin-1"), 2, "UTF-8"),
        ("root: {}".encode("utf-16"), 1, "UTF-8"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_bad_text_is_refused_with_its_line_and_cause(configs, text, line, cause):
    fault = configs.faults(text)[0]
    assert cause in str(fault)
    assert fault.place == (str(configs.file), line)


def test_a_huge_or_missing_file_is_refused(configs):
    assert "limit" in configs.faults(b"#" * 4_000_001)[0].message
    assert "limit" in configs.faults(in_config("a: [" + "1," * 600_000 + "]"))[0].message
    with pytest.raises(ConfigError, match="cannot read"):
        load_plan(configs.folder / "absent.hjson")


def test_a_dict_is_taken_as_plain_values_and_left_unchanged():
    search = {"lr": (np.float64(0.5), 1)}
    config = {"root": {"config": {"_search": search, "p": Path("a"), "n": np.int64(3)}}}
    original = copy.deepcopy(config)
    run = load_plan(config).runs[0]
    assert config == original
    assert [(v, type(v)) for v in run.root["config"].values()] == [
        ("a", str),
        (3, int),
        (0.5, float),
    ]


@pytest.mark.parametrize("value", [float("nan"), object(), {1, 2}])
def test_a_dict_value_that_cannot_be_saved_is_named(value):
    with pytest.raises(ConfigError, match=r"root\.config\.x"):
        load_plan({"root": {"config": {"x": value}}})


def test_a_dict_that_holds_itself_is_refused():
    config = {"root": {}}
    config["root"]["config"] = config
    with pytest.raises(ConfigError, match="nested too deeply"):
        load_plan(config)


def test_a_yaml_file_is_refused_as_such(tmp_path):
    (file := tmp_path / "study.yaml").write_text("# mine\nroot:\n  config:\n    lr: 0.1\n")
    with pytest.raises(ConfigError, match="YAML file"):
        load_plan(file)


@pytest.mark.parametrize("line", ["act: relu,", "act: relu # best", "act: relu // best"])
def test_a_swallowed_comma_or_comment_never_trains(configs, line):
    [fault] = configs.faults(in_config(line), plugin_kinds=lambda plugins: ())
    assert "part of the text" in fault.message and "warning" not in fault.message


def test_an_unquoted_expression_may_keep_its_comment(configs):
    text = in_config("_search: {", "a: range(2) # two", "}")
    assert len(configs.plan(text, plugin_kinds=lambda plugins: ()).runs) == 2
