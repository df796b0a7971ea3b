import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "config.md").read_text("utf-8")
STUDY, SEARCH, LINK = re.findall(r"```hjson\n(.*?)```", PAGE, re.DOTALL)


def test_the_first_example_gives_the_names_that_the_page_lists(configs):
    sentence = re.search(r"This is four runs: .*", PAGE)[0]
    assert configs.names(STUDY) == re.findall(r"`(.*?)`", sentence)


def test_the_search_example_excludes_one_setting(configs):
    plan = configs.plan(configs.study(SEARCH))
    assert (len(plan.runs), plan.warnings) == (9, [])


def test_the_link_example_reaches_both_blocks(configs):
    root = configs.plan(f"root: {{\n{LINK}\nmodel: {{encoder: {{}}, decoder: {{}}}}}}").runs[0].root
    assert root["model"] == {
        "encoder": {"config": {"size": 64}},
        "decoder": {"config": {"size": 64, "inner": 256}},
    }


def test_the_listed_expressions_give_the_listed_values(configs):
    rows = re.findall(r'^\| `("[^`]*")` \| ([-0-9e., ]+) \|$', PAGE, re.MULTILINE)
    assert len(rows) == 4
    for expression, listed in rows:
        runs = configs.values(f"{{_search: {{x: {expression}}}}}")
        assert ", ".join(str(run["x"]) for run in runs) == listed
