"""Ray Tune + Lightning: `ray_sweep.py GRID_AS_JSON`. Start it through ray_cluster.sh."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import ray
from lightning_run import train
from ray import tune


class Report(pl.Callback):
    """Tells Tune of each validation, as its dashboards and schedulers need."""

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if not trainer.sanity_checking:
            tune.report({"val_loss": float(trainer.callback_metrics["val_loss"])})


def trial(config: dict[str, Any]) -> None:
    tune.report({"test_accuracy": train(**config, folder=".", more=[Report()])})


if __name__ == "__main__":
    ray.init(address=os.environ["BENCH_RAY_ADDRESS"])
    space = {name: tune.grid_search(values) for name, values in json.loads(sys.argv[1]).items()}
    results = tune.Tuner(
        trial,
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=True),
        run_config=tune.RunConfig(storage_path=os.path.abspath("tune"), verbose=0),
    ).fit()
    accuracies = [result.metrics["test_accuracy"] for result in results]
    Path("accuracies.json").write_text(json.dumps(accuracies))
