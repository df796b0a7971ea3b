"""What a run changes in its objects goes on with it, or dlk says that it cannot."""

import os
import pickle
import sys
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import dlk
from dlk.attributes import pickling

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parent)
    import keeping


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.setitem(sys.modules, "keeping", keeping)


@pytest.mark.parametrize("module", [*keeping.RESUMABLE, keeping.GeneratingWithHooks])
def test_a_stopped_run_ends_as_an_unbroken_one(lab, study, module):
    study.use(module, **module.arguments)
    unbroken = study.train("save_dir=unbroken")
    resumed, attempts = study.train_with_stops(steps=1 if module is keeping.KeptGradients else 5)
    assert attempts > 1
    lab.assert_same_bits(unbroken.path, resumed.path)
    torch.load(resumed.path / "checkpoints/last.ckpt", weights_only=True)


@pytest.mark.parametrize("module", [keeping.Averaged, keeping.Curriculum, keeping.Replaying])
def test_a_larger_budget_goes_on_from_the_smaller(lab, study, module):
    study.use(module, **module.arguments)
    study.train("manager.max_epochs=2")
    longer = study.train("manager.max_epochs=3")
    assert "resuming from step" in (longer.path / "log.txt").read_text()
    lab.assert_same_bits(study.train("save_dir=unbroken").path, longer.path)


@pytest.mark.parametrize(
    ("module", "shared"), [(keeping.Arrays, 7), (keeping.Anchored, 7), (keeping.Generating, 0)]
)
def test_a_branch_has_the_attributes_of_its_trunk(lab, study, module, shared):
    study.use(module)
    branch, _ = lab.train(search=["manager.max_epochs=[2, 3]"])
    assert lab.record(branch.path)["shared_steps"] == shared
    lab.assert_same_bits(study.train("save_dir=alone", "manager.max_epochs=2").path, branch.path)


def test_a_branch_writes_into_its_own_folder(lab, study):
    class Exporting(keeping.Plain):
        def on_train_start(self):
            self.target = Path(self.trainer.default_root_dir, "last.txt")

        def on_train_end(self):
            self.target.write_text(str(self.global_step))

    study.use(Exporting)
    runs = lab.train(search=["manager.max_epochs=[2, 3]"])
    assert lab.record(runs[0].path)["shared_steps"] == 7
    assert [(run.path / "last.txt").read_text() for run in runs] == ["8", "12"]


def test_state_that_cannot_be_saved_is_never_lost_in_silence(lab, study):
    study.use(keeping.Generating)
    study.train("manager.max_epochs=2")
    longer = study.train("manager.max_epochs=3")
    assert "from the start, as dlk could not save imodel.scales" in study.notices(longer)
    lab.assert_same_bits(study.train("save_dir=unbroken").path, longer.path)

    study.stop_after(5, "save_dir=stopped")
    with pytest.raises(dlk.SweepFailed, match=r"depends on imodel\.scales"):
        study.train("save_dir=stopped")
    study.arguments["ignore_state"] = ["scales"]
    assert "resuming from step 5" in (study.train("save_dir=stopped").path / "log.txt").read_text()


def test_a_run_that_rewired_its_training_is_not_resumed_without_that(study):
    study.use(keeping.Rewiring)
    study.stop_after(5)
    with pytest.raises(dlk.SweepFailed, match=r"scheduler_configs, trainer\.fit_loop and 1 more"):
        study.train()


def test_a_sampler_that_follows_the_steps_is_drawn_as_under_lightning(lab, study):
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    pl.Trainer(max_epochs=3, accelerator="cpu", **off).fit(stock := keeping.Replaying())
    study.use(keeping.Replaying)
    ours = lab.checkpoint(study.train().path)["state_dict"]
    torch.testing.assert_close(ours, stock.state_dict(), rtol=0, atol=0)

    study.stop_after(2, "save_dir=stopped")
    with pytest.raises(dlk.SweepFailed, match="train_dataloader, whose sampler"):
        study.train("save_dir=stopped")


def test_data_that_training_leaves_alone_is_not_saved(lab, study):
    class Holding(keeping.Averaged):
        def train_dataloader(self):
            self.rows = keeping.rows(100_000, 0)
            return torch.utils.data.DataLoader(self.rows, 4)

    study.use(Holding, limit_train_batches=2)
    assert (study.train().path / "checkpoints/last.ckpt").stat().st_size < 50_000


def test_a_credential_in_an_attribute_stays_out_of_the_checkpoint(lab, study, monkeypatch):
    class Reporting(keeping.Plain):
        def __init__(self, key: str):
            super().__init__()
            self.given = key

        def on_train_start(self):
            self.key, self.headers = self.given, {"key": self.given}

    monkeypatch.setenv("REPORTING_KEY", "made-up-for-this-test")
    study.use(Reporting, max_epochs=1)
    lab.config["root"]["task"]["imodel"]["config"] = {"key": "{secret:REPORTING_KEY}"}
    assert b"made-up" not in (study.train().path / "checkpoints/last.ckpt").read_bytes()


class Calling:
    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize(
    "value", [Calling(os.mkdir, ("made",)), Calling(list, (Calling(iter, (os.getcwd, 0)),))]
)
def test_saved_attributes_call_no_function_as_they_load(lab, value):
    with pytest.raises(pickle.UnpicklingError, match="could run code"):
        pickling.dumps(value, lambda _: None, trusted=False)
    with pytest.raises(pickle.UnpicklingError, match="could run code"):
        pickling.loads({"bytes": bytearray(pickle.dumps(value))}, None, trusted=False)
    assert not Path("made").exists()
