"""What scripts/test-gpu checks. Each step is a real command, so this process never starts CUDA."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

GPUS = int(os.environ["DLK_TEST_GPUS"])
DEVICE = "cuda:0" if GPUS else "cpu"
VISIBLE = os.getenv("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(GPUS)))).split(",")
GRID = {"optimizer.lr": [0.003, 0.01], "seed": [0, 1]}
PROBED = {"_name": "classifier", "model": {"_name": "probed"}, "optimizer": {"_name": "adamw"}}
BUILT_IN = PROBED | {"model": {"_name": "mlp", "config": {"hidden": [32], "dropout": 0.1}}}
# Lightning has float16, and with it the gradient scaler, only on a GPU.
PRECISIONS = {"bf16-mixed": "torch.bfloat16"} | ({"16-mixed": "torch.float16"} if GPUS else {})

NOTEBOOK = """
import torch
if torch.cuda.is_available():  # which starts the driver, and does not tell `is_initialized`
    assert not torch.cuda.is_initialized()
torch.ones(1, requires_grad=True).sum().backward()
import dlk
dlk.Train("notebook.json", workers=2).run()
dlk.Train("drawn.json", workers=2).run()
"""

BESIDE_A_PROGRAM = """
import torch
from dlk.process.devices import emptiest_first, gpus
first = emptiest_first(gpus())[0]
held = torch.ones(2**28, device=f"cuda:{gpus().index(first)}")
assert emptiest_first(gpus())[0] != first
"""


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("gpu"))
        yield


def study(name, search, *, callback="director", imodel=PROBED, **settings):
    """Write `name.json`, whose runs go to `name/`."""
    settings = {"max_epochs": 3, "checkpoint_steps": 7, **settings}
    settings["accelerator"] = "cuda" if GPUS else "cpu"
    manager = {"_name": "lightning", "config": settings}
    if callback:
        manager["callback"] = {"_name": callback}
    data = {"data_path": "sklearn:digits"} if "model" in imodel else {}
    root = {
        "_search": search,
        "config": {"save_dir": name, "threads": 1} | data,
        "task": {"manager": manager, "imodel": imodel},
    }
    plugin = str(Path(__file__).with_name("probes.py"))
    Path(f"{name}.json").write_text(json.dumps({"_plugins": [plugin], "root": root}))
    return f"{name}.json"


def python(*arguments, expect=0, gpus=1, **variables):
    """Its output, and the processes in which the model ran on each device and in each precision."""
    folder = tempfile.mkdtemp(dir=".")
    variables |= {"DLK_SEEN": folder, "CUDA_VISIBLE_DEVICES": ",".join(VISIBLE[:gpus])}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=240,
        start_new_session=True,
    )
    assert done.returncode == expect, done.stderr
    seen = [file.split() for file in os.listdir(folder)]

    def processes(device=DEVICE, dtype="torch.float32"):
        return {pid for pid, *where in seen if where == [device, dtype]}

    return SimpleNamespace(out=done.stdout, err=done.stderr, processes=processes)


def dlk(*arguments, **options):
    return python("-m", "dlk", *arguments, **options)


def runs(save_dir, file="history.jsonl"):
    def read(path):
        text = path.read_text()
        return [*map(json.loads, text.splitlines())] if file.endswith("l") else json.loads(text)

    return {path.parent.name: read(path) for path in sorted(Path(save_dir).glob(f"*/{file}"))}


def loss_gap(save_dir, reference):
    """The largest difference between the losses of runs of one name."""
    ours, theirs = runs(save_dir), runs(reference)
    assert ours
    return max(
        abs(row[key] - other[key])
        for name in ours
        for row, other in zip(ours[name], theirs[name], strict=True)
        for key in ("train_loss", "val_loss")
    )


def assert_learnt(save_dir, count):
    accuracies = [metrics["test_accuracy"] for metrics in runs(save_dir, "metrics.json").values()]
    assert len(accuracies) == count
    assert min(accuracies) > 0.8


@pytest.fixture(scope="module")
def solo():
    return dlk("train", study("solo", GRID), "--workers=4", DLK_MEET="4")


def test_several_runs_share_one_device(solo):
    assert len(solo.processes()) >= 4
    assert_learnt("solo", 4)


def test_a_killed_sweep_resumes(solo):
    config = study("killed", GRID)
    dlk("train", config, "--workers=2", expect=-signal.SIGKILL, DLK_KILL="1")
    assert {record["state"] for record in runs("killed", "run.json").values()} == {"running"}
    assert dlk("train", config, "--workers=2").processes()
    assert any("resuming from step" in log.read_text() for log in Path("killed").glob("*/log.txt"))
    assert_learnt("killed", 4)
    gap = loss_gap("killed", "solo")
    print(f"the losses are within {gap:.1e} of an unbroken sweep's")
    assert gap <= (1e-4 if GPUS else 0)


def test_fused_runs_match_solo_ones(solo):
    fused = dlk("train", study("fused", GRID, callback=None), "--fuse", "--workers=1")
    assert [record["fused"] for record in runs("fused", "run.json").values()] == [True] * 4
    assert "unfused" not in fused.err
    assert fused.processes()
    gap = loss_gap("fused", "solo")
    print(f"the losses are within {gap:.1e} of the solo runs'")
    assert gap <= 1e-3


@pytest.mark.parametrize(
    ("imodel", "rate"), [(BUILT_IN, "optimizer.lr"), ({"_name": "masked"}, "imodel.lr")]
)
def test_built_in_runs_and_whole_modules_fuse_too(imodel, rate):
    name, search = imodel["_name"], {rate: [0.003, 0.01], "seed": [0, 1]}
    config = study(name, search, callback=None, imodel=imodel)
    assert "unfused" not in dlk("train", config, "--fuse", "--workers=1").err
    assert [record["fused"] for record in runs(name, "run.json").values()] == [True] * 4
    dlk("train", config, f"save_dir={name}-solo")
    assert loss_gap(name, f"{name}-solo") <= 1e-3
    for best in Path(f"{name}-solo").glob("*/checkpoints/best.ckpt"):
        assert b"cuda:0" not in best.read_bytes()  # it is written as it was held: on the host


def test_mixed_precision_learns():
    search = {"manager.precision": [*PRECISIONS], "optimizer.lr": [0.01]}
    mixed = dlk("train", study("mixed", search, precision="32-true"))
    assert all(mixed.processes(dtype=dtype) for dtype in PRECISIONS.values())
    assert_learnt("mixed", len(PRECISIONS))


def test_the_cpu_predicts_what_the_device_does(solo):
    from sklearn.datasets import load_digits

    digits = load_digits(as_frame=True)
    digits.data[:100].to_csv("new.csv", index=False)
    on_cpu = dlk("predict", "solo", "new.csv", gpus=0)
    on_device = dlk("predict", "solo", "new.csv") if GPUS else on_cpu
    assert on_cpu.processes("cpu") and on_device.processes()
    assert dlk("predict", "solo", "new.csv", "--set", "manager.accelerator=cpu").processes("cpu")
    first, second = (
        [json.loads(line)["prediction"] for line in each.out.splitlines()]
        for each in (on_cpu, on_device)
    )
    assert first == second
    assert (digits.target[:100] == first).mean() > 0.8


def test_a_notebook_that_has_asked_for_cuda_still_gets_workers(solo):
    study("notebook", {"optimizer.lr": [0.01], "seed": [0, 1]})
    shutil.copy(Path(__file__).with_name("drawing.py"), ".")
    manager = {"_name": "function", "config": {"function": "drawing.draw"}}
    root = {
        "_search": {"seed": [0, 1]},
        "config": {"save_dir": "drawn"},
        "task": {"manager": manager},
    }
    Path("drawn.json").write_text(json.dumps({"root": root}))
    assert len(python("-c", NOTEBOOK).processes()) >= 2
    assert_learnt("notebook", 2)
    first, second = runs("drawn", "metrics.json").values()
    assert (first["seed"], second["seed"]) == (0, 1)
    print(f"seeding each step makes a stacked LSTM's take {first['val_loss']:.2f}x as long")


def test_a_branch_has_its_trunks_state_and_rests_on_what_that_read():
    Path("noise.txt").write_text("0.01")
    budgets = {"optimizer.lr": [0.01], "manager.max_epochs": [2, 3]}
    config = study("branched", budgets, callback="noisy")
    dlk("train", config, "--workers=1")
    assert [bool(run["shared_steps"]) for run in runs("branched", "run.json").values()] == [
        True,
        False,
    ]
    dlk("train", study("apart", budgets, callback="noisy"), "--no-share")
    gap = loss_gap("branched", "apart")
    print(f"the losses are within {gap:.1e} of those of runs that share nothing")
    assert gap <= (1e-4 if GPUS else 0)

    compared = json.loads(dlk("compare", "branched", "apart", "--json").out)
    assert compared["verdict"] in ("same", "undecided") and not compared["files"]
    Path("noise.txt").write_text("0.02")
    assert "noise.txt" in dlk("train", config, expect=2).err


@pytest.mark.skipif(GPUS < 2, reason="needs two idle GPUs")
def test_a_gpu_that_a_program_uses_is_passed_over():
    python("-c", BESIDE_A_PROGRAM, gpus=2)


@pytest.mark.skipif(GPUS == 1, reason="needs two GPUs")
@pytest.mark.parametrize("starts_cuda", ["", "1"] if GPUS else [""])
def test_one_run_trains_on_two_devices(starts_cuda):
    shutil.rmtree("shared", ignore_errors=True)
    config = study("shared", {"optimizer.lr": [0.01]}, devices=2)
    shared = dlk("train", config, gpus=2, DLK_MEET="2", DLK_START_CUDA=starts_cuda)
    assert len(shared.processes() | shared.processes("cuda:1")) >= 2
    assert_learnt("shared", 1)
