"""What a Lightning run leaves behind as it trains: history, best weights and resume points."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from dlk.attributes.tracker import AttributeTracker
from dlk.credentials import hide, redact
from dlk.errors import some
from dlk.managers.lightning.trainer import Trainer
from dlk.process.signals import Interrupted
from dlk.registry.hooks import package_of
from dlk.runs.context import numbers
from dlk.weights import files
from dlk.weights.checkpointer import Checkpointer
from dlk.weights.files import Checkpoint


class TrainingRecorder:
    """Writes a run's history and checkpoints for its loop. Every rank has one; rank 0's writes."""

    def __init__(
        self,
        trainer: Trainer,
        checkpointer: Checkpointer,
        last: Checkpoint | None,
        checkpoint_steps: int | None,
    ) -> None:
        self.trainer, self.context, self.checkpointer = trainer, trainer.context, checkpointer
        self.checkpoint_steps = checkpoint_steps
        self.is_writer, self.is_shared = trainer.is_global_zero, trainer.world_size > 1
        saved = last["dlk"] if last else {}
        self._validation_keys: set[str] = set(saved.get("validation_keys", ()))
        self._validated_step: int | None = saved.get("validated_step")
        self._unsettled: dict[str, float] | None = None
        self._has_saved = False
        trainer.recorder = self
        if last:
            trainer.resume(last)

    def between_steps(self) -> None:
        context, step = self.context, self.trainer.global_step
        for hook in context.hooks:
            hook.between_steps(self.trainer)
        due, stop = context.checkpoint_due(step, self.checkpoint_steps), context.stop_requested
        if self.is_shared:
            flags = torch.tensor([due, stop], device=self.trainer.strategy.root_device).int()
            dist.all_reduce(flags, dist.ReduceOp.MAX)
            due, stop = flags.tolist()
        if due or (stop and step):
            self.save()
        if stop:
            raise Interrupted
        if self.is_writer:
            context.show_progress(step, self.trainer.fraction_done)

    def validated(self, metrics: dict[str, Any]) -> None:
        """Note a validation. Its row waits for `settle`, so that the epoch's means can join it."""
        latest = self.trainer.latest_metrics()
        unlogged = {key: value for key, value in latest.items() if key.startswith("val")}
        self._unsettled = numbers(unlogged | metrics)
        self._validation_keys.update(self._unsettled)
        self._validated_step = self.trainer.global_step

    def needs_validation(self) -> bool:
        return self._validated_step != self.trainer.global_step

    def settle(self, *, epoch: int, epoch_ended: bool, closing: bool = False) -> None:
        """Write the pending row, offer its weights as the best, and consult the pruner."""
        validation, self._unsettled = self._unsettled, None
        if (validation is None and not epoch_ended) or not self.is_writer:
            return
        context, monitor = self.context, self.context.record.monitor
        row = dict(validation or {})
        if epoch_ended:
            latest = numbers(self.trainer.latest_metrics())
            row |= {key: latest[key] for key in latest.keys() - self._validation_keys}
        if row:
            context.add_row(self.trainer.global_step, epoch, row)
        waits_for_epoch_end = monitor.startswith("train") and not epoch_ended
        if monitor not in row and (validation is None or waits_for_epoch_end):
            return
        self.checkpointer.offer(row, validation or (), self.dump_weights, closing=closing)
        is_last = closing or (self.trainer.fraction_done() or 0) >= 1
        if not is_last and not self.trainer.should_stop:
            context.consult_pruner(self.trainer.fraction_done())

    def settle_final_weights(self, *, epoch: int) -> None:
        """`on_train_end` has changed the weights, and they have been validated if they can be."""
        before = self.checkpointer.best
        self.settle(epoch=epoch, epoch_ended=False, closing=True)
        if self.is_writer and self.checkpointer.metrics and self.checkpointer.best is before:
            self.context.notice(
                "on_train_end changed the weights, but not to a better "
                f"{self.context.record.monitor}, so earlier weights are kept and tested."
            )

    def save(self) -> None:
        began, ranks = time.monotonic(), [self.trainer.unsaved_state()]
        if self.is_shared:
            mine, ranks = ranks[0], [{}] * self.trainer.world_size
            dist.all_gather_object(ranks, mine)
        if not self.is_writer:
            return

        def dump() -> Checkpoint:
            entries = (hook.to_save(self.trainer) for hook in self.context.hooks)
            return self._dump(ranks, {key: each[key] for each in entries for key in each})

        self.checkpointer.save(self.trainer.global_step, dump, began)
        if unsaved := unsaved_in(ranks, self.trainer.tracker.ignored):
            self.context.notice(
                f"dlk cannot save the state of {some(unsaved)}. Unless your own checkpoint hooks "
                "restore it, or ignore_state names it, a stopped run cannot be resumed."
            )
        if not self._has_saved:
            self._has_saved = True
            self._warn_if_unloadable()
            self._note_hyperparameters_left_out()

    def checkpoints(self) -> tuple[Checkpoint, Checkpoint | None]:
        """What `last.ckpt` and `best.ckpt` would hold now, for a run on one device."""
        last = self.checkpointer.as_last(lambda: self._dump([self.trainer.unsaved_state()], {}))
        return last, self.checkpointer.best

    def _dump(self, ranks: list[dict[str, Any]], more: dict[str, Any]) -> Checkpoint:
        ours = {
            "validation_keys": sorted(self._validation_keys),
            "validated_step": self._validated_step,
            "ranks": ranks,
        }
        return _loadable(self.trainer.dump(weights_only=False)) | {"dlk": ours | more}

    def _warn_if_unloadable(self) -> None:
        parts = [self.trainer.lightning_module, self.trainer.datamodule, *self.trainer.callbacks]
        if all(part is None or package_of(part) == "dlk" for part in parts):
            return
        if classes := files.unloadable(self.context.folder.checkpoint("last")):
            self.context.notice(
                f"This run cannot be resumed: its checkpoint holds {', '.join(classes)}, and "
                "loading that could run code. Save tensors, numbers, text and containers only."
            )

    def _note_hyperparameters_left_out(self) -> None:
        module = self.trainer.lightning_module
        saved = getattr(module, "_hparams", {})
        if isinstance(saved, Mapping) and not all(map(files.is_plain, saved.values())):
            self.context.notice(
                "Checkpoints leave out hyperparameters that are objects. For a file that "
                f"{type(module).__name__}.load_from_checkpoint loads: dlk.export(RUN, FILE)."
            )

    def dump_weights(self) -> Checkpoint:
        return _loadable(self.trainer.dump(weights_only=True))


