"""The `lightning` manager: fits from the last checkpoint, and tests the best."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Annotated, Any, Literal

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pydantic import Field, NonNegativeInt, PositiveInt
from pytorch_lightning.loggers import Logger
from torch.nn.parameter import is_lazy

from dlk.managers.base import starts_over
from dlk.managers.lightning import arguments as options
from dlk.managers.lightning.flags import quiet, restoring_flags
from dlk.managers.lightning.ranks import group_of_one, group_options, run_ranks
from dlk.managers.lightning.recording import TrainingRecorder, hide_from_loggers, unsaved_in
from dlk.managers.lightning.stock import StockTrainer
from dlk.managers.lightning.trainer import Trainer
from dlk.managers.lightning.warm_up import warm_up
from dlk.process import signals
from dlk.process.devices import ALL_GPUS
from dlk.process.seeds import reseed
from dlk.registry.hooks import overrides
from dlk.runs.context import Pruned, RunContext
from dlk.weights import files, frozen, tensors
from dlk.weights.checkpointer import Checkpointer
from dlk.weights.files import Checkpoint

DEBUG_BATCHES = 3
_VALIDATION = re.compile(r"val(id|idation)?[_/]")
_WEIGHT_TYPES = {"16-true": torch.half, "bf16-true": torch.bfloat16, "64-true": torch.double}

Devices = PositiveInt | Annotated[list[NonNegativeInt], Field(min_length=1)] | Literal[-1, "auto"]


class LightningManager:
    """Trains on PyTorch Lightning, and takes any argument of its Trainer.

    It validates every `itersize` samples if that is given, and saves every `checkpoint_steps`
    steps, or else by the clock. With no budget at all it trains for ten epochs. If
    `checkpoint_frozen` is false, checkpoints leave out the frozen weights. Attributes that
    `ignore_state` names are not saved, and do not keep a run from resuming.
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
        checkpoint_frozen: bool = True,
        ignore_state: Sequence[str] = (),
        **trainer_arguments: Any,
    ) -> None:
        self.context = context
        self.callbacks, self.loggers = list(callbacks), list(loggers)
        self.checkpoint_steps, self.itersize = checkpoint_steps, itersize
        self.ignore_state = list(ignore_state)
        given = trainer_arguments | {
            "max_epochs": max_epochs,
            "max_steps": max_steps,
            "devices": devices,
            "accumulate_grad_batches": accumulate_grad_batches,
            "check_val_every_n_epoch": check_val_every_n_epoch,
            "num_sanity_val_steps": num_sanity_val_steps,
        }
        own = {"itersize": itersize, "checkpoint_frozen": checkpoint_frozen}
        self._unheeded = list(options.unheeded(given | own, has_loggers=bool(loggers)))
        self._leaves_frozen_out = not checkpoint_frozen and not options.is_sharded(given)
        self.arguments = options.with_budget(given)
        if context.debug:
            self.arguments |= _DEBUG_ARGUMENTS
            self.itersize, self.loggers = None, []
        self.trainer: Trainer | None = None
        self._checkpointer: Checkpointer | None = None
        self._tested: list[Mapping[str, float]] | None = None
        """The results, if the ranks that trained a sharded model have tested it too."""

    def __getstate__(self) -> dict[str, Any]:
        """For a rank in a new process, which makes a Trainer of its own."""
        return vars(self) | {"trainer": None}

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Refuse what Lightning would, and return the budget that really applies."""
        if arguments.get("itersize") and "val_check_interval" in arguments:
            raise ValueError("give itersize or val_check_interval, not both")
        own = ("checkpoint_steps", "checkpoint_frozen", "itersize", "ignore_state")
        with quiet(), restoring_flags():
            options.check({key: value for key, value in arguments.items() if key not in own})
        return {"max_epochs": options.with_budget(arguments).get("max_epochs")}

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
        context = self.context
        with quiet():  # it tries out a Trainer
            if options.why_stock(self.arguments):
                context.hooks.clear()
        for hook in context.hooks:
            hook.before_resume(context)
        checkpointer = self._checkpointer = Checkpointer(context)
        last = checkpointer.resume()
        if last and starts_over(context, unsaved_in(last["dlk"]["ranks"], self.ignore_state)):
            checkpointer = self._checkpointer = Checkpointer(context)
            last = checkpointer.resume()
        for hook in context.hooks:
            hook.after_resume(last, context)
        initialise = vars(_uncompiled(model)).pop("_dlk_after_setup", None)
        hide_from_loggers(_uncompiled(model), datamodule)
        is_sharded = options.is_sharded(self.arguments)
        for sentence in self._unheeded:
            context.notice(sentence)

        def after_setup(module: pl.LightningModule) -> None:
            if initialise:
                initialise(module)
            if self._leaves_frozen_out and module.trainer.is_global_zero:
                checkpointer.base = self._base_of(module)
            if last and last.get("left_out"):
                path = context.folder.checkpoint("last")
                last["state_dict"] = frozen.whole(last, path, module.state_dict())

        def fit_rank(rank: int) -> None:
            trainer = self.trainer = self._trainer(rank, stock=stock) if rank else self.trainer
            assert trainer
            recorder = TrainingRecorder(trainer, checkpointer, last, self.checkpoint_steps)
            trainer.after_setup, trainer.tracker.ignored = after_setup, self.ignore_state
            reseed(context.seed)
            resume_from = trainer.path_of(last, "last") if last else None
            trainer.fit(model, datamodule=datamodule, ckpt_path=resume_from)
            with trainer.together():
                if rank == 0:  # alone, it cannot look at weights that are in shards
                    parameters = () if is_sharded else model.named_parameters()
                    checkpointer.end_training(parameters, recorder.dump_weights)
                    self._conclude(checkpointer)
            if is_sharded:
                self._tested = self._test_sharded(trainer, model, datamodule)

        with quiet(), restoring_flags(), signals.sheltering_children():
            stock = self._needs_stock_loop(last)
            first = self.trainer = self._trainer(0, stock=stock)
            try:
                if first.world_size > 1:
                    group = group_options(first.strategy)
                    run_ranks(fit_rank, first.world_size, group, shards=is_sharded)
                else:
                    with _group(first, is_expected=options.is_parallel(self.arguments)):
                        fit_rank(0)
            except Pruned:
                self._conclude(checkpointer)
                raise

    def test(self, model: pl.LightningModule, datamodule: Any = None) -> list[Mapping[str, float]]:
        """Leave the best weights in the model, and test them on one device."""
        validated = self.context.begin_testing()
        results = self._test_alone(model, datamodule) if self._tested is None else self._tested

        def name(key: str) -> str:
            is_taken = key in validated or _VALIDATION.match(key)
            return self.context.set_apart(key) if is_taken else key

        results = [{name(key): value for key, value in each.items()} for each in results]
        self.context.keep_metrics(results)
        return results

    def _test_alone(self, model: pl.LightningModule, datamodule: Any) -> list[Mapping[str, float]]:
        checkpointer = self._checkpointer or Checkpointer(self.context)

        def load_best(module: pl.LightningModule) -> None:
            if checkpointer.best:
                best = checkpointer.best | {"state_dict": checkpointer.best_weights(module)}
                module.on_load_checkpoint(best)
                weights = tensors.compiled_as(best["state_dict"], module.state_dict())
                module.load_state_dict(weights, strict=module.strict_loading)

        if not _can_test(model, datamodule):
            load_best(_uncompiled(model))
            return []
        with quiet(), restoring_flags():
            trainer = self.trainer or self._trainer(
                0, stock=bool(options.why_stock(self.arguments))
            )
            is_parallel = trainer.world_size > 1 or options.is_parallel(self.arguments)
            if trainer.world_size > 1 or options.is_sharded(self.arguments):
                trainer = self._trainer_for_one_device()
            self.trainer, trainer.after_setup = trainer, load_best
            reseed(self.context.seed)  # as before `fit`, so a random split in `setup` repeats
            with _group(trainer, is_expected=is_parallel):
                return trainer.test(model, datamodule=datamodule, verbose=False)

    def _test_sharded(self, trainer: Trainer, model: Any, datamodule: Any) -> list[Any]:
        trainer.strategy.barrier()  # until best.ckpt is written
        if not _can_test(model, datamodule):
            return []
        path = trainer.path_of(files.load(self.context.folder.checkpoint("best")), "best")
        trainer.optimizers = []  # or the strategy would look for their state in it
        reseed(self.context.seed)
        return trainer.test(model, datamodule=datamodule, ckpt_path=path, verbose=False)

    def _base_of(self, module: pl.LightningModule) -> frozen.FrozenWeights:
        start, own_link = self.context.record.started_from, self.context.folder.start_file
        starts = [f"../{own_link.name}", start] if start else []
        return frozen.FrozenWeights(module, _WEIGHT_TYPES.get(module.trainer.precision), starts)

    def _needs_stock_loop(self, last: Checkpoint | None) -> bool:
        why = options.why_stock(self.arguments)
        if not why and last and last["dlk"]["ranks"][0].get("stock"):
            why = "the run began on it"
        if why:
            self.context.notice(
                f"Training on Lightning's own loop, because {why}. A resumed run will then not "
                "end with the bits of an unbroken one: it may repeat or skip part of an epoch."
            )
        return bool(why)

    def _conclude(self, checkpointer: Checkpointer) -> None:
        checkpointer.conclude()
        assert self.trainer
        built = (p for p in self.trainer.lightning_module.parameters() if not is_lazy(p))
        self.context.record.parameters = sum(parameter.numel() for parameter in built)
        if isinstance(self.trainer, StockTrainer):
            self.trainer.remove_old_shards()

    def _trainer(self, rank: int, *, stock: bool, **changes: Any) -> Trainer:
        ours: dict[str, Any] = {"callbacks": self.callbacks, "itersize": self.itersize}
        if self.loggers:
            ours["logger"] = self.loggers
        return options.build(self.context, self.arguments | ours | changes, rank, stock=stock)

    def _trainer_for_one_device(self) -> Trainer:
        devices = self.arguments["devices"]
        changes: dict[str, Any] = {"devices": devices[:1] if isinstance(devices, list) else 1}
        if options.is_sharded(self.arguments):
            changes["strategy"] = "auto"
        return self._trainer(0, stock=bool(options.why_stock(self.arguments | changes)), **changes)


_DEBUG_ARGUMENTS = {
    "max_epochs": 1,
    "max_steps": -1,
    "min_epochs": None,
    "min_steps": None,
    "val_check_interval": 1.0,
    "check_val_every_n_epoch": 1,
    **{f"limit_{stage}_batches": DEBUG_BATCHES for stage in ("train", "val", "test")},
}


def _group(trainer: Trainer, *, is_expected: bool) -> AbstractContextManager[None]:
    is_needed = is_expected and not dist.is_initialized()
    return group_of_one(group_options(trainer.strategy)) if is_needed else contextlib.nullcontext()


def _uncompiled(model: Any) -> pl.LightningModule:
    module: pl.LightningModule = getattr(model, "_orig_mod", model)
    return module


def _can_test(model: pl.LightningModule, datamodule: Any) -> bool:
    module = _uncompiled(model)
    has_data = any(overrides(source, "test_dataloader") for source in (datamodule, module))
    return has_data and overrides(module, "test_step")
