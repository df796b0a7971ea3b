"""A run that branches from another ends with what it would have had alone."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import dlk
from dlk.imodels.base import IModel

SHAPES = ["manager.max_epochs=[3, 5]", 'scheduler.shape=["linear", "sqrt"]']


@pytest.fixture
def steps(monkeypatch):
    """Counts the training steps in this process."""
    taken, step = [], IModel.training_step

    def counted(self, batch):
        taken.append(self.global_step)
        return step(self, batch)

    monkeypatch.setattr(IModel, "training_step", counted)
    return taken


@pytest.fixture
def cooling(lab):
    lab.task["imodel"]["scheduler"] = {"_name": "cooldown", "config": {"warmup": 2, "share": 0.25}}
    return lab


def assert_as_alone(lab, shared, search, *overrides):
    alone = lab.train("save_dir=alone", *overrides, search=search, share=False)
    for ours, theirs in zip(shared, alone, strict=True):
        assert lab.record(theirs.path)["shared_steps"] == 0
        lab.assert_same_bits(ours.path, theirs.path)
        one, other = lab.checkpoint(ours.path), lab.checkpoint(theirs.path)
        assert one["lr_schedulers"] == other["lr_schedulers"]
        assert repr(one["callbacks"]) == repr(other["callbacks"])
        torch.testing.assert_close(*(c["optimizer_states"][0]["state"] for c in (one, other)))
        roots = (lab.checkpoint(run.path, "best")["dlk"]["root"]["task"] for run in (ours, theirs))
        assert next(roots) == next(roots)


def shared_steps(lab, runs):
    return [lab.record(run.path)["shared_steps"] for run in runs]


def test_budgets_and_cooldowns_train_the_tree_once(cooling, steps):
    said = cooling.dlk(
        "train", cooling.write(), "--dry-run", *(f"--search={s}" for s in SHAPES)
    ).err
    runs = cooling.train(search=SHAPES)

    # Of 12 and 20 steps, the last 3 and 5 cool down.
    assert shared_steps(cooling, runs) == [9, 0, 9, 15] and len(steps) == 3 + 3 + 20 + 5
    assert "Shared beginnings save 33 of 64 steps (52%)" in said
    assert_as_alone(cooling, runs, SHAPES)


@pytest.mark.parametrize(
    ("search", "overrides", "expected"),
    [
        (["manager.max_epochs=[1, 2, 3]"], [], [3, 7, 0]),
        (
            ["manager.max_steps=[3, 5]"],
            ["manager.max_epochs=9", "manager.accumulate_grad_batches=3"],
            [2, 0],
        ),
        (
            ["manager.max_steps=[7, 9]"],
            ["manager.max_epochs=9", "manager.val_check_interval=3"],
            [6, 0],
        ),
        (["scheduler.at=[[3], [6], [6, 7]]"], ["scheduler=milestones"], [0, 2, 6]),
        (["manager.max_epochs=[2, 3]"], ["scheduler=cosine"], [0, 0]),
        (["manager.max_epochs=[2, 3]"], ["scheduler=plateau", "scheduler.patience=0"], [7, 0]),
    ],
)
def test_what_parts_late_is_shared(lab, search, overrides, expected):
    runs = lab.train(*overrides, search=search)

    assert shared_steps(lab, runs) == expected
    assert_as_alone(lab, runs, search, *overrides)


@pytest.mark.parametrize("name", ["early_stopping", "lightning.pytorch.callbacks.EarlyStopping"])
def test_patience_is_shared_up_to_the_validation_that_ends_a_run(lab, name):
    lab.task["manager"]["callback"] = {"_name": name, "config": {"min_delta": 0.2}}
    search = ["callback.patience=[1, 2, 4]"]
    runs = lab.train("manager.max_epochs=12", search=search)
    ends = [lab.history(run.path)[-1]["step"] for run in runs]

    assert ends == sorted(set(ends)) and shared_steps(lab, runs) == [ends[0] - 4, ends[1] - 4, 0]
    assert_as_alone(lab, runs, search, "manager.max_epochs=12")


def test_a_wider_command_goes_on_from_what_is_stored_unless_it_is_gone(cooling):
    cooling.train("manager.max_epochs=3", "scheduler.shape=linear")
    runs = cooling.train(search=SHAPES)
    assert shared_steps(cooling, runs) == [0, 9, 9, 15]
    assert_as_alone(cooling, runs, SHAPES)

    assert shared_steps(cooling, cooling.train(search=SHAPES, restart=True)) == [9, 0, 9, 15]


def test_a_command_that_is_wider_at_both_ends_trains_each_new_part_once(cooling):
    cooling.train("manager.max_epochs=3")
    search = ["manager.max_epochs=[2, 5]", SHAPES[1]]
    flags = [f"--search={each}" for each in search]
    assert "save 30 of 56 steps" in cooling.dlk("train", cooling.write(), "--dry-run", *flags).err

    assert shared_steps(cooling, cooling.train(search=search)) == [0, 9, 6, 15]


def test_each_longer_or_more_patient_run_goes_on_from_the_one_before(lab):
    for budgets in ([1, 2], [3], [4]):
        runs = lab.train(search=[f"manager.max_epochs={budgets}"])
    assert shared_steps(lab, runs) == [11]

    lab.task["manager"]["callback"] = {"_name": "early_stopping", "config": {"min_delta": 9}}
    lab.train("manager.max_epochs=9", search=["callback.patience=[1, 3]"])
    search = ["callback.patience=[5]"]
    runs = lab.train("manager.max_epochs=9", search=search)
    assert shared_steps(lab, runs) == [12]
    assert_as_alone(lab, runs, search, "manager.max_epochs=9")


def test_best_weights_that_a_kill_left_ahead_reach_no_branch(lab):
    search, trunk = ["manager.max_epochs=[2, 4]"], Path("runs/max_epochs=4")
    lab.train(search=search)
    shutil.rmtree("runs/max_epochs=2")
    # As if it had been killed between writing best.ckpt and its first last.ckpt after step 3.
    lab.train("save_dir=early", search=["manager.max_epochs=[1, 4]"])
    shutil.copy("early/max_epochs=4/.branches/3/last.ckpt", trunk / "checkpoints/last.ckpt")
    (trunk / "run.json").write_text(json.dumps(lab.record(trunk) | {"state": "running"}))
    runs = lab.train(search=search)

    assert shared_steps(lab, runs) == [7, 0]
    assert_as_alone(lab, runs, search)


def test_a_dry_run_promises_nothing_for_a_schedule_that_follows_the_budget(lab):
    cycle = {"_name": "torch.optim.lr_scheduler.OneCycleLR", "config": {"max_lr": 0.1}}
    lab.task["imodel"]["scheduler"] = cycle
    done = lab.dlk("train", lab.write(), "--dry-run", "--search", BUDGETS[0])

    assert done.code == 0 and "share" not in done.err.lower()


def test_workers_branch_side_by_side(cooling):
    runs = cooling.train(search=SHAPES, workers=2)

    assert shared_steps(cooling, runs) == [9, 0, 9, 15]
    assert_as_alone(cooling, runs, SHAPES)


def test_a_stop_at_any_step_resumes_to_the_same_bits(cooling, monkeypatch):
    search = ["manager.max_epochs=[2, 3]"]
    alone = cooling.train("save_dir=alone", search=search, share=False)
    due, calls = dlk.RunContext.checkpoint_due, []

    def stopping(context, step, every):
        calls.append(step)
        if len(calls) % 2 == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return due(context, step, every)

    monkeypatch.setattr(dlk.RunContext, "checkpoint_due", stopping)
    for _ in range(30):
        try:
            runs = cooling.train(search=search)
            break
        except SystemExit:
            continue

    assert shared_steps(cooling, runs) == [6, 0]
    for ours, theirs in zip(runs, alone, strict=True):
        cooling.assert_same_bits(ours.path, theirs.path)


def test_a_damaged_point_is_passed_over(cooling):
    [first] = cooling.train("manager.max_epochs=3")
    (first.path / ".branches/9/last.ckpt").write_bytes(b"torn")
    search = ["manager.max_epochs=[3, 5]"]
    runs = cooling.train(search=search)

    assert shared_steps(cooling, runs) == [0, 0]
    assert_as_alone(cooling, runs, search)


OWN = """
import pytorch_lightning as pl
import torch

