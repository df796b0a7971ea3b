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
from torch.utils.data import DataLoader

from dlk.attributes import shapes
from dlk.attributes.tracker import Saved
from dlk.data.batches import Batches
from dlk.managers.lightning.internals import distributed, requests, resuming, state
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
    _watched: Any = None
    _at_reload: Saved | None = None
    """The changed attributes as the training loader was last built anew."""
    is_due = False
    """Whether the next call of `run` is the Trainer's own, and not a tuner's."""

    def __init__(self, stock: _FitLoop, seed: int) -> None:
        super().__init__(stock.trainer, stock.min_epochs, stock.max_epochs)
        self.epoch_loop = stock.epoch_loop
        self.seed = seed
        self.groups_before_epoch = []
        self._hidden_in_workers: set[str] = set()
        """The loaders whose workers outlast an epoch, and draw from generators of their own."""
        hooks = self.trainer.context.hooks
        self._step_taker = next((h for h in hooks if isinstance(h, requests.StepTaker)), None)
        self.epoch_loop._results = Results(training=True)
        self.epoch_loop.val_loop._results = Results(training=False)

    @property
    def max_epochs(self) -> int | None:
        self.trainer.note_reader()
        return self._max_epochs

    @max_epochs.setter
    def max_epochs(self, count: int | None) -> None:
        self._max_epochs = count

    @property
    def max_steps(self) -> int:
        self.trainer.note_reader()
        return self.epoch_loop.max_steps

    def setup_data(self) -> None:
        if self._combined_loader is None or self._should_reload_train_dl:
            every, epoch = (
                self.trainer.reload_dataloaders_every_n_epochs,
                self.trainer.current_epoch,
            )
            self._build_loaders(epoch - epoch % every if every else 0)

    def _build_loaders(self, epoch: int) -> None:
        """Call `train_dataloader` as at the start of this epoch, even if that lies in the past."""
        self._built_in_epoch, self._combined_loader = epoch, None
        reseed(seed_for("loader", self.seed, epoch))
        process = functools.partial(self._wrap, self.trainer.strategy.process_dataloader)
        with (
            patched(self.trainer.strategy, process_dataloader=process),
            patched(self.epoch_progress.current, processed=epoch),
        ):
            super().setup_data()
        self._last_train_dl_reload_epoch = epoch

    def _reload(self, epoch: int, saved: Saved | None = None) -> None:
        """Build the loaders anew, from the `saved` attributes or else from the present ones."""
        if not (tracker := self.trainer.tracker):
            self._build_loaders(epoch)
            return
        tracker.forget(resuming.TRAIN_LOADER)
        if saved:
            tracker.restore(saved)
        self._at_reload = saved or tracker.save()
        self._build_loaders(epoch)
        self._watch_loaders(resuming.TRAIN_LOADER, [each.loader for each in self.loaders])
        self.loaded_rows = shapes.sum_of_numbers(tracker.found_under(resuming.TRAIN_LOADER))

    def _start(self) -> None:
        """Build and watch the loaders, call `on_train_start`, and go to where the run was saved."""
        trainer, checkpoint, self.resumed = self.trainer, self.resumed, None
        saved = checkpoint["dlk"]["ranks"][trainer.global_rank] if checkpoint else {}
        if "attributes" not in saved:
            self.setup_data()
        elif self._combined_loader is None:
            self._build_loaders(0)
        if trainer.limit_train_batches == 0 or self.max_batches == 0:
            raise ValueError("the training loader gives no batches")
        if trainer.tracker:
            self._watch_loaders(resuming.TRAIN_LOADER, [each.loader for each in self.loaders])
        self.forget_restart()
        torch.set_grad_enabled(True)
        self.on_run_start()
        self._at_start = state.beyond_saving(trainer)
        if saved.get("has_validated"):
            trainer.validating = True
            self.epoch_loop.val_loop.setup_data()
            trainer.training = True
        self._watch_validation()
        if saved.get("at_reload"):
            self._reload(saved["built_in_epoch"], saved["at_reload"])
        if checkpoint:
            resuming.resume(trainer, checkpoint, self._reseed)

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
        if not is_due:
            self.setup_data()
            self._probe()
            return
        validation = self.epoch_loop.val_loop
        self._start()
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

    def _run_epochs(self) -> None:
        trainer, recorder = self.trainer, self.trainer.recorder
        was_cut = False
        while self.mid_epoch or not self.done:
            if not self.mid_epoch:
                recorder.between_steps()
                if self.is_reload_due:
                    self._reload(trainer.current_epoch)
                self._reseed("epoch start")
                self.groups_before_epoch = [len(each.param_groups) for each in trainer.optimizers]
                self.on_advance_start()
                self.forget_restart()  # a tuner in that hook has restored a checkpoint
                self.epoch_loop.reset()
                for loader in self.loaders:
                    loader.begin_epoch()
                if trainer.tracker and any(loader.needs_replay for loader in self.loaders):
                    self.at_epoch_start = trainer.tracker.save()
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
            self._watch_validation()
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

    def unsaved_state(self) -> dict[str, Any]:
        """What `resuming` needs to bring the user's objects and loaders back to this point."""
        if not (tracker := self.trainer.tracker):
            return {}
        attributes, now = tracker.save(), state.beyond_saving(self.trainer)
        changed = (k for k in now | self._at_start if now.get(k) != self._at_start.get(k))
        attributes["unsaved"] += [*sorted(self._hidden_in_workers), *changed]
        return {
            "attributes": attributes,
            "at_epoch_start": self.at_epoch_start if self.mid_epoch else None,
            "at_reload": self._at_reload,
            "built_in_epoch": self._built_in_epoch,
            "loaded_rows": self.loaded_rows,
            "loaders": [loader.place(mid_epoch=self.mid_epoch) for loader in self.loaders],
            "has_validated": self._watched is not None,
        }

    def _watch_loaders(self, name: str, loaders: list[Any]) -> None:
        tracker = self.trainer.tracker
        tracker.forget(name)
        tracker.watch({name: loaders})
        drawing = [
            each
            for each in loaders
            if getattr(each, "num_workers", 0) and isinstance(each, DataLoader)
            if any(map(shapes.is_generator, tracker.reached(each.dataset, each.collate_fn)))
        ]
        if any(each.persistent_workers for each in drawing):
            self._hidden_in_workers.add(name)
        for each in self.loaders:
            if isinstance(each, Indexed) and each.loader.num_workers:
                seeds_its_own = getattr(each.loader, "worker_init_fn", None)
                each.workers_keep_state |= each.loader in drawing or bool(seeds_its_own)

    def _watch_validation(self) -> None:
        combined = self.epoch_loop.val_loop._combined_loader
        if self.trainer.tracker and combined is not None and combined is not self._watched:
            self._watched = combined
            self._watch_loaders("val_dataloader", combined.flattened)
