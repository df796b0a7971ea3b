#!/usr/bin/env python3
"""Time a sweep of a trivial script under the `command` manager, beside `xargs -P`.

CPU seconds are those of every process that the command started, and suffer less from a busy
machine than the clock does. It exits with 1 if a sweep's results are wrong.
"""

from __future__ import annotations

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = """\
import argparse

import numpy

parser = argparse.ArgumentParser()
parser.add_argument("--x", type=numpy.float64)
print("val loss", parser.parse_args().x / 2)
"""


def timed(command: list[str], folder: Path, given: str = "") -> tuple[float, float]:
    """Seconds by the clock, and of CPU."""
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(
        command, cwd=folder, env=environment, input=given.encode(), capture_output=True, check=True
    )
    wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def one_pass(runs: int, workers: int) -> dict[str, tuple[float, float]]:
    command = [sys.executable, "train.py"]
    config = {"command": command, "metrics": {"val_loss": "val loss ([0-9.]+)"}, "gpus": 0}
    root = {
        "_search": {"manager.args.x": [*range(runs)]},
        "task": {"manager": {"_name": "command", "config": config}},
    }
    with tempfile.TemporaryDirectory() as scratch:
        folder, numbers = Path(scratch), "\n".join(map(str, range(runs)))
        (folder / "train.py").write_text(SCRIPT)
        (folder / "study.hjson").write_text(json.dumps({"root": root}))
        xargs = timed(["xargs", "-n1", f"-P{workers}", *command, "--x"], folder, numbers)
        train = [sys.executable, "-m", "dlk", "train", "study.hjson", f"--workers={workers}"]
        ours = timed(train, folder)
        files = folder.glob("runs/*/metrics.json")
        losses = sorted(json.loads(file.read_text())["val_loss"] for file in files)
    if losses != [x / 2 for x in range(runs)]:
        sys.exit("dlk's results are not the script's.")
    return {"xargs -P": xargs, "dlk": ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--workers", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    passes = [one_pass(options.runs, options.workers) for _ in range(options.repeats)]
    medians = {}
    for tool in passes[0]:
        walls, cpus = zip(*(each[tool] for each in passes), strict=True)
        wall, cpu = medians[tool] = statistics.median(walls), statistics.median(cpus)
        print(f"{tool:10}{wall:6.1f} s ({min(walls):.1f} to {max(walls):.1f}); {cpu:.1f} s of CPU")
    (their_wall, their_cpu), (wall, cpu) = medians.values()
    print(
        f"dlk takes {wall / their_wall:.2f} times as long, and {cpu / their_cpu:.2f} times the CPU:"
        f" {1000 * (cpu - their_cpu) / options.runs:.0f} ms more a run, its start included."
        f" Load average {os.getloadavg()[0]:.1f}."
    )


if __name__ == "__main__":
    main()
