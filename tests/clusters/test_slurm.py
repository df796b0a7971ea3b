"""Slurm with one node of two CPUs, and arrays of at most four jobs."""

import signal
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def sweep(sweep_on):
    return sweep_on("slurm")


def slurm(*command):
    return subprocess.check_output(command, text=True).split()


def queue(*conditions):
    return slurm("squeue", "--noheader", "--array", "--format=%i", *conditions)


def hurry_requeued_job(lab):
    """Slurm makes a requeued job wait for two minutes."""
    lab.wait_for(lambda: queue("--states=PENDING", "--partition=debug"))
    (job,) = queue("--states=PENDING", "--partition=debug")
    # Not "now": slurmd refuses a credential from the second in which it revoked the last one.
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now+2")


@pytest.mark.parametrize("logout", [signal.SIGHUP, signal.SIGTERM])
def test_after_a_logout_the_command_attaches_and_submits_only_the_cancelled(sweep, lab, logout):
    sweep.count(list(range(6)))
    sweep.settings["runs_per_job"] = 2
    Path("hold").touch()
    first = sweep.start()
    assert sweep.await_held(first, 2) == ["x0", "x2"]
    first.send_signal(logout)
    first.wait()
    assert len(queue()) == 3

    slurm("scancel", min(queue()))
    lab.wait_for(lambda: len(queue()) == 2)
    assert sweep.of_each("state")["x0"] == "interrupted"
    second = sweep.start()
    said = [next(line for line in second.stderr if word in line) for word in ("Attach", "Submit")]
    assert "jobs of 4 of them" in said[0]
    assert "Submitted 1 job " in said[1]
    Path("hold").unlink()

    assert sweep.finish(second).code == 0
    assert list(sweep.of_each("attempts").values()) == [2, 1, 1, 1, 1, 1]
    assert len(set(sweep.of_each("SLURM_JOB_ID", "seen.json").values())) == 3
    assert "resuming from step 2" in Path("runs/x0/log.txt").read_text()


def test_a_job_cancelled_under_the_command_fails_its_runs_and_is_not_brought_back(sweep):
    sweep.count([0, 1])
    Path("hold").touch()
    command = sweep.start("--workers=1")
    sweep.await_held(command)
    slurm("scancel", *queue())
    result = sweep.finish(command)
    assert result.code == 1
    assert "x0: failed: its Slurm job" in result.err
    assert "cancelled in the queue" in result.err
    assert sweep.of_each("state") == {"x0": "interrupted"}
    assert not queue()


def test_the_cap_holds_across_arrays(sweep):
    sweep.count(list(range(5)))
    sweep.settings["max_parallel"] = 1
    Path("hold-3").touch()
    command = sweep.start()
    sweep.await_held(command)
    assert len(queue("--states=RUNNING")) == 1
    assert list(sweep.of_each("state").values()) == ["done", "done", "done", "running"]
    Path("hold-3").unlink()
    result = sweep.finish(command)
    assert result.code == 0
    assert result.err.count("Submitted") == 2


def test_a_run_goes_on_after_pre_emption_and_after_the_time_limit(sweep, lab):
    sweep.count([0, 1])
    sweep.settings |= {"minutes": 1, "cpus": 2, "runs_per_job": 2}
    Path("hold-1").touch()
    command = sweep.start()
    sweep.await_held(command)
    slurm("sbatch", "--partition=urgent", "--output=/dev/null", "--wrap=true")
    hurry_requeued_job(lab)
    lab.wait_for(lambda: sweep.of_each("attempts")["x1"] == 2)
    lab.wait_for(lambda: queue("--states=PENDING"))  # only the time limit puts it back this time
    assert sweep.of_each("state")["x1"] == "interrupted"
    Path("hold-1").unlink()
    hurry_requeued_job(lab)

    assert sweep.finish(command).code == 0
    assert sweep.of_each("attempts") == {"x0": 1, "x1": 3}
    assert [row["step"] for row in lab.history("runs/x1")] == [1, 2, 3, 4]


def test_queued_jobs_train_what_was_submitted(sweep, lab):
    sweep.count([0, 1])
    sweep.settings["sbatch"] = {"hold": True}
    lab.config["root"]["config"]["save_dir"] = "my runs"
    command = sweep.start()
    assert any("Submitted" in line for line in command.stderr)
    lab.config["root"]["task"]["manager"]["config"]["raise_at"] = 1
    refused = sweep.run()
    assert refused.code == 2
    assert "holds a different run named x0" in refused.err

    submitted = Path("counter.py").read_text()
    Path("counter.py").write_text("half an edit")
    slurm("scontrol", "release", ",".join(queue()))
    assert sweep.finish(command).code == 0
    assert Path("my runs/x1/plugins/counter.py").read_text() == submitted


def test_data_that_changed_in_the_queue_fails_the_run(sweep, lab):
    rows = [f"{i % 7},{'ab'[i % 7 > 3]}" for i in range(120)]
    Path("table.csv").write_text("\n".join(["u,label", *rows]))
    sweep.settings["sbatch"] = {"hold": True}
    command = sweep.start("data_path=table.csv")
    assert any("Submitted" in line for line in command.stderr)
    Path("table.csv").write_text("\n".join(["u,label", *rows[1:]]))
    slurm("scontrol", "release", *queue())
    result = sweep.finish(command)
    assert result.code == 1
    assert "table.csv does not hold the data that the command checked" in result.err


def test_a_fused_group_is_one_job(sweep, lab):
    lab.config["root"]["_search"] = {"optimizer.lr": [0.01, 0.02, 0.03]}
    lab.train(fuse=True, workers=1)
    assert list(sweep.of_each("fused").values()) == [True] * 3
    assert len([*Path("runs").glob(".slurm/*/*.out")]) == 1


def test_a_job_that_slurm_would_refuse_is_refused_before_anything_is_written(sweep):
    sweep.count([0])
    result = sweep.run("_launcher.partition=nowhere")
    assert result.code == 2
    assert "invalid partition" in result.err.lower()
    assert not Path("runs").exists()


def test_jobs_that_outlived_their_command_are_seen_and_stopped(sweep, lab):
    sweep.count([0, 1, 2])
    Path("hold").touch()
    command = sweep.start("--workers=1")
    sweep.await_held(command)
    command.terminate()
    command.wait()
    status = lab.dlk("status", "runs").out
    assert "1 running, 2 queued" in status and status.count(" job ") == 3

    assert "Stopped" in lab.dlk("stop", "runs").out
    lab.wait_for(lambda: not queue())
    assert "1 interrupted, 2 waiting" in lab.dlk("status", "runs").out
