"""Real commands, real signals."""

import os
import signal
from pathlib import Path

import pytest

GATE = (Path(__file__).parent / "sources/signals_gate.py").read_text()


@pytest.fixture
def gated(lab):
    lab.plugin(GATE)
    lab.task["manager"]["callback"] = {"_name": "gate"}
    lab.task["manager"]["config"]["checkpoint_steps"] = 2
    lab.task["datamodule"]["config"]["num_workers"] = 1
    lab.config["root"]["_search"] = {"seed": [0, 1, 2]}
    lab.unbroken = lab.train("save_dir=unbroken")
    Path("closed").touch()
    lab.command = lab.spawn("train", lab.write(), "--workers", "2")
    lab.wait_for(lambda: len(workers()) == 2)
    return lab


def workers():
    return [int(path.suffix[1:]) for path in Path().glob("pid.*")]


def is_gone(pid):
    status = Path(f"/proc/{pid}/stat")
    return not status.exists() or status.read_text().split()[2] == "Z"


def read_until(command, text):
    while text not in (line := command.stderr.readline()):
        assert line, f"the command ended without saying {text!r}"


def assert_finishes_exactly(lab):
    lab.wait_for(lambda: all(map(is_gone, workers())), seconds=10)
    Path("closed").unlink(missing_ok=True)
    for unbroken, resumed in zip(lab.unbroken, lab.train(), strict=True):
        lab.assert_same_bits(unbroken.path, resumed.path)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT])
@pytest.mark.slow
def test_a_signal_saves_marks_and_starts_nothing_new(gated, signum):
    os.killpg(gated.command.pid, signum)
    read_until(gated.command, "Saving")
    Path("closed").unlink()
    assert gated.command.wait(60) == 128 + signum
    assert sorted(path.name for path in Path("runs").glob("[!.]*")) == ["seed=0", "seed=1"]
    assert gated.record("runs/seed=0")["state"] == "interrupted"
    assert gated.checkpoint("runs/seed=0")["global_step"] == 3
    assert_finishes_exactly(gated)


@pytest.mark.slow
def test_a_second_ctrl_c_stops_at_once(gated):
    gated.command.send_signal(signal.SIGINT)
    read_until(gated.command, "Saving")
    gated.command.send_signal(signal.SIGINT)
    assert gated.command.wait(60) == 130
    assert gated.record("runs/seed=1")["state"] == "interrupted"
    assert_finishes_exactly(gated)


@pytest.mark.slow
def test_no_worker_outlives_a_killed_command_and_its_locks_do_not_block(gated):
    gated.command.kill()
    assert_finishes_exactly(gated)


@pytest.mark.slow
def test_a_lost_worker_fails_only_its_run(gated):
    os.kill(workers()[1], signal.SIGTERM)
    os.kill(workers()[0], signal.SIGKILL)
    read_until(gated.command, "killed by SIGKILL")
    Path("closed").unlink()
    assert gated.command.wait(60) == 1
    read_until(gated.command, "2 of 3 runs failed")
    states = sorted(gated.record(folder)["state"] for folder in Path("runs").glob("seed=*"))
    assert states == ["done", "failed", "interrupted"]
    assert_finishes_exactly(gated)


@pytest.mark.slow
def test_two_commands_share_the_work(gated, monkeypatch):
    exists = os.path.exists  # the gate is open for this process alone
    monkeypatch.setattr(os.path, "exists", lambda path: path != "closed" and exists(path))
    assert [run.state for run in gated.train()] == ["running", "running", "done"]
    Path("closed").unlink()
    assert gated.command.wait(60) == 0
    assert [gated.record(folder)["attempts"] for folder in Path("runs").glob("seed=*")] == [1, 1, 1]
