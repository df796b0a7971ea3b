"""A member's checkpoints, laid out as a solo run's, so that either can continue the other."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from torch import Tensor

from dlk.runs.context import RunContext
from dlk.weights import frozen, tensors
from dlk.weights.files import Checkpoint

_STAGES = ("ready", "completed", "started", "processed")


class MemberState:
    """What a member's checkpoint is made from, and restored to."""

    context: RunContext
    imodel: torch.nn.Module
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


def dump_weights(member: MemberState) -> Checkpoint:
    """The weights are copies: saving a view would save the whole stack behind it."""
    return {
        "epoch": -(-member.step // member.batches),
        "global_step": member.step,
        "pytorch-lightning_version": pl.__version__,
        "state_dict": tensors.copied(member.imodel.state_dict()),
    }


def dump(member: MemberState) -> Checkpoint:
    imodel = member.imodel
    train_loss = {
        "_update_count": member.batch,
        "total": _copy(member.loss_total),
        "weight": torch.tensor(member.loss_items),
    }
    rank = {
        "should_stop": member.should_stop,
        "callback_metrics": member.latest,
        "frozen": [name for name, each in imodel.named_parameters() if not each.requires_grad],
        "in_eval_mode": [name for name, each in imodel.named_modules() if not each.training],
        "metrics": {"train_loss": train_loss},
        "logged": [],
    }
    ours = {
        "validation_keys": sorted(member.latest.keys() - {"train_loss"}),
        "validated_step": member.validated_step,
        "ranks": [rank],
    }
    return dump_weights(member) | {
        "epoch": member.epoch,
        "loops": {"fit_loop": _fit_loop(member)},
        "callbacks": {stopper.state_key: stopper.state_dict() for stopper in member.stoppers},
        "optimizer_states": [_optimizer(member)],
        "lr_schedulers": [member.scheduler.state_dict()] if member.scheduler else [],
        "dlk": ours,
    }


def restore(member: MemberState, last: Checkpoint) -> None:
    path = member.context.folder.checkpoint("last")
    member.imodel.load_state_dict(frozen.whole(last, path, member.imodel.state_dict()))
    member.optimizer.load_state_dict(last["optimizer_states"][0])
    if member.scheduler:
        member.scheduler.load_state_dict(last["lr_schedulers"][0])
    for stopper in member.stoppers:
        stopper.load_state_dict(last["callbacks"][stopper.state_key])
    rank = last["dlk"]["ranks"][0]
    member.step, member.validated_step = last["global_step"], last["dlk"]["validated_step"]
    member.should_stop, member.latest = rank["should_stop"], dict(rank["callback_metrics"])
    member.loss_total.copy_(rank["metrics"]["train_loss"]["total"])
    member.loss_items = int(rank["metrics"]["train_loss"]["weight"])


def _optimizer(member: MemberState) -> dict[str, Any]:
    dumped: dict[str, Any] = member.optimizer.state_dict()
    counts = isinstance(member.optimizer, torch.optim.Adam)
    # A cyclic schedule gives momentum to an optimizer that was made without.
    has_state = counts or any(group["momentum"] for group in member.optimizer.param_groups)
    dumped["state"] = {
        index: {key: _copy(value) for key, value in state.items()}
        | ({"step": torch.tensor(float(member.step))} if counts else {})
        for index, state in dumped["state"].items()
        if has_state
    }
    return dumped


def _fit_loop(member: MemberState) -> dict[str, Any]:
    """Lightning's counters, as they stand between two steps."""
    step, epoch = member.step, member.epoch
    in_epoch = member.batch or min(step, member.batches)
    begun = epoch + bool(member.batch)
    epochs = {"ready": begun, "started": begun, "processed": epoch, "completed": epoch}

    def progress(total: int, current: int, stages: int) -> dict[str, Any]:
        names = _STAGES[:stages]
        return {"total": dict.fromkeys(names, total), "current": dict.fromkeys(names, current)}

    optimizer = {"step": progress(step, in_epoch, 2), "zero_grad": progress(step, in_epoch, 3)}
    is_last = {"is_last_batch": in_epoch == member.batches}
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


def _copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
