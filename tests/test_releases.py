"""What each release stored still works, and the same studies still give what it gave.

The studies of `releases/studies.py` come from archives that each release wrote. For the tests that
compare bits, the release's own code, from git history, also stores them on this machine.
Only what docs/public.md lists is used here.
"""

import json
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from filelock import FileLock

import dlk

RELEASES = ["726307f", "e50190a"]
REBUILT = [pytest.param(f"{commit} rebuilt", marks=pytest.mark.slow) for commit in RELEASES]

HERE = Path(__file__).parent
SCRIPT, PROJECT = HERE / "releases/studies.py", HERE / "releases/project"
studies = SimpleNamespace(**runpy.run_path(str(SCRIPT)))
each_study = pytest.mark.parametrize("name", studies.STUDIES)
to_the_bit = pytest.mark.parametrize("stored_by_release", REBUILT, indirect=True)
# The upgrade step for a stage that changes only seeds is to state `_weights`.
STATED = f"_stages={json.dumps(studies.STAGES)}".replace('"more": {', '"more": {"_weights": true, ')
ANOTHER_SEED = STATED.replace("[5]", "[5, 6]")
RECORDED = ("name", "state", "params", "paths", "monitor", "mode", "values", "trial", "threads")


@pytest.fixture(scope="session", params=RELEASES)
def stored_by_release(request, tmp_path_factory):
    commit, _, is_rebuilt = request.param.partition(" ")
    if not is_rebuilt:
        project = tmp_path_factory.mktemp(commit)
        shutil.unpack_archive(HERE / f"releases/stored/{commit}.tar.xz", project, filter="data")
        return project
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    archive = subprocess.run(
        ["git", "archive", commit, "dlk"], cwd=HERE.parent, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks the released commit {commit}")
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"release-{commit}"
    code, project = home / "code", home / "project"
    with FileLock(f"{home}.lock"):
        if not home.exists():
            code.mkdir(parents=True)
            subprocess.run(["tar", "-x"], cwd=code, input=archive.stdout, check=True)
            shutil.copytree(PROJECT, project)
            with open(home / "log.txt", "w") as log:
                environment = os.environ | {"PYTHONPATH": str(code)}
                command = [sys.executable, SCRIPT, code]
                subprocess.run(command, cwd=project, env=environment, stdout=log, stderr=log)
    assert (project / "answers.json").exists(), (home / "log.txt").read_text()[-5000:]
    return project


@pytest.fixture(autouse=True)
def answers(stored_by_release, lab):
    """Moves into a copy of what the release stored; gives its leaderboards and predictions."""
    shutil.copytree(stored_by_release, lab.path, dirs_exist_ok=True)
    yield json.loads(Path("answers.json").read_text())
    for module in lab.path.glob("*.py"):
        sys.modules.pop(module.stem, None)


def runs_in(save_dir):
    return {file.parent.name: file.parent for file in Path(save_dir).glob("[!.]*/run.json")}


def within(theirs, ours):
    """`ours` without the keys that `theirs` lacks: later code may add keys."""
    if isinstance(theirs, dict) and isinstance(ours, dict):
        return {key: within(theirs[key], ours[key]) for key in theirs if key in ours}
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return list(map(within, theirs, ours))
    return ours


def assert_close(rows, expected):
    import pandas as pd

    pd.testing.assert_frame_equal(*map(pd.json_normalize, (within(expected, rows), expected)))


def assert_same_runs(lab, released, today, is_exact=False):
    import torch

    def contents(folder):
        record = lab.record(folder)
        # A folder that the user's datamodule is given was its path once, and is now its hash.
        record["values"].pop("task.datamodule.config.folder", None)
        return {
            "record": {key: record[key] for key in RECORDED},
            "inputs": {key: record["hashes"].get(key) for key in ("data", "weights")},
            "history": lab.history(folder),
            "metrics": json.loads((folder / "metrics.json").read_text()),
        }

    theirs, ours = runs_in(released), runs_in(today)
    assert theirs and sorted(ours) == sorted(theirs)
    for run in theirs:
        expected = contents(theirs[run])
        found = within(expected, contents(ours[run]))
        # Fused arithmetic is promised only up to rounding, and so is another processor's.
        rounding = 1e-6 if lab.record(theirs[run])["fused"] else 0
        rounding = rounding if is_exact else 1e-4
        for part in ("history", "metrics"):
            torch.testing.assert_close(found.pop(part), expected.pop(part), rtol=0, atol=rounding)
        assert found == expected
        if expected["record"]["values"]["task.manager._name"] != "lightning":
            continue
        for which in ("best", "last") if expected["record"]["state"] == "done" else ("best",):
            old, new = lab.checkpoint(theirs[run], which), lab.checkpoint(ours[run], which)
            assert new["global_step"] == old["global_step"]
            torch.testing.assert_close(new["state_dict"], old["state_dict"], rtol=0, atol=rounding)


def test_the_release_stored_each_kind_of_run(lab):
    def records(save_dir):
        return [lab.record(folder) for folder in runs_in(save_dir).values()]

    assert all(record["fused"] for record in records("finished/fused"))
    assert {record["state"] for record in records("finished/pruned")} == {"done", "pruned"}
    assert sorted(record["trial"] for record in records("finished/sampled")) == [0, 1, 2]
    assert all(record["started_from"] for record in records("finished/tuned"))
    for name in studies.STUDIES:
        assert {record["state"] for record in records(f"interrupted/{name}")} == {"interrupted"}
    [cut] = runs_in("interrupted/plain").values()
    assert lab.checkpoint(cut)["global_step"] == lab.history(cut)[0]["step"] + 1


@each_study
def test_it_opens_with_the_same_leaderboard(lab, answers, name):
    expected = answers[name]["leaderboard"]
    assert within(expected, studies.leaderboard(f"finished/{name}")) == expected
    assert set(dlk.results(f"interrupted/{name}", per_run=True)["state"]) == {"interrupted"}
    assert lab.dlk("report", f"finished/{name}", "-o", "page.html").code == 0
    assert all(run in Path("page.html").read_text() for run in runs_in(f"finished/{name}"))


@each_study
def test_finished_runs_are_skipped(answers, name):
    runs = studies.train(name, "finished")
    assert sorted(run.name for run in runs) == sorted(runs_in(f"finished/{name}"))
    assert not any(run.trained for run in runs)
    expected = answers[name]["leaderboard"]
    assert within(expected, studies.leaderboard(f"finished/{name}")) == expected


@each_study
def test_interrupted_runs_resume_as_if_unbroken(lab, name):
    cut = runs_in(f"interrupted/{name}").values()
    studies.train(name, "interrupted")
    assert all("resuming from step" in (run / "log.txt").read_text() for run in cut)
    assert_same_runs(lab, f"finished/{name}", f"interrupted/{name}")


@pytest.mark.parametrize("name", studies.LONGER)
def test_a_larger_budget_continues_them(lab, name):
    runs = studies.train(name, "finished", studies.LONGER[name])
    assert all("resuming from step" in (run.path / "log.txt").read_text() for run in runs)
    assert_same_runs(lab, f"longer/{name}", f"finished/{name}")


def test_the_sampler_goes_on_with_the_trials_that_the_release_would_propose(lab):
    runs = studies.train("sampled", "finished", studies.MORE_TRIALS)
    assert [run.trained for run in runs] == [False] * 3 + [True] * 2
    assert_same_runs(lab, "longer/sampled", "finished/sampled")


@pytest.mark.parametrize("name", ["subclassed", "tuned", "plugin", "own_data", "steps"])
def test_a_new_seed_pools_with_the_old(name):
    runs = studies.train(name, "finished", search=["seed=[0, 1]"])
    assert [run.trained for run in runs] == [False, True]
    [setting] = studies.leaderboard(f"finished/{name}")
    assert (setting["n"], setting["stale"]) == (2, False)
    assert setting["val_loss"] == pytest.approx(sum(run.metrics["val_loss"] for run in runs) / 2)


@pytest.mark.parametrize("stored_by_release", RELEASES[:1], indirect=True)
def test_another_number_of_loader_workers_is_the_same_run():
    [run] = studies.train("own_data", "finished", "datamodule.num_workers=1")
    assert not run.trained


@pytest.mark.parametrize("name", studies.PREDICTING)
def test_it_predicts_the_same(answers, name):
    assert_close(dlk.Predict(f"finished/{name}").run(studies.PARCELS), answers[name]["predictions"])


@to_the_bit
@each_study
def test_resuming_and_training_afresh_give_the_bits_that_the_release_gave(lab, name):
    studies.train(name, "interrupted")
    assert_same_runs(lab, f"finished/{name}", f"interrupted/{name}", is_exact=True)
    runs = studies.train(name, "afresh")
    assert all(run.trained and lab.record(run.path)["fused"] == (name == "fused") for run in runs)
    assert_same_runs(lab, f"finished/{name}", f"afresh/{name}", is_exact=True)


@pytest.mark.parametrize("stored_by_release", RELEASES[1:], indirect=True)
@pytest.mark.parametrize(
    ("name", "wider"),
    [
        ("shared", {"search": ["manager.max_epochs=[2, 3, 4]"]}),
        ("staged", {"overrides": [ANOTHER_SEED]}),
        ("script", {"search": ["manager.args.lr=[0.5, 0.25, 0.1]"]}),
        ("own_fused", {"search": ["imodel.lr=[0.1, 0.05, 0.01]"]}),
    ],
)
def test_the_later_kinds_of_study_open_repeat_predict_and_widen(answers, name, wider):
    expected = answers[name]["leaderboard"]
    assert within(expected, studies.leaderboard(f"finished/{name}")) == expected
    same = {"overrides": [STATED]} if name == "staged" else {}
    assert not any(run.trained for run in studies.train(name, "finished", **same))
    if expected := answers[name].get("predictions"):
        assert_close(dlk.Predict(f"finished/{name}").run(studies.PARCELS), expected)
    assert sum(run.trained for run in studies.train(name, "finished", **wider)) == 1


@pytest.mark.filterwarnings("ignore:Stale")
def test_a_stale_run_is_still_stale():
    def marks():
        runs = dlk.results("finished/stale", per_run=True)
        return dict(zip(runs["val_loss"], runs["stale"], strict=True))

    assert marks() == {1: True, 20: False}
    assert [run.trained for run in studies.count(20, [0, 1], restart_stale=True)] == [True, False]
    assert marks() == {20: False}


def test_reading_writes_nothing_and_training_upgrades(lab):
    def formats():
        return {lab.record(run)["format"] for run in runs_in("finished/plugin").values()}

    assert lab.dlk("results", "finished/plugin").code == 0 and formats() == {1}
    studies.train("plugin", "finished")
    assert formats() == {2}


@pytest.mark.parametrize("file", ["gated.py", "gates.py"])
def test_an_edit_after_the_upgrade_is_noticed(file):
    studies.train("plugin", "finished")
    Path(file).write_text(Path(file).read_text() + "\nEDITED = True\n")
    assert studies.train("plugin", "finished", restart_stale=True)[0].trained