import dlk


@dlk.register("imodel", "own")
class Own(pl.LightningModule):
    def __init__(self, scheduler=None):
        super().__init__()
        self.save_hyperparameters()
        self.line = torch.nn.Linear(2, 1)
        INIT

    def training_step(self, batch):
        scale = 1
        STEP
        loss = (self.line(batch).square().mean() + torch.rand(())) * scale
        self.log("train_loss", loss, on_epoch=True, on_step=False)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", self.line(batch).square().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)
        if not self.hparams.scheduler:
            return optimizer
        schedule = {"scheduler": self.hparams.scheduler(optimizer), "interval": "step"}
        return {"optimizer": optimizer, "lr_scheduler": schedule}

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.arange(16.0).view(8, 2) / 9, 2, shuffle=True)

    def val_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(2, 2))
"""
BUDGETS = ["manager.max_epochs=[2, 3]"]


def written(step="pass"):
    """`step` may begin with a line for the constructor, before a bar."""
    init, _, step = step.rpartition("|")
    return OWN.replace("INIT", init).replace("STEP", step)


def own(lab, step="pass", more=""):
    lab.plugin(written(step) + more)
    lab.task["imodel"] = {"_name": "own"}
    del lab.task["datamodule"], lab.config["root"]["config"]["data_path"]


def test_a_users_module_shares_too(lab):
    huge = "torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6), check_invariants=True)"
    own(lab, f"self.graph, self.teacher = {huge}, [torch.nn.Linear(2, 1)]|pass")
    runs = lab.train(search=BUDGETS)

    assert shared_steps(lab, runs) == [7, 0]
    assert_as_alone(lab, runs, BUDGETS)


def test_a_users_module_shares_with_a_scheduler_block(lab):
    own(lab)
    lab.task["imodel"]["scheduler"] = {"_name": "cooldown", "config": {"share": 0.25}}
    said = lab.dlk("train", lab.write(), "--dry-run", *(f"--search={s}" for s in SHAPES)).err
    runs = lab.train(search=SHAPES)

    assert "save 52% of the steps (8 of 16 epochs), if your code allows it" in said
    assert shared_steps(lab, runs) == [9, 0, 9, 15]
    assert_as_alone(lab, runs, SHAPES)


USUAL = (Path(__file__).parent / "sources/shared_beginnings_usual.py").read_text()


def test_a_users_datamodule_and_metric_collection_share_too(lab):
    lab.plugin(USUAL)
    lab.task["datamodule"]["_name"], lab.task["imodel"]["_name"] = "mine", "scored"
    runs = lab.train(search=BUDGETS)

    assert shared_steps(lab, runs) == [7, 0]
    assert_as_alone(lab, runs, BUDGETS)


def test_a_scheduler_that_steps_once_an_epoch_is_shared(lab):
    own(lab)
    lab.plugin(written().replace('"step"', '"epoch"'))
    lab.task["imodel"]["scheduler"] = {"_name": "milestones", "config": {"at": [1]}}
    runs = lab.train(search=BUDGETS)

    assert shared_steps(lab, runs) == [7, 0]
    assert_as_alone(lab, runs, BUDGETS)


SKIPS = """
    def on_train_batch_start(self, batch, index):
        return -1 if (self.current_epoch, index) == (0, 1) else None
