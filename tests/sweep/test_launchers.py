"""What every launcher promises. Ray and Slurm take part under scripts/test-clusters."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dlk.process import devices

WITH_PROCESSES = ["local", "ray", "slurm"]


@pytest.fixture(params=["inline", *WITH_PROCESSES])
def sweep(request, sweep_on):
    return sweep_on(request.param)


def test_every_run_trains_once_and_a_failure_is_only_its_own(sweep):
    sweep.count([0, 1, 2], raise_at=1)
    first = sweep.run()
    assert first.code == 1
    assert "x1: failed: ArithmeticError: cannot count that" in first.err
    assert sweep.of_each("state") == {"x0": "done", "x1": "failed", "x2": "done"}
    assert "Traceback" in Path("runs/x1/log.txt").read_text()
    assert Path("runs/x0/plugins/counter.py").read_text() == Path("counter.py").read_text()

    assert sweep.run().code == 1
    assert sweep.of_each("attempts") == {"x0": 1, "x1": 2, "x2": 1}


def test_ctrl_c_saves_and_stops_and_the_same_command_goes_on(sweep, lab):
    sweep.count([0, 1, 2])
    Path("hold").touch()
    command = sweep.start("--workers=1")
    assert sweep.await_held(command) == ["x0"]
    command.send_signal(signal.SIGINT)
    assert sweep.finish(command).code == 130
    assert sweep.of_each("state") == {"x0": "interrupted"}

    Path("hold").unlink()
    assert sweep.run().code == 0
    assert set(sweep.of_each("state").values()) == {"done"}
    assert "resuming from step 2" in Path("runs/x0/log.txt").read_text()
    assert [row["step"] for row in lab.history("runs/x0")] == [1, 2, 3, 4]


def test_fail_fast_starts_nothing_more(sweep):
    sweep.count([0, 1, 2, 3], raise_at=0)
    Path("hold-1").touch()  # Slurm may have started the next before the news is in
    command = sweep.start("--fail-fast", "--workers=1")
    assert any("x0: failed" in line for line in command.stderr)
    if sweep.launcher == "slurm":
        sweep.lab.wait_for(lambda: [*Path("runs").glob(".slurm/*/halted")])
    Path("hold-1").unlink()
    assert sweep.finish(command).code == 1
    assert sweep.of_each("state").keys() <= {"x0", "x1"}


def test_a_sampler_and_a_pruner_work(sweep, lab):
    sweep.count("uniform(0, 9)")
    lab.config["_sampler"] = {"_name": "tpe", "config": {"trials": 6, "startup": 2}}
    lab.config["_pruner"] = "asha"
    result = sweep.run("--workers=1")
    assert result.code == 0, result.err
    states = list(sweep.of_each("state").values())
    assert len(states) == 6
    assert set(states) == {"done", "pruned"}
    if sweep.launcher == "slurm":
        assert result.err.count("Submitted 1 job ") == 6  # each proposed after the last had ended


def test_one_command_trains_stage_after_stage(sweep, lab):
    sweep.count([0, 1])
    lab.config["_stages"] = {"tune": {}, "again": {"_weights": False, "seed": 7}}
    result = sweep.run()
    assert result.code == 0, result.err
    assert [lab.record(file.parent)["state"] for file in Path("runs").glob("*/x*/run.json")] == [
        "done"
    ] * 3


@pytest.mark.parametrize("launcher", WITH_PROCESSES)
def test_a_killed_run_fails_alone_and_each_log_is_its_own(sweep_on, launcher):
    sweep = sweep_on(launcher)
    sweep.count([0, 1, 2], die_at=1)
    result = sweep.run()
    assert result.code == 1
    assert sweep.of_each("state") == {"x0": "done", "x1": "failed", "x2": "done"}
    assert "SIGKILL" in sweep.of_each("error")["x1"]
    log = Path("runs/x2/log.txt").read_text()
    assert log.count("counting with") == log.count("counting with 2") == 1


SCRIPT = (Path(__file__).parent / "sources/launchers_script.py").read_text()


@pytest.mark.parametrize("launcher", WITH_PROCESSES)
def test_a_new_process_gets_the_scripts_classes_plugins_and_directory(sweep_on, lab, launcher):
    sweep_on(launcher).count([1, 2])
    lab.plugin(Path("counter.py").read_text(), "not-a-name.py")
    lab.config["root"]["task"]["manager"]["_name"] = "from_main"
    lab.write()
    Path("shop").mkdir()
    Path("shop/prices.py").write_text("PRICE = 1000")
    Path("relative.txt").write_text("100")
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.stdout == "[1112.0, 2112.0]\n", done.stderr
    assert Path("script-ran").read_text() == "once"


@pytest.mark.parametrize("launcher", ["local", "slurm"])  # Ray's is in tests/clusters
@pytest.mark.slow
def test_a_new_process_trains_to_the_same_bits(sweep_on, lab, launcher, monkeypatch):
    rows = [f"{i % 7},{i % 3},{'ab'[i % 7 > 3]}" for i in range(120)]
    Path("table.csv").write_text("\n".join(["u,v,label", *rows]))
    lab.config["root"]["config"]["data_path"] = "table.csv"
    lab.train("save_dir=here")
    sweep_on(launcher)
    monkeypatch.setattr("dlk.process.devices.can_fork", lambda threads: False)
    (there,) = lab.train()
    lab.assert_same_bits(there.path, next(Path("here").glob("*/run.json")).parent)


def test_an_object_that_cannot_travel_is_refused_in_one_line(sweep_on, lab, monkeypatch):
    import threading

    from dlk import Train
    from dlk.errors import ConfigError

    sweep_on("local").count([0])
    monkeypatch.setattr("dlk.process.devices.can_fork", lambda threads: False)
    train = Train(lab.config)
    train.lock = threading.Lock()
    with pytest.raises(ConfigError, match=r"cannot be sent to another process.*lock"):
        train.run()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--launcher=ray"], "needs the address of a running cluster"),
        (["--launcher=ray", "_launcher.address=local"], "never starts one"),
        (["--launcher=ray", "_launcher.address=h:1", "_launcher.gpus=1.5"], "whole numbers"),
        (["--launcher=slurm", "_launcher.minuts=5"], 'Did you mean "minutes"'),
        (["--launcher=slurm", '_launcher.sbatch={"array": "1-9"}'], "sets --array itself"),
        (["--launcher=slurm", r'_launcher.sbatch={"comment": "a\nb"}'], "a one-line value"),
        (["--launcher=slurm", r'_launcher.sbatch={"a\nb": true}'], "a one-line value"),
        (["--launcher=slurm", r'_launcher.partition="a\nb"'], "a one-line value"),
    ],
)
def test_bad_settings_are_refused_with_the_plan(sweep_on, lab, monkeypatch, arguments, message):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    sweep_on("local").count([0])
    result = lab.dlk("train", lab.write(), "--dry-run", *arguments)
    assert result.code == 2
    assert message in result.err


def test_the_flag_takes_a_study_written_for_slurm_elsewhere(sweep_on, lab):
    sweep = sweep_on("local")
    sweep.count([0])
    lab.config["_launcher"] = {"_name": "slurm", "config": {"partition": "gpu", "minutes": 5}}
    command = ["train", lab.write(), "--launcher"]
    assert lab.dlk(*command, "ray", "_launcher.address=h:1", "--dry-run").code == 0
    assert lab.dlk(*command, "local", "_launcher.minutes=9").code == 2
    assert lab.dlk(*command, "local").code == 0
    assert sweep.of_each("state") == {"x0": "done"}


def test_a_script_runs_with_its_local_imports(sweep, lab):
    Path("train.py").write_text("import sys, half\nprint('loss', half.of(sys.argv[2]))")
    Path("half.py").write_text("def of(text):\n    return int(text) / 2")
    config = {"command": [sys.executable, "train.py"], "metrics": {"val_loss": "loss (.+)"}}
    lab.config["root"] = {
        "_search": {"manager.args.x": [1, 3]},
        "config": {"save_dir": "runs"},
        "task": {"manager": {"_name": "command", "config": config}},
    }
    assert sweep.run().code == 0
    assert sweep.of_each("val_loss", "metrics.json") == {"x=1": 0.5, "x=3": 1.5}
    assert [[*code] for code in sweep.of_each("code").values()] == [["half.py", "train.py"]] * 2


def states(lab):
    runs = json.loads(lab.dlk("status", "runs", "--json").out)["runs"]
    return {run["name"]: run["state"] for run in runs}


def test_another_shell_sees_the_sweep_and_stops_some_runs_and_then_all(sweep, lab):
    sweep.count([0, 1, 2, 3])
    Path("hold").touch()
    command = sweep.start("--workers=1")
    assert sweep.await_held(command) == ["x0"]
    assert states(lab) == {"x0": "running", "x1": "queued", "x2": "queued", "x3": "queued"}

    assert lab.dlk("stop", "runs", "--only", "x[01]").code == 0
    assert sweep.await_held(command, 2) == ["x0", "x2"]
    assert states(lab) == {"x0": "interrupted", "x1": "waiting", "x2": "running", "x3": "queued"}

    assert "Stopped" in lab.dlk("stop", "runs").out
    stopped = sweep.finish(command)
    assert stopped.code == 130 and "failed" not in stopped.err
    assert [*states(lab).values()] == ["interrupted", "waiting", "interrupted", "waiting"]

    Path("hold").unlink()
    assert sweep.run().code == 0
    assert set(states(lab).values()) == {"done"}
    assert "resuming from step 2" in Path("runs/x2/log.txt").read_text()


@pytest.mark.parametrize("variable", ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"])
def test_a_run_gets_the_gpu_that_other_programs_use_least(sweep_on, lab, monkeypatch, variable):
    sweep_on("local").count([0, 1])
    with open("counter.py", "a") as plugin:
        plugin.write("\nCounter.gpus_wanted = lambda arguments: 1\n")
        plugin.write(f"Counter.test = lambda self, **_: {{'gpu': int(os.environ['{variable}'])}}\n")
    moves = "[ -e asked ] && echo 1, GPU-b, 70000 || echo 1, GPU-b, 3; : >asked"
    Path("nvidia-smi").write_text(f"#!/bin/sh\necho 0, GPU-a, 500; {moves}")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.path}:{os.environ['PATH']}")
    monkeypatch.setenv(variable, "0,1")
    monkeypatch.setattr("dlk.process.devices.gpus", devices.listed_gpus)
    assert sorted(run.metrics["gpu"] for run in lab.train()) == [0, 1]


def test_a_spawned_run_forks_its_own_workers_as_a_forked_one_does(sweep_on, lab, monkeypatch):
    sweep_on("local").count([0])
    with open("counter.py", "a") as plugin:
        plugin.write("\nfrom multiprocessing import get_start_method as how\n")
        plugin.write("Counter.test = lambda self, **_: {'forks': int(how() == 'fork')}\n")
    monkeypatch.setattr("dlk.process.devices.can_fork", lambda threads: False)
    assert [run.metrics["forks"] for run in lab.train()] == [sys.platform == "linux"]
