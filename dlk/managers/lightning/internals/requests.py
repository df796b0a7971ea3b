"""Batches that a run's loop offers to a fused group, and the way back for what came of them."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from pytorch_lightning.utilities.data import _extract_batch_size

from dlk.data.batches import Batches
from dlk.managers.lightning.internals.base import ExactBase
from dlk.managers.lightning.internals.lean import TRANSFER_HOOKS, LeanStep, listener
from dlk.managers.lightning.internals.logs import QuickLog
from dlk.managers.lightning.internals.patching import patched
from dlk.managers.lightning.loader import Indexed, is_in_order, is_plain
from dlk.runs.context import TrainerHook


def batch_size(batch: Any) -> int:
    """The weight that `log` gives this batch in a mean."""
    return next(_extract_batch_size(batch), None) or 1


class StepTaker(TrainerHook):
    """A hook that may take a run's steps in the place of its loop."""

    def offer(self, request: StepRequest) -> bool:
        """Whether it has taken these batches, or some of them if they are for training."""
        raise NotImplementedError


class StepRequest:
    """Steps on offer. The taker calls their code elsewhere, and repeats each `log` in `logging`."""

    loader: Any
    position = 0
    takes_index: bool

    def __init__(self, trainer: ExactBase, hook: str) -> None:
        self.trainer, self.module, self.hook = trainer, trainer.lightning_module, hook
        self.device, self.seed = trainer.strategy.root_device, trainer.context.seed

    def refusal(self) -> str:
        """Why its steps cannot be taken elsewhere, in words that follow "because"; or ""."""
        raise NotImplementedError

    def length(self) -> int:
        """How many steps it offers."""
        raise NotImplementedError

    def indices(self) -> Sequence[Any]:
        """The rows of each batch, from its position on."""
        raise NotImplementedError

    def close(self) -> None:
        """Do what is left of the last step, once its weights and logs are in place."""
        raise NotImplementedError

    @contextlib.contextmanager
    def logging(self, size: int) -> Iterator[None]:
        """Make `log` work as inside the step, on a batch of this size."""
        connector, log = self.trainer._logger_connector, self._log()
        connector.on_batch_start(None)
        log.results.batch_size = size
        with patched(self.module, **log.in_step):
            yield
        connector.on_batch_end()

    def _log(self) -> QuickLog:
        logs = self.trainer.quick_logs
        if self.hook not in logs:
            logs[self.hook] = QuickLog(self.trainer, self.hook)
        return logs[self.hook]

    def accumulate(self, name: str, values: Any, sizes: Any) -> None:
        """Add to a logged value as a `log` of each would, to the bit, between two real calls."""
        logged = self._log().results[f"{self.hook}.{name}"]
        meta = logged.meta
        if not meta.on_epoch:
            return
        join: Any = np.add
        if meta.is_mean_reduction:
            values = values * sizes.astype(values.dtype)
            logged.cumulated_batch_size = logged.cumulated_batch_size + int(sizes.sum())
        elif not meta.is_sum_reduction:
            join = np.maximum if meta.is_max_reduction else np.minimum
        in_turn = np.concatenate([logged.value.numpy(force=True)[None], values])
        logged.value = torch.tensor(join.accumulate(in_turn)[-1], device=logged.value.device)


