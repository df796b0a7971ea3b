"""The exact loop.

Lightning guesses, on a restart, where in its loops a checkpoint was taken, and loses batches,
validations and scheduler steps by it. The loop here saves only between two optimizer steps, when
nothing is pending, and so needs no guess: it puts the counters back and carries on.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from lightning_fabric.utilities.data import _set_sampler_epoch
from pytorch_lightning.loops import _FitLoop
from pytorch_lightning.loops.fetchers import _PrefetchDataFetcher
from pytorch_lightning.trainer.call import _call_callback_hooks, _call_lightning_module_hook
from torch.utils.data import DataLoader

from dlk.data.batches import Batches
from dlk.managers.lightning.internals import distributed, requests, state
from dlk.managers.lightning.internals.base import ExactBase, LoopBase
from dlk.managers.lightning.internals.lean import LeanStep
from dlk.managers.lightning.internals.logs import Results
from dlk.managers.lightning.internals.patching import patched
from dlk.managers.lightning.loader import (
    Indexed,
    Replayed,
    batch_of,
    holds_tensors,
    is_in_order,
    is_plain,
    is_whole,
    resumable,
    seed_for,
)
from dlk.process.seeds import reseed
from dlk.weights.tensors import digests


class ExactLoop(LoopBase):
    trainer: ExactBase
    resumed: dict[str, Any] | None = None
    _checked: Any = None
    is_due = False
    """Whether the next call of `run` is the Trainer's own, and not a tuner's."""

    def __init__(self, stock: _FitLoop, seed: int) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = stock.epoch_loop
        self.seed = seed
        self.groups_before_epoch = []
        hooks = self.trainer.context.hooks
        self._step_taker = next((h for h in hooks if isinstance(h, requests.StepTaker)), None)
        self.epoch_loop._results = Results(training=True)
        self.epoch_loop.val_loop._results = Results(training=False)

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            # A resumed run must build the loader as it was built when last reloaded.
            every, epoch = (
                self.trainer.reload_dataloaders_every_n_epochs,
                self.trainer.current_epoch,
            )
            self._built_in_epoch = epoch - epoch % every if every else 0
            reseed(seed_for("loader", self.seed, self._built_in_epoch))
            process = functools.partial(self._wrap, self.trainer.strategy.process_dataloader)
            with patched(self.trainer.strategy, process_dataloader=process):
                super().setup_data()
            self._last_train_dl_reload_epoch = self._built_in_epoch

    def _wrap(self, process: Callable[[Any], Any], loader: Any) -> Replayed:
        trainer = self.trainer
        if isinstance(loader, Replayed):  # in a CombinedLoader that the user returns again
            loader = loader.loader
        trainer.count_iteration_in(loader)
        if trainer.overfit_batches and isinstance(loader, Batches):
            loader = copy.copy(loader)
            loader.shuffle = False
        shards = trainer.world_size if trainer.shares_batches and is_whole(loader) else 1
        if shards > 1 and isinstance(loader, DataLoader) and not is_plain(loader):
            loader, shards = distributed.with_distributed_sampler(trainer, loader), 1
        return resumable(
            process(loader), self.seed, self._built_in_epoch, trainer.global_rank, shards
        )

    def run(self) -> None:
        is_due, self.is_due = self.is_due, False
        self.setup_data()
        if not is_due:
            self._probe()
            return
        if self.trainer.limit_train_batches == 0 or self.max_batches == 0:
            raise ValueError("the training loader gives no batches")
        validation = self.epoch_loop.val_loop
        self._forget_restart()
        torch.set_grad_enabled(True)
        self.on_run_start()
        if self.resumed:
            self._resume()
        try:
            with patched(validation, run=functools.partial(self._validate, validation.run)):
                self._run_epochs()
                self._end()
        finally:
            for loader in self.loaders:
                loader.close()

    def _probe(self) -> None:
        """Steps that a tuner takes and undoes: the stock loop's, of which nothing is recorded."""
        combined, validation = self._combined_loader, self.epoch_loop.val_loop
        assert combined is not None and self._data_fetcher is not None
        loaders, epoch = self.loaders, self.trainer.current_epoch
        combined.flattened = [loader.for_users(epoch) for loader in loaders]
        iter(self._data_fetcher)
        plain_run = functools.partial(type(validation).run, validation)
        try:
            with patched(validation, run=plain_run), patched(self, setup_data=lambda: None):
                super().run()
        finally:
            combined.flattened = loaders

    def _forget_restart(self) -> None:
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()

    def _run_epochs(self) -> None:
        trainer, recorder = self.trainer, self.trainer.recorder
        was_cut = False
        while self.mid_epoch or not self.done:
            if not self.mid_epoch:
                recorder.between_steps()
                self.setup_data()
                self._reseed("epoch start")
                self.groups_before_epoch = [len(each.param_groups) for each in trainer.optimizers]
                self.on_advance_start()
                self._forget_restart()  # a tuner in that hook has restored a checkpoint
                self.epoch_loop.reset()
            epoch = trainer.current_epoch
            with trainer.profiler.profile("run_training_epoch"):  # type: ignore[attr-defined]
                was_cut = self._run_batches()
            if was_cut:
                # A larger `max_steps` must find the epoch still open.
                recorder.settle(epoch=epoch, epoch_ended=False)
                recorder.save()
                self._validate_last_steps()
            self._reseed("epoch end")
            self.on_advance_end()
            recorder.settle(epoch=epoch, epoch_ended=True, closing=was_cut)
        if not was_cut:
            recorder.save()
            self._validate_last_steps()
            recorder.settle(
                epoch=max(trainer.current_epoch - 1, 0), epoch_ended=False, closing=True
            )

    def _run_batches(self) -> bool:
        """Finish the epoch, and say whether `max_steps` cut it short."""
        trainer, steps, fetcher = self.trainer, self.epoch_loop, self._data_fetcher
        assert fetcher is not None
        progress = steps.batch_progress.current
        entered_at = progress.ready
        for loader in self.loaders:
            _set_sampler_epoch(loader, trainer.current_epoch)
        self._enter_loaders()
        taker = self._step_taker
        advance: Callable[[Any], None] = steps.advance
        if not LeanStep.obstacle(trainer):
            are_ours = all(isinstance(each.loader, Batches) for each in self.loaders)
            advance = LeanStep(trainer, moves_batches=not are_ours)
        else:
            fetcher._start_profiler = steps._on_before_fetch
            fetcher._stop_profiler = steps._on_after_fetch
        while not steps.done:
            if progress.ready > entered_at:
                trainer.recorder.settle(epoch=trainer.current_epoch, epoch_ended=False)
                if progress.ready % trainer.accumulate_grad_batches == 0:
                    trainer.recorder.between_steps()
            try:
                if taker and not taker.offer(requests.TrainingRequest(trainer)):
                    taker = None
                    self._enter_loaders()
                if not taker:
                    advance(fetcher)
                steps.on_advance_end(fetcher)
            except StopIteration:
                return False
        return not steps._num_ready_batches_reached() and not trainer.should_stop

    def _enter_loaders(self) -> None:
        fetcher, position = self._data_fetcher, self.epoch_loop.batch_progress.current.ready
        assert fetcher is not None
        for loader in self.loaders:
            loader.enter(self.trainer.current_epoch, position)
        iter(fetcher)
        fetcher.fetched += position

    def _end(self) -> None:
        """`on_train_end` may put other weights in the model, such as their average."""
        trainer = self.trainer

        def weights() -> dict[str, str]:
            is_heard = trainer.overrides("on_train_end")
            return digests(trainer.dump(weights_only=True)["state_dict"]) if is_heard else {}

        before = weights()
        self.on_run_end()
        if trainer.strategy.reduce_boolean_decision(weights() != before, all=False):
            self._validate_now()
            trainer.recorder.settle_final_weights(epoch=max(trainer.current_epoch - 1, 0))

    def _validate_last_steps(self) -> None:
        """Steps taken since the last validation would otherwise be wasted."""
        if self.trainer.recorder.needs_validation():
            self._validate_now()

    def _validate_now(self) -> None:
        trainer = self.trainer
        if trainer.enable_validation:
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
            is_checked, self._checked = (
                self._checked is loop._combined_loader,
                loop._combined_loader,
            )
            skipped = {"_verify_dataloader_idx_requirement": lambda: None} if is_checked else {}
            with patched(loop, **skipped):  # it reads the hooks' signatures, at some cost
                on_run_start()
            self.offer(loop)

        reseed(seed)
        shared = (
            distributed.validating(trainer) if trainer.world_size > 1 else contextlib.nullcontext()
        )
        with patched(loop, on_run_start=start), shared:
            logged = run()
        if logged:
            trainer.recorder.validated({key: each[key] for each in logged for key in each})
        return logged

    def offer(self, loop: Any) -> None:
        """An evaluation has begun. A fused group may take it, or its batches may come quicker."""
        if self._step_taker and self._step_taker.offer(
            requests.EvaluationRequest(self.trainer, loop)
        ):
            return
        loader, *others = loop._combined_loader.flattened
        is_simple = type(loop._data_fetcher) is _PrefetchDataFetcher and not others
        if is_simple and holds_tensors(loader) and is_in_order(loader):
            order = itertools.islice(loader.batch_sampler, loop.max_batches[0])
            batches = ((batch_of(loader, rows), index, 0) for index, rows in enumerate(order))
            loop._data_fetcher.iterator = batches

    def _reseed(self, purpose: str) -> None:
        trainer = self.trainer
        reseed(seed_for(purpose, self.seed, trainer.current_epoch, 0, trainer.global_rank))

    def _resume(self) -> None:
        assert self.resumed is not None
        trainer, checkpoint, self.resumed = self.trainer, self.resumed, None
        saved = checkpoint["dlk"]["ranks"][trainer.global_rank]
        self.groups_before_epoch = saved.get("groups_before_epoch", [])
        if self.mid_epoch and trainer.overrides("on_train_epoch_start"):
            self._replay_epoch_start(checkpoint)
        state.put_back(trainer, saved)
        if trainer.is_global_zero:
            self._say_what_is_inexact()

    def _replay_epoch_start(self, checkpoint: dict[str, Any]) -> None:
        """Let that hook set its attributes again, then undo what it did to anything saved."""
        trainer, connector = self.trainer, self.trainer._checkpoint_connector
        for optimizer, count in zip(trainer.optimizers, self.groups_before_epoch, strict=False):
            for group in optimizer.param_groups[count:]:  # the hook may add these again
                for parameter in group["params"]:
                    optimizer.state.pop(parameter, None)
            del optimizer.param_groups[count:]
        self._reseed("epoch start")
        _call_callback_hooks(trainer, "on_train_epoch_start")
        _call_lightning_module_hook(trainer, "on_train_epoch_start")
        self._forget_restart()
        with patched(connector, _loaded_checkpoint=checkpoint):
            connector.restore_model()
            connector.restore_callbacks()
            connector.restore_optimizers_and_schedulers()

    def _say_what_is_inexact(self) -> None:
        trainer = self.trainer
        if not all(isinstance(loader, Indexed) for loader in self.loaders):
            trainer.context.notice(
                "The training loader is not a plain DataLoader over an indexable dataset, so "
                "resuming reads its epoch again up to the saved batch. That is exact only if the "
                "loader's order and content follow from the global random seeds."
            )
        if trainer.world_size > 2 and not getattr(trainer.model, "find_unused_parameters", True):
            trainer.context.notice(
                "Without find_unused_parameters, DDP on three or more devices adds gradients in "
                "another order after resuming, so the last bits differ from an unbroken run's."
            )
