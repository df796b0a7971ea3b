#!/usr/bin/env python3
"""Time dlk-train before anything trains: --help, a small dry run, and plans of 10,000 runs.

Fails if variants and stages make a plan cost over twice as much CPU time. With --against, each
command also runs on another commit's dlk, in turns.
"""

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
MOST_FOR_A_PROTOCOL = 2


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


def nested(folder: Path) -> dict[str, Any]:
    """A study in the original dlk's style: presets within presets, which links fill."""

    def preset(kind: str, blanks: list[str], **more: Any) -> dict[str, str]:
        config = {f"parameter_{index}": index / 8 for index in range(12)}
        block = {"_name": "usual", "config": config | dict.fromkeys(blanks, "*@*"), **more}
        (folder / "presets" / kind).mkdir(parents=True, exist_ok=True)
        (folder / "presets" / kind / "usual.hjson").write_text(json.dumps(block))
        return {"_base": "usual"}

    def searching(block: dict[str, str], key: str) -> dict[str, Any]:
        return block | {"config": {"_search": {key: "range(1, 11)"}}}

    sizes = ["input", "output"]
    inward = {f"config.{size}": f"module.config.{size}" for size in sizes}
    parts = {
        kind: preset(kind, sizes, module=preset("module", sizes), _link=inward)
        for kind in ("embedding", "encoder", "decoder")
    }
    links = {
        "config.words": "embedding.config.input",
        "config.width": ["embedding.config.output", "encoder.config.input"],
        "config.hidden": ["encoder.config.output", "decoder.config.input"],
        "config.classes": "decoder.config.output",
    }
    model = preset("model", ["words", "classes"], _link=links, **parts)
    imodel = {
        "model": model | {"config": {"_search": dict.fromkeys(["width", "hidden"], "range(10)")}},
        "optimizer": searching(preset("optimizer", ["lr"]), "lr"),
        "scheduler": preset("scheduler", ["epochs"]),
        "postprocessor": preset("postprocessor", ["folder"]),
    }
    manager = searching(preset("manager", [], callback=preset("callback", ["folder"])), "epochs")
    outer = {f"config.{key}": f"task.imodel.model.config.{key}" for key in ("words", "classes")}
    outer["task.manager.config.epochs"] = "task.imodel.scheduler.config.epochs"
    folders = ["task.imodel.postprocessor.config.folder", "task.manager.callback.config.folder"]
    return {
        "root": {
            "config": {"save_dir": "runs", "words": 5000, "classes": 9},
            "_link": outer | {"config.save_dir": folders},
            "task": {"manager": manager, "datamodule": preset("datamodule", []), "imodel": imodel},
        }
    }


def protocol(*, rates: int, seeds: int) -> dict[str, Any]:
    """The same blocks in 100 groups. Each tunes `rates` on 5 seeds, and confirms on `seeds`."""
    document = study(10)
    document["root"]["_search"] = {
        "optimizer.lr": f"logspace(-5, -1, {rates})",
        "width": "range(1, 11)",
        "seed": "range(5)",
    }
    confirm = {"_weights": False, "_search": {"seed": f"range(100, {100 + seeds})"}}
    return document | {
        "_compare": ["width"],
        "_variants": {f"v{index}": {"encoder.dropout": index / 10} for index in range(10)},
        "_stages": {"tune": {}, "confirm": confirm},
    }


def measure(arguments: list[str], source: Path, output: Path) -> Cost:
    """Run dlk-train from the package in the folder `source`."""
    start_up = f"import sys; sys.path.insert(0, {str(source)!r}); "
    start_up += "import dlk.cli; dlk.cli.train_main()"
    command = [sys.executable, "-c", start_up, *arguments]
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
    parser.add_argument("--against", metavar="COMMIT", help="also time this commit")
    options = parser.parse_args()
    repeats, sources = options.repeats, [Path(__file__).resolve().parents[1]]
    plain = "dry run, 10,000 runs, as a table"
    staged = {
        "the same with variants, 10% in a later stage": ["tuned.hjson", *DRY_RUN],
        "the same with variants, 50% in a later stage": ["confirmed.hjson", *DRY_RUN],
    }
    cases = {
        "--help": ["--help"],
        "dry run, 16 runs": ["small.hjson", *DRY_RUN],
        plain: ["large.hjson", *DRY_RUN],
        **staged,
        "dry run, 10,000 runs, as JSON": ["large.hjson", *DRY_RUN, "--json"],
        "10,000 runs of nested presets": ["nested.hjson", *DRY_RUN],
        "the same as JSON": ["nested.hjson", *DRY_RUN, "--json"],
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "small.hjson").write_text(json.dumps(study(2)))
        size = Path(folder, "large.hjson").write_text(json.dumps(study(10)))
        Path(folder, "tuned.hjson").write_text(json.dumps(protocol(rates=18, seeds=10)))
        Path(folder, "confirmed.hjson").write_text(json.dumps(protocol(rates=10, seeds=50)))
        Path(folder, "nested.hjson").write_text(json.dumps(nested(Path(folder))))
        if options.against:
            archive = subprocess.check_output(["git", "archive", options.against], cwd=sources[0])
            sources.append(Path(folder, "other"))
            sources[1].mkdir()
            subprocess.run(["tar", "-x", "dlk"], input=archive, cwd=sources[1], check=True)
        cpu_seconds = {}
        output = Path(folder, "output.txt")
        print(f"A config of {size:,} bytes; the median of {repeats}.\n")
        print("| dlk-train | wall s | CPU s | peak MB | of the other's |\n|---|---|---|---|---|")
        for title, arguments in cases.items():
            turns = [[measure(arguments, s, output) for s in sources] for _ in range(repeats)]
            wall, cpu, memory = map(statistics.median, zip(*(t[0] for t in turns), strict=True))
            share = statistics.median(t[0].cpu_seconds / t[-1].cpu_seconds for t in turns)
            shown = f"{share:.0%}" if options.against else ""
            print(f"| {title} | {wall:.2f} | {cpu:.2f} | {memory:.0f} | {shown} |", flush=True)
            cpu_seconds[title] = cpu
            if title in staged and not output.read_text().endswith("\n10,000 runs\n"):
                sys.exit("A plan with stages does not hold 10,000 runs.")
        if len(json.loads(output.read_bytes())) != 10_000:
            sys.exit("The large plan does not hold 10,000 runs.")
    ratio = max(cpu_seconds[title] for title in staged) / cpu_seconds[plain]
    print(f"\nVariants and stages take up to {ratio:.2f} times the CPU time.")
    sys.exit(ratio > MOST_FOR_A_PROTOCOL)


if __name__ == "__main__":
    main()
