"""Run folders as the first release wrote them. Never regenerate the fixture: migrate it."""

import json
import shutil
from pathlib import Path

import pytest

import dlk


@pytest.fixture(autouse=True)
def stored(lab, repository):
    shutil.copytree(repository / "tests/fixtures/format1", lab.path, dirs_exist_ok=True)


def test_it_opens(lab):
    runs = json.loads(lab.dlk("results", "sweep", "--per-run", "--json").out)
    states = [(run["params"], run["state"]) for run in runs]
    assert states == [({"seed": 0}, "done"), ({"seed": 1}, "interrupted")]
    assert lab.dlk("report", "sweep").code == 0


def test_the_finished_run_is_skipped_and_the_other_resumes(lab):
    assert [run.trained for run in dlk.Train("study.hjson").run()] == [False, True]
    assert "resuming from step 10" in Path("sweep/seed=1/log.txt").read_text()
    unbroken = map(json.loads, Path("unbroken-history.jsonl").read_text().splitlines())
    # Another processor may round differently.
    assert lab.history("sweep/seed=1") == [pytest.approx(row, abs=1e-4) for row in unbroken]


def test_a_runs_own_config_still_describes_it():
    assert not dlk.Train("sweep/seed=0").run()[0].trained


def test_it_predicts_and_fine_tunes():
    rows = [{"weight": 2, "zone": "north"}, {"weight": 38, "zone": "south"}]
    for run in ("sweep", "sweep/seed=1"):
        assert [row["prediction"] for row in dlk.Predict(run).run(rows)] == ["bike", "van"]
    [tuned] = dlk.Train("sweep", ckpt="sweep", overrides=["optimizer.lr=0"]).run()
    assert tuned.metrics == pytest.approx(json.loads(Path("sweep/seed=0/metrics.json").read_text()))
