"""What a run's checkpoints hold, and what they spare."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

import dlk
from dlk.evaluate import evaluate

IDIOMS = runpy.run_path(str(Path(__file__).with_name("idioms.py")))["ALL"]
Plain, Normed = IDIOMS["Plain"], IDIOMS["Normed"]


class Tied(Plain):
    def __init__(self):
        super().__init__()
        self.twin = nn.Linear(3, 4)
        self.twin.weight = self.backbone.weight


class Improving(Plain):
    val_dataloader = Plain.train_dataloader


class Adapted(Plain):
    """Its backbone comes from a file, and a teacher follows its head without any gradient."""

    def __init__(self):
        super().__init__()
        self.backbone.load_state_dict(torch.load("base.pt"))
        self.backbone.requires_grad_(False)
        self.teacher = nn.Parameter(torch.zeros(1), requires_grad=False)

    def training_step(self, batch, batch_idx):
        self.teacher.data.lerp_(self.head.bias.data, 0.5)
        return self.loss(batch) + (self.head.bias * self.teacher).sum()


def weights(lab, run, name="best"):
    return lab.checkpoint(run.path, name)["state_dict"]


def new_base():
    torch.save(nn.Linear(3, 4).state_dict(), "base.pt")


def test_tied_weights_are_stored_once(lab, study):
    study.use(Tied)
    run = study.train()
    for saved in (weights(lab, run), weights(lab, run, "last")):
        assert saved["twin.weight"].data_ptr() == saved["backbone.weight"].data_ptr()


def test_a_budget_that_ends_in_an_epoch_leaves_two_sets_of_weights_and_can_grow(lab, study):
    study.use(Improving, max_steps=6)
    short = study.train()
    assert lab.checkpoint(short.path, "best")["global_step"] == 6
    assert len({path.stat().st_ino for path in short.path.glob("checkpoints/*")}) == 2
    study.arguments["max_steps"] = 8
    lab.assert_same_bits(study.train().path, study.train("save_dir=unbroken").path)
    assert sorted(path.name for path in short.path.glob("checkpoints/*")) == [
        "best.ckpt",
        "last.ckpt",
    ]


def test_a_budget_that_cannot_grow_keeps_no_earlier_best(study):
    class Scheduled(IDIOMS["OneCycle"], Improving):
        pass

    study.use(Scheduled, max_steps=6)
    assert len([*study.train().path.glob("checkpoints/*")]) == 2


@pytest.mark.parametrize("precision", ["32-true", "64-true"])
def test_a_run_without_its_frozen_weights_resumes_to_the_same_result(lab, study, precision):
    new_base()
    study.use(Adapted, precision=precision)
    whole = study.train()
    study.arguments["checkpoint_frozen"] = False
    slim, _ = study.train_with_stops("save_dir=slim", steps=5)
    assert slim.metrics == whole.metrics
    for name in ("best", "last"):
        kept = {k: v for k, v in weights(lab, whole, name).items() if "backbone" not in k}
        torch.testing.assert_close(weights(lab, slim, name), kept, rtol=0, atol=0)


def test_a_changed_base_is_refused(lab, study):
    new_base()
    study.use(Adapted, checkpoint_frozen=False)
    done = study.train()
    assert dlk.load(done.path).backbone.bias.equal(torch.load("base.pt")["bias"])
    assert evaluate(done.path) == {"test_loss": done.metrics["test_loss"]}
    study.train("save_dir=tuned", ckpt=done.path)
    study.stop_after(5, "save_dir=stopped")
    new_base()
    refusal = "its base has changed: backbone.weight and 1 more"
    with pytest.raises(dlk.ConfigError, match=refusal):
        dlk.load(done.path)
    with pytest.raises(dlk.SweepFailed, match=refusal):
        study.train("save_dir=stopped", accept_stale=True)
    with pytest.raises((dlk.ConfigError, dlk.SweepFailed), match=refusal):
        study.train("save_dir=again", ckpt=done.path)


def test_best_weights_from_before_a_thaw_are_tested_with_their_base(lab, study):
    class Thawing(IDIOMS["BackboneFinetuning"]):
        def validation_step(self, batch, batch_idx):
            self.log("val_loss", float(self.current_epoch))

    study.use(Thawing)
    whole, slim = study.train(), study.train("save_dir=slim", "manager.checkpoint_frozen=false")
    assert "backbone.weight" in weights(lab, slim, "last").keys() - weights(lab, slim).keys()
    assert slim.metrics == whole.metrics


def test_frozen_starting_weights_are_found_again_for_predicting_and_fine_tuning(lab):
    [first] = lab.train()
    tuning = ['freeze=["layers"]', "optimizer.lr=0.1"]
    [whole] = lab.train("save_dir=whole", *tuning, ckpt=first.path)
    [slim] = lab.train("save_dir=slim", *tuning, "manager.checkpoint_frozen=false", ckpt=first.path)
    assert weights(lab, slim).keys() < weights(lab, whole).keys()
    row = dict.fromkeys(lab.checkpoint(first.path)["dlk"]["facts"]["inputs"], 1.0)
    assert dlk.Predict(slim.path).run([row]) == dlk.Predict(whole.path).run([row])
    [again] = lab.train("save_dir=again", "optimizer.lr=0", ckpt=slim.path)
    torch.testing.assert_close(weights(lab, again), weights(lab, whole), rtol=0, atol=0)

    lab.train("seed=1", "save_dir=other")[0].path.joinpath("checkpoints/best.ckpt").replace(
        first.path / "checkpoints/best.ckpt"
    )
    assert dlk.Predict(slim.path).run([row]) == dlk.Predict(whole.path).run([row])
    (slim.path / "start.ckpt").unlink()
    with pytest.raises(dlk.ConfigError, match="its base has changed"):
        dlk.Predict(slim.path)


def test_frozen_weights_that_its_seed_drew_are_found_for_fine_tuning_under_another(lab):
    """As in a PEFT classifier, which keeps a frozen copy of its new head."""
    slimming = ['freeze=["layers"]', "manager.checkpoint_frozen=false"]
    [slim] = lab.train(*slimming, "seed=3")
    [tuned] = lab.train(*slimming, "save_dir=tuned", "optimizer.lr=0", "seed=4", ckpt=slim.path)
    before, after = (dlk.load(run.path).state_dict() for run in (slim, tuned))
    torch.testing.assert_close(after, before, rtol=0, atol=0)


def test_a_frozen_norm_keeps_its_statistics(lab, study):
    class Eager(Normed):
        def on_train_epoch_start(self):
            self.train()

    study.use(Eager)
    saved = weights(lab, study.train('freeze=["backbone"]'), "last")
    torch.testing.assert_close(
        {name[9:]: value for name, value in saved.items() if name.startswith("backbone.")},
        Eager().backbone.state_dict(),
    )
    scales_only = weights(lab, study.train('freeze=["backbone.1.weight"]'), "last")
    assert scales_only["backbone.1.num_batches_tracked"] == 12


@pytest.mark.parametrize(
    "spelling", ["{0}._orig_mod.{1}", "_orig_mod.{0}.{1}", "module.{0}.{1}", "{0}.module.{1}"]
)
def test_starting_weights_of_a_wrapped_model_load(lab, study, spelling):
    given = {name: value + 1 for name, value in Plain().state_dict().items()}
    torch.save({spelling.format(*name.split(".")): given[name] for name in given}, "given.pt")
    study.use(Plain, max_epochs=1)
    run = study.train('freeze=["backbone"]', ckpt="given.pt")
    assert weights(lab, run)["backbone.weight"].equal(given["backbone.weight"])