def hide_from_loggers(*parts: Any) -> None:
    """Take the credentials out of the copy of the hyperparameters that Lightning logs."""
    for initial in (getattr(part, "_hparams_initial", {}) for part in parts):
        for name, value in initial.items() if isinstance(initial, dict) else ():
            shown = value if files.is_plain(value) else repr(value)
            if repr(clean := redact(hide(shown, str(name)))) != repr(shown):
                initial[name] = clean


def unsaved_in(ranks: list[dict[str, Any]], ignored: list[str]) -> list[str]:
    """The attributes that some rank could not save, but for those that the user has `ignored`."""
    return [
        name
        for each in ranks
        for name in AttributeTracker(ignored).unsaved(each.get("attributes", {}))
    ]


def _loadable(checkpoint: Checkpoint) -> Checkpoint:
    """Drop hyperparameters that are objects: config.json says how to build them."""
    for key in ("hyper_parameters", "datamodule_hyper_parameters"):
        if key in checkpoint:
            plain = {k: v for k, v in checkpoint[key].items() if files.is_plain(v)}
            checkpoint[key] = redact(hide(plain))
            checkpoint.pop(key.replace("hyper_parameters", "hparams_type"), None)
    # An older torch saves this function of SWALR's, which its constructor sets.
    callbacks = (each for each in checkpoint.get("callbacks", {}).values() if type(each) is dict)
    inner = [each.get("scheduler_state") for each in callbacks]
    for state in (*checkpoint.get("lr_schedulers", ()), *inner):
        if isinstance(state, dict) and callable(state.get("anneal_func")):
            del state["anneal_func"]
    return checkpoint
