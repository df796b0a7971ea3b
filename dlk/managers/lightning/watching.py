"""Which objects of a Lightning run are watched for state that its checkpoint would not hold."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import LambdaCallback, ModelPruning
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from dlk.attributes.tracker import AttributeTracker
from dlk.registry.hooks import is_users, package_of

_LAYERS_OWN = {*vars(nn.Module())}
_LIGHTNINGS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule())} - _LAYERS_OWN
_LIGHTNINGS |= {"_origin_valid_data", "_origin_test_data", "_hparams_initial"}
_LIGHTNINGS -= {"_automatic_optimization"}
_SETTINGS = {
    *("accumulate_grad_batches", "gradient_clip_val", "gradient_clip_algorithm"),
    *("check_val_every_n_epoch", "val_check_interval", "limit_train_batches", "limit_val_batches"),
}
"""What users set on a Trainer as it trains."""


def watch(trainer: Any, ignored: list[str], *, with_layers: bool = True) -> AttributeTracker:
    """A tracker of the run as it stands. It is empty, and false, if all the code is dlk's."""
    module, datamodule = trainer.lightning_module, trainer.datamodule
    optimizers, schedulers = trainer.optimizers, [c.scheduler for c in trainer.lr_scheduler_configs]
    layers = dict(module.named_modules(prefix="imodel")) if with_layers else {"imodel": module}

    def skipped(holder: Any, keys: Iterable[str]) -> Collection[str]:
        if holder is module and not with_layers:
            return _LIGHTNINGS | _LAYERS_OWN
        if holder is module or holder is datamodule:
            return _LIGHTNINGS
        if holder is trainer:
            return {*keys} - _SETTINGS
        if isinstance(holder, Optimizer) and holder in optimizers:
            return "state", "param_groups", "defaults"
        if isinstance(holder, pl.Callback) and _is_saved_by_lightning(holder):
            return [key for key in keys if key[0] == "_" and key[:2] != "__"]
        return ["_iterator"] if isinstance(holder, DataLoader) else ()

    tracker = AttributeTracker(ignored, skipped, folder=trainer.context.folder.path)
    parts = [module, *filter(None, [datamodule]), *trainer.callbacks]
    is_ours = all(package_of(each) == "dlk" for each in parts)
    if is_ours and not any(map(is_users, [*layers.values(), *optimizers, *schedulers])):
        return tracker
    roots = layers | {f"optimizer{index}": each for index, each in enumerate(optimizers)}
    roots |= {f"callback{index}": each for index, each in enumerate(trainer.callbacks)}
    roots |= {f"scheduler{index}": each for index, each in enumerate(schedulers)}
    tracker.know({name: each for name, each in roots.items() if _is_saved(each)})
    tracker.know(dict(module.named_parameters(prefix="imodel")))
    for name, layer in layers.items():
        buffers = layer._buffers.keys() - layer._non_persistent_buffers_set
        tracker.know({f"{name}.{key}": layer._buffers[key] for key in sorted(buffers)})
    for each in filter(None, (module, datamodule)):
        _ = each.hparams  # or Lightning would add the attribute when it first saves
    roots["lr_lambdas"] = [each for s in schedulers for each in getattr(s, "lr_lambdas", ())]
    tracker.watch(roots | {"datamodule": datamodule, "trainer": trainer})
    return tracker


def _is_saved(part: Any) -> bool:
    return not is_users(part) and not isinstance(part, nn.Module | LambdaCallback | ModelPruning)


def _is_saved_by_lightning(callback: pl.Callback) -> bool:
    """Whether it builds on a callback that restores its private attributes in its own way."""
    bases = (base for base in type(callback).__mro__ if base is not pl.Callback)
    return any(package_of(base) == "lightning" and "state_dict" in vars(base) for base in bases)
