import json
from pathlib import Path

import pytest

from dlk.config import load_plan
from dlk.errors import ConfigError

CASES_FILE = Path(__file__).parents[3] / "shared" / "conformance" / "cases.json"
ABSENT = pytest.param({}, marks=pytest.mark.skip(reason="the conformance cases are not here"))
CASES = json.loads(CASES_FILE.read_text("utf-8")) if CASES_FILE.exists() else [ABSENT]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.get("id"))
def test_the_core_language_holds(case, tmp_path):
    config = tmp_path / "case.hjson"
    config.write_text(case["config"], "utf-8")
    for name, text in case["presets"].items():
        preset = tmp_path / "presets" / name
        preset.parent.mkdir(parents=True, exist_ok=True)
        preset.write_text(text, "utf-8")

    if case.get("error"):
        with pytest.raises(ConfigError) as raised:
            load_plan(config)
        for mention in case["mentions"]:
            assert mention.lower() in str(raised.value).lower()
        return

    plan = load_plan(config)
    assert [{"root": run.root} for run in plan.runs] == [run["config"] for run in case["expect"]]
    for run, expected in zip(plan.runs, case["expect"], strict=True):
        assert run.name == expected.get("name", run.name)
        again = load_plan(json.loads(json.dumps(plan.dump(run))))
        assert (again.runs, again.warnings) == ([run], [])
