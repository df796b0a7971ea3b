"""Kill real sweeps at random, and compare every result with an unbroken sweep's.

    python scripts/kill_sweeps.py [--kills 200] [--seed 0]

Each kill hits a running `dlk-train` with two workers, a random time after it announces its runs:
SIGKILL to the command, to one worker or to its whole process group, or SIGTERM, or SIGINT. The
same command is then started again. When a sweep completes it is compared, and the next begins.

Each command is forked from this process after the imports, which saves seconds a kill; from its
arguments on it is the real command.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from dlk import cli
from dlk.process import startup

STUDY = {
    "root": {
        "_search": {
            "scheduler": [
                {"_name": "cosine", "config": {"warmup": 0.1}},
                {"_name": "plateau", "config": {"patience": 0}},
            ],
            "manager.accumulate_grad_batches, datamodule.num_workers": [[1, 0], [3, 1]],
        },
        "config": {"data_path": "sklearn:digits"},
        "task": {
            "datamodule": {"_name": "basic", "config": {"train_batch_size": 64}},
            "manager": {
                "_name": "lightning",
                "config": {"max_epochs": 20, "checkpoint_steps": 3},
                "callback": {"_name": "early_stopping", "config": {"patience": 4}},
            },
            "imodel": {
                "_name": "classifier",
                "model": {"_name": "mlp", "config": {"hidden": [32], "dropout": 0.3}},
                "optimizer": {"_name": "adamw", "config": {"lr": 0.01}},
            },
        },
    }
}
BLOWS = ["kill -9 command", "kill -9 group", "kill -9 group", "kill -9 worker", "SIGTERM", "SIGINT"]
EXPECTED_STATUS = {"SIGTERM": 143, "SIGINT": 130, "kill -9 worker": 1}


def start(study: Path, save_dir: Path) -> tuple[int, int]:
    """Returns the command's process id, and a pipe with its output."""
    read, write = os.pipe()
    if pid := os.fork():
        os.close(write)
        return pid, read
    os.setsid()
    for descriptor in (1, 2):
        os.dup2(write, descriptor)
    os._exit(cli.run(cli.train_app, [str(study), f"save_dir={save_dir}", "--workers", "2"]))


def strike(pid: int, blow: str) -> None:
    if blow == "kill -9 group":
        os.killpg(pid, signal.SIGKILL)
    elif blow == "kill -9 worker":
        workers = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        os.kill(int(workers[-1]) if workers[1:] else pid, signal.SIGKILL)  # the first is a reaper
    else:
        os.kill(pid, getattr(signal, blow, signal.SIGKILL))


def run_once(study: Path, save_dir: Path, blow: str | None, delay: float) -> bool:
    """Whether the sweep completed."""
    pid, pipe = start(study, save_dir)
    with open(pipe) as output:
        text = ""
        while "to train" not in text and (line := output.readline()):
            text += line
        if blow:
            time.sleep(delay)
            try:
                strike(pid, blow)
            except ProcessLookupError:
                blow = "SIGKILL, too late"
        text += output.read()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    # A signal that arrives as the table is being printed finds the default handler.
    if status > 0 and status != EXPECTED_STATUS.get(blow or ""):
        sys.exit(f"exit status {status} after {blow}:\n{text}")
    return status == 0


def results(save_dir: Path) -> dict[str, object]:
    import torch

    found: dict[str, object] = {}
    for run in save_dir.glob("[!.]*"):
        for name in ("history.jsonl", "metrics.json"):
            found[f"{run.name}/{name}"] = (run / name).read_bytes()
        for name in ("best.ckpt", "last.ckpt"):
            weights = torch.load(run / "checkpoints" / name, weights_only=True)["state_dict"]
            found[f"{run.name}/{name}"] = {k: v.numpy().tobytes() for k, v in weights.items()}
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    chance = random.Random(arguments.seed)
    startup.prepare()
    for module in ("dlk.train", "dlk.managers.lightning.manager", "dlk.data.basic"):
        importlib.import_module(module)
    importlib.import_module("sklearn.datasets")

    with tempfile.TemporaryDirectory() as scratch:
        study = Path(scratch, "study.json")
        study.write_text(json.dumps(STUDY))
        began = time.monotonic()
        run_once(study, Path(scratch, "unbroken"), None, 0)
        longest_delay = (time.monotonic() - began) / 8
        expected = results(Path(scratch, "unbroken"))
        kills: Counter[str] = Counter()
        sweeps = 0
        while kills.total() < arguments.kills:
            save_dir = Path(scratch, str(sweeps := sweeps + 1))
            while True:
                blow = chance.choice(BLOWS) if kills.total() < arguments.kills else None
                if run_once(study, save_dir, blow, chance.uniform(0, longest_delay)):
                    break
                kills[blow or ""] += 1
            found = results(save_dir)
            if differing := [
                key for key in expected | found if found.get(key) != expected.get(key)
            ]:
                sys.exit(f"after {kills.total()} kills, these differ: {differing}")
            print(f"sweep {sweeps} is identical after {kills.total()} kills in all", flush=True)
    runs = sweeps * len(expected) // 4
    print(f"{kills.total()} kills ({dict(kills)}): all {runs} runs of {sweeps} sweeps identical")


if __name__ == "__main__":
    main()
