"""A Trainer with the exact loop."""

from __future__ import annotations

import functools
import importlib.metadata
from typing import Any

from lightning_fabric.utilities.registry import _load_external_callbacks
from lightning_utilities.core.apply_func import apply_to_collection
from pytorch_lightning.callbacks import BatchSizeFinder, LearningRateFinder
from pytorch_lightning.plugins import DoublePrecision
from pytorch_lightning.trainer.connectors import callback_connector
from pytorch_lightning.trainer.connectors.checkpoint_connector import _CheckpointConnector
from pytorch_lightning.trainer.states import RunningStage, TrainerFn

from dlk.managers.lightning import watching
from dlk.managers.lightning.internals import state
from dlk.managers.lightning.internals.base import ExactBase
from dlk.managers.lightning.internals.loop import ExactLoop
from dlk.managers.lightning.internals.patching import patched
from dlk.managers.lightning.loader import Replayed
from dlk.registry.hooks import overrides
from dlk.runs.context import RunContext
from dlk.weights.files import Checkpoint


class ExactTrainer(ExactBase):
    fit_loop: ExactLoop
    _checkpoint_connector: _Restorer

    def __init__(self, context: RunContext, itersize: int | None, **arguments: Any) -> None:
        self.shares_batches = arguments.get("use_distributed_sampler", True)
        self.quick_logs = {}
        with patched(callback_connector, _load_external_callbacks=_external_callbacks):
            super().__init__(context, itersize, **arguments | {"use_distributed_sampler": False})
        self.fit_loop = ExactLoop(self.fit_loop, context.seed)
        self._checkpoint_connector = _Restorer(self)
        # Starting ranks and catching signals are dlk's jobs.
        self.strategy._launcher = None
        self._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]

    def resume(self, checkpoint: Checkpoint) -> None:
        self.fit_loop.resumed = checkpoint

    def unsaved_state(self) -> dict[str, Any]:
        return state.capture(self) | self.fit_loop.unsaved_state()

    def latest_metrics(self) -> dict[str, Any]:
        return self._logger_connector._callback_metrics

    def epochs_done(self) -> float:
        loop = self.fit_loop
        batch = loop.epoch_loop.batch_progress.current.completed if loop.mid_epoch else 0
        return self.current_epoch + batch / loop.max_batches

    def whole_checkpoint(self, *, weights_only: bool) -> Checkpoint:
        connector = self._checkpoint_connector
        if not weights_only or overrides(self.lightning_module, "on_save_checkpoint"):
            return connector.dump_checkpoint(weights_only)
        with patched(connector, _get_loops_state_dict=dict):  # most of its cost, and dropped
            return connector.dump_checkpoint(weights_only)

    @property
    def train_dataloader(self) -> Any:
        """Users iterate this too, which must not move the loop's own place in the epoch."""
        epoch = self.current_epoch
        return apply_to_collection(super().train_dataloader, Replayed, Replayed.for_users, epoch)

    @property
    def _results(self) -> Any:
        """Lightning finds these by several comparisons of its enums, and asks often in a step."""
        if self.state.stage is RunningStage.TRAINING:
            return self.fit_loop.epoch_loop._results
        if self.state.stage is RunningStage.VALIDATING and self.state.fn is TrainerFn.FITTING:
            return self.fit_loop.epoch_loop.val_loop._results
        return super()._results

    def _run_stage(self) -> Any:
        if self.training:
            self.tracker = watching.watch(self, self.tracker.ignored)
        self._checkpoint_connector.restore_postponed()
        self.fit_loop.is_due = self.training
        loop, on_run_start = self.test_loop, self.test_loop.on_run_start

        def start() -> None:
            on_run_start()
            self.fit_loop.offer(loop)

        with patched(loop, on_run_start=start):
            return super()._run_stage()


def _external_callbacks(group: str) -> list[Any]:
    """Lightning reads every installed package's metadata for these, for each Trainer."""
    return _load_external_callbacks(group) if _has_entry_points(group) else []


@functools.cache
def _has_entry_points(group: str) -> bool:
    return bool(importlib.metadata.entry_points(group=group))


class _Restorer(_CheckpointConnector):
    trainer: ExactTrainer
    postponed: Any = None

    def _parse_ckpt_path(self, state_fn: Any, ckpt_path: Any, *args: Any, **kwargs: Any) -> Any:
        if state_fn == TrainerFn.FITTING:  # Lightning would find itself one, saved in mid-step
            return ckpt_path
        return super()._parse_ckpt_path(state_fn, ckpt_path, *args, **kwargs)

    def _restore_modules_and_callbacks(self, checkpoint_path: Any = None, *rest: Any) -> None:
        trainer = self.trainer
        if any(isinstance(c, BatchSizeFinder | LearningRateFinder) for c in trainer.callbacks):
            # It must probe the weights that it probed at first, and it drops a loaded checkpoint.
            self.postponed = checkpoint_path
        else:
            super()._restore_modules_and_callbacks(checkpoint_path, *rest)

    def restore_postponed(self) -> None:
        path, self.postponed = self.postponed, None
        if path:
            self.restore(path)

    def restore_model(self) -> None:
        if self._loaded_checkpoint and isinstance(self.trainer.precision_plugin, DoublePrecision):
            self.trainer.lightning_module.double()  # or loading would round the weights
        skipped = {"load_model_state_dict": lambda *args, **kwargs: None} if self._waits else {}
        with patched(self.trainer.strategy, **skipped):
            super().restore_model()

    def restore_optimizers_and_schedulers(self) -> None:
        if not self._waits:
            super().restore_optimizers_and_schedulers()

    @property
    def _waits(self) -> bool:
        """Whether the weights and the optimizers are left for `resuming` to load."""
        ours, is_starting = self._loaded_checkpoint.get("dlk"), self.trainer.fit_loop.resumed
        return bool(ours and is_starting and "attributes" in ours["ranks"][0])

    def restore_optimizers(self) -> None:
        if ours := self._loaded_checkpoint.get("dlk"):
            state.regroup(self.trainer, ours["ranks"][self.trainer.global_rank])
        super().restore_optimizers()
