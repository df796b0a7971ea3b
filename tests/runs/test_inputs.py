"""Identity misses nothing that can change a result, and holds nothing that a run writes."""

import os
from pathlib import Path

import pytest

import dlk

OWN = (Path(__file__).parent / "sources/inputs_own.py").read_text()


@pytest.fixture
def own(lab):
    lab.plugin(OWN)
    Path("data").mkdir()
    Path("data/a.txt").write_text("1")
    lab.task.clear()
    lab.task["manager"] = {"_name": "summing"}
    lab.task["datamodule"] = {"_name": "files", "config": {"folder": "data"}}
    del lab.config["root"]["config"]["data_path"]
    return lab


def is_skipped(lab, *overrides):
    return not any(run.trained for run in lab.train(*overrides))


@pytest.mark.parametrize("as_data_path", [False, True])
@pytest.mark.parametrize("file", ["data/a.txt", "data/new.txt", "elsewhere/b.txt"])
def test_any_file_of_a_given_folder_counts(own, file, as_data_path):
    Path("elsewhere").mkdir()
    Path("elsewhere/b.txt").write_text("2")
    Path("data/linked").symlink_to("../elsewhere")
    if as_data_path:
        own.config["root"]["config"]["data_path"] = "data"
    own.train()
    assert is_skipped(own)
    Path(file).write_text("7")

    with pytest.raises(dlk.ConfigError, match=r"folder was .* its content has changed"):
        own.train()


def test_a_circle_of_symlinks_ends(own):
    Path("data/again").symlink_to(".")
    assert own.dlk("train", own.write(), "--dry-run").code == 0


@pytest.mark.parametrize("cache", ["cache.bin", "deep/er/cache.bin"])
def test_a_cache_that_each_run_rewrites_is_not_data(own, cache):
    own.task["datamodule"]["config"]["writes"] = cache
    own.train("seed=0")
    assert [run.trained for run in own.train(search=["seed=[0, 1]"])] == [False, True]
    assert is_skipped(own, "seed=0") and len(dlk.results("runs")) == 1

    Path("data/a.txt").write_text("7")
    with pytest.raises(dlk.ConfigError, match="has changed"):
        own.train("seed=0")
    own.train("seed=0", restart=True)
    assert is_skipped(own, "seed=0")


def test_a_download_is_the_same_data_until_it_is_edited(own):
    own.task["datamodule"]["config"] = {"folder": "downloads", "writes": "part.txt"}
    own.train()
    assert is_skipped(own)
    Path("downloads/part.txt").write_text("5")

    with pytest.raises(dlk.ConfigError, match="folder"):
        own.train()


def test_the_cache_stays_no_data_when_its_folder_is_moved(own):
    own.task["datamodule"]["config"]["writes"] = "cache.bin"
    own.train()
    os.rename("data", "moved")
    own.task["datamodule"]["config"]["folder"] = "./moved"

    assert is_skipped(own) and is_skipped(own)


def test_runs_that_end_after_their_data_was_edited_are_stale(climb):
    Path("data").mkdir()
    Path("data/a.txt").write_text("0")
    climb.root["config"]["data_path"] = "data"
    climb.train("seed=0")
    climb.at_next_step("Path('data/a.txt').write_text('4')")

    assert "data changed while" in climb.train("--search", "seed=[0, 1]").err
    assert climb.heights() == {"seed=0": 2, "seed=1": [6]}


def test_a_module_in_the_data_folder_is_code(own):
    Path("data/reader.py").write_text("WIDTH = 1\n")
    own.config["_plugins"] = [*own.config["_plugins"], "data/reader.py"]
    own.train()
    Path("data/reader.py").write_text("WIDTH = 1  # in cells\n")

    assert is_skipped(own)


def test_after_a_kill_the_cache_is_no_data_and_a_later_file_is(own):
    own.task["datamodule"]["config"]["writes"] = "cache.bin"
    Path("kill").touch()
    own.spawn("train", own.write()).wait()
    assert own.dlk("train", own.write(), "--dry-run").code == 0

    Path("data/b.txt").write_text("2")
    os.utime("data/b.txt", (0, 0))  # as when it is unpacked
    with pytest.raises(dlk.ConfigError, match="has changed"):
        own.train()
    os.remove("data/b.txt")
    assert own.train()[0].state == "done" and is_skipped(own)


def test_a_users_parameter_counts_whatever_it_is_called(own):
    own.train(search=["manager.threads=[2, 3]", "seed=[0, 1]"])
    table = dlk.results("runs")

    assert [*table["manager.threads"]] == [2, 3] and [*table["n"]] == [2, 2]


def test_a_value_that_equals_save_dir_counts_unless_a_link_copied_it(own):
    own.train("save_dir=small", "manager.size=small")
    assert not is_skipped(own, "save_dir=small", "manager.size=base")

    own.config["root"]["_link"] = {"save_dir": "manager.size"}
    own.train("save_dir=here")
    os.rename("here", "there")
    assert is_skipped(own, "save_dir=there")


@pytest.mark.parametrize("address", ["s3://bucket/runs", "gs://bucket", "https://host/runs"])
def test_an_address_is_no_save_dir(own, address):
    own.config["root"]["config"]["save_dir"] = address
    with pytest.raises(dlk.ConfigError, match=r"save_dir: .* is an address"):
        own.train()
    assert not list(Path().glob("*:"))


def test_a_sampler_averages_over_a_components_own_seed(climb):
    climb.values["hyperparameters"] = {}
    climb.lab.config["_sampler"] = {"_name": "random", "config": {"trials": 2}}
    search = ["manager.hyperparameters.x=uniform(0, 1)", "manager.hyperparameters.seed=[0, 1]"]

    assert len(climb.lab.train(search=search)) == 4
    assert [*dlk.results("runs")["n"]] == [2, 2]


def test_a_users_manager_gets_its_fault_shown_at_the_parameter(own):
    check = """
    @classmethod
    def check_arguments(cls, arguments):
        raise dlk.ConfigError("size: too large")
"""
    own.plugin(OWN + check)
    own.task["manager"]["config"] = {"threads": 2, "size": "vast"}
    said = own.dlk("train", own.write()).err
    line = Path("study.hjson").read_text().partition("vast")[0].count("\n") + 1

    assert f"study.hjson:{line}: size: too large" in said
