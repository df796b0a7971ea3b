"""Lightning's own loop, for what the exact loop cannot serve. It uses only public hooks."""

from __future__ import annotations

import contextlib
import shutil
import signal
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from dlk.attributes.tracker import refusal
from dlk.data.batches import Batches, Rows
from dlk.managers.lightning import watching
from dlk.managers.lightning.loader import seed_for
from dlk.managers.lightning.recording import TrainingRecorder
from dlk.managers.lightning.trainer import OwnCallback, Trainer
from dlk.process.seeds import reseed
from dlk.process.signals import Interrupted
from dlk.runs.context import RunContext
from dlk.weights import files
from dlk.weights.files import Checkpoint


class StockTrainer(Trainer):
    """A strategy may need every rank to make a checkpoint, and may write it as a folder of shards.

    dlk's own file then holds no weights, and names that folder under the key `shards`.
    """

    recorder: TrainingRecorder

    def __init__(self, context: RunContext, itersize: int | None, **arguments: Any) -> None:
        self._reporter = _Reporter()
        arguments["callbacks"] = [self._reporter, *arguments["callbacks"]]
        super().__init__(context, itersize, **arguments)
        self._shares_batches = arguments.get("use_distributed_sampler", True)
        self._best_shards: str | None = None
        self._unsaved: dict[str, Any] | None = None
        self._process = self.strategy.process_dataloader
        vars(self.strategy)["process_dataloader"] = self._process_loader

    def fit(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        super().fit(model, *arguments, **keywords)
        is_changed = self.overrides("on_train_end")
        if self.enable_validation and (self.recorder.needs_validation() or is_changed):
            self.validate(model, datamodule=self.datamodule, verbose=False)
            with self.together():
                self.recorder.settle(epoch=max(self.current_epoch - 1, 0), epoch_ended=False)

    def resume(self, checkpoint: Checkpoint) -> None:
        self._unsaved = checkpoint["dlk"]["ranks"][self.global_rank]

    def unsaved_state(self) -> dict[str, Any]:
        latest = {key: value.cpu() for key, value in self.callback_metrics.items()}
        state = {"stock": True, "should_stop": self.should_stop, "callback_metrics": latest}
        return state | {"attributes": self.tracker.save()}

    def restore_attributes(self) -> None:
        """Call this after `on_train_start`. A strategy may wrap or shard the layers, so those
        are left to it."""
        unsaved, self._unsaved = self._unsaved or {}, None
        if "attributes" in unsaved:
            self.tracker.restore(unsaved["attributes"])
            if names := self.tracker.unsaved(unsaved["attributes"]):
                raise refusal(names)

    def put_back(self) -> None:
        if unsaved := self._unsaved:
            self.should_stop = unsaved["should_stop"]
            self.callback_metrics.update(unsaved["callback_metrics"])

    def latest_metrics(self) -> dict[str, Any]:
        return self.callback_metrics

    def epochs_done(self) -> float:
        return self.current_epoch + self._reporter.batch / (self.num_training_batches or 1)

    def dump(self, *, weights_only: bool) -> Checkpoint:
        checkpoint = super().dump(weights_only=weights_only)
        if weights_only:
            self._best_shards = checkpoint.get("shards")
        return checkpoint

    def whole_checkpoint(self, *, weights_only: bool) -> Checkpoint:
        self.remove_old_shards()
        path = self.context.folder.checkpoint("last").with_name(f"{uuid.uuid4().hex[:8]}.shards")
        self.strategy.broadcast((path, weights_only))
        if checkpoint := self._save(path, weights_only):
            return checkpoint
        return {"global_step": self.global_step, "state_dict": {}, "shards": path.name}

    def remove_old_shards(self) -> None:
        folder = self.context.folder
        if found := list(folder.checkpoint("last").parent.glob("*.shards")):
            saved = [files.load_own(folder.checkpoint(name)) or {} for name in ("best", "last")]
            wanted = {self._best_shards, *(checkpoint.get("shards") for checkpoint in saved)}
            for path in (path for path in found if path.name not in wanted):
                (shutil.rmtree if path.is_dir() else Path.unlink)(path)

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Rank 0 may dump checkpoints in here, and the others wait to take their part in each."""
        stop = None
        try:
            yield
        except Interrupted as interrupted:  # on every rank at once
            stop = interrupted
        if self.is_global_zero:
            self.strategy.broadcast(None)
        else:
            while request := self.strategy.broadcast(None):
                self._save(*request)
        if stop:
            raise stop

    def _save(self, path: Path, weights_only: bool) -> Checkpoint | None:
        self.files.held[path] = None
        self.save_checkpoint(path, weights_only=weights_only)
        return self.files.held.pop(path)

    def _process_loader(self, loader: Any) -> Any:
        if self.training:
            self.count_iteration_in(loader)
            if isinstance(loader, Batches):
                loader = self._share_of(loader)
        return self._process(loader)

    def _share_of(self, batches: Batches) -> DataLoader[Any]:
        """Lightning splits only a DataLoader between its ranks."""
        rows: Any = range(len(batches.rows))
        ranks = self.distributed_sampler_kwargs if self._shares_batches else None
        sampler: DistributedSampler[int] = DistributedSampler(
            rows,
            **ranks or {"num_replicas": 1, "rank": 0},
            shuffle=batches.shuffle and not self.overfit_batches,
            seed=seed_for("order", self.context.seed, 0),
        )
        return DataLoader(
            rows,
            batches.batch_size,
            sampler=sampler,
            collate_fn=_Take(batches.rows),
            drop_last=batches.drop_last,
            num_workers=batches.num_workers,
        )


class _Take:
    def __init__(self, rows: Rows) -> None:
        self.rows = rows

    def __call__(self, indices: list[int]) -> Any:
        return self.rows.take(torch.tensor(indices))


class _Reporter(OwnCallback):
    """Tells the recorder what the exact loop would. It comes before the user's callbacks."""

    def __init__(self) -> None:
        self.batch = 0
        self._epoch: int | None = None
        self._before: dict[str, Any] = {}
        self._handler = signal.getsignal(signal.SIGTERM)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.put_back()
        trainer.tracker = watching.watch(trainer, trainer.tracker.ignored, with_layers=False)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handler)  # Lightning's would exit without saving

    on_sanity_check_start = on_validation_start = on_test_start = on_train_start

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        trainer.restore_attributes()
        self._end_epoch(trainer)
        # Or a resumed run would shuffle as in its first epoch.
        reseed(seed_for("epoch start", trainer.context.seed, trainer.current_epoch))

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, index: int) -> None:
        trainer.restore_attributes()  # Lightning does not start a resumed epoch again
        self._epoch, self.batch = trainer.current_epoch, index
        with trainer.together():
            trainer.recorder.settle(epoch=trainer.current_epoch, epoch_ended=False)
        if index % trainer.accumulate_grad_batches == 0:
            with trainer.together():
                trainer.recorder.between_steps()

    def on_validation_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._before = dict(trainer.callback_metrics)

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        latest = trainer.callback_metrics
        if not trainer.sanity_checking:
            trainer.recorder.validated(
                {k: v for k, v in latest.items() if v is not self._before.get(k)}
            )

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        trainer.restore_attributes()
        self._end_epoch(trainer)
        with trainer.together():
            trainer.recorder.save()

    def _end_epoch(self, trainer: Any) -> None:
        """Called from the next hook, as the module's `on_train_epoch_end` follows a callback's."""
        epoch, self._epoch, self.batch = self._epoch, None, 0
        if epoch is not None:
            with trainer.together():
                trainer.recorder.settle(epoch=epoch, epoch_ended=True)
