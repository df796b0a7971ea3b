"""Fused runs share no object that one of them changes."""

from pathlib import Path

import pytest

from dlk import SweepFailed


@pytest.fixture
def train(lab, capsys):
    """Train a module fused and unfused, see that the numbers agree, and return what was said."""
    lab.plugin(Path(__file__).with_name("sharing_modules.py").read_text(), "sharing.py")
    lab.config["root"]["config"].pop("data_path", None)
    lab.task.pop("datamodule", None)
    lab.task["manager"]["config"] = {"max_epochs": 3, "checkpoint_steps": 2}

    def both(name, **axes):
        lab.task["imodel"] = {"_name": f"sharing.{name}"}
        lab.config["root"]["_search"] = axes | {"imodel.lr": [0.1, 0.2]}
        fused = lab.train("save_dir=fused", fuse=True, workers=1)
        said = capsys.readouterr().err
        for ours, theirs in zip(fused, lab.train("save_dir=solo", workers=1), strict=True):
            rows = [pytest.approx(row, rel=1e-4) for row in lab.history(theirs.path)]
            assert (ours.state, lab.history(ours.path)) == ("done", rows)
        return fused, said

    return both


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("CachedDataset", "what the global sharing.cached_rows returns"),
        ("RestoredByTheLastRun", "the global sharing.RestoredByTheLastRun.settings"),
        ("LateInTheStep", "the global sharing.SCALE"),
        ("ChangedInValidation", "the global sharing.SCALE"),
        ("WeightsKeptByALibrary", "an object that several runs hold"),
        pytest.param("BoundedCache", "sharing.bounded_rows returns", marks=pytest.mark.slow),
        pytest.param("GlobalArray", "the global sharing.SCALE", marks=pytest.mark.slow),
        pytest.param("Environment", "the environment variables", marks=pytest.mark.slow),
        pytest.param("KeptByALibrary", "an object that several runs hold", marks=pytest.mark.slow),
    ],
)
def test_runs_go_on_apart_when_one_changes_what_they_share(train, name, words):
    _, said = train(name)
    (line,) = [line for line in said.splitlines() if "--fuse" in line]
    assert "go on unfused" in line and words in line and "failed" not in said
    assert "/3]" not in said


@pytest.mark.parametrize("name", ["Saving", "Caching"])
def test_a_run_may_read_the_file_that_it_wrote(train, name):
    assert "--fuse" not in train(name)[1]


@pytest.mark.parametrize("name", ["SavingToOneFile", "CachingInOneFile"])
def test_a_run_fails_if_it_reads_the_file_of_another_in_its_group(train, name):
    with pytest.raises(SweepFailed, match=r"1 of 2 runs failed:\s.*\.pt, which the run lr=0\.\d"):
        train(name)
    assert not Path("solo").exists()


def test_no_run_gets_what_another_seed_has_cached(train):
    fused, _ = train("FilledByTheFirstRun", seed=[0, 1])
    assert all("in a group of 2" in (run.path / "log.txt").read_text() for run in fused)


def test_caches_that_are_only_read_keep_no_runs_apart(train):
    fused, said = train("Base", seed=[0, 1])
    assert "--fuse" not in said
    assert all("in a group of 4" in (run.path / "log.txt").read_text() for run in fused)
