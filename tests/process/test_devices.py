"""GPUs and Windows, as mocks: each fake does what that library's source or manual says."""

import contextlib
import ctypes
import json
import os
import re
import signal
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from dlk import files
from dlk.process import devices, seeds
from dlk.process.isolation import how_it_ended

SEES = (Path(__file__).parent / "sources/devices_sees.py").read_text()


@pytest.fixture
def driver(monkeypatch):
    """A loaded libcuda. `status` is what it answers; 3 is CUDA_ERROR_NOT_INITIALIZED."""
    fake, load = SimpleNamespace(status=3), ctypes.CDLL
    fake.cuDeviceGetCount = lambda count: fake.status

    def load_or_fake(name, *rest, **options):
        if name == "libcuda.so.1":
            assert rest == (os.RTLD_NOLOAD,)
            return fake
        return load(name, *rest, **options)

    monkeypatch.setattr(ctypes, "CDLL", load_or_fake)
    return fake


def test_a_driver_that_started_behind_torchs_back_rules_out_forks(driver):
    assert devices.can_fork(threads=1)
    driver.status = 0
    assert not devices.can_fork(threads=1)


@pytest.mark.parametrize(
    ("fail", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError on rank 1"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "rank 1: .* SIGKILL"),
    ],
)
@pytest.mark.parametrize("is_awaited", [True, False])
def test_a_rank_that_fails_ends_the_run_with_its_cause(monkeypatch, fail, cause, is_awaited):
    import torch.distributed as dist

    from dlk.managers.lightning.ranks import run_ranks

    aborted = threading.Event()
    assert callable(dist.distributed_c10d._abort_process_group)
    monkeypatch.setattr(dist.distributed_c10d, "_abort_process_group", aborted.set)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    for name in ("init_process_group", "destroy_process_group"):
        monkeypatch.setattr(dist, name, lambda *args, **kwargs: None)

    def work(rank):
        if rank:
            fail()
        elif is_awaited and aborted.wait(120):  # as NCCL does, which sees no closed connection
            raise ValueError("Default process group has not been initialized")

    with pytest.raises(RuntimeError, match=cause):
        run_ranks(work, 2, {"backend": "nccl"})
    assert aborted.is_set() or not is_awaited


def test_steps_runs_get_a_gpu_each():
    from dlk.managers.steps.manager import StepsManager

    assert [StepsManager.gpus_wanted(given) for given in ({}, {"gpus": 0})] == [1, 0]


