#!/usr/bin/env python3
"""Time dlk-train before anything trains: --help, a small dry run, and a plan of 10,000 runs."""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

DRY_RUN = ["--dry-run", "--no-check"]


class Cost(NamedTuple):
    wall_seconds: float
    cpu_seconds: float
    megabytes: float


def study(values_per_axis: int) -> dict[str, Any]:
    """Four axes over a dozen linked blocks, each of whose runs is about 6 kB of JSON."""

    def block(name: str, **children: Any) -> dict[str, Any]:
        config = {f"parameter_{index}": index / 8 for index in range(20)}
        return {"_name": name, "config": {**config, "width": 0, "sizes": [1, 2, 3]}, **children}

    parts = ["embedding", "encoder", "decoder"]
    model = block("net", **{part: block(part, module=block("cell")) for part in parts})
    model["_link"] = {"config.width": [f"{part}.module.config.width" for part in parts]}
    imodel = block("classifier", model=model, optimizer=block("adamw"), loss=block("nll"))
    return {
        "root": {
            "_name": "bench",
            "_search": {
                "optimizer.lr": f"logspace(-5, -1, {values_per_axis})",
                "encoder.dropout": f"linspace(0, 0.9, {values_per_axis})",
                "width": f"range(1, {values_per_axis + 1})",
                "seed": f"range({values_per_axis})",
            },
            "_link": {"config.width": "task.imodel.model.config.width"},
            "config": {"save_dir": "runs", "data_path": "sklearn:digits", "width": 0},
            "task": {"datamodule": block("basic"), "manager": block("lightning"), "imodel": imodel},
        }
    }


def measure(command: list[str], output: Path) -> Cost:
    start = time.perf_counter()
    with output.open("wb") as file, output.with_suffix(".err").open("wb") as errors:
        process = subprocess.Popen(command, stdout=file, stderr=errors, cwd=output.parent)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed:\n{output.with_suffix('.err').read_text()}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the median of this many is shown")
    repeats = parser.parse_args().repeats
    program = str(Path(sys.executable).with_name("dlk-train"))
    cases = {
        "--help": ["--help"],
        "dry run, 16 runs": ["small.hjson", *DRY_RUN],
        "dry run, 10,000 runs, as a table": ["large.hjson", *DRY_RUN],
        "dry run, 10,000 runs, as JSON": ["large.hjson", *DRY_RUN, "--json"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.hjson").write_text(json.dumps(study(2)))
        size = Path(folder, "large.hjson").write_text(json.dumps(study(10)))
        output = Path(folder, "output.txt")
        print(f"A config of {size:,} bytes; the median of {repeats}.\n")
        print("| dlk-train | wall s | CPU s | peak MB |\n|---|---|---|---|")
        for title, arguments in cases.items():
            costs = [measure([program, *arguments], output) for _ in range(repeats)]
            wall, cpu, memory = map(statistics.median, zip(*costs, strict=True))
            print(f"| {title} | {wall:.2f} | {cpu:.2f} | {memory:.0f} |", flush=True)
        if len(json.loads(output.read_bytes())) != 10_000:
            sys.exit("The large plan does not hold 10,000 runs.")


if __name__ == "__main__":
    main()
