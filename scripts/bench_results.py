#!/usr/bin/env python3
"""Time `dlk results` on 10,000 run folders against its 3 s target, and `dlk report` on 1,000."""

from __future__ import annotations

import argparse
import itertools
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from dlk.runs import recorder
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record

TARGET_SECONDS = 3
PATHS = {
    "optimizer.lr": "task.imodel.optimizer.config.lr",
    "model.hidden": "task.imodel.model.config.hidden",
    "model.dropout": "task.imodel.model.config.dropout",
    "seed": "config.seed",
}


def write_sweep(save_dir: Path, rates: int, epochs: int) -> None:
    """500 made-up runs for each learning rate, each with 54 values and 6 metrics."""
    generator = random.Random(0)
    steady = {f"task.imodel.model.config.parameter_{index}": index / 8 for index in range(50)}
    names = [f"{split}_{name}" for split in ("val", "test") for name in ("loss", "accuracy", "f1")]
    axes = (
        [round(1e-5 * 1.5**index, 7) for index in range(rates)],
        [[32 * index] for index in range(1, 11)],
        [index / 10 for index in range(10)],
        range(5),
    )
    for point in itertools.product(*axes):
        params = dict(zip(PATHS, point, strict=True))
        values = {**steady, **{PATHS[key]: value for key, value in params.items()}}
        folder = RunFolder(save_dir / "lr={}_hidden={}_dropout={}_seed={}".format(*point))
        folder.path.mkdir(parents=True)
        recorder.write(
            folder,
            Record(name=folder.name, state="done", params=params, paths=PATHS, values=values),
        )
        folder.write_metrics({name: generator.random() for name in names})
        folder.write_history(
            {"step": 40 * (epoch + 1), "epoch": epoch, **{n: generator.random() for n in names[:3]}}
            for epoch in range(epochs)
        )


def measure(arguments: list[str], repeats: int) -> tuple[float, bytes]:
    command = [str(Path(sys.executable).with_name("dlk")), *arguments]
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many is shown")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large"), Path(folder, "small")
        with mock.patch("os.fsync"):  # throwaway files need not survive a power cut
            write_sweep(large, rates=20, epochs=0)
            write_sweep(small, rates=2, epochs=100)
        print(f"The median of {repeats}, with the files in the system's cache.\n")
        print("| command | runs | wall s |\n|---|---|---|")
        slowest = 0.0
        for flags in ([], ["--json"], ["--csv"], ["--per-run"], ["--per-run", "--json"]):
            seconds, output = measure(["results", str(large), *flags], repeats)
            slowest = max(slowest, seconds)
            print(f"| `{' '.join(['dlk results', *flags])}` | 10,000 | {seconds:.2f} |", flush=True)
        if len(json.loads(output)) != 10_000:
            sys.exit("dlk results did not list 10,000 runs.")
        seconds, _ = measure(["report", str(small)], repeats)
        megabytes = (small / "report.html").stat().st_size / 1e6
        print(f"| `dlk report` (100 epochs, {megabytes:.1f} MB) | 1,000 | {seconds:.2f} |")
    if slowest > TARGET_SECONDS:
        sys.exit(f"dlk results missed its target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
