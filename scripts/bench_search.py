"""What pruning saves and what TPE finds: python scripts/bench_search.py [pruners|samplers].

It counts steps and scores, never seconds, so a busy machine changes nothing.
"""

import contextlib
import io
import statistics
import sys
import tempfile
from pathlib import Path

from dlk import Train
from dlk.runs.folder import RunFolder
from dlk.runs.spec import RunResult

CONFIGS = Path(__file__).parent.parent / "configs"
ORDERS = {"asha": range(5), "median": range(2)}
SAMPLER_SEEDS = range(8)


def train(config: str, *overrides: str) -> tuple[list[RunResult], int]:
    """The runs that are done, and the steps of all the runs."""
    with tempfile.TemporaryDirectory() as save_dir, contextlib.redirect_stderr(io.StringIO()):
        results = Train(CONFIGS / config, overrides=[f"save_dir={save_dir}", *overrides]).run()
        steps = sum(RunFolder(result.path).read_history()[-1]["step"] for result in results)
    return [result for result in results if result.state == "done"], steps


def pruners() -> bool:
    def winner(*overrides: str) -> tuple[float, int]:
        done, steps = train("asha.hjson", *overrides)
        return max(result.metrics["val_accuracy"] for result in done), steps

    best, every_step = winner("_pruner=null")
    print("pruner  order  steps  share  winner's val_accuracy")
    print(f"none  -  {every_step}  100%  {best:.4f}")
    is_met = False
    for name, seeds in ORDERS.items():
        for seed in seeds:
            accuracy, steps = winner(f"_pruner={name}", f"_pruner.seed={seed}")
            print(f"{name}  {seed}  {steps}  {steps / every_step:.0%}  {accuracy:.4f}", flush=True)
            if (name, seed) == ("asha", 0):
                is_met = steps <= 0.4 * every_step and accuracy >= best - 0.01
    print(f"default ASHA, within 40% of the steps and one point: {'yes' if is_met else 'NO'}")
    return is_met


def samplers() -> None:
    found: dict[str, list[tuple[float, float]]] = {"random": [], "tpe": []}
    print("sampler  seed  best val_loss  median val_loss")
    for seed in SAMPLER_SEEDS:
        for name, scores in found.items():
            done, _ = train(
                "tpe.hjson", "seed=0", f"_sampler._name={name}", f"_sampler.seed={seed}"
            )
            ends = [result.metrics["val_loss"] for result in done]
            scores.append((min(ends), statistics.median(ends)))
            print(f"{name}  {seed}  {scores[-1][0]:.4f}  {scores[-1][1]:.4f}", flush=True)
    for name, scores in found.items():
        cells = (
            f"{statistics.mean(column):.4f} ± {statistics.stdev(column):.4f}"
            for column in zip(*scores, strict=True)
        )
        print(name, "mean", *cells, sep="  ")
    gaps = [blind[0] - tpe[0] for blind, tpe in zip(found["random"], found["tpe"], strict=True)]
    wins, losses = sum(gap > 0 for gap in gaps), sum(gap < 0 for gap in gaps)
    print(f"TPE's best was better {wins} times, and worse {losses} times")


if __name__ == "__main__":
    parts = sys.argv[1:] or ["pruners", "samplers"]
    is_met = pruners() if "pruners" in parts else True
    if "samplers" in parts:
        samplers()
    sys.exit(not is_met)
