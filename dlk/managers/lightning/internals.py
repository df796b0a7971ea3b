"""Everything that touches Lightning's internals, which is why its version is pinned.

Lightning guesses, on a restart, where in its loops a checkpoint was taken, and loses batches,
validations and scheduler steps by it. The loop here saves only between two optimizer steps, when
nothing is pending, and so needs no guess: it puts the counters back and carries on.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any, Protocol
from unittest import mock

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.data import _set_sampler_epoch
from pytorch_lightning.loops import _FitLoop
from pytorch_lightning.trainer.connectors.logger_connector.result import _ResultMetric
from pytorch_lightning.utilities.model_helpers import is_overridden
from torchmetrics import Metric

from dlk.managers.lightning.loader import Replayed, resumable, seed_for
from dlk.seeding import reseed

_LOG_FLAGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")


class Journal(Protocol):
    """What the loop tells its owner."""

    def between_steps(self) -> None: ...
    def validated(self, metrics: dict[str, Any]) -> None: ...
    def settle(self, *, epoch: int, epoch_ended: bool, closing: bool = False) -> None: ...
    def save(self) -> None: ...
    def needs_validation(self) -> bool: ...


class Trainer(pl.Trainer):
    """Lightning's, with an exact loop. It leaves signals to dlk, and notes who reads the budget."""

    fit_loop: ExactLoop
    on_budget_read: Callable[[], None] = staticmethod(lambda: None)

    def __init__(self, seed: int, itersize: int | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.fit_loop = ExactLoop(self.fit_loop, seed, itersize)
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    @property
    def max_epochs(self) -> int | None:
        self._note_reader()
        return self.fit_loop.max_epochs

    @property
    def max_steps(self) -> int:
        self._note_reader()
        return self.fit_loop.max_steps

    @property
    def estimated_stepping_batches(self) -> int | float:
        self._note_reader()
        return super().estimated_stepping_batches

    def _note_reader(self) -> None:
        reader = sys._getframe(2).f_globals.get("__name__", "")
        if not reader.startswith("pytorch_lightning.") or reader.endswith("stochastic_weight_avg"):
            self.on_budget_read()

    @property
    def steps_per_iteration(self) -> float:
        """Optimizer steps in `itersize` samples, or in an epoch without it."""
        loop = self.fit_loop
        loop.setup_data()
        return (loop.batches_per_iteration or loop.max_batches) / self.accumulate_grad_batches

    def dump(self, *, weights_only: bool) -> dict[str, Any]:
        # A callback, such as weight averaging, may change which weights are saved.
        is_edited = any(is_overridden("on_save_checkpoint", c) for c in self.callbacks)  # type: ignore[attr-defined]
        checkpoint = self._checkpoint_connector.dump_checkpoint(weights_only and not is_edited)
        if weights_only:
            for key in ("loops", "callbacks", "optimizer_states", "lr_schedulers"):
                checkpoint.pop(key, None)
            checkpoint.pop("current_model_state", None)
        return checkpoint

    def latest_metrics(self) -> dict[str, Any]:
        return self._logger_connector._callback_metrics


class ExactLoop(_FitLoop):
    journal: Journal
    resumed_state: dict[str, Any] | None = None
    """What `unsaved_state` returned on this rank when the checkpoint was taken."""

    def __init__(self, stock: _FitLoop, seed: int, itersize: int | None) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = stock.epoch_loop
        self.seed, self.itersize = seed, itersize
        self.batches_per_iteration: float | None = None

    @property
    def loaders(self) -> list[Replayed]:
        return self._combined_loader.flattened if self._combined_loader else []

    @property
    def mid_epoch(self) -> bool:
        return self.epoch_progress.total.ready > self.epoch_progress.total.completed

    def fraction_done(self) -> float | None:
        batch = self.epoch_loop.batch_progress.current.completed if self.mid_epoch else 0
        epochs = self.trainer.current_epoch + batch / self.max_batches
        spent = ((epochs, self.max_epochs or -1), (self.trainer.global_step, self.max_steps))
        return max((used / limit for used, limit in spent if limit > 0), default=None)

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            with mock.patch.object(self.trainer.strategy, "process_dataloader", self._wrap):
                super().setup_data()

    def _wrap(self, loader: Any) -> Replayed:
        trainer = self.trainer
        if self.itersize:
            batch_size = getattr(loader, "batch_size", None)
            if not batch_size:
                raise ValueError("itersize needs a training loader that has a batch_size")
            self.batches_per_iteration = self.itersize / (batch_size * trainer.world_size)
            trainer.val_check_interval = math.ceil(self.batches_per_iteration)
        return resumable(loader, self.seed, trainer.global_rank, trainer.world_size)

    def run(self) -> None:
        self.setup_data()
        if self.trainer.limit_train_batches == 0 or self.max_batches == 0:
            raise ValueError("the training loader gives no batches")
        validation = self.epoch_loop.val_loop
        for loop in (self, self.epoch_loop, validation):
            loop.on_iteration_done()  # forget that this is a restart
        torch.set_grad_enabled(True)
        self.on_run_start()
        if self.resumed_state:
            self._put_back(self.resumed_state)
        stock_run = validation.run
        validation.run = lambda: self._report_validation(stock_run())  # type: ignore[method-assign]
        try:
            self._run_epochs()
        finally:
            del validation.run
            for loader in self.loaders:
                loader.close()
        self.on_run_end()

    def _run_epochs(self) -> None:
        was_cut = False
        while self.mid_epoch or not self.done:
            if not self.mid_epoch:
                self.journal.between_steps()
                self._reseed("epoch start")
                self.on_advance_start()
                self.epoch_loop.reset()
            epoch = self.trainer.current_epoch
            was_cut = self._run_batches()
            if was_cut:
                # A larger `max_steps` must find the epoch still open.
                self.journal.settle(epoch=epoch, epoch_ended=False)
                self.journal.save()
                self._validate_last_weights()
            self._reseed("epoch end")
            self.on_advance_end()
            self.journal.settle(epoch=epoch, epoch_ended=True, closing=was_cut)
        if not was_cut:
            self.journal.save()
            self._validate_last_weights()
            last_epoch = max(self.trainer.current_epoch - 1, 0)
            self.journal.settle(epoch=last_epoch, epoch_ended=False, closing=True)

    def _run_batches(self) -> bool:
        """Finish the epoch, and say whether `max_steps` cut it short."""
        trainer, steps, fetcher = self.trainer, self.epoch_loop, self._data_fetcher
        assert fetcher is not None
        progress = steps.batch_progress.current
        entered_at = progress.ready
        for loader in self.loaders:
            _set_sampler_epoch(loader, trainer.current_epoch)
            loader.enter(trainer.current_epoch, entered_at)
        iter(fetcher)
        fetcher.fetched += entered_at
        while not steps.done:
            if progress.ready > entered_at:
                self.journal.settle(epoch=trainer.current_epoch, epoch_ended=False)
                if progress.ready % trainer.accumulate_grad_batches == 0:
                    self.journal.between_steps()
            try:
                steps.advance(fetcher)
                steps.on_advance_end(fetcher)
            except StopIteration:
                return False
        return not steps._num_ready_batches_reached() and not trainer.should_stop

    def _validate_last_weights(self) -> None:
        """Steps taken since the last validation would otherwise be wasted."""
        trainer = self.trainer
        if trainer.enable_validation and self.journal.needs_validation():
            self._reseed("last validation")
            first_loop_iter = trainer._logger_connector._first_loop_iter
            trainer.validating = True
            self.epoch_loop.val_loop.run()
            trainer.training = True
            trainer._logger_connector._first_loop_iter = first_loop_iter

    def _report_validation(self, logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
        if logged:
            self.journal.validated({key: each[key] for each in logged for key in each})
        return logged

    def _reseed(self, purpose: str) -> None:
        trainer = self.trainer
        reseed(seed_for(purpose, self.seed, trainer.current_epoch, 0, trainer.global_rank))

    def unsaved_state(self) -> dict[str, Any]:
        """What a Lightning checkpoint leaves out, and the rest of the run depends on."""
        trainer, module = self.trainer, self.trainer.lightning_module
        modules = dict(module.named_modules())
        logged = self.epoch_loop._results.values()
        state = {
            "should_stop": trainer.should_stop,
            "callback_metrics": dict(trainer._logger_connector._callback_metrics),
            "frozen": [name for name, p in module.named_parameters() if not p.requires_grad],
            "in_eval_mode": [name for name, each in modules.items() if not each.training],
            "metrics": {
                name: {"_update_count": each._update_count, **each.metric_state}
                for name, each in modules.items()
                if isinstance(each, Metric)
            },
            "logged": [_describe(each) for each in logged if not each.has_reset],
        }
        return pl.utilities.move_data_to_device(state, torch.device("cpu"))  # type: ignore[no-any-return]

    def _put_back(self, saved: dict[str, Any]) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        state = pl.utilities.move_data_to_device(saved, module.device)
        trainer.should_stop = state["should_stop"]
        connector = trainer._logger_connector
        connector._callback_metrics.update(state["callback_metrics"])
        if self.mid_epoch:
            connector._first_loop_iter = False  # or the next `log` would reset the epoch's sums
        frozen, in_eval_mode = set(state["frozen"]), set(state["in_eval_mode"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
        for name, each in module.named_modules():
            each.training = name not in in_eval_mode
            for key, value in state["metrics"].get(name, {}).items():
                setattr(each, key, value)
        results = self.epoch_loop._results
        results.dataloader_idx = None
        for entry in state["logged"]:
            call, sums = entry["call"], entry["sums"]
            value = sums["value"] if sums else module.get_submodule(call["metric_attribute"])
            results.log(**call, value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce)
            vars(results[f"{call['fx']}.{call['name']}"]).update(sums)


def _describe(logged: _ResultMetric) -> dict[str, Any]:
    """The `log` call that made an epoch's running value, and its sums so far."""
    meta = logged.meta
    call = {key: getattr(meta, key) for key in ("fx", "name", "metric_attribute", *_LOG_FLAGS)}
    call["reduce_fx"] = meta.reduce_fx.__name__
    call["sync_dist"], call["rank_zero_only"] = meta.sync.should, meta.sync.rank_zero_only
    sums = {"_forward_cache": logged._forward_cache, **logged.metric_state}
    return {"call": call, "sums": sums if logged.is_tensor else {}}