def test_a_run_for_the_cpu_predicts_there_beside_a_gpu(lab, monkeypatch):
    import torch

    import dlk

    [run] = lab.train("manager.accelerator=cpu")
    row = dict.fromkeys(lab.checkpoint(run.path)["dlk"]["facts"]["inputs"], 1.0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert len(dlk.Predict(run.path).run([row])) == 1


def test_a_launchers_rank_does_not_silence_a_runs_logger(lab, monkeypatch):
    from pytorch_lightning.utilities import rank_zero_only

    monkeypatch.setattr(rank_zero_only, "rank", 1)  # as read from SLURM_PROCID, on import
    lab.task["manager"]["logger"] = {"_name": "pytorch_lightning.loggers.CSVLogger"}
    assert [*lab.train()[0].path.rglob("metrics.csv")]


def test_the_best_checkpoint_is_held_on_the_host(tmp_path):
    import torch

    from dlk.runs.context import RunContext
    from dlk.runs.folder import RunFolder
    from dlk.runs.record import Record
    from dlk.weights.checkpointer import Checkpointer

    class OnDevice(torch.Tensor):
        def to(self, device, copy):
            return torch.zeros(1) if device == "cpu" else self

    checkpointer = Checkpointer(RunContext(RunFolder(tmp_path), Record(), seed=0))
    dumped = {"state_dict": {}, "optimizer_states": [{"state": {0: OnDevice(1)}}]}
    checkpointer.offer({"val_loss": 1}, (), lambda: dumped, closing=False)
    assert type(checkpointer.best["optimizer_states"][0]["state"][0]) is torch.Tensor


@pytest.mark.parametrize(
    "homes", [(b"numpy.core", b"pathlib"), (b"numpy._core", b"pathlib._local")]
)
def test_a_checkpoint_from_another_numpy_or_python_loads(tmp_path, homes):
    import numpy as np
    import torch

    from dlk.weights.files import load

    saved, path = {"number": np.float64(2), "folder": Path("data")}, tmp_path / "other.ckpt"
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    written = re.sub(rb"numpy\._?core", homes[0], path.read_bytes())
    path.write_bytes(re.sub(rb"pathlib(\._local)?", homes[1], written))
    assert load(path) == saved


def test_counting_mig_slices_names_them_and_rules_out_forks(driver, monkeypatch):
    import torch

    def count_by_starting_cuda():
        driver.status = 0
        return 1

    monkeypatch.setattr(torch.cuda, "device_count", count_by_starting_cuda)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1f0e,MIG-77aa")
    assert devices.gpus() == ["MIG-1f0e"]
    assert not devices.can_fork(threads=1)


@pytest.mark.parametrize(
    ("visible", "found"), [(None, ["0", "1"]), ("3, 1", ["3", "1"]), ("1,-1,0", ["1"]), ("", [])]
)
def test_gpus_are_found_without_torch(tmp_path, monkeypatch, visible, found):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert devices.gpus() == []
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 0; echo 1")
    (tmp_path / "nvidia-smi").chmod(0o755)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert devices.gpus() == found


@pytest.mark.parametrize(
    ("wanted", "at_once", "seen"),
    [(0, 16, {None}), (1, 2, {"4", "5"}), (2, 1, {"4,5"}), (devices.ALL_GPUS, 1, {"4,5"})],
)
def test_by_default_no_two_runs_share_a_gpu(lab, monkeypatch, wanted, at_once, seen):
    from dlk.sweep.launchers.local import Local

    slots, submit = set(), Local.submit
    monkeypatch.setattr(Local, "submit", lambda it, tasks: (slots.add(it.slots), submit(it, tasks)))
    monkeypatch.setattr(devices, "gpus", lambda: ["4", "5"])
    monkeypatch.setattr(devices, "cores", lambda: 16)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    lab.plugin(SEES)
    manager = {"_name": "sees", "config": {"gpus": wanted}}
    lab.config["root"] = {"_search": {"seed": [0, 1]}, "task": {"manager": manager}}
    runs = lab.train(workers=None)
    assert slots == {at_once}
    assert {json.loads((run.path / "seen.json").read_text()) for run in runs} == seen


def test_runs_take_turns_on_apples_one_gpu(lab, monkeypatch):
    from dlk.sweep.launchers.local import Local

    slots, submit = set(), Local.submit
    monkeypatch.setattr(Local, "submit", lambda it, tasks: (slots.add(it.slots), submit(it, tasks)))
    monkeypatch.setattr(devices, "has_apple_gpu", lambda: True)
    monkeypatch.setattr(devices, "cores", lambda: 16)
    lab.plugin(SEES)
    lab.config["root"] = {"task": {"manager": {"_name": "sees", "config": {"gpus": 1}}}}
    lab.train(workers=None)
    assert slots == {1}


def test_a_script_gets_a_free_port_for_torchrun(lab, monkeypatch):
    monkeypatch.delenv("PET_MASTER_PORT", raising=False)
    Path("port.py").write_text("import os; print('port', os.environ['PET_MASTER_PORT'])")
    config = {"command": [sys.executable, "port.py"], "metrics": {"val_loss": "port ([0-9]+)"}}
    lab.config["root"] = {"task": {"manager": {"_name": "command", "config": config}}}
    assert 1024 <= lab.train()[0].metrics["val_loss"] != 29500


def test_a_reaper_waits_without_the_shell_that_windows_lacks(lab, monkeypatch):
    from dlk.process import trees

    started, start = [], trees.subprocess.Popen
    monkeypatch.setattr(trees, "sys", SimpleNamespace(platform="win32", executable=sys.executable))
    monkeypatch.setattr(
        trees.subprocess, "Popen", lambda *a, **k: started.append(start(*a, **k)) or started[0]
    )
    Path("reap.py").write_text("open('reaped', 'w').close()")
    with trees.reaping("reap.py"):
        assert started[0].args[0] == sys.executable
        started[0].stdin.close()  # as the death of this process would
        lab.wait_for(Path("reaped").exists)


@pytest.mark.parametrize("given", ["auto", -1, [0], [1, 0]])
def test_a_lightning_run_that_picks_its_own_gpus_has_the_machine(given):
    from dlk.managers.lightning.manager import LightningManager

    assert LightningManager.gpus_wanted({"devices": given}) == devices.ALL_GPUS
    assert LightningManager.gpus_wanted({"devices": given, "accelerator": "cpu"}) == 0


@pytest.mark.parametrize("is_forked", [False, True])
def test_a_step_seeds_the_gpus_without_visiting_every_backend(monkeypatch, is_forked):
    import torch

    generators, seeded = (torch.Generator(), torch.Generator()), []
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: not is_forked)
    monkeypatch.setattr(torch.mps, "manual_seed", seeded.append)
    monkeypatch.setattr(torch, "manual_seed", None)
    monkeypatch.setattr(sys, "platform", "darwin")
    seeds.reseed(17)
    assert (torch.initial_seed(), seeded) == (17, [17])
    # A loader's worker must not touch the generators that it has inherited.
    assert [each.initial_seed() == 17 for each in generators] == [not is_forked] * 2


