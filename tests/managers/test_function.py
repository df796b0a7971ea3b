import os
import threading
from pathlib import Path

import hjson
import psutil
import pytest

from dlk import SweepFailed
from dlk.process import signals

FUNCTIONS = (Path(__file__).parent / "sources/function_functions.py").read_text()


@pytest.fixture
def function(lab):
    def use(name, **args):
        Path("functions.py").write_text(FUNCTIONS)
        lab.config["root"]["config"] = {"save_dir": "runs"}
        config = {"function": f"functions.{name}", "args": args}
        lab.config["root"]["task"] = {"manager": {"_name": "function", "config": config}}

    return use


def test_it_gets_the_runs_seed_and_its_numbers_are_the_result(lab, function):
    function("svm", C=2)
    assert lab.train("seed=3")[0].metrics == {"val_loss": 2, "given": 3}
    assert "DLK_OUTPUT" not in os.environ


def test_a_generator_keeps_its_best_report_and_can_be_pruned(lab, function):
    function("curve")
    lab.config["_pruner"] = {"_name": "median", "config": {"grace": 2, "startup": 1}}
    lab.train(search=["manager.args.level=[0]"])
    good, bad = lab.train(search=["manager.args.level=[0,5]"])
    draw = lab.history(good.path)[1]["draw"]
    assert good.metrics == {"epoch": 1, "val_loss": 1, "draw": draw}
    assert (bad.state, bad.metrics) == ("pruned", good.metrics | {"val_loss": 6})
    assert len(lab.history(bad.path)) == 2 and (bad.path / "output/closed").exists()


@pytest.mark.parametrize(
    ("args", "words"),
    [({"c": 1}, 'Did you mean "C"'), ({}, 'needs "C"'), ({"C": "big"}, 'cannot take "big"')],
)
def test_its_arguments_are_checked_against_the_signature(lab, function, args, words):
    function("svm", **args)
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and result.err.count("study.hjson:") == 1 and words in result.err


@pytest.mark.parametrize(
    ("value", "words"),
    [(0.5, "returned a float"), (None, "nothing"), ({"val_los": 1}, 'Did you mean "val_los"')],
)
def test_a_run_without_the_monitor_fails(lab, function, value, words):
    function("echo", value=value)
    with pytest.raises(SweepFailed, match=words):
        lab.train()


def test_a_signal_stops_a_function_that_never_reports(lab, function):
    function("hang")
    threading.Thread(
        target=lambda: (lab.wait_for(Path("hanging").exists), signals.request()), daemon=True
    ).start()
    with pytest.raises(SystemExit, match="143"):
        lab.train()
    assert lab.record("runs/tiny")["state"] == "interrupted"


def test_the_manuals_example_finds_a_good_svm(lab, repository):
    manual = (repository / "docs/scripts.md").read_text()
    Path("my.py").write_text(manual.split("```python\n")[-1].split("```")[0])
    lab.config["root"]["task"] = hjson.loads(manual.split("```hjson\n")[-1].split("```")[0])
    lab.config["root"]["config"] = {"save_dir": "runs", "monitor": "val_accuracy", "mode": "max"}
    weak, good = lab.train(search=["manager.args.C=[0.001,1]"])
    assert weak.metrics["val_accuracy"] < 0.9 < good.metrics["val_accuracy"]
    assert list(lab.record(good.path)["code"]) == ["my.py"]


def is_gone(pid):
    try:
        return psutil.Process(int(pid)).status() == "zombie"
    except psutil.NoSuchProcess:
        return True


def test_what_it_started_ends_when_it_is_cut_short(lab, function):
    function("start")
    with pytest.raises(SweepFailed, match="it broke"):
        lab.train()
    lab.wait_for(lambda: is_gone(Path("pid").read_text()), 10)


def test_a_worker_does_not_wait_for_joblibs_idle_processes(lab, function):
    function("pooled")
    assert lab.spawn("train", lab.write()).wait(120) == 0  # they would idle for 300 s
    lab.wait_for(lambda: is_gone(lab.train()[0].metrics["pid"]), 10)
