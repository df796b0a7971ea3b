#!/usr/bin/env python3
"""What a pruner and a race save on a real sweep, and how a sampler's cost grows with its trials."""

from __future__ import annotations

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from dlk.report import leaderboard, noise

PEERS = Path(__file__).parent / "peers"
GRID = {
    "root": {
        "_search": {
            "imodel.lr": [0.0003, 0.001, 0.003, 0.01],
            "imodel.weight_decay": [0, 0.1],
            "imodel.dropout": [0, 0.1, 0.3],
            "seed": "range(10)",
        },
        "task": {
            "datamodule": {"_name": "search_module.Digits"},
            "imodel": {"_name": "search_module.Classifier"},
            "manager": {"_name": "lightning", "config": {"max_epochs": 18}},
        },
    }
}
BOWL = {
    "_sampler": "tpe",
    "root": {
        "_search": {
            "manager.args.x": "uniform(0, 1)",
            "manager.args.y": "loguniform(1e-4, 1)",
            "manager.args.z": [0, 1, 2],
        },
        "task": {"manager": {"_name": "function", "config": {"function": "bowl.score"}}},
    },
}


def train(study: dict, save_dir: str, *arguments: str) -> tuple[float, float]:
    """The wall seconds and the CPU seconds of one command."""

    def clocks() -> tuple[float, float]:
        return time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    Path("study.hjson").write_text(json.dumps(study))
    command = [sys.executable, "-m", "dlk", "train", "study.hjson", f"save_dir=runs-{save_dir}"]
    before, done = clocks(), subprocess.run([*command, *arguments], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return tuple(now - then for now, then in zip(clocks(), before, strict=True))


def together(workers: int) -> bool:
    for name in ("search_module.py", "digits.py"):
        shutil.copy(PEERS / name, name)
    boards, costs = {}, {}
    for name, sections in {"grid": {}, "both": {"_pruner": "asha", "_race": True}}.items():
        wall, cpu = train(GRID | sections, name, f"--workers={workers}")
        board = boards[name] = leaderboard.load(Path(f"runs-{name}"))
        steps = sum(run.folder.read_history()[-1]["step"] for run, _ in board.runs)
        costs[name] = steps, wall, cpu
        print(f"{name}: {len(board.runs)} runs, {steps} steps, {wall:.1f} s, {cpu:.1f} CPU s")
        print(f"  winner {board.best_run.name}, val_loss {board.best.score}")
    ratios = [full / cut for full, cut in zip(costs["grid"], costs["both"], strict=True)]
    print("the grid takes {:.1f} times the steps, {:.1f} the time, {:.1f} the CPU".format(*ratios))
    grid, chosen = boards["grid"], boards["both"].best_run.name
    setting = next(setting for run, setting in grid.runs if run.name == chosen)
    (lead,) = noise.weigh(grid.best.losses("val_loss", "min"), [setting.losses("val_loss", "min")])
    print(f"in the grid, the race's winner ranks {setting.rank}, and trails by {lead.size:.4f}")
    return ratios[0] >= 7 and lead.finding != "clear"


def scale() -> bool:
    Path("bowl.py").write_text("def score(x, y, z):\n    return {'val_loss': x * x + y + z}\n")
    few, many = (train(BOWL, str(n), f"_sampler.trials={n}", "--workers=1")[1] for n in (100, 1000))
    print(f"100 trials take {few:.1f} CPU s, and 1,000 take {many:.1f}: {many / few:.1f} times")
    return many <= 12 * few


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["together", "scale"])
    parser.add_argument("--workers", type=int, default=1)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        is_met = together(args.workers) if args.part == "together" else scale()
    print("the target is", "met" if is_met else "MISSED")
    sys.exit(not is_met)
