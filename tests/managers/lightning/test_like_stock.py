"""Whatever trains under a stock Trainer trains under dlk to the same result."""

import copy
import runpy
import warnings
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

IDIOMS = runpy.run_path(str(Path(__file__).with_name("idioms.py")))["ALL"]
COMMON = {"max_epochs": 3, "accelerator": "cpu", "num_sanity_val_steps": 0}

# Who saves, and how often, is each trainer's own affair.
HOOKS = [name for name in dir(pl.Callback) if name.startswith("on_") and "checkpoint" not in name]
HOOKS += ["setup", "teardown"]
WITHIN_A_STEP = ("train_batch", "backward", "zero_grad", "optimizer_step")


@pytest.fixture(autouse=True)
def no_full_collections(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda *generation: 0)  # the batch size finder's take seconds


def listener(*, within_steps):
    """A callback that notes each hook's place in the run, and the weights that `fit` ends with."""

    def hear(name):
        def hook(self, trainer, module, *arguments, **keywords):
            if trainer.state.fn == "fit":
                self.heard.append((name, trainer.current_epoch, trainer.global_step))
            if name == "on_validation_end" and not trainer.sanity_checking:
                self.scores.append(trainer.callback_metrics["val_loss"].item())
            if name == "on_fit_end":
                self.weights.update(copy.deepcopy(module.state_dict()))
                self.metrics.update(trainer.callback_metrics)

        return hook

    names = [n for n in HOOKS if within_steps or not any(part in n for part in WITHIN_A_STEP)]
    notes = {"heard": [], "scores": [], "weights": {}, "metrics": {}}
    return type("Listener", (pl.Callback,), notes | {name: hear(name) for name in names})


def under_stock(idiom, heard):
    best = pl.callbacks.ModelCheckpoint("stock", monitor="val_loss")
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    logger = pl.loggers.CSVLogger("stock")
    arguments = COMMON | idiom.arguments | quiet
    trainer, module = pl.Trainer(callbacks=[heard(), best], logger=logger, **arguments), idiom()
    with warnings.catch_warnings(action="ignore"):
        trainer.fit(module)
        module.load_state_dict(torch.load(best.best_model_path, weights_only=False)["state_dict"])
        return trainer.test(module, verbose=False)[0] | {"val_loss": best.best_model_score.item()}


def without_last_validation(heard):
    names = [name for name, *_ in heard]
    start, end = (len(names) - names[::-1].index(f"on_validation_{x}") for x in ("start", "end"))
    return heard[: start - 1] + heard[end:]


# A callback that listens within a step rules out dlk's lean step, so most are tried without one.
HEARD_WITHIN_STEPS = ("Plain", "Accumulation", "TwoOptimizers", "IterableData", "StepBudget")


@pytest.mark.parametrize(
    ("name", "within_steps"),
    [(name, False) for name in IDIOMS] + [(name, True) for name in HEARD_WITHIN_STEPS],
)
def test_an_idiom_trains_as_under_a_stock_trainer(lab, study, name, within_steps):
    if name == "LearningRateFinder" and pl.__version__.startswith("2.5."):
        pytest.skip("after its trial steps, this Lightning loses the first epoch's batches")
    idiom = IDIOMS[name]
    theirs, ours = listener(within_steps=within_steps), listener(within_steps=within_steps)
    expected = under_stock(idiom, theirs)
    study.use(idiom, callback=ours, **COMMON | idiom.arguments)
    [run] = lab.train()

    torch.testing.assert_close(ours.weights, theirs.weights, rtol=0, atol=0)
    assert [row["val_loss"] for row in lab.history(run.path) if "val_loss" in row] == ours.scores
    if idiom.validates_again:
        assert without_last_validation(ours.heard) == theirs.heard
        assert ours.scores[:-1] == theirs.scores
        assert run.metrics["val_loss"] == min(ours.scores)
    else:
        assert ours.heard == theirs.heard
        assert ours.scores == theirs.scores
        assert {key: run.metrics[key] for key in expected} == expected
        timeless = [key for key in theirs.metrics if key.startswith(("train_", "val_", "lr-"))]
        assert [ours.metrics[key] for key in timeless] == [theirs.metrics[key] for key in timeless]


# These keep state that a plain module lacks, or begin an epoch in their own way.
WITH_MORE_STATE = """DoublePrecision TwoOptimizers GroupAddedOnTheWay TwoTrainingLoaders
    ConfigureModel Finetuning AccumulationSchedule StochasticAveragingWithNorm
    LearningRateFinder BatchSizeFinder Pruning"""


@pytest.mark.parametrize("name", WITH_MORE_STATE.split())
def test_an_idiom_resumes_to_the_same_bits(lab, study, name):
    study.use(IDIOMS[name], **COMMON | IDIOMS[name].arguments)
    [unbroken] = lab.train("save_dir=unbroken")

    resumed, attempts = study.train_with_stops("save_dir=broken", steps=5)
    assert attempts > 1
    lab.assert_same_bits(unbroken.path, resumed.path)
