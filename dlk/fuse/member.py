"""One run of a fused group. Apart from the step itself, it does all that its trainer would."""

from __future__ import annotations

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from pytorch_lightning.trainer.states import TrainerFn
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dlk.data.batches import Batches
from dlk.fuse import layout
from dlk.fuse.parts import NoTrainer, RunObjects
from dlk.imodels.base import IModel
from dlk.managers.lightning.loader import seed_for
from dlk.process.seeds import reseed
from dlk.runs.context import RunContext, numbers
from dlk.weights.checkpointer import Checkpointer


class Member(layout.MemberState):
    """A run without a Trainer. It resumes from `last.ckpt`, whether that is fused or solo."""

    imodel: IModel

    def __init__(self, parts: RunObjects, context: RunContext) -> None:
        self.parts, self.context, self.imodel = parts, context, parts.imodel
        job = parts.job
        job.write_config(job.spec.root, context.record)
        context.portable = job.portable(parts.datamodule.facts)
        manager = parts.builder.manager(job.spec.root, context)
        arguments = manager.arguments
        self.stoppers, self.checkpoint_steps = manager.callbacks, manager.checkpoint_steps
        limit, how = arguments.get("gradient_clip_val"), arguments.get("gradient_clip_algorithm")
        self.clipping = {(how or "norm").lower(): limit} if limit and limit > 0 else {}
        self.batches = len(parts.datamodule.train_dataloader())
        self.last_step = min(
            _limit(arguments["max_epochs"]) * self.batches, _limit(arguments["max_steps"])
        )
        self._configure_optimizer()

        self.loss_total, self.latest = torch.zeros((), device=parts.device), {}
        self.awaits_verdict = False
        """Whether the last step has added a row for the pruner to judge."""
        self.checkpointer = Checkpointer(context)
        if last := self.checkpointer.resume():
            layout.restore(self, last)

    @property
    def is_trained(self) -> bool:
        return self.should_stop or self.step >= self.last_step

    def fraction_done(self) -> float | None:
        return self.step / self.last_step if 0 < self.last_step < math.inf else None

    def stepped(self, items: int, outputs: list[Any] | None) -> None:
        """Call after the stack's step, with its validation's outputs if any. Raises `Diverged`."""
        self.awaits_verdict = False
        self.step += 1
        self.loss_items += items
        if self._interval == "step":
            self.scheduler.step()
        if self.step % self.batches == 0:
            self._end_epoch(outputs)

    def save(self) -> None:
        self.checkpointer.save(self.step, lambda: layout.dump(self))

    def finish(self) -> None:
        """Save, validate the steps that no epoch's end has, and test the best weights."""
        self.save()
        if self.validated_step != self.step:
            validation = self._validate(self.epoch)
            if self.batch:
                self._settle(self.epoch, validation, self._take_train_loss(), closing=True)
            elif validation:
                self._settle(max(self.epoch - 1, 0), validation, {}, closing=True)
        self.checkpointer.end_training(
            self.imodel.named_parameters(), lambda: layout.dump_weights(self)
        )
        self.checkpointer.conclude()
        self.imodel.load_state_dict(self.checkpointer.best_weights(self.imodel))
        reseed(self.context.seed)
        self.context.keep_metrics(self._evaluate("test", self.parts.datamodule.test_dataloader()))

    def _configure_optimizer(self) -> None:
        self.imodel.trainer = _Budget(self)  # type: ignore[assignment]
        configured = self.imodel.configure_optimizers()
        self.imodel.trainer = NoTrainer()  # type: ignore[assignment]
        wiring = configured if isinstance(configured, dict) else {"optimizer": configured}
        self.optimizer, self._schedule = wiring["optimizer"], wiring.get("lr_scheduler", {})
        self.scheduler, self._interval = map(self._schedule.get, ("scheduler", "interval"))
        self.optimizer._opt_called = True  # or schedulers warn that it never steps

    def _end_epoch(self, outputs: list[Any] | None) -> None:
        waits_for_metrics = isinstance(self.scheduler, ReduceLROnPlateau)
        if self._interval == "epoch" and not waits_for_metrics:
            self.scheduler.step()
        validation = self._validate(self.epoch - 1, outputs)
        if validation:
            self._ask_stoppers("on_validation_end")
        training = self._take_train_loss()
        self._ask_stoppers("on_train_epoch_end")
        if waits_for_metrics:
            monitor = self._schedule["monitor"]
            if monitor not in self.latest:
                raise ValueError(f'the scheduler follows "{monitor}", which this run never reports')
            self.scheduler.step(self.latest[monitor])
        self._settle(self.epoch - 1, validation, training, closing=False)

    def _validate(self, epoch: int, outputs: list[Any] | None = None) -> dict[str, Tensor]:
        if outputs is None:
            reseed(seed_for("validation", self.context.seed, epoch, self.step))
            metrics = self._evaluate("val", self.parts.datamodule.val_dataloader())
        else:
            metrics = _as_logged("val", self.imodel.evaluate(outputs))
        if metrics:
            self.latest |= metrics
            self.validated_step = self.step
        return metrics

    def _take_train_loss(self) -> dict[str, Tensor]:
        metrics = {"train_loss": (self.loss_total / self.loss_items).cpu()}
        self.latest |= metrics
        self.loss_total.zero_()
        self.loss_items = 0
        return metrics

    def _evaluate(self, prefix: str, loader: Any) -> dict[str, Tensor]:
        return (
            _as_logged(prefix, self.parts.evaluate(loader)) if isinstance(loader, Batches) else {}
        )

    def _settle(
        self,
        epoch: int,
        validation: dict[str, Tensor],
        training: dict[str, Tensor],
        *,
        closing: bool,
    ) -> None:
        context, monitor = self.context, self.context.record.monitor
        row = numbers(validation | training)
        context.add_row(self.step, epoch, row)
        if monitor not in row and not validation:
            return
        self.checkpointer.offer(row, validation, lambda: layout.dump_weights(self), closing=closing)
        self.awaits_verdict = not self.is_trained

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


class _Budget(NoTrainer):
    """What schedulers ask of a trainer."""

    check_val_every_n_epoch = 1

    def __init__(self, member: Member) -> None:
        self._member = member
        self.steps_per_iteration = float(member.batches)

    @property
    def estimated_stepping_batches(self) -> float:
        self._member.context.update_record(depends_on_budget=True)
        return self._member.last_step


def _as_logged(prefix: str, metrics: Mapping[str, Any]) -> dict[str, Tensor]:
    """Rounded to single precision, as Lightning's `log` rounds them."""
    return {f"{prefix}_{key}": torch.tensor(float(value)) for key, value in metrics.items()}


def _limit(budget: int | None) -> float:
    return math.inf if budget is None or budget < 0 else budget
