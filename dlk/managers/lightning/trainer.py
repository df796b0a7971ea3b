"""What the exact loop and the stock loop have in common. It uses only Lightning's public side."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import filelock
import pytorch_lightning as pl
from pytorch_lightning.callbacks import (
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.utilities.signature_utils import is_param_in_hook_signature

from dlk.attributes.tracker import AttributeTracker
from dlk.managers.lightning.checkpoint_io import InMemoryIO
from dlk.managers.lightning.stand_ins import NoLogger, NoModelCheckpoint
from dlk.process.signals import Interrupted
from dlk.registry.hooks import overrides
from dlk.runs.context import RunContext
from dlk.weights.files import Checkpoint

_LOOPS_FOLDERS = tuple(os.path.dirname(file) + os.sep for file in (pl.__file__, __file__))


class Trainer(pl.Trainer):
    """The Trainer of one rank. It reports to a recorder, and notes who reads the budget."""

    recorder: Any = None
    """The `TrainingRecorder`, from the start of `fit`."""
    callbacks: list[pl.Callback]
    datamodule: pl.LightningDataModule | None
    overfit_batches: float
    after_setup: Callable[[pl.LightningModule], None] | None = None
    """Called once, when `setup` and `configure_model` have made the layers, before any resume."""

    def __init__(self, context: RunContext, itersize: int | None, **arguments: Any) -> None:
        self.context, self.itersize = context, itersize
        self.tracker = AttributeTracker()
        """Of the run's objects, once training has begun."""
        self.batches_per_iteration: float | None = None
        self._takes_index: dict[Any, bool] = {}
        self.has_default_logging = arguments.get("logger") is None
        arguments["logger"] = arguments.get("logger") or False
        arguments["callbacks"] = [_Defaults(context), *arguments["callbacks"]]
        super().__init__(**arguments)
        strategy = self.strategy
        self.files = strategy.checkpoint_io = InMemoryIO(strategy.checkpoint_io)
        self.preparing = filelock.FileLock(context.folder.path.parent / ".prepare.lock")
        _precede(strategy, "setup_environment", self._wait_to_prepare)
        _precede(strategy, "load_checkpoint", self._finish_setup)
        _precede(strategy, "setup", self._finish_setup)

    def resume(self, checkpoint: Checkpoint) -> None:
        """Make `fit` go on from here, when it is given this checkpoint's `path_of`."""
        raise NotImplementedError

    def path_of(self, checkpoint: Checkpoint, name: str) -> Path:
        """The `ckpt_path` by which Lightning gets a checkpoint that dlk has verified."""
        path = self.context.folder.checkpoint(name)
        if shards := checkpoint.get("shards"):
            return path.with_name(Path(shards).name)
        self.files.held[path] = checkpoint
        return path

    def together(self) -> AbstractContextManager[None]:
        """Every rank enters this, and in it rank 0 may call `dump`."""
        return nullcontext()

    def unsaved_state(self) -> dict[str, Any]:
        """What a Lightning checkpoint leaves out, and the rest of the run depends on."""
        raise NotImplementedError

    def latest_metrics(self) -> dict[str, Any]:
        raise NotImplementedError

    def epochs_done(self) -> float:
        raise NotImplementedError

    def whole_checkpoint(self, *, weights_only: bool) -> Checkpoint:
        raise NotImplementedError

    def dump(self, *, weights_only: bool) -> Checkpoint:
        # The module's own hook may expect all that it would find in any checkpoint.
        weights_only &= not overrides(self.lightning_module, "on_load_checkpoint")
        # A callback, such as weight averaging, may change which weights are saved.
        is_edited = any(overrides(c, "on_save_checkpoint") for c in self.callbacks)
        checkpoint = self.whole_checkpoint(weights_only=weights_only and not is_edited)
        if weights_only:
            for key in ("loops", "callbacks", "optimizer_states", "lr_schedulers"):
                checkpoint.pop(key, None)
            checkpoint.pop("current_model_state", None)
        return checkpoint

    def overrides(self, hook: str) -> bool:
        """Whether the module, or a callback other than dlk's, has this hook."""
        listeners = [self.lightning_module, *self.callbacks]
        return any(overrides(x, hook) for x in listeners if not isinstance(x, OwnCallback))

    def takes_index(self, hook: str) -> bool:
        """Whether this step of the module has a parameter for the batch's index."""
        if (step := getattr(self.lightning_module, hook)) not in self._takes_index:
            self._takes_index[step] = is_param_in_hook_signature(step, "batch_idx", min_args=2)
        return self._takes_index[step]

    def fraction_done(self) -> float | None:
        spent = (
            (self.epochs_done(), super().max_epochs or -1),
            (self.global_step, super().max_steps),
        )
        return max((used / limit for used, limit in spent if limit > 0), default=None)

    def count_iteration_in(self, loader: Any) -> None:
        """Turn `itersize` into a number of this training loader's batches."""
        if self.itersize:
            batch_size = getattr(loader, "batch_size", None)
            if not batch_size:
                raise ValueError("itersize needs a training loader that has a batch_size")
            self.batches_per_iteration = self.itersize / (batch_size * self.world_size)
            self.val_check_interval = math.ceil(self.batches_per_iteration)

    def _wait_to_prepare(self) -> None:
        """Runs take turns from `prepare_data` to the end of `setup`, which reads what it wrote."""
        sources = self.datamodule, self.lightning_module
        if self.is_global_zero and any(overrides(each, "prepare_data") for each in sources):
            while not self.context.stop_requested:
                with suppress(filelock.Timeout):
                    self.preparing.acquire(timeout=1)
                    for tracker in self.context.trackers:
                        tracker.prepare(is_over=False)
                    return
            raise Interrupted

    def _finish_setup(self) -> None:
        for tracker in self.context.trackers if self.preparing.is_locked else ():
            tracker.prepare(is_over=True)
        self.preparing.release()
        after_setup, self.after_setup = self.after_setup, None
        if after_setup:
            after_setup(self.lightning_module)

    @property
    def steps_per_iteration(self) -> float:
        """Optimizer steps in `itersize` samples, or in an epoch without it."""
        self.fit_loop.setup_data()
        batches = self.batches_per_iteration or self.num_training_batches
        return batches / self.accumulate_grad_batches

    @property
    def max_epochs(self) -> int | None:
        self.note_reader()
        return super().max_epochs

    @property
    def max_steps(self) -> int:
        self.note_reader()
        return super().max_steps

    @property
    def estimated_stepping_batches(self) -> int | float:
        self.note_reader()
        return super().estimated_stepping_batches

    @property
    def steps_for_schedule(self) -> int | float:
        """The `total_steps` that dlk gives a scheduler."""
        self.note_budget_read(by_schedule=True)
        return super().estimated_stepping_batches

    def note_reader(self) -> None:
        """Note a property's caller, unless it is a loop that only wants to know when to stop."""
        if not sys._getframe(2).f_code.co_filename.startswith(_LOOPS_FOLDERS):
            self.note_budget_read()

    def note_budget_read(self, *, by_schedule: bool = False) -> None:
        if self.is_global_zero:
            self.context.update_record(depends_on_budget=True)
            for hook in self.context.hooks:
                hook.on_budget_read(by_schedule=by_schedule)

    @property
    def logger(self) -> Any:
        if self.loggers:
            return self.loggers[0]
        return NoLogger(self.context) if self.has_default_logging else None

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [logger] if logger else []

    @property
    def checkpoint_callback(self) -> Any:
        checkpointer = self.recorder and self.recorder.checkpointer
        return super().checkpoint_callback or NoModelCheckpoint(self.context, checkpointer)


