"""A faster training step, for a module that listens to no hook on each batch."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loops.fetchers import _PrefetchDataFetcher
from pytorch_lightning.plugins import Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities import move_data_to_device

from dlk.managers.lightning.internals.logs import QuickLog
from dlk.managers.lightning.internals.patching import patched
from dlk.managers.lightning.trainer import OwnCallback, Trainer
from dlk.optim.quick import quick_step
from dlk.registry.hooks import is_users, overrides

TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_BATCH_HOOKS = (
    *TRANSFER_HOOKS,
    "on_train_batch_start",
    "on_before_zero_grad",
    "optimizer_zero_grad",
    "on_before_backward",
    "backward",
    "on_after_backward",
    "on_before_optimizer_step",
    "configure_gradient_clipping",
    "optimizer_step",
    "on_train_batch_end",
)


def listener(trainer: Trainer, hooks: Iterable[str]) -> str:
    """Who has one of these hooks, in words that follow "because"; or ""."""
    callbacks = (each for each in trainer.callbacks if not isinstance(each, OwnCallback))
    owners: list[Any] = [(trainer.lightning_module, pl.LightningModule)]
    owners += [(trainer.datamodule, pl.LightningDataModule)] * (trainer.datamodule is not None)
    for owner, base in (*owners, *((each, pl.Callback) for each in callbacks)):
        own, kind = vars(owner), type(owner)
        for hook in hooks:  # this is asked in each epoch, so the usual answer comes first
            may_have = hook in own or getattr(kind, hook, None) is not getattr(base, hook, None)
            if may_have and overrides(owner, hook):
                return f"{kind.__name__} has the hook {hook}"
    return ""


class LeanStep:
    """Lightning's training step, without the two dozen hook calls that nobody listens to.

    It does the same arithmetic in the same order, in about a third of the time for a small model.
    """

    @staticmethod
    def obstacle(trainer: Trainer) -> str:
        """Why Lightning's own step is needed, in words that follow "because"; or ""."""
        if not trainer.lightning_module.automatic_optimization:
            return "it optimises by hand"
        if not _needs_no_closure(optimizer := trainer.optimizers[0]):
            return f"its {type(optimizer).__name__} may need to call the step itself"
        if not torch.is_grad_enabled() or trainer.fit_loop._skip_backward:
            return "it takes no gradients"
        for part, plain in (
            (trainer.strategy, SingleDeviceStrategy),
            (trainer.precision_plugin, Precision),
            (trainer.profiler, PassThroughProfiler),  # type: ignore[attr-defined]
            (trainer.fit_loop._data_fetcher, _PrefetchDataFetcher),
        ):
            if type(part) is not plain:
                return f"it trains with Lightning's {type(part).__name__}"
        return listener(trainer, _BATCH_HOOKS)

    def __init__(self, trainer: Trainer, *, moves_batches: bool) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.steps, self.optimizer = trainer.fit_loop.epoch_loop, trainer.optimizers[0]
        self.step = quick_step(self.optimizer)
        self.in_step = QuickLog(trainer, "training_step").in_step
        self.device = trainer.strategy.root_device
        self.moves_batches = moves_batches or self.device.type != "cpu"
        self.takes_index = trainer.takes_index("training_step")

    def __call__(self, fetcher: Any) -> None:
        steps, connector = self.steps, self.trainer._logger_connector
        if self.trainer.optimizers[0] is not self.optimizer:  # the module has replaced it
            steps.advance(fetcher)
            return
        progress = steps.batch_progress
        batch, index = next(fetcher)[0], progress.current.ready
        progress.is_last_batch = fetcher.done
        if self.moves_batches:
            batch = move_data_to_device(batch, self.device)
        progress.increment_ready()
        connector.on_batch_start(batch)
        if batch is not None:
            progress.increment_started()
            self._train_on(batch, index)
        progress.increment_processed()
        if self.trainer.lr_scheduler_configs:
            steps.update_lr_schedulers("step", update_plateau_schedulers=False)
            if steps._num_ready_batches_reached():
                steps.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if not all(logged.has_reset for logged in steps._results.values()):
            connector.on_batch_end()
        progress.increment_completed()
        if self.trainer.loggers:
            connector.update_train_step_metrics()

    def _train_on(self, batch: Any, index: int) -> None:
        trainer, module = self.trainer, self.module
        with patched(module, **self.in_step):
            output = module.training_step(*(batch, index)[: 1 + self.takes_index])
        loss = output["loss"] if isinstance(output, Mapping) else output
        window = trainer.accumulate_grad_batches
        if index % window == 0:
            for group in self.optimizer.param_groups:
                for parameter in group["params"]:
                    parameter.grad = None
        if loss is not None:
            (loss if window == 1 else loss / window).backward()
        if window > 1 and self.steps._should_accumulate():
            return
        counter = self.steps.automatic_optimization.optim_progress.optimizer.step
        counter.increment_ready()
        if trainer.gradient_clip_val:
            clipping = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
            module.clip_gradients(self.optimizer, *clipping)
        self.step()
        counter.increment_completed()


def _needs_no_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Lightning runs the forward pass inside `step`, and so after whatever is hooked before it."""
    own_step = vars(optimizer).get("step")
    return (
        not is_users(optimizer)
        and not isinstance(optimizer, torch.optim.LBFGS)
        and not optimizer._optimizer_step_pre_hooks
        and (own_step is None or hasattr(own_step, "_wrapped_by_lr_sched"))
    )


def try_out() -> None:
    """Raises if Lightning's fetcher or its module lacks what a step uses."""
    operator.attrgetter("fetched", "done", "_start_profiler", "_stop_profiler")(
        _PrefetchDataFetcher()
    )
    operator.attrgetter("_current_fx_name", "_compiler_ctx")(pl.LightningModule())
