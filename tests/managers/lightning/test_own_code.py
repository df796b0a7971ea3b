"""Where a run under dlk could part from its user's intent: hooks, loaders and Trainer arguments."""

import os
import runpy
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import pytorch_lightning as pl
import torch
import torch.utils.checkpoint
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, TensorDataset

import dlk
from dlk.evaluate import evaluate

idioms = SimpleNamespace(**runpy.run_path(str(Path(__file__).with_name("idioms.py"))))
Plain = idioms.Plain


class Hopping(Plain):
    """Its bias hops between 0.8 and 1.2, either side of the best value."""

    def __init__(self):
        super().__init__()
        self.head.bias.data.zero_()

    def loss(self, batch):
        return (self.head.bias - 1).abs().sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.4)


def test_weights_averaged_at_the_end_are_saved_and_tested(lab, study):
    def averaging():
        return pl.callbacks.StochasticWeightAveraging(0.4, 3, annealing_epochs=1)

    study.use(idioms.with_callback(averaging, Hopping), max_epochs=8, limit_train_batches=1)
    run = study.train()
    assert lab.checkpoint(run.path, "best")["state_dict"]["head.bias"] == pytest.approx(1, abs=1e-4)
    assert run.metrics["test_loss"] == run.metrics["val_loss"] < 1e-4


def test_a_change_for_the_worse_at_the_end_is_not_kept_and_is_named(study):
    class Spoiled(Hopping):
        def on_train_end(self):
            self.head.bias.data.fill_(9)

    study.use(Spoiled)
    run = study.train()
    assert run.metrics["test_loss"] == pytest.approx(0.2)
    assert "on_train_end changed the weights" in study.notices(run)


def test_a_replaced_optimizer_is_not_resumed_as_the_first(study):
    study.use(idioms.OptimizerReplaced)
    study.stop_after(7)
    with pytest.raises(dlk.SweepFailed, match=r"begins with Adam.*SGD"):
        study.train()


@pytest.mark.parametrize("validates", [True, False])
def test_testing_never_changes_a_validation_score(lab, study, validates):
    class Reusing(Plain):
        def validation_step(self, batch, batch_idx):
            self.log_dict({"val_loss": self.loss(batch), "error": self.loss(batch)})

        test_step = validation_step

    study.use(Reusing, limit_val_batches=1.0 if validates else 0)
    run = study.train()
    scores = [row["val_loss"] for row in lab.history(run.path) if "val_loss" in row]
    assert run.metrics.get("val_loss") == min(scores, default=None) != run.metrics["test_val_loss"]
    assert 'kept as "test_val_loss"' in study.notices(run)
    if validates:
        assert run.metrics["error"] == run.metrics["val_loss"]
        assert run.metrics["test_error"] == run.metrics["test_val_loss"]
        assert evaluate(run.path).keys() == {"test_error", "test_val_loss"}


def test_no_managers_test_changes_what_its_fit_reported(lab):
    @dlk.register("manager", "careless")
    class Careless:
        def __init__(self, context: dlk.RunContext):
            self.context = context

        def fit(self, model, datamodule):
            self.context.keep_metrics({"val_loss": 1, "size": 3})

        def test(self, model, datamodule):
            return {"val_loss": 9, "size": 3}

    lab.config["root"] = {"task": {"manager": {"_name": "careless"}}}
    assert lab.train()[0].metrics == {"val_loss": 1, "size": 3, "test_val_loss": 9}


def test_parallel_runs_take_turns_to_prepare_their_data(lab, study):
    class Downloading(Plain):
        def prepare_data(self):
            with open("download.txt", "w") as file:
                for _ in range(4):
                    print("row", file=file, flush=True)
                    time.sleep(0.03)

        def setup(self, stage):
            time.sleep(0.06)
            assert Path("download.txt").read_text() == "row\n" * 4

    study.use(Downloading, max_epochs=1)
    assert len(lab.train(search=["seed=[0,1]"], workers=2)) == 2


