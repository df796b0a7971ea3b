"""What a Lightning checkpoint leaves out, and the rest of a run depends on."""

from __future__ import annotations

from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging
from pytorch_lightning.trainer.connectors.logger_connector.result import (
    _ResultCollection,
    _ResultMetric,
)
from pytorch_lightning.utilities import move_data_to_device
from torchmetrics import Metric

from dlk.errors import ConfigError
from dlk.managers.lightning.internals.base import ExactBase

_LOG_FLAGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_ON_DEVICE = ("callback_metrics", "metrics", "gradients", "logged")
SCHEDULERS = "trainer.lr_scheduler_configs"


def capture(trainer: ExactBase) -> dict[str, Any]:
    module = trainer.lightning_module
    names = {parameter: name for name, parameter in module.named_parameters()}
    logged = trainer.fit_loop.epoch_loop._results.values()
    state = {
        "should_stop": trainer.should_stop,
        "callback_metrics": dict(trainer.latest_metrics()),
        "frozen": [name for parameter, name in names.items() if not parameter.requires_grad],
        "in_eval_mode": [name for name, each in module.named_modules() if not each.training],
        "metrics": {  # of a built-in imodel, whose attributes are not tracked
            name: {"_update_count": each._update_count, **each.metric_state}
            for name, each in module.named_modules()
            if isinstance(each, Metric) and not trainer.tracker
        },
        "gradients": {  # manual optimisation may keep them from one batch to the next
            name: parameter.grad
            for parameter, name in names.items()
            if not module.automatic_optimization and parameter.grad is not None
        },
        "logged": [_describe(each) for each in logged if not each.has_reset],
    }
    optimizers = [
        {
            "kind": type(optimizer).__name__,
            "groups": [list(map(names.get, group["params"])) for group in optimizer.param_groups],
        }
        for optimizer in trainer.optimizers
    ]
    return move_data_to_device(state, torch.device("cpu")) | {
        "optimizers": optimizers,
        "groups_before_epoch": trainer.fit_loop.groups_before_epoch,
    }


def beyond_saving(trainer: ExactBase) -> dict[str, Any]:
    """A summary of what no checkpoint brings back, by name. A run that changes one cannot go on."""
    schedulers = [type(config.scheduler) for config in trainer.lr_scheduler_configs]
    if any(isinstance(each, StochasticWeightAveraging) for each in trainer.callbacks):
        schedulers = []  # it puts its own in again
    parameters = trainer.lightning_module.named_parameters(prefix="imodel")
    return {
        "trainer.optimizers": [*map(type, trainer.optimizers)],
        SCHEDULERS: schedulers,
        "trainer.fit_loop": (trainer.fit_loop.max_epochs, trainer.fit_loop.max_steps),
        **{f"{name}.hooks": len(p._backward_hooks) for name, p in parameters if p._backward_hooks},
    }


def put_back(trainer: ExactBase, saved: dict[str, Any]) -> None:
    module, loop = trainer.lightning_module, trainer.fit_loop
    state = move_data_to_device({key: saved.get(key, {}) for key in _ON_DEVICE}, module.device)
    trainer.should_stop = saved["should_stop"]
    trainer.latest_metrics().update(state["callback_metrics"])
    if loop.mid_epoch:  # or the next `log` would reset the epoch's sums
        trainer._logger_connector._first_loop_iter = False
    frozen, in_eval_mode = set(saved["frozen"]), set(saved["in_eval_mode"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
        parameter.grad = state["gradients"].get(name)
    for name, each in module.named_modules():
        each.training = name not in in_eval_mode
        for key, value in state["metrics"].get(name, {}).items():
            setattr(each, key, value)
    results = loop.epoch_loop._results
    results.dataloader_idx = None
    for entry in state["logged"]:
        made, sums = entry["call"], entry["sums"]
        value = sums["value"] if sums else module.get_submodule(made["metric_attribute"])
        results.log(**made, value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce)
        vars(results[f"{made['fx']}.{made['name']}"]).update(sums)
    for callback in trainer.callbacks:
        if isinstance(callback, StochasticWeightAveraging):  # it ends by reading this, unsaved
            vars(callback).setdefault("_accumulate_grad_batches", trainer.accumulate_grad_batches)


def regroup(trainer: pl.Trainer, saved: dict[str, Any]) -> None:
    """Give the optimizers the parameter groups that the user's code has added on the way."""
    parameters = dict(trainer.lightning_module.named_parameters())
    for optimizer, was in zip(trainer.optimizers, saved.get("optimizers", ()), strict=False):
        if was["kind"] != type(optimizer).__name__:
            raise ConfigError(
                f"This run cannot be resumed: it begins with {type(optimizer).__name__}, and its "
                f"code had replaced that by {was['kind']}. Train it anew with --restart."
            )
        groups = optimizer.param_groups
        del groups[len(was["groups"]) :]
        for index, names in enumerate(was["groups"]):
            if all(name in parameters for name in names):
                added = groups[index] if index < len(groups) else optimizer.defaults
                groups[index : index + 1] = [added | {"params": [*map(parameters.get, names)]}]


def _describe(logged: _ResultMetric) -> dict[str, Any]:
    """The `log` call that made an epoch's running value, and its sums so far."""
    meta = logged.meta
    made = {key: getattr(meta, key) for key in ("fx", "name", "metric_attribute", *_LOG_FLAGS)}
    made["reduce_fx"] = meta.reduce_fx.__name__
    made["sync_dist"], made["rank_zero_only"] = meta.sync.should, meta.sync.rank_zero_only
    sums = {"_forward_cache": logged._forward_cache, **logged.metric_state}
    return {"call": made, "sums": sums if logged.is_tensor else {}}


def try_out() -> None:
    """Raises if Lightning keeps logged values in another way."""
    results, value = _ResultCollection(training=True), torch.zeros(())
    results.log("training_step", "loss", value, batch_size=1)
    logged = results["training_step.loss"]
    if not logged.has_reset:
        results.log(**_describe(logged)["call"], value=logged.value, batch_size=1)
