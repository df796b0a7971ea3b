#!/usr/bin/env python3
"""Time whole sweeps: dlk beside Hydra, Ray Tune and a bare torch loop. Needs the `bench` extra.

With no section named, it runs --peers. --loops needs no extra, and takes --cuda. It runs on Linux,
and wants the machine to itself. It exits with 1 if a command fails, or if dlk's accuracy differs
from its peers'.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

PEERS = Path(__file__).resolve().parent / "peers"
CORES = len(os.sched_getaffinity(0))
RATES = [0.0003, 0.001, 0.002, 0.003, 0.01, 0.03]
HYDRA, JOBLIB, RAY = "Hydra + Lightning", "Hydra + joblib + Lightning", "Ray Tune + Lightning"
LOOP, BARE = "Lightning in a loop", "bare torch loop"
OWN, OWN_FUSED = "dlk, same module", "dlk --fuse, same module"
DLK, FUSED = "dlk, built-in", "dlk --fuse, built-in"
OURS = (OWN, OWN_FUSED, DLK, FUSED)
ROWS = {"hydra": HYDRA, "joblib": JOBLIB, "ray": RAY, "loop": LOOP, "bare": BARE}
ROWS |= {"own": OWN, "own-fused": OWN_FUSED, "builtin": DLK, "builtin-fused": FUSED}
MOST_ACCURACY_GAP = 0.01

Grid = dict[str, list[Any]]


class Result(NamedTuple):
    seconds: float
    megabytes: float
    """The peak memory of the command's own process, without its workers'."""
    accuracy: float
    """The mean over the runs, on the test split."""
    cpu_seconds: float
    """Of the command and all the processes that it waited for."""


class Bench:
    def __init__(
        self, scratch: Path, *, quick: bool, repeats: int, cuda: bool, rows: list[str]
    ) -> None:
        self.rows = [ROWS[row] for row in rows]
        self.scratch, self.quick, self.repeats = scratch, quick, repeats
        self.problems: list[str] = []
        self.environment = os.environ | {"SPLITS": str(_write_splits(scratch))}
        self.device = "cuda" if cuda else "cpu"
        gpu = os.getenv("CUDA_VISIBLE_DEVICES", "0").split(",")[0] if cuda else ""
        self.environment |= {"CUDA_VISIBLE_DEVICES": gpu, "DEVICE": self.device, "LC_NUMERIC": "C"}
        self.environment.pop("OMP_NUM_THREADS", None)

    def sweep(self, seeds: int) -> Grid:
        if self.quick:
            return {"lr": [0.01], "hidden": [64], "seed": [*range(min(seeds, 8))], "epochs": [3]}
        return {"lr": RATES, "hidden": [64, 128], "seed": [*range(seeds)], "epochs": [20]}

    def peers(self) -> None:
        """48 runs, by every tool."""
        self._compare([HYDRA, JOBLIB, RAY, BARE, *OURS], self.sweep(4))

    def loops(self) -> None:
        """24 runs, against the loops that one would write by hand."""
        self._compare([LOOP, BARE, *OURS], self.sweep(2))

    def large(self) -> None:
        """480 runs, and whether dlk's time per run and memory stay as at 48."""
        few, many = self.sweep(4), self.sweep(40)
        results = self._compare([JOBLIB, BARE, *OURS], many)
        print(f"\nFrom {_count(few)} runs to {_count(many)}, start-up included")
        for tool in filter(results.__contains__, OURS):
            small, big = self.measure(tool, few), results[tool]
            each = 1000 * small.seconds / _count(few), 1000 * big.seconds / _count(many)
            print(
                f"{tool:28}{each[0]:.0f} to {each[1]:.0f} ms a run;"
                f" the parent's peak {small.megabytes:.0f} to {big.megabytes:.0f} MB"
            )

    def compute(self) -> None:
        """One run whose step takes 50 ms or more, against the bare loop."""
        width, epochs = (256, 3) if self.quick else (1536, 101)
        run = {"lr": [0.0003], "hidden": [width], "depth": [4], "batch": [256], "seed": [0]}
        steps = (epochs - 1) * 5
        print(f"\nOne run of {epochs} epochs: four layers of {width}, batches of 256")
        whole, step = {}, {}
        for tool in (BARE, DLK):
            short, long = (self.measure(tool, run | {"epochs": [n]}) for n in (1, epochs))
            whole[tool], step[tool] = long.seconds, (long.seconds - short.seconds) / steps
            print(
                f"{tool:28}{long.seconds:7.1f} s in all; {1000 * step[tool]:.1f} ms a step,"
                f" less a run of one epoch; accuracy {long.accuracy:.4f}"
            )
        print(
            f"dlk over the bare loop: {whole[DLK] / whole[BARE] - 1:+.1%} in all,"
            f" {step[DLK] / step[BARE] - 1:+.1%} a step"
        )

    def share(self) -> None:
        """Budgets by cooldown shapes, compute-bound, against a bare loop for each run."""
        width, epochs = (64, [2, 4]) if self.quick else (1024, [20, 40, 60, 80])
        grid: Grid = {
            "lr": [0.0003],
            "hidden": [width],
            "depth": [4],
            "batch": [256],
            "seed": [0, 1],
        }
        grid |= {"epochs": epochs, "shape": ["linear", "cosine", "sqrt"]}
        print(f"\n{_count(grid)} runs of {epochs} epochs, the last tenth of each cooling down")
        bare, folder = self.measure(BARE, grid), Path(tempfile.mkdtemp(dir=self.scratch))
        seconds, _ = self._run(_command(DLK, grid), folder)
        records = [json.loads(file.read_text()) for file in folder.glob("runs/*/run.json")]
        whole = sum(5 * record["values"]["task.manager.config.max_epochs"] for record in records)
        trained = whole - sum(record["shared_steps"] for record in records)
        print(f"{BARE:28}{bare.seconds:7.1f} s; accuracy {bare.accuracy:.4f}")
        accuracy = statistics.fmean(_accuracies(folder))
        print(f"{DLK:28}{seconds:7.1f} s; accuracy {accuracy:.4f}")
        if abs(accuracy - bare.accuracy) > 0.002:  # they have the same weights and batches
            self.problems.append(f"--share: dlk's accuracy is {accuracy - bare.accuracy:+.4f} off")
        print(
            f"dlk trained {trained:,} of {whole:,} steps ({trained / whole:.1%}),"
            f" and is {bare.seconds / seconds:.2f}x as fast"
        )

    def rerun(self) -> None:
        """The same command again, over 1,000 finished runs."""
        seconds = {}
        for runs in (1, 20 if self.quick else 1000):
            grid = {"lr": [0.01], "hidden": [64], "seed": [*range(runs)], "epochs": [1]}
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            self._run(_command(FUSED, grid), folder)
            again = [self._run(_command(DLK, grid), folder)[0] for _ in range(max(self.repeats, 3))]
            seconds[runs] = statistics.median(again)
        print(
            f"\nA rerun of {runs:,} finished runs: {seconds[runs]:.1f} s, which is start-up"
            f" ({seconds[1]:.1f} s, with one finished run) {seconds[runs] - seconds[1]:+.1f} s"
        )

    def measure(self, tool: str, grid: Grid) -> Result:
        """The repeat with the median time."""
        results = []
        for _ in range(self.repeats):
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            before = sum(os.times()[2:4])
            seconds, megabytes = self._run(_command(tool, grid), folder)
            cpu_seconds = sum(os.times()[2:4]) - before
            if tool == RAY:  # its head is already up, as a user's would be
                seconds, megabytes = float((folder / "seconds").read_text()), math.nan
            accuracies = _accuracies(folder)
            if len(accuracies) != _count(grid):
                raise RuntimeError(f"{tool} reported {len(accuracies)} of {_count(grid)} runs")
            records = [json.loads(file.read_text()) for file in folder.glob("runs/*/run.json")]
            if tool in (FUSED, OWN_FUSED) and not all(record["fused"] for record in records):
                raise RuntimeError(f"{tool} trained some runs unfused")
            results.append(Result(seconds, megabytes, statistics.fmean(accuracies), cpu_seconds))
        return sorted(results)[len(results) // 2]

    def _compare(self, tools: list[str], grid: Grid) -> dict[str, Result]:
        hardware = "one GPU" if self.device == "cuda" else f"{CORES} cores"
        print(f"\n{_count(grid)} runs of {grid['epochs'][0]} epochs on {hardware}")
        print(f"{'':28}{'seconds':>8}{'CPU s':>8}{'ms a run':>10}{'parent MB':>11}{'accuracy':>10}")
        results = {}
        for tool in filter(self.rows.__contains__, tools):
            try:
                result = results[tool] = self.measure(tool, grid)
            except RuntimeError as error:
                if tool in (*OURS, BARE, JOBLIB, LOOP):
                    raise
                self.problems.append(f"{tool}: {error}")
                continue
            print(
                f"{tool:28}{result.seconds:8.1f}{result.cpu_seconds:8.1f}"
                f"{1000 * result.seconds / _count(grid):10.0f}"
                f"{result.megabytes:11.0f}{result.accuracy:10.4f}".replace("nan", "  -")
            )
        peers = sorted(results.keys() & {HYDRA, JOBLIB, RAY, LOOP}, key=results.__getitem__)
        others = [each for each in dict.fromkeys([*peers[:1], JOBLIB, BARE]) if each in results]
        for tool in filter(results.__contains__, OURS if others else ()):
            ratios = [f"{results[o].seconds / results[tool].seconds:.2f}x {o}" for o in others]
            print(f"{tool:28}{'; '.join(ratios)}")
            fastest = others[0]
            gap = results[tool].accuracy - results[fastest].accuracy
            # A few short runs differ by more than this through their seeds alone.
            if abs(gap) > MOST_ACCURACY_GAP * (3 if self.quick else 1):
                self.problems.append(f"{tool}: its accuracy is {gap:+.4f} off that of {fastest}")
        return results

    def _run(self, command: list[str], folder: Path) -> tuple[float, float]:
        """Seconds and peak megabytes."""
        log, peak = folder / "output.txt", 0
        with open(log, "w") as output:
            began = time.perf_counter()
            process = subprocess.Popen(
                command, cwd=folder, env=self.environment, stdout=output, stderr=output
            )
            while process.poll() is None:
                peak = max(peak, _peak_kilobytes(process.pid))
                time.sleep(0.05)
            seconds = time.perf_counter() - began
        if process.returncode:
            raise RuntimeError(f"exit code {process.returncode}:\n{log.read_text()[-3000:]}")
        return seconds, peak / 1024


def _command(tool: str, grid: Grid) -> list[str]:
    if tool in (HYDRA, JOBLIB):
        axes = [f"{name}={','.join(map(str, values))}" for name, values in grid.items()]
        launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={CORES}"] * (tool == JOBLIB)
        return [sys.executable, str(PEERS / "hydra_sweep.py"), "-m", *axes, *launcher]
    if tool == RAY:
        return ["bash", str(PEERS / "ray_cluster.sh"), sys.executable, str(CORES), json.dumps(grid)]
    if tool in (BARE, LOOP):
        script = "bare_sweep.py" if tool == BARE else "lightning_run.py"
        return [sys.executable, str(PEERS / script), json.dumps(grid)]
    if tool in (OWN, OWN_FUSED):
        paths = {"imodel.lr": "lr", "imodel.hidden": "hidden", "seed": "seed"}
        return [
            *(sys.executable, "-m", "dlk", "train", str(PEERS / "dlk_own.hjson")),
            f"manager.max_epochs={grid['epochs'][0]}",
            *(f"--search={path}={json.dumps(grid[name])}" for path, name in paths.items()),
            *["--fuse"] * (tool == OWN_FUSED),
        ]
    widths = [[width] * grid.get("depth", [1])[0] for width in grid["hidden"]]
    axes = {"optimizer.lr": grid["lr"], "model.hidden": widths, "seed": grid["seed"]}
    budget = [f"manager.max_epochs={grid['epochs'][0]}"]
    if "shape" in grid:
        budget = ["scheduler=cooldown", "scheduler.share=0.1"]
        axes |= {"manager.max_epochs": grid["epochs"], "scheduler.shape": grid["shape"]}
    return [
        *(sys.executable, "-m", "dlk", "train", str(PEERS / "dlk_sweep.hjson")),
        *budget,
        f"datamodule.train_batch_size={grid.get('batch', [32])[0]}",
        *(f"--search={path}={json.dumps(values)}" for path, values in axes.items()),
        *["--fuse"] * (tool == FUSED),
    ]


def _accuracies(folder: Path) -> list[float]:
    if (folder / "accuracies.json").exists():
        return json.loads((folder / "accuracies.json").read_text())
    return [json.loads(file.read_text())["test_accuracy"] for file in folder.rglob("metrics.json")]


def _count(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def _peak_kilobytes(pid: int) -> int:
    with contextlib.suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1])
    return 0