def test_a_failed_preparation_lets_the_next_run_have_its_turn(lab, study):
    class Offline(Plain):
        def prepare_data(self):
            raise OSError("no network")

    study.use(Offline)
    with pytest.raises(dlk.SweepFailed, match="2 of 2"):
        lab.train(search=["seed=[0,1]"])


def test_a_modules_own_checkpoints_keep_clear_of_dlks(lab, study):
    def own():
        crash = pl.callbacks.OnExceptionCheckpoint(lab.path)
        return [pl.callbacks.ModelCheckpoint(save_last=True), crash]

    study.use(idioms.with_callback(own))
    study.stop_after(0, "save_dir=broken")
    assert (lab.path / "on_exception.ckpt").exists()
    broken, _ = study.train_with_stops("save_dir=broken", steps=5)
    assert (broken.path / "output/last.ckpt").exists()
    lab.assert_same_bits(study.train().path, broken.path)


def test_code_that_counts_on_the_default_checkpoint_callback_is_told_of_dlks(study):
    class Exporting(Hopping):
        def on_validation_start(self):
            kept = self.trainer.checkpoint_callback
            best = kept.best_model_path and torch.load(kept.best_model_path)["global_step"]
            with Path(kept.dirpath, "seen.txt").open("a") as file:
                print(best, kept.best_model_score, file=file)

    study.use(Exporting, limit_train_batches=1)
    seen = (study.train().path / "output/seen.txt").read_text()
    assert seen.splitlines() == [" None", "1 tensor(0.6000)", "2 tensor(0.2000)"]


def test_a_progress_bar_can_be_listed(study):
    study.use(Plain, callback=pl.callbacks.RichProgressBar)
    assert "test_loss" in study.train().metrics


def test_writing_to_a_logger_that_is_not_there_is_named(study):
    study.use(idioms.UsesTheLogger)
    assert "`logger: true`" in study.notices(study.train())
    logged = study.train("save_dir=logged", "manager.logger=true")
    assert not study.notices(logged) and (logged.path / "lightning_logs").is_dir()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"enable_checkpointing": False}, "enable_checkpointing"),
        ({"itersize": 8, "check_val_every_n_epoch": 2}, "check_val_every_n_epoch"),
    ],
)
def test_an_argument_without_effect_is_named(study, arguments, named):
    study.use(Plain, **arguments)
    assert named in study.notices(study.train())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"strategy": "dpp"}, 'Did you mean "ddp"'),
        ({"strategy": "fsdp"}, "needs a GPU"),
        ({"num_nodes": 2}, "one machine"),
        ({"max_epochs": None, "min_epochs": 20}, "min_epochs needs max_epochs"),
    ],
)
def test_an_argument_that_cannot_work_is_refused_beforehand(study, arguments, cause):
    study.use(Plain, **arguments)
    with pytest.raises(dlk.ConfigError, match=cause):
        study.train()


def test_overfitting_built_in_data_repeats_one_batch(lab):
    [run] = lab.train("manager.overfit_batches=1", "optimizer.lr=0", "model.dropout=0")
    first, second = (row["train_loss"] for row in lab.history(run.path))
    assert first == second


class Subclass(DataLoader):
    pass


def numbered(size):
    return TensorDataset(*idioms.rows(size, 0).tensors, torch.arange(float(size)))


class Noting(Plain):
    def training_step(self, batch, batch_idx):
        with open(f"seen-{self.global_rank}.txt", "a") as file:
            print(*batch[2].int().tolist(), file=file)
        return self.loss(batch)


def own_split(rows):
    return DataLoader(rows, batch_sampler=BatchSampler(DistributedSampler(rows), 4, False))


