"""The `lightning` manager: fits from the last checkpoint, and tests the best."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import pytorch_lightning as pl
import torch
from pydantic import Field, NonNegativeInt, PositiveInt
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.warnings import PossibleUserWarning

from dlk.managers.lightning.internals import Trainer
from dlk.managers.lightning.journal import Journal
from dlk.managers.lightning.ranks import Rank, run_ranks
from dlk.managers.lightning.warm_up import warm_up
from dlk.process import signals
from dlk.process.devices import ALL_GPUS
from dlk.process.seeds import reseed
from dlk.runs.context import Pruned, RunContext
from dlk.weights import files
from dlk.weights.checkpointer import Checkpointer
from dlk.weights.files import Checkpoint

DEFAULT_EPOCHS = 10
DEBUG_BATCHES = 3
_DDP = ("auto", "ddp", "ddp_find_unused_parameters_true", "ddp_find_unused_parameters_false")

Devices = PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal[-1, "auto"]


class LightningManager:
    """Trains on PyTorch Lightning, and takes any argument of its Trainer.

    It validates every `itersize` samples if that is given, and saves every `checkpoint_steps`
    steps, or else by the clock. With no budget at all it trains for ten epochs.
    """

    forwards_to = pl.Trainer
    needs_imodel = True

    def __init__(
        self,
        context: RunContext,
        callbacks: Sequence[pl.Callback] = (),
        loggers: Sequence[Logger] = (),
        max_epochs: int | None = None,
        max_steps: int = -1,
        checkpoint_steps: PositiveInt | None = None,
        itersize: PositiveInt | None = None,
        devices: Devices = 1,
        accumulate_grad_batches: PositiveInt = 1,
        check_val_every_n_epoch: PositiveInt | None = 1,
        num_sanity_val_steps: int = 0,
        **trainer_arguments: Any,
    ) -> None:
        self.context = context
        self.callbacks, self.loggers = list(callbacks), list(loggers)
        self.checkpoint_steps, self.itersize = checkpoint_steps, itersize
        self.arguments = _with_budget(
            trainer_arguments | {"max_epochs": max_epochs, "max_steps": max_steps}
        )
        self.arguments |= {"devices": devices, "num_sanity_val_steps": num_sanity_val_steps}
        self.arguments["accumulate_grad_batches"] = accumulate_grad_batches
        self.arguments["check_val_every_n_epoch"] = check_val_every_n_epoch
        if context.debug:
            self.arguments |= _DEBUG_ARGUMENTS
            self.itersize, self.loggers = None, []
        self.trainer: Trainer | None = None
        self._checkpointer: Checkpointer | None = None

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse what Lightning would, and return the budget that really applies."""
        if arguments.get("itersize") and "val_check_interval" in arguments:
            raise ValueError("give itersize or val_check_interval, not both")
        if arguments.get("strategy", "auto") not in _DDP or arguments.get("num_nodes", 1) != 1:
            raise ValueError('a run trains on one machine, with the strategy "auto" or "ddp"')
        if arguments.get("limit_train_batches") == 0:
            raise ValueError("limit_train_batches is 0, so nothing would train")
        own = ("checkpoint_steps", "itersize", "devices", "accelerator", "strategy", "profiler")
        portable = {key: value for key, value in arguments.items() if key not in own}
        accelerator = arguments.get("accelerator", "auto")
        if accelerator not in ("auto", "cpu", "gpu", "cuda", "mps"):
            raise ValueError(f'accelerator is "{accelerator}", not auto, cpu, gpu, cuda or mps')
        # The devices may be another machine's, so the rest is checked on the CPU.
        portable |= {"accelerator": "cpu", "plugins": [Rank()]}
        with _quiet(), _restoring_flags():
            pl.Trainer(**_BASE | portable)
        return {"max_epochs": _with_budget(arguments).get("max_epochs")}

    @classmethod
    def gpus_wanted(cls, arguments: Mapping[str, Any]) -> int:
        if arguments.get("accelerator") == "cpu":
            return 0
        devices = arguments.get("devices", 1)
        return devices if isinstance(devices, int) and devices > 0 else ALL_GPUS

    @classmethod
    def warm_up(cls) -> None:
        warm_up(LightningManager)

    def fit(self, model: pl.LightningModule, datamodule: Any = None) -> None:
        folder = self.context.folder
        checkpointer = self._checkpointer = Checkpointer(self.context)
        last = checkpointer.resume()
        after_setup = vars(model).pop("_dlk_after_setup", None)

        def fit_rank(rank: int) -> None:
            trainer = self.trainer = first if rank == 0 else self._trainer(rank)
            journal = Journal(trainer, self.context, checkpointer, last, self.checkpoint_steps)
            trainer.after_setup = after_setup
            trainer.strategy.checkpoint_io = _Files(last)
            reseed(self.context.seed)
            resume_from = folder.checkpoint("last") if last else None
            trainer.fit(model, datamodule=datamodule, ckpt_path=resume_from)
            if rank == 0:
                checkpointer.end_training(model, journal.dump_weights)

        with _quiet(), _restoring_flags(), signals.sheltering_children():
            first = self._trainer(0)
            try:
                if first.world_size == 1:
                    fit_rank(0)
                else:
                    on_gpu = first.strategy.root_device.type == "cuda"
                    run_ranks(fit_rank, first.world_size, "nccl" if on_gpu else "gloo")
            except Pruned:
                checkpointer.conclude()
                raise
        checkpointer.conclude()

    def test(self, model: pl.LightningModule, datamodule: Any = None) -> list[Mapping[str, float]]:
        """Leave the best weights in the model, and test them on one device."""
        best = (self._checkpointer or Checkpointer(self.context)).best

        def load_best(module: pl.LightningModule) -> None:
            if best:
                module.on_load_checkpoint(best)
                module.load_state_dict(best["state_dict"], strict=module.strict_loading)

        sources = [source for source in (datamodule, model) if source is not None]
        has_data = any(is_overridden("test_dataloader", source) for source in sources)
        if not has_data or not is_overridden("test_step", model):
            load_best(model)
            return []
        with _quiet(), _restoring_flags():
            if self.trainer is None or self.trainer.world_size > 1:
                self.trainer = self._trainer(0, alone=True)
            self.trainer.after_setup = load_best
            reseed(self.context.seed)  # as before `fit`, so a random split in `setup` repeats
            results = self.trainer.test(model, datamodule=datamodule, verbose=False)
        self.context.keep_metrics(results)
        return results

    def _trainer(self, rank: int, *, alone: bool = False) -> Trainer:
        arguments = _BASE | {"default_root_dir": self.context.folder.path} | self.arguments
        saves_its_own = any(isinstance(c, pl.callbacks.Checkpoint) for c in self.callbacks)
        arguments |= {
            "callbacks": [*self.callbacks, _StopTesting()],
            "enable_checkpointing": saves_its_own,
            "plugins": [Rank(rank)],
            "use_distributed_sampler": False,
            "strategy": "auto",
        }
        if self.loggers:
            arguments["logger"] = self.loggers
        if self.itersize:
            arguments["check_val_every_n_epoch"] = None
        if alone:
            devices = arguments["devices"]
            arguments["devices"] = devices[:1] if isinstance(devices, list) else 1
        trainer = Trainer(self.context.seed, self.itersize, **arguments)
        if trainer.world_size > 1:
            # Without this, DDP regroups its sums after the first step, also of a resumed run.
            arguments["strategy"] = DDPStrategy(find_unused_parameters=True)
            trainer = Trainer(self.context.seed, self.itersize, **arguments)
        if rank == 0:
            trainer.on_budget_read = self.context.note_budget_was_read
        return trainer