def _write_splits(scratch: Path) -> Path:
    """The rows of dlk's splits, so that the peers' accuracy is on the same test."""
    import numpy as np

    from dlk.data.partition import partition
    from dlk.data.tables import _read_sample

    digits = _read_sample("digits")
    parts = partition(len(digits), digits["label"])
    rows = {name: np.flatnonzero(parts == n) for n, name in enumerate(("train", "valid", "test"))}
    np.savez(scratch / "splits.npz", **rows)
    return scratch / "splits.npz"


def main() -> int:
    sections = ("peers", "loops", "large", "compute", "share", "rerun")
    parser = argparse.ArgumentParser(description=__doc__)
    for section in sections:
        parser.add_argument(
            f"--{section}", action="store_true", help=getattr(Bench, section).__doc__
        )
    parser.add_argument("--all", action="store_true", help="Every section.")
    parser.add_argument("--quick", action="store_true", help="Tiny sizes, to see that it works.")
    parser.add_argument("--cuda", action="store_true", help="Run --loops on the first GPU.")
    parser.add_argument("--repeats", type=int, default=1, help="Report the median of so many.")
    parser.add_argument(
        "--rows", nargs="+", choices=ROWS, default=[*ROWS], help="Of --peers, --loops and --large."
    )
    arguments = parser.parse_args()
    if arguments.repeats < 1:
        parser.error("--repeats must be 1 or more")
    chosen = [s for s in sections if arguments.all or vars(arguments)[s]] or ["peers"]
    if arguments.cuda and chosen != ["loops"]:
        parser.error("--cuda goes with --loops alone")
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    with tempfile.TemporaryDirectory(prefix="dlk-bench-") as scratch:
        bench = Bench(
            Path(scratch),
            quick=arguments.quick,
            repeats=arguments.repeats,
            cuda=arguments.cuda,
            rows=arguments.rows,
        )
        for section in chosen:
            try:
                getattr(bench, section)()
            except RuntimeError as error:
                bench.problems.append(f"--{section}: {error}")
    for problem in bench.problems:
        print(problem, file=sys.stderr)
    return int(bool(bench.problems))


if __name__ == "__main__":
    sys.exit(main())