@pytest.mark.parametrize(
    ("loader", "shares"),
    [
        (lambda rows: Subclass(rows, 4, shuffle=True), True),
        (own_split, True),
        (lambda rows: DataLoader(rows, 4), False),
    ],
    ids=["subclass", "own sampler", "use_distributed_sampler false"],
)
def test_two_devices_share_out_an_epoch_as_lightning_would(study, monkeypatch, loader, shares):
    monkeypatch.setattr(Noting, "train_dataloader", lambda self: loader(numbered(16)))
    study.use(Noting, devices=2, max_epochs=1, use_distributed_sampler=shares)
    study.train()
    first, second = ([*map(int, Path(f"seen-{n}.txt").read_text().split())] for n in (0, 1))
    assert len(first) == len(second)
    assert sorted(first + second) == sorted([*range(16)] * (1 if shares else 2))


class SplitsItself(Plain):
    def val_dataloader(self):
        rows = numbered(16)
        return [DataLoader(rows, 4, sampler=DistributedSampler(rows)), DataLoader(rows, 4)]

    def validation_step(self, batch, batch_idx, dataloader_idx):
        name = f"{'test' if self.trainer.testing else 'val'}_sum_{dataloader_idx}"
        self.log(name, batch[2].sum(), reduce_fx="sum", sync_dist=True, add_dataloader_idx=False)
        if dataloader_idx and not self.trainer.testing:
            self.log("val_loss", self.loss(batch), sync_dist=True, add_dataloader_idx=False)

    test_dataloader, test_step = val_dataloader, validation_step


class Gathers(Plain):
    def val_dataloader(self):
        return DataLoader(numbered(16), 16)

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": self.loss(batch), "val_sum": self.all_gather(batch[2]).sum()})


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        (SplitsItself, {"devices": 2}),
        (SplitsItself, {"strategy": "ddp"}),
        (Gathers, {"devices": 2}),
    ],
)
def test_code_written_for_ranks_counts_each_row_once(study, module, arguments):
    study.use(module, max_epochs=1, **arguments)
    sums = [value for key, value in study.train().metrics.items() if "_sum" in key]
    assert set(sums) == {sum(range(16))}


class Recomputing(Plain):
    """DDP cannot look for unused parameters in this."""

    def forward(self, x):
        hidden = self.backbone(x).tanh()
        return torch.utils.checkpoint.checkpoint(self.head, hidden, use_reentrant=True)


def test_ddp_can_be_told_not_to_look_for_unused_parameters(study):
    study.use(Recomputing, devices=2, max_epochs=1, strategy="ddp_find_unused_parameters_false")
    assert "test_loss" in study.train().metrics


class Placed(Plain):
    def on_train_start(self):
        backend = torch.distributed.group.WORLD._get_backend(torch.device("cpu"))
        hours = backend.options._timeout.total_seconds() / 3600
        Path(f"rank-{os.environ['LOCAL_RANK']}").write_text(f"{self.global_rank} {hours}")


def test_ranks_have_their_strategys_timeout_and_their_local_rank(lab, study):
    study.use(Placed, devices=2, max_epochs=1)
    lab.plugin("import datetime\ndef hours(): return datetime.timedelta(hours=5)", "waiting.py")
    timeout = {"_name": "waiting.hours"}
    strategy = {"_name": "pytorch_lightning.strategies.DDPStrategy", "timeout": timeout}
    lab.config["root"]["task"]["manager"]["strategy"] = strategy
    study.train()
    assert [Path(f"rank-{n}").read_text() for n in (0, 1)] == ["0 5.0", "1 5.0"]
    assert "LOCAL_RANK" not in os.environ


@pytest.mark.slow
def test_ranks_start_anew_where_cuda_has_started(lab, monkeypatch):
    from dlk.process import devices

    shutil.copy(Path(__file__).with_name("idioms.py"), "spawned.py")
    manager = {
        "_name": "lightning",
        "config": {"max_epochs": 2, "devices": 2, "accelerator": "cpu"},
    }
    lab.config["root"] = {"task": {"imodel": {"_name": "spawned.Normed"}, "manager": manager}}
    [forked] = lab.train("save_dir=forked")
    monkeypatch.setattr(devices, "cuda_has_started", lambda: True)
    lab.assert_same_bits(lab.train("save_dir=spawned")[0].path, forked.path)
