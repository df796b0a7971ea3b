"""Tiny studies, trained through the public surface by whichever dlk is imported.

As a script, it stores them all in the working directory, which must be a copy of `project/`.
Each archive in `stored/` is such a folder, as the release of its name left it. Never make one anew.
"""

import contextlib
import inspect
import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import dlk

PARCELS = [{"weight": 2, "zone": "north"}, {"weight": 38, "zone": "south"}]
"""Raw rows to predict."""


class EveryOtherRow(dlk.Train):
    def get_data(self, config):
        data = super().get_data(config)
        return data | {"train": data["train"][::2]}


# What each study adds to `dlk.Train("study.hjson")`.
STUDIES = {
    "plain": {"search": ["optimizer.lr=[0.05, 0.01]", "seed=[0, 1]"]},
    "scheduled": {"overrides": ["scheduler=warmup_cosine", "manager.accumulate_grad_batches=2"]},
    "fused": {"search": ["optimizer.lr=[0.05, 0.01]", "seed=[0, 1]"], "fuse": True},
    "sampled": {
        "overrides": ['_sampler={"_name": "tpe", "config": {"trials": 3, "startup": 2}}'],
        "search": ["optimizer.lr=loguniform(0.001, 0.1)"],
    },
    "pruned": {
        "overrides": ['_pruner={"_name": "asha", "config": {"grace": 1, "factor": 2}}'],
        "search": ["optimizer.lr=[0.05, 0.01, 0.001, 0.0001]"],
    },
    "tuned": {"overrides": ['root.config.freeze=["layers"]'], "ckpt": "finished/plain"},
    "subclassed": {"driver": EveryOtherRow},
    "plugin": {"config": "plugin.hjson"},
    "own_data": {"config": "own_data.hjson"},
    "steps": {"config": "steps.hjson"},
}
# Those that the first release could not train.
STAGES = {"tune": {"_search": {"optimizer.lr": [0.05, 0.01]}}, "more": {"_search": {"seed": [5]}}}
LATER_STUDIES = {
    "shared": {"search": ["manager.max_epochs=[2, 3]"]},
    "staged": {"overrides": [f"_stages={json.dumps(STAGES)}"]},
    "script": {"config": "script.hjson"},
    "own_fused": {"config": "own_data.hjson", "search": ["imodel.lr=[0.1, 0.05]"], "fuse": True},
}
COUNTING = "class Count:\n    def __init__(self, hyperparameters): ...\n    def __call__(self):\n"
PREDICTING = [name for name in STUDIES if name not in ("own_data", "steps")]
LONGER = dict.fromkeys(("plain", "fused", "plugin", "own_data"), "manager.max_epochs=4")
LONGER["steps"] = "manager.max_steps=9"
MORE_TRIALS = "_sampler.trials=5"


def train(name, shelf, *overrides, **options):
    """Train a study into `shelf/name`."""
    options = (STUDIES | LATER_STUDIES)[name] | options
    driver, config = options.pop("driver", dlk.Train), options.pop("config", "study.hjson")
    overrides = [*options.pop("overrides", ()), f"save_dir={shelf}/{name}", *overrides]
    return driver(config, overrides=overrides, **options).run()


def interrupt(name):
    """Send SIGTERM a step after the first row of history, which is in the second epoch."""
    due = dlk.RunContext.checkpoint_due

    def checkpoint_due(context, step, every):
        if context.history and step > context.history[0]["step"]:
            os.kill(os.getpid(), signal.SIGTERM)
        return due(context, step, every)

    patch = mock.patch.object(dlk.RunContext, "checkpoint_due", checkpoint_due)
    with patch, contextlib.suppress(SystemExit):
        train(name, "interrupted")


def leaderboard(save_dir):
    return json.loads(dlk.results(save_dir).to_json(orient="records", double_precision=15))


def count(loss, seeds, **options):
    """Train a study into `finished/stale`, with code that reports this loss."""
    Path("counting.py").write_text(f"{COUNTING}        return {{'val_loss': {loss}}}\n")
    sys.modules.pop("counting", None)
    overrides, search = ["save_dir=finished/stale"], [f"seed={seeds}"]
    return dlk.Train("counted.hjson", overrides=overrides, search=search, **options).run()


def store():
    answers = {}
    for name in STUDIES:
        train(name, "finished")
        interrupt(name)
        answers[name] = {"leaderboard": leaderboard(f"finished/{name}")}
    count(1, [0])
    count(20, [0, 1])
    for name in LATER_STUDIES if "stage" in inspect.signature(dlk.Train).parameters else ():
        train(name, "finished")
        answers[name] = {"leaderboard": leaderboard(f"finished/{name}")}
        if name in ("shared", "staged"):
            answers[name]["predictions"] = dlk.Predict(f"finished/{name}").run(PARCELS)
    for name in PREDICTING:
        answers[name]["predictions"] = dlk.Predict(f"finished/{name}").run(PARCELS)
    for name, budget in LONGER.items():
        train(name, "longer", budget)
    train("sampled", "longer", MORE_TRIALS)
    Path("answers.json").write_text(json.dumps(answers))


if __name__ == "__main__":
    assert Path(dlk.__file__).is_relative_to(sys.argv[1]), f"{dlk.__file__} is not the release"
    store()