def _precede(owner: object, method: str, first: Callable[[], None]) -> None:
    second = getattr(owner, method)

    def both(*arguments: Any, **keywords: Any) -> Any:
        first()
        return second(*arguments, **keywords)

    setattr(owner, method, both)


class OwnCallback(pl.Callback):
    """A callback that dlk adds, and that so rules out none of its shortcuts."""


class _Defaults(OwnCallback):
    """Fits other callbacks, those of `configure_callbacks` too, to a run folder."""

    def __init__(self, context: RunContext) -> None:
        self.context = context

    def setup(self, trainer: Any, pl_module: pl.LightningModule, stage: str) -> None:
        output = str(self.context.folder.output_dir)
        for callback in trainer.callbacks:
            is_monitor = isinstance(callback, LearningRateMonitor | DeviceStatsMonitor)
            if is_monitor and trainer.has_default_logging and not trainer.loggers:
                trainer.logger = CSVLogger(output, name="")
            if isinstance(callback, ModelCheckpoint) and not (callback.dirpath or trainer.loggers):
                callback.dirpath = output  # or its last.ckpt would take the place of dlk's
            if isinstance(callback, StochasticWeightAveraging) and stage == "fit":
                trainer.note_budget_read()  # it starts and ends by `max_epochs`

    def on_exception(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        trainer.preparing.release()

    def on_test_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self.context.stop_requested:  # training is saved, so it need not wait for a long test
            raise Interrupted
