"""Everything that touches Lightning's internals, which is why its version is pinned.

Lightning guesses, on a restart, where in its loops a checkpoint was taken, and loses batches,
validations and scheduler steps by it. The loop here saves only between two optimizer steps, when
nothing is pending, and so needs no guess: it puts the counters back and carries on.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import pytorch_lightning as pl
import torch
from lightning_fabric.utilities.data import _set_sampler_epoch
from pytorch_lightning.loops import _FitLoop
from pytorch_lightning.loops.fetchers import _PrefetchDataFetcher
from pytorch_lightning.plugins import Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.trainer import call
from pytorch_lightning.trainer.connectors.logger_connector.result import (
    _ResultCollection,
    _ResultMetric,
)
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.model_helpers import is_overridden
from torchmetrics import Metric

from dlk.managers.lightning.loader import Replayed, resumable, seed_for
from dlk.process.seeds import reseed

_LOG_FLAGS = ("prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_BATCH_HOOKS = (
    "on_before_batch_transfer",
    "transfer_batch_to_device",
    "on_after_batch_transfer",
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
    callbacks: list[pl.Callback]
    datamodule: pl.LightningDataModule | None
    reload_dataloaders_every_n_epochs: int
    on_budget_read: Callable[[], None] = staticmethod(lambda: None)
    after_setup: Callable[[pl.LightningModule], None] | None = None
    """Called when `setup` and `configure_model` have made the layers, before any resume."""

    def __init__(self, seed: int, itersize: int | None, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.fit_loop = ExactLoop(self.fit_loop, seed, itersize)
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        restore = self._checkpoint_connector._restore_modules_and_callbacks

        def set_up_and_restore(*arguments: Any) -> None:
            if self.after_setup:
                self.after_setup(self.lightning_module)
            restore(*arguments)

        vars(self._checkpoint_connector)["_restore_modules_and_callbacks"] = set_up_and_restore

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
        # The module's own hook may expect all that it would find in any checkpoint.
        weights_only &= not is_overridden("on_load_checkpoint", self.lightning_module)
        # A callback, such as weight averaging, may change which weights are saved.
        is_edited = any(is_overridden("on_save_checkpoint", c) for c in self.callbacks)
        checkpoint = self._checkpoint_connector.dump_checkpoint(weights_only and not is_edited)
        if weights_only:
            for key in ("loops", "callbacks", "optimizer_states", "lr_schedulers"):
                checkpoint.pop(key, None)
            checkpoint.pop("current_model_state", None)
        return checkpoint

    def latest_metrics(self) -> dict[str, Any]:
        return self._logger_connector._callback_metrics


class ExactLoop(_FitLoop):
    trainer: Trainer
    journal: Journal
    resumed: tuple[dict[str, Any], dict[str, Any]] | None = None
    """The checkpoint, and what `unsaved_state` returned on this rank when it was taken."""

    def __init__(self, stock: _FitLoop, seed: int, itersize: int | None) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = stock.epoch_loop
        self.seed, self.itersize = seed, itersize
        self.batches_per_iteration: float | None = None
        self.epoch_loop._results = _Results(training=True)
        self.epoch_loop.val_loop._results = _Results(training=False)

    @property
    def loaders(self) -> list[Replayed]:
        return [] if self._combined_loader is None else self._combined_loader.flattened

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
            # A resumed run must build the loader as it was built when last reloaded.
            every, epoch = (
                self.trainer.reload_dataloaders_every_n_epochs,
                self.trainer.current_epoch,
            )
            self._built_in_epoch = epoch - epoch % every if every else 0
            reseed(seed_for("loader", self.seed, self._built_in_epoch))
            with _patched(self.trainer.strategy, process_dataloader=self._wrap):
                super().setup_data()
            self._last_train_dl_reload_epoch = self._built_in_epoch

    def _wrap(self, loader: Any) -> Replayed:
        trainer = self.trainer
        if self.itersize:
            batch_size = getattr(loader, "batch_size", None)
            if not batch_size:
                raise ValueError("itersize needs a training loader that has a batch_size")
            self.batches_per_iteration = self.itersize / (batch_size * trainer.world_size)
            trainer.val_check_interval = math.ceil(self.batches_per_iteration)
        return resumable(
            loader, self.seed, self._built_in_epoch, trainer.global_rank, trainer.world_size
        )

    def run(self) -> None:
        self.setup_data()
        if self.trainer.limit_train_batches == 0 or self.max_batches == 0:
            raise ValueError("the training loader gives no batches")
        validation = self.epoch_loop.val_loop
        for loop in (self, self.epoch_loop, validation):
            loop.on_iteration_done()  # forget that this is a restart
        torch.set_grad_enabled(True)
        self.on_run_start()
        if self.resumed:
            (checkpoint, state), self.resumed = self.resumed, None
            if self.mid_epoch:
                self._replay_epoch_start(checkpoint)
            self._put_back(state)
            del checkpoint, state
        try:
            with _patched(validation, run=functools.partial(self._validate, validation.run)):
                self._run_epochs()
        finally:
            for loader in self.loaders:
                loader.close()
        self.on_run_end()

    def _run_epochs(self) -> None:
        was_cut = False
        while self.mid_epoch or not self.done:
            if not self.mid_epoch:
                self.journal.between_steps()
                self.setup_data()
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
        advance = LeanStep(trainer) if LeanStep.suffices(trainer) else steps.advance
        while not steps.done:
            if progress.ready > entered_at:
                self.journal.settle(epoch=trainer.current_epoch, epoch_ended=False)
                if progress.ready % trainer.accumulate_grad_batches == 0:
                    self.journal.between_steps()
            try:
                advance(fetcher)
                steps.on_advance_end(fetcher)
            except StopIteration:
                return False
        return not steps._num_ready_batches_reached() and not trainer.should_stop

    def _validate_last_weights(self) -> None:
        """Steps taken since the last validation would otherwise be wasted."""
        trainer = self.trainer
        if trainer.enable_validation and self.journal.needs_validation():
            first_loop_iter = trainer._logger_connector._first_loop_iter
            trainer.validating = True
            self.epoch_loop.val_loop.run()
            trainer.training = True
            trainer._logger_connector._first_loop_iter = first_loop_iter

    def _validate(self, run: Callable[[], list[dict[str, Any]]]) -> list[dict[str, Any]]:
        trainer, loop = self.trainer, self.epoch_loop.val_loop
        seed = seed_for("validation", self.seed, trainer.current_epoch, trainer.global_step)
        on_run_start = loop.on_run_start

        def start() -> None:
            reseed(seed)  # again, as only the first iterator of persistent workers draws a number
            on_run_start()

        with contextlib.ExitStack() as patches:
            patches.enter_context(_patched(loop, on_run_start=start))
            if trainer.world_size > 1:  # each rank sees the whole split, so a sum would double
                patches.enter_context(_patched(trainer.strategy, reduce=_unreduced))
                for each in trainer.lightning_module.modules():
                    if isinstance(each, Metric):
                        patches.enter_context(_patched(each, _to_sync=False, sync_on_compute=False))
            reseed(seed)
            logged = run()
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
        return move_data_to_device(state, torch.device("cpu"))

    def _replay_epoch_start(self, checkpoint: dict[str, Any]) -> None:
        """Let that hook set its attributes again, then undo what it did to anything saved."""
        trainer = self.trainer
        listeners = [trainer.lightning_module, *trainer.callbacks]
        if any(is_overridden("on_train_epoch_start", each) for each in listeners):
            self._reseed("epoch start")
            call._call_callback_hooks(trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(trainer, "on_train_epoch_start")
            connector = trainer._checkpoint_connector
            with _patched(connector, _loaded_checkpoint=checkpoint):
                connector.restore_model()
                connector.restore_callbacks()
                connector.restore_optimizers_and_schedulers()

    def _put_back(self, saved: dict[str, Any]) -> None:
        trainer, module = self.trainer, self.trainer.lightning_module
        state = move_data_to_device(saved, module.device)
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
            made, sums = entry["call"], entry["sums"]
            value = sums["value"] if sums else module.get_submodule(made["metric_attribute"])
            results.log(**made, value=value, batch_size=1, sync_dist_fn=trainer.strategy.reduce)
            vars(results[f"{made['fx']}.{made['name']}"]).update(sums)


class LeanStep:
    """Lightning's training step, without the two dozen hook calls that nobody listens to.

    It does the same arithmetic in the same order, in about a third of the time for a small model.
    """

    @staticmethod
    def suffices(trainer: pl.Trainer) -> bool:
        module = trainer.lightning_module
        listeners: list[tuple[Any, type]] = [(module, pl.LightningModule)]
        listeners += [(trainer.datamodule, pl.LightningDataModule)]  # type: ignore[attr-defined]
        listeners += [(callback, pl.Callback) for callback in trainer.callbacks]  # type: ignore[attr-defined]
        return (
            module.automatic_optimization
            and type(trainer.strategy) is SingleDeviceStrategy
            and type(trainer.precision_plugin) is Precision
            and type(trainer.profiler) is PassThroughProfiler  # type: ignore[attr-defined]
            and type(trainer.fit_loop._data_fetcher) is _PrefetchDataFetcher
            and type(trainer.optimizers[0]).__module__.startswith(("torch.optim.", "dlk."))
            and not isinstance(trainer.optimizers[0], torch.optim.LBFGS)
            and not any(
                hook in vars(listener) or getattr(type(listener), hook) is not getattr(base, hook)
                for listener, base in listeners
                for hook in _BATCH_HOOKS
                if listener is not None and hasattr(base, hook)
            )
        )

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
        self.steps, self.optimizer = trainer.fit_loop.epoch_loop, trainer.optimizers[0]
        self.parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        self.step = getattr(self.optimizer, "quick_step", self.optimizer.step)
        self.device = trainer.strategy.root_device
        self.takes_index = "batch_idx" in self.steps._build_kwargs(OrderedDict(), None, 0)

    def __call__(self, fetcher: Any) -> None:
        steps, connector = self.steps, self.trainer._logger_connector
        progress = steps.batch_progress
        batch, index = next(fetcher)[0], progress.current.ready
        progress.is_last_batch = fetcher.done
        if self.device.type != "cpu":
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
        vars(module)["_current_fx_name"] = "training_step"  # `self.log` asks where it is called
        output = module.training_step(*(batch, index)[: 1 + self.takes_index])
        vars(module)["_current_fx_name"] = None
        loss = output["loss"] if isinstance(output, Mapping) else output
        window = trainer.accumulate_grad_batches
        if index % window == 0:
            for parameter in self.parameters:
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


class _Results(_ResultCollection):
    def __setitem__(self, key: str, logged: _ResultMetric) -> None:
        logged.__class__ = _Logged
        super().__setitem__(key, logged)


class _Logged(_ResultMetric):
    def to(self, *args: Any, **kwargs: Any) -> Any:
        # Lightning searches all of this object's attributes for tensors to move at every `log`,
        # which is most of that call's cost.
        is_there = self.is_tensor and args == (self.value.device,)
        return self if is_there else super().to(*args, **kwargs)


@contextlib.contextmanager
def _patched(owner: Any, **attributes: Any) -> Iterator[None]:
    own = vars(owner)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def _unreduced(value: Any, *args: Any, **kwargs: Any) -> Any:
    return value


def _describe(logged: _ResultMetric) -> dict[str, Any]:
    """The `log` call that made an epoch's running value, and its sums so far."""
    meta = logged.meta
    made = {key: getattr(meta, key) for key in ("fx", "name", "metric_attribute", *_LOG_FLAGS)}
    made["reduce_fx"] = meta.reduce_fx.__name__
    made["sync_dist"], made["rank_zero_only"] = meta.sync.should, meta.sync.rank_zero_only
    sums = {"_forward_cache": logged._forward_cache, **logged.metric_state}
    return {"call": made, "sums": sums if logged.is_tensor else {}}
