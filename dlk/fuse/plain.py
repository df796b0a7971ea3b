"""A fused run that needs no Trainer, as all its components are dlk's own.

A Trainer's start, hooks and logging would take as long as the steps of such a run. This loop
does only what the Trainer would have done for it, and writes the same files.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dlk.fuse import layout
from dlk.managers.lightning.manager import LightningManager
from dlk.process.signals import Interrupted
from dlk.runs import identity
from dlk.runs.context import Pruned, numbers
from dlk.weights.checkpointer import Checkpointer


class PlainRun(layout.PlainState):
    """Stands in for the lightning manager, and is also the request that it makes of its group."""

    check_val_every_n_epoch = 1

    def __init__(self, manager: LightningManager, take_steps: Callable[[PlainRun], Any]) -> None:
        """`take_steps` advances the run, and returns any outputs of a validation at that point."""
        self._manager, self._take_steps = manager, take_steps
        self.context, self.stoppers = manager.context, manager.callbacks
        arguments = manager.arguments
        limit, how = arguments.get("gradient_clip_val"), arguments.get("gradient_clip_algorithm")
        self.clipping = {(how or "norm").lower(): limit} if limit and limit > 0 else {}
        is_on_gpu = arguments.get("accelerator") != "cpu" and torch.cuda.is_available()
        self.device = torch.device("cuda", 0) if is_on_gpu else torch.device("cpu")
        self._checkpointer: Checkpointer | None = None

    def fit(self, model: Any, datamodule: Any) -> None:
        self.imodel, self.datamodule, self.loader = model, datamodule, datamodule.train_dataloader()
        if not getattr(self.loader.rows, "has_one_shape", False):
            self._manager.fit(model, datamodule)
            return
        self._set_up()
        self.context.record.parameters = sum(each.numel() for each in model.parameters())
        self._checkpointer = checkpointer = Checkpointer(self.context)
        if last := checkpointer.resume():
            layout.restore(self, last)
        try:
            self._train(checkpointer)
        except Pruned:
            checkpointer.conclude()
            raise
        checkpointer.end_training(model.named_parameters(), lambda: layout.dump_weights(self))
        checkpointer.conclude()

    def test(self, model: Any, datamodule: Any) -> Any:
        if not self._checkpointer:
            return self._manager.test(model, datamodule)
        model.load_state_dict(self._checkpointer.best_weights(model))
        return self._evaluate("test", datamodule.test_dataloader())

    def length(self) -> int:
        """How many steps can be taken before the loop has something to do."""
        every = self._manager.checkpoint_steps or self.batches
        until_save = every - self.step % every
        return int(min(self.batches - self.batch, self._last_step - self.step, until_save))

    @property
    def estimated_stepping_batches(self) -> float:
        self.context.update_record(depends_on_budget=True)
        return self._last_step

    def _set_up(self) -> None:
        arguments, self.batches = self._manager.arguments, len(self.loader)
        self.steps_per_iteration = float(self.batches)
        epochs, steps = (identity.limit(arguments[key]) for key in ("max_epochs", "max_steps"))
        self._last_step = min(epochs * self.batches, steps)
        self.loss_total, self.latest = torch.zeros((), device=self.device), {}
        if self.device.type != "cpu":
            self.imodel.to(self.device)
        self.imodel.trainer = self  # for what a scheduler asks of one
        configured = self.imodel.configure_optimizers()
        wiring = configured if isinstance(configured, dict) else {"optimizer": configured}
        self.optimizer, self._schedule = wiring["optimizer"], wiring.get("lr_scheduler", {})
        self.scheduler, self.interval = map(self._schedule.get, ("scheduler", "interval"))
        self.optimizer._opt_called = True  # or schedulers warn that it never steps

    def _is_trained(self) -> bool:
        return self.should_stop or self.step >= self._last_step

    def _fraction_done(self) -> float | None:
        return self.step / self._last_step if 0 < self._last_step < math.inf else None

    def _train(self, checkpointer: Checkpointer) -> None:
        context = self.context
        while not self._is_trained():
            is_stopped = context.stop_requested
            if context.checkpoint_due(self.step, self._manager.checkpoint_steps):
                checkpointer.save(self.step, lambda: layout.dump(self))
            if is_stopped:
                raise Interrupted
            context.show_progress(self.step, self._fraction_done)
            outputs = self._take_steps(self)
            if not self.batch and self._end_epoch(checkpointer, outputs) and not self._is_trained():
                context.consult_pruner(self._fraction_done())
        checkpointer.save(self.step, lambda: layout.dump(self))
        if self.validated_step != self.step:  # or the last steps would be wasted
            validation = self._validate(None)
            training = self._take_train_loss() if self.batch else {}
            if validation or training:
                self._add_row(checkpointer, validation, training, closing=True)

    def _end_epoch(self, checkpointer: Checkpointer, outputs: list[Any] | None) -> bool:
        """Validate, step the scheduler and add the row. Returns whether that row has a score."""
        waits_for_metrics = isinstance(self.scheduler, ReduceLROnPlateau)
        if self.interval == "epoch" and not waits_for_metrics:
            self.scheduler.step()
        if validation := self._validate(outputs):
            self._ask_stoppers("on_validation_end")
        training = self._take_train_loss()
        self._ask_stoppers("on_train_epoch_end")
        if waits_for_metrics:
            monitor = self._schedule["monitor"]
            if monitor not in self.latest:
                raise ValueError(f'the scheduler follows "{monitor}", which this run never reports')
            self.scheduler.step(self.latest[monitor])
        return self._add_row(checkpointer, validation, training, closing=False)

    def _validate(self, outputs: list[Any] | None) -> dict[str, Tensor]:
        if outputs:
            metrics = _as_logged("val", self.imodel.evaluate(outputs))
        else:
            metrics = self._evaluate("val", self.datamodule.val_dataloader())
        if metrics:
            self.latest |= metrics
            self.validated_step = self.step
        return metrics

    @torch.no_grad()
    def _evaluate(self, prefix: str, loader: Any) -> dict[str, Tensor]:
        if not loader:
            return {}
        self.imodel.eval()
        outputs = [self.imodel.evaluate_batch(move_data_to_device(b, self.device)) for b in loader]
        self.imodel.train()
        return _as_logged(prefix, self.imodel.evaluate(outputs))

    def _take_train_loss(self) -> dict[str, Tensor]:
        metrics = {"train_loss": (self.loss_total / self.loss_items).cpu()}
        self.latest |= metrics
        self.loss_total, self.loss_items = torch.zeros_like(self.loss_total), 0
        return metrics

    def _add_row(
        self,
        checkpointer: Checkpointer,
        validation: dict[str, Tensor],
        training: dict[str, Tensor],
        *,
        closing: bool,
    ) -> bool:
        row = numbers(validation | training)
        self.context.add_row(self.step, max(self.step - 1, 0) // self.batches, row)
        if is_scored := bool(validation) or self.context.record.monitor in row:
            checkpointer.offer(row, validation, lambda: layout.dump_weights(self), closing=closing)
        return is_scored

    def _ask_stoppers(self, hook: str) -> None:
        for stopper in self.stoppers:
            trainer = SimpleNamespace(
                state=SimpleNamespace(fn=TrainerFn.FITTING),
                strategy=SimpleNamespace(reduce_boolean_decision=lambda decision, all: decision),
                sanity_checking=False,
                fast_dev_run=False,
                current_epoch=self.epoch - 1,
                callback_metrics=self.latest,
                should_stop=self.should_stop,
            )
            getattr(stopper, hook)(trainer, self.imodel)
            self.should_stop = trainer.should_stop


def _as_logged(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Tensor]:
    """The metrics in single precision, to which Lightning's `log` rounds them."""
    return {f"{prefix}_{key}": torch.tensor(float(value)) for key, value in metrics.items()}
