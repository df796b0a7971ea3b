"""The process that forks the runs calls none of the user's training code."""

import os
from pathlib import Path

import pytest

from dlk import ConfigError, Train

TELLING = (Path(__file__).parent / "sources/cold_command_telling.py").read_text()


@pytest.fixture
def telling(lab):
    lab.plugin(TELLING)
    lab.task["imodel"]["model"] = {"_name": "telling"}
    lab.config["root"]["config"]["freeze"] = "first"  # so that the checks build the model
    lab.config["root"]["_search"] = {"seed": [0, 1]}
    return lab


def calls_here():
    lines = [line.split() for line in Path("calls").read_text().splitlines()]
    return {what for what, pid in lines if int(pid) == os.getpid()}


def test_checks_and_the_trial_step_of_fuse_happen_in_a_fork(telling):
    assert telling.dlk("train", telling.write(), "--fuse").code == 0
    assert telling.record("runs/seed=0")["fused"]
    assert calls_here() == set()


def test_one_worker_trains_in_the_caller(telling):
    telling.train()

    assert calls_here() == {"built", "forward"}


def test_a_fault_found_in_the_fork_keeps_its_line(telling):
    telling.config["root"]["config"]["freeze"] = "frist"
    done = telling.dlk("train", telling.write())
    line = Path("study.hjson").read_text().partition("frist")[0].count("\n") + 1

    assert done.code == 2 and f"study.hjson:{line}: freeze: no parameter matches" in done.err


def test_a_model_that_kills_its_process_is_refused(telling):
    with pytest.raises(ConfigError, match="exited with status 7"):
        telling.train("model.dies=true", workers=2)


def test_an_overridden_get_data_is_hashed_in_one_fork(lab):
    class Half(Train):
        def get_data(self, config):
            with open("calls", "a") as file:
                file.write(f"data {os.getpid()}\n")
            data = super().get_data(config)
            return data | {"train": data["train"][::2]}

    forked = Half(lab.config, workers=2, search=["seed=[0,1]"]).run()
    first, second, *_ = Path("calls").read_text().splitlines()
    assert calls_here() == set() and first == second
    assert not Half(lab.config).run()[0].trained and forked[0].trained
