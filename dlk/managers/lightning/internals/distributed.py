"""Which rank sees which batches, in a run on several devices."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.trainer.states import RunningStage
from torchmetrics import Metric

from dlk.managers.lightning.internals.base import ExactBase
from dlk.managers.lightning.internals.patching import patched
from dlk.managers.lightning.loader import is_whole

_GATHERING = {"all_gather", "all_gather_object", "all_reduce", "gather_object"}


def with_distributed_sampler(trainer: ExactBase, loader: Any) -> Any:
    """A training DataLoader as Lightning would rebuild it for this rank."""
    prepare: Any = trainer._data_connector._prepare_dataloader
    with patched(trainer._accelerator_connector, use_distributed_sampler=True):
        shared = prepare(loader, shuffle=True, mode=RunningStage.TRAINING)
    for owner in (shared, shared.batch_sampler):
        if hasattr(getattr(owner, "sampler", None), "seed"):
            owner.sampler.seed = trainer.context.seed
    return shared


@contextlib.contextmanager
def validating(trainer: ExactBase) -> Iterator[None]:
    """Every rank takes the whole split, so that no metric counts a padded repeat.

    If the user's code splits it or gathers from the ranks, all goes as under a stock Trainer.
    """
    loop, module = trainer.fit_loop.epoch_loop.val_loop, trainer.lightning_module

    def whole() -> list[bool]:
        loop.setup_data()
        return [is_whole(each) for each in getattr(loop._combined_loader, "flattened", ())]

    with contextlib.ExitStack() as patches:
        if trainer.shares_batches and any(whole()) and (not all(whole()) or _gathers(module)):
            patches.enter_context(
                patched(trainer._accelerator_connector, use_distributed_sampler=True)
            )
            loop._combined_loader = None
        if trainer.shares_batches and all(whole()):  # a sum over the ranks would double
            patches.enter_context(patched(trainer.strategy, reduce=_unreduced))
            for each in module.modules():
                if isinstance(each, Metric):
                    patches.enter_context(patched(each, _to_sync=False, sync_on_compute=False))
        yield


def _gathers(module: pl.LightningModule) -> bool:
    classes = type(module).__mro__
    own = classes[: classes.index(pl.LightningModule)]
    methods = [inspect.unwrap(f) for each in own for f in vars(each).values() if callable(f)]
    codes = [method.__code__ for method in methods if hasattr(method, "__code__")]
    for code in codes:  # it grows by the comprehensions and functions inside each
        codes += filter(inspect.iscode, code.co_consts)
    return any(_GATHERING.intersection(code.co_names) for code in codes)


def _unreduced(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value
