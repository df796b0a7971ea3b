"""What real clusters enforce and the test cluster cannot, against `stand_in_slurm.py`."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from dlk.process import signals
from dlk.runs import active
from dlk.sweep import view
from dlk.sweep.launchers import slurm, slurm_watch


@pytest.fixture
def sweep(sweep_on, lab, monkeypatch):
    pytest.importorskip("submitit")
    Path("bin").mkdir()
    stand_in = Path(__file__).with_name("stand_in_slurm.py")
    for name in ("sbatch", "squeue", "scancel", "scontrol", "sinfo", "srun"):
        Path("bin", name).write_text(
            f'#!/bin/sh\nexec "{sys.executable}" -S "{stand_in}" {name} "$@"'
        )
        Path("bin", name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{lab.path}/bin:{os.environ['PATH']}")
    monkeypatch.setattr(slurm, "_RETRY_SECONDS", 0)
    monkeypatch.setattr(slurm_watch, "_SLOWEST_SECONDS", 0)
    cluster(limit=100, held=False, queue=[], tested=[], submitted=[])
    sweep = sweep_on("local")
    lab.config["_launcher"]["_name"] = "slurm"
    return sweep


def cluster(**changes):
    file = Path("slurm.json")
    state = (json.loads(file.read_text()) if file.exists() else {}) | changes
    file.write_text(json.dumps(state))
    return state


def train_until_shown(lab, monkeypatch, signum, *arguments):
    """The command, which gets this signal once it has shown its progress."""
    refresh = view.View.refresh

    def refresh_and_stop(shown, *rest):
        shown._polled -= 1
        refresh(shown, *rest)
        signals.request(signum)

    with monkeypatch.context() as patch:
        patch.setattr(view, "_PLAIN_STATUS_SECONDS", 0)
        patch.setattr(view.View, "refresh", refresh_and_stop)
        return lab.dlk("train", lab.write(), *arguments)


def test_jobs_that_dlk_stop_cancels_between_two_looks_have_not_failed(sweep, lab, monkeypatch):
    sweep.count([0, 1])
    cluster(held=True)
    read_queue = slurm_watch.read_queue

    def stop_and_read(arrays):
        for command in active.read(Path("runs")):
            command.request_stop()
        cluster(queue=[])
        return read_queue(arrays)

    monkeypatch.setattr(slurm_watch, "read_queue", stop_and_read)
    result = lab.dlk("train", lab.write())
    assert result.code == 130
    assert "failed" not in result.err


def test_a_refused_sweep_leaves_no_save_dir(sweep, lab):
    sweep.count([0])
    Path("data.txt").touch()
    Path("bin/sbatch").write_text("#!/bin/sh\necho no such partition >&2; exit 1")
    result = lab.dlk("train", lab.write(), "save_dir=deep/runs", "data_path=data.txt")
    assert result.code == 2
    assert "no such partition" in result.err
    assert not Path("deep").exists()


def test_a_save_dir_with_a_line_break_reaches_no_script(sweep, lab):
    sweep.count([0])
    lab.config["root"]["config"]["save_dir"] = "runs\nsecond line"
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and "line breaks" in result.err and not cluster()["submitted"]


def test_a_credential_among_the_sbatch_options_reaches_no_script(sweep, lab):
    sweep.count([0])
    sweep.settings["sbatch"] = {"export": "ALL,WANDB_API_KEY=made-up-0123456789"}
    result = lab.dlk("train", lab.write())
    assert result.code == 2 and "made-up" not in result.err and not cluster()["submitted"]


def test_the_config_wins_over_a_profiles_variables(sweep, lab, monkeypatch):
    sweep.count([0])
    sweep.settings["minutes"] = 5
    cluster(held=True)
    monkeypatch.setenv("SBATCH_TIMELIMIT", "999")
    monkeypatch.setenv("SBATCH_PARTITION", "short")
    train_until_shown(lab, monkeypatch, signal.SIGTERM)
    [options] = cluster()["submitted"]
    assert (options["time"], options["partition"]) == ("5", "short")
    assert [file.stat().st_mode & 0o077 for file in Path("runs").rglob("work.pkl")] == [0]


def test_a_sweep_above_the_submit_limit_goes_in_parts(sweep, lab):
    sweep.count([0, 1, 2, 3, 4])
    cluster(limit=2)
    result = lab.dlk("train", lab.write())
    assert result.code == 0, result.err
    assert result.err.count("so 3 runs must wait for room") == 1
    assert "QOS" not in result.err
    assert list(sweep.of_each("attempts").values()) == [1] * 5

    # It adds nothing that the trial has not been asked for, and that a cluster could refuse.
    [tested], submitted = cluster()["tested"], cluster()["submitted"]
    harmless = {"array", "job-name", "output", "open-mode", "signal", "dependency"}
    assert all(options.keys() - harmless <= tested.keys() for options in submitted)


def test_with_a_full_queue_the_command_attaches_and_ctrl_c_drops_the_rest(sweep, lab, monkeypatch):
    sweep.count([0, 1, 2])
    cluster(limit=1, held=True)
    left = train_until_shown(lab, monkeypatch, signal.SIGTERM)
    assert "0 running, 0 failed, 0 waiting, 3 queued" in left.err
    assert "The Slurm jobs go on. Slurm has yet to get 2 runs." in left.err

    cancelled = train_until_shown(lab, monkeypatch, signal.SIGINT)
    assert cancelled.code == 130
    assert "Attached to the Slurm jobs of 1 of them" in cancelled.err
    assert "failed:" not in cancelled.err
    assert (len(cluster()["submitted"]), cluster()["queue"]) == (1, [])


def test_a_limit_that_waiting_cannot_cure_is_refused(sweep, lab):
    sweep.count([0])
    cluster(limit=0)
    result = lab.dlk("train", lab.write())
    assert result.code == 2
    assert "QOSMaxSubmitJobPerUserLimit" in result.err


@pytest.mark.parametrize(
    ("wanted", "settings", "warns"),
    [
        (1, {"partition": "short,large"}, True),
        (1, {}, False),
        (1, {"partition": "large", "gpus": 1}, False),
        (1, {"partition": "large", "sbatch": {"gpus_per_node": 1}}, False),
        (0, {"partition": "large"}, False),
    ],
)
def test_jobs_that_leave_their_partitions_gpus_idle_are_warned_of(
    sweep, lab, monkeypatch, wanted, settings, warns
):
    sweep.count([0])
    with open("counter.py", "a") as plugin:
        plugin.write(f"\nCounter.gpus_wanted = lambda arguments: {wanted}\n")
    sweep.settings |= settings
    cluster(held=True)
    result = train_until_shown(lab, monkeypatch, signal.SIGTERM)
    assert "Submitted 1 job" in result.err
    assert ("the jobs ask for none" in result.err) == warns