def test_a_gpu_that_starts_during_a_run_has_the_runs_seed(lab, monkeypatch):
    import torch

    queued = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", queued.append)
    lab.train("seed=5")
    assert queued == [5]


def test_a_function_is_interrupted_without_the_signals_that_windows_lacks(monkeypatch):
    from dlk.process import signals

    monkeypatch.delattr(signal, "SIGUSR1")
    monkeypatch.delattr(signal, "pthread_kill")
    with pytest.raises(signals.Interrupted), signals.interrupting(lambda: True, grace=0):
        for _ in range(6000):
            time.sleep(0.01)


def test_the_cores_are_those_of_a_containers_quota(monkeypatch):
    monkeypatch.setattr("joblib.externals.loky.backend.context._cpu_count_cgroup", lambda _: 1)
    assert devices.cores() == 1


def test_runs_are_stopped_without_the_signals_that_windows_lacks(sweep_on, monkeypatch):
    """There SIGKILL does not exist, and `os.kill` ends a process whatever the signal."""
    from dlk.process import signals
    from dlk.sweep.view import View

    sweep, refresh = sweep_on("local"), View.refresh
    sweep.count([0, 1])
    Path("hold").touch()

    def press_ctrl_c_when_both_wait(*arguments):
        if len([*Path("runs").glob("*/held")]) == 2:
            signals.request(signal.SIGINT)
        refresh(*arguments)

    monkeypatch.setattr(View, "refresh", press_ctrl_c_when_both_wait)
    monkeypatch.setattr("dlk.process.trees.ending_started", contextlib.nullcontext)
    monkeypatch.setattr(signals, "die_with_parent", signals.exit_with_parent)
    monkeypatch.setattr(os, "kill", None)
    monkeypatch.delattr(signal, "SIGKILL")
    with pytest.raises(KeyboardInterrupt):
        sweep.lab.train(workers=2)
    assert how_it_ended(-signal.SIGTERM) == "its process was killed by SIGTERM"
    for name in ("x0", "x1"):
        assert "interrupted after" in Path("runs", name, "log.txt").read_text()


@pytest.mark.parametrize(("platform", "refusals"), [("win32", 3), ("win32", 999), ("linux", 1)])
def test_on_windows_a_write_waits_for_its_readers(tmp_path, monkeypatch, platform, refusals):
    target, replace, calls = tmp_path / "run.json", os.replace, []
    files.write_json(target, "old")

    def replace_unless_read(*paths):
        calls.append(paths)
        if len(calls) <= refusals:
            raise PermissionError
        replace(*paths)

    monkeypatch.setattr(files.os, "replace", replace_unless_read)
    monkeypatch.setattr(files, "time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr(files, "sys", SimpleNamespace(platform=platform))
    if refusals == 3:
        files.write_json(target, "new")
    else:
        with pytest.raises(PermissionError):
            files.write_json(target, "new")
    assert json.loads(target.read_text()) == ("new" if refusals == 3 else "old")
    assert os.listdir(tmp_path) == ["run.json"]
