#!/usr/bin/env python3
"""What it costs to record what runs read, in CPU seconds.

It times a script that imports NumPy with and without the observer, and then repeats a finished
study whose function opened every one of many files.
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

from dlk.usercode.site import _dlk_observer as observer

WORK = """\
from pathlib import Path


def train():
    return {"val_loss": sum(len(file.read_bytes()) for file in Path("data").glob("*/*.txt"))}
"""


def cpu_seconds(command: list[str], **variables: str) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, env=os.environ | variables, capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def observing_a_script(repeats: int) -> None:
    Path("run").mkdir()
    Path("train.py").write_text("import numpy\n")
    site = {"PYTHONPATH": os.path.dirname(observer.__file__), "OMP_NUM_THREADS": "1"}
    watch = "\n".join([os.path.abspath("run/.journal"), "", "run", os.getcwd()])
    command = [sys.executable, "train.py"]
    extra = [
        cpu_seconds(command, **site, **{observer.VARIABLE: watch}) - cpu_seconds(command, **site)
        for _ in range(repeats)
    ]
    print(f"observing a script: {1000 * statistics.median(extra):.1f} ms")


def repeating_a_study(files: int) -> None:
    for number in range(files):
        Path(f"data/{number % 100}").mkdir(parents=True, exist_ok=True)
        Path(f"data/{number % 100}/{number}.txt").write_text(str(number))
    Path("work.py").write_text(WORK)
    time.sleep(2)  # the digest of a younger file is not cached
    for name, inputs in (("declared", ["data"]), ("undeclared", [])):
        manager = {"_name": "function", "config": {"function": "work.train", "inputs": inputs}}
        root = {"_name": "run", "config": {"save_dir": name}, "task": {"manager": manager}}
        Path("study.hjson").write_text(json.dumps({"root": root}))
        command = [sys.executable, "-m", "dlk", "train", "study.hjson"]
        first, again = (cpu_seconds(command, DLK_CACHE=f"cache-{name}") for _ in range(2))
        size = Path(name, "run/run.json").stat().st_size
        print(
            f"{files:,} {name} files: {first:.1f} s, again {again:.1f} s; run.json {size:,} bytes"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, default=100_000)
    parser.add_argument("--repeats", type=int, default=41)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        observing_a_script(options.repeats)
        repeating_a_study(options.files)


if __name__ == "__main__":
    main()