class TrainingRequest(StepRequest):
    """The next training steps, up to the first after which the loop has something to do."""

    def __init__(self, trainer: ExactBase) -> None:
        super().__init__(trainer, "training_step")
        self._loop = trainer.fit_loop.epoch_loop
        self._replayed = trainer.fit_loop.loaders[0]
        self.loader, self.optimizer = self._replayed.loader, trainer.optimizers[0]
        self.epoch, self.step = trainer.current_epoch, trainer.global_step
        self.position = self._loop.batch_progress.current.ready
        self.takes_index = trainer.takes_index(self.hook)
        limit, how = trainer.gradient_clip_val, trainer.gradient_clip_algorithm
        self.clipping = {how.value if how else "norm": limit} if limit and limit > 0 else {}
        configs = trainer.lr_scheduler_configs
        self._each_step: list[Any] = [config for config in configs if config.interval == "step"]
        self.has_step_scheduler = bool(self._each_step)
        self.taken = 0

    def refusal(self) -> str:
        trainer = self.trainer
        if why := LeanStep.obstacle(trainer):
            return why
        if trainer.accumulate_grad_batches > 1:
            return "the manager sets accumulate_grad_batches"
        if trainer.fit_loop._combined_loader.iterables is not self._replayed:  # type: ignore[union-attr]
            return "it trains on a collection of loaders"
        if not isinstance(self._replayed, Indexed):
            return "the training loader is not a plain DataLoader over an indexable dataset"
        if any(config.reduce_on_plateau for config in self._each_step):
            return "a scheduler follows a metric at every step"
        return listener(trainer, ["clip_gradients", *["lr_scheduler_step"] * bool(self._each_step)])

    def follows_validation(self) -> bool:
        every, done = self._validation_period()
        return bool(every) and done % every == 0

    def _validation_period(self) -> tuple[Any, int]:
        is_by_epoch = self.trainer.check_val_every_n_epoch is not None
        done = self.position if is_by_epoch else self._loop.total_batch_idx + 1
        return self.trainer.val_check_batch, done

    def length(self) -> int:
        trainer, loop = self.trainer, self._loop
        periods = (
            self._validation_period(),
            (trainer.recorder.checkpoint_steps, self.step),
            (trainer.loggers and vars(trainer)["log_every_n_steps"], loop._batches_that_stepped),
            (trainer.should_stop, 0),  # it waits for `min_steps`, and asks after each
        )
        return int(
            min(
                trainer.num_training_batches - self.position,
                loop.max_steps - self.step if loop.max_steps >= 0 else math.inf,
                *(every - done % every for every, done in periods if every and every < math.inf),
            )
        )

    def indices(self) -> Sequence[Any]:
        return self._replayed.indices(self.epoch)[self.position :]

    def batches(self) -> Iterator[Any]:
        """The loader's batches from here to the epoch's end."""
        return self._replayed.batches_from(self.epoch, self.position + self.taken)

    def advance_to(self, taken: int) -> None:
        """Count the steps so far. With a step scheduler, call this after each."""
        count, self.taken = taken - self.taken, taken
        if not count:
            return
        progress = self._loop.batch_progress
        optimizer = self._loop.automatic_optimization.optim_progress.optimizer
        for counter in (progress, optimizer.step):
            for tracker in (vars(counter.total), vars(counter.current)):
                for stage in tracker:
                    tracker[stage] += count
        progress.is_last_batch = progress.current.ready == self.trainer.num_training_batches
        vars(self.optimizer)["_opt_called"] = True  # or schedulers warn that it never steps
        for config in self._each_step:  # as Lightning would, at half of the cost
            if progress.current.ready % config.frequency == 0:
                self._loop.scheduler_progress.increment_ready()
                config.scheduler.step()
                self._loop.scheduler_progress.increment_completed()

    def close(self) -> None:
        self._loop._batches_that_stepped += self.taken - 1
        if self._loop._num_ready_batches_reached():
            self._loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        if self.trainer.loggers:
            self.trainer._logger_connector.update_train_step_metrics()


class EvaluationRequest(StepRequest):
    """All the batches of a validation or a test, after the hooks of its start."""

    def __init__(self, trainer: ExactBase, loop: Any) -> None:
        self._stage = "test" if trainer.testing else "validation"
        super().__init__(trainer, f"{self._stage}_step")
        self._loop, self.loader = loop, loop._combined_loader.flattened[0]
        self.takes_index = trainer.takes_index(self.hook)

    def refusal(self) -> str:
        loader = self.loader
        if len(self._loop._combined_loader.flattened) > 1:
            return "it has several loaders"
        if not is_plain(loader) or loader.num_workers:
            return "its loader is not a plain DataLoader without worker processes"
        if not is_in_order(loader):
            return "its loader does not go in order"
        hooks = [f"on_{self._stage}_batch_start", f"on_{self._stage}_batch_end", *TRANSFER_HOOKS]
        return listener(self.trainer, hooks)

    def length(self) -> int:
        return int(self._loop.max_batches[0])

    def indices(self) -> Sequence[Any]:
        order = (
            self.loader.order() if isinstance(self.loader, Batches) else self.loader.batch_sampler
        )
        return [*itertools.islice(order, self.length())]

    def close(self) -> None:
        loop, count = self._loop, self.length()
        for tracker in (vars(loop.batch_progress.total), vars(loop.batch_progress.current)):
            for stage in tracker:
                tracker[stage] += count
        loop.batch_progress.is_last_batch = loop._has_run = loop._data_fetcher.done = True
        loop._seen_batches_per_dataloader[0] += count
