#!/usr/bin/env python3
"""Time `dlk results` on 10,000 run folders, and Chromium opening their report, against 3 s each."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import random
import re
import shutil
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
STOPWATCH = b"""<script>onload = () => {
  const charts = document.querySelectorAll(".js-plotly-plot").length;
  document.documentElement.textContent = `${charts} charts in ${Math.round(performance.now())} ms`;
};</script>"""
CHROMIUM = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --window-size=1280,800"
    " --disable-background-networking --disable-component-update --dump-dom"
)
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


def measure_opening(page: Path, repeats: int) -> float:
    """From the request for the page until every chart is drawn, by the browser's own clock."""
    timed = page.with_name("timed.html")
    timed.write_bytes(page.read_bytes() + STOPWATCH)
    browser = ["chromium", *CHROMIUM.split(), f"--user-data-dir={page.parent / '.profile'}"]
    browser += ["--no-sandbox"] * (os.geteuid() == 0)
    seconds = []
    for _ in range(repeats):
        shown = subprocess.run([*browser, timed.as_uri()], capture_output=True, check=True).stdout
        if not (found := re.search(rb"7 charts in (\d+) ms", shown)):
            sys.exit("The page did not draw its 7 charts.")
        seconds.append(int(found[1]) / 1000)
    return statistics.median(seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many is shown")
    repeats = parser.parse_args().repeats
    with tempfile.TemporaryDirectory() as folder:
        large, small = Path(folder, "large"), Path(folder, "small")
        with mock.patch("os.fsync"):  # throwaway files need not survive a power cut
            write_sweep(large, rates=20, epochs=20)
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
        for sweep, runs, epochs in ((small, 1000, 100), (large, 10_000, 20)):
            seconds, _ = measure(["report", str(sweep)], repeats)
            size = f"{epochs} epochs, {(sweep / 'report.html').stat().st_size / 1e6:.1f} MB"
            print(f"| `dlk report` ({size}) | {runs:,} | {seconds:.2f} |", flush=True)
        if shutil.which("chromium"):
            seconds = measure_opening(large / "report.html", repeats)
            slowest = max(slowest, seconds)
            print(f"| opening that page in Chromium | 10,000 | {seconds:.2f} |")
        else:
            print("\nThe page was not opened, as chromium is not on PATH.")
    if slowest > TARGET_SECONDS:
        sys.exit(f"dlk results, or opening the page, missed the target of {TARGET_SECONDS} s.")


if __name__ == "__main__":
    main()
