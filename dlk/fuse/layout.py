"""A plain run's checkpoints, laid out as a Trainer's, so that either can continue the other."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from dlk.runs.context import RunContext
from dlk.weights import frozen
from dlk.weights.files import Checkpoint

_STAGES = ("ready", "completed", "started", "processed")


class PlainState:
    """What a plain run's checkpoint is made from, and restored to."""

    context: RunContext
    imodel: Any
    optimizer: Any
    scheduler: Any
    stoppers: list[Any]
    batches: int
    loss_total: Tensor
    latest: dict[str, Tensor]
    """Lightning's `callback_metrics`."""
    step = loss_items = 0
    validated_step: int | None = None
    should_stop = False

    @property
    def epoch(self) -> int:
        return self.step // self.batches

    @property
    def batch(self) -> int:
        return self.step % self.batches


def dump_weights(run: PlainState) -> Checkpoint:
    return {
        "epoch": -(-run.step // run.batches),
        "global_step": run.step,
        "pytorch-lightning_version": pl.__version__,
        "state_dict": run.imodel.state_dict(),
    }


def dump(run: PlainState) -> Checkpoint:
    imodel = run.imodel
    train_loss = {
        "_update_count": run.batch,
        "total": run.loss_total.to("cpu", copy=True),
        "weight": torch.tensor(run.loss_items),
    }
    rank = {
        "should_stop": run.should_stop,
        "callback_metrics": run.latest,
        "frozen": [name for name, each in imodel.named_parameters() if not each.requires_grad],
        "in_eval_mode": [name for name, each in imodel.named_modules() if not each.training],
        "metrics": {"train_loss": train_loss},
        "logged": [],
    }
    ours = {
        "validation_keys": sorted(run.latest.keys() - {"train_loss"}),
        "validated_step": run.validated_step,
        "ranks": [rank],
    }
    return dump_weights(run) | {
        "epoch": run.epoch,
        "loops": {"fit_loop": _fit_loop(run)},
        "callbacks": {stopper.state_key: stopper.state_dict() for stopper in run.stoppers},
        "optimizer_states": [run.optimizer.state_dict()],
        "lr_schedulers": [run.scheduler.state_dict()] if run.scheduler else [],
        "dlk": ours,
    }


def restore(run: PlainState, last: Checkpoint) -> None:
    path = run.context.folder.checkpoint("last")
    run.imodel.load_state_dict(frozen.whole(last, path, run.imodel.state_dict()))
    run.optimizer.load_state_dict(last["optimizer_states"][0])
    if run.scheduler:
        run.scheduler.load_state_dict(last["lr_schedulers"][0])
    for stopper in run.stoppers:
        stopper.load_state_dict(last["callbacks"][stopper.state_key])
    rank = last["dlk"]["ranks"][0]
    run.step, run.validated_step = last["global_step"], last["dlk"]["validated_step"]
    run.should_stop, run.latest = rank["should_stop"], dict(rank["callback_metrics"])
    run.loss_total.copy_(rank["metrics"]["train_loss"]["total"])
    run.loss_items = int(rank["metrics"]["train_loss"]["weight"])


def _fit_loop(run: PlainState) -> dict[str, Any]:
    """Lightning's counters, as they stand between two steps."""
    step, epoch = run.step, run.epoch
    in_epoch = run.batch or min(step, run.batches)
    begun = epoch + bool(run.batch)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}

    def progress(total: int, current: int, stages: int) -> dict[str, Any]:
        names = _STAGES[:stages]
        return {"total": dict.fromkeys(names, total), "current": dict.fromkeys(names, current)}

    optimizer = {"step": progress(step, in_epoch, 2), "zero_grad": progress(step, in_epoch, 3)}
    is_last = {"is_last_batch": in_epoch == run.batches}
    return {
        "state_dict": {},
        "epoch_progress": {"total": epochs, "current": dict(epochs)},
        "epoch_loop.state_dict": {"_batches_that_stepped": step},
        "epoch_loop.batch_progress": progress(step, in_epoch, 4) | is_last,
        "epoch_loop.scheduler_progress": progress(0, 0, 2),
        "epoch_loop.automatic_optimization.state_dict": {},
        "epoch_loop.automatic_optimization.optim_progress": {"optimizer": optimizer},
        "epoch_loop.manual_optimization.state_dict": {},
        "epoch_loop.manual_optimization.optim_step_progress": progress(0, 0, 2),
        "epoch_loop.val_loop.state_dict": {},
        "epoch_loop.val_loop.batch_progress": progress(0, 0, 4) | {"is_last_batch": False},
    }