_BASE: dict[str, Any] = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
}
_DEBUG_ARGUMENTS = {
    "max_epochs": 1,
    "max_steps": -1,
    "min_epochs": None,
    "min_steps": None,
    "val_check_interval": 1.0,
    "check_val_every_n_epoch": 1,
    **{f"limit_{stage}_batches": DEBUG_BATCHES for stage in ("train", "val", "test")},
}


def _with_budget(arguments: Mapping[str, Any]) -> dict[str, Any]:
    is_open = arguments.get("max_epochs") is None and arguments.get("max_steps", -1) == -1
    fallback = {"max_epochs": DEFAULT_EPOCHS} if is_open and not arguments.get("max_time") else {}
    return {**arguments, **fallback}


class _StopTesting(pl.Callback):
    """Training is saved by then, so a signal need not wait for a long test."""

    def on_test_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if signals.received():
            raise signals.Interrupted


class _Files(TorchCheckpointIO):
    """Hands Lightning the checkpoint that dlk has verified, and makes users' own saves atomic."""

    def __init__(self, last: Checkpoint | None) -> None:
        self._last = last

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        last, self._last = self._last, None
        return last or files.load(Path(path))

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        files.save(checkpoint, Path(path))


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Silence Lightning's banners and tips, and the warnings about choices that dlk has made."""
    loggers = [logging.getLogger(name) for name in ("pytorch_lightning", "lightning_fabric")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module="pytorch_lightning.utilities._pytree")
        warnings.filterwarnings("ignore", ".*(Total length of|LeafSpec)")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextlib.contextmanager
def _restoring_flags() -> Iterator[None]:
    """A Trainer sets these for the whole process, and the next run must not inherit them."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