"""


@pytest.mark.parametrize(
    ("step", "more", "why"),
    [
        ("scale = self.trainer.max_epochs", "", "their code reads the budget"),
        ("scale = self.trainer.estimated_stepping_batches / 9", "", "their code reads the budget"),
        ("scale = self.trainer.fit_loop.max_epochs", "", "their code reads the budget"),
        ("scale = self.trainer.fit_loop.epoch_loop.max_steps", "", "their code reads the budget"),
        ("self.more = (n for n in range(1, 99))|scale = next(self.more)", "", "of imodel.more"),
        ("pass", SKIPS, "an epoch was cut short"),
        ("open(f'{self.trainer.default_root_dir}/notes', 'a').close()", "", "files of their own"),
    ],
)
def test_what_is_not_proven_the_same_is_not_shared(lab, capsys, step, more, why):
    own(lab, step, more)
    runs = lab.train(search=BUDGETS)

    assert shared_steps(lab, runs) == [0, 0] and why in capsys.readouterr().err
    assert_as_alone(lab, runs, BUDGETS)


def test_a_branch_has_read_what_its_trunk_read_for_it(lab):
    Path("scale.txt").write_text("2")
    own(lab, "scale = int(open('scale.txt').read()) if self.global_step == 1 else 1")
    runs = lab.train(search=BUDGETS)

    assert shared_steps(lab, runs) == [7, 0]
    assert all("scale.txt" in str(lab.record(run.path)["reads"]["files"]) for run in runs)


def test_a_point_from_other_code_is_not_used(lab):
    own(lab)
    lab.train(search=BUDGETS)
    shutil.rmtree("runs/max_epochs=2")
    Path("plugin.py").write_text(written("scale = 2"))

    assert shared_steps(lab, lab.train(search=BUDGETS, accept_stale=True)) == [0, 0]


def test_a_point_from_another_plugin_with_the_same_names_is_not_used(lab):
    own(lab)
    assert lab.dlk("train", lab.write(), "--search", BUDGETS[0]).code == 0
    shutil.rmtree("runs/max_epochs=2")
    lab.plugin(written("scale = 2"), "next.py")
    assert lab.dlk("train", lab.write(), "--search", BUDGETS[0], "--accept-stale").code == 0

    assert lab.record("runs/max_epochs=2")["shared_steps"] == 0
