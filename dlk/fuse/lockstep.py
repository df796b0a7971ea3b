"""The shared steps of plain runs. Their code is dlk's, so it needs no proxy and no watching."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dlk.fuse.loaders import StackedBatch, take_rows
from dlk.fuse.plain import PlainRun
from dlk.fuse.randomness import StepDraws
from dlk.fuse.stack import Stack
from dlk.fuse.steps import Batching
from dlk.fuse.vmap_batch import LONGEST_SECONDS
from dlk.managers.lightning.loader import seed_for
from dlk.process import signals
from dlk.process.seeds import reseed

_MOST_NUMBERS_EVALUATED = 2**18
"""Of one run's widest layer on one batch. Above that, batching saves nothing, and costs memory."""


class Lockstep:
    """Plain runs that stand at the same step. The first lends its imodel's code."""

    def __init__(self, runs: Sequence[PlainRun]) -> None:
        self.runs, first = runs, runs[0]
        owns = [dict(r.imodel.named_parameters()) | dict(r.imodel.named_buffers()) for r in runs]
        trained = [name for name, tensor in owns[0].items() if tensor.requires_grad]
        self._stack = Stack(owns[0], first.optimizer, len(runs), trained)
        self._stack.gather(owns, [run.optimizer for run in runs])
        self._stack.clip_by([run.clipping for run in runs])
        seeds = [run.context.seed for run in runs]
        self._seeds = sorted(set(seeds))
        self._slots = torch.tensor([*map(self._seeds.index, seeds)], device=first.device)
        numbers = {id(tensor): number for number, tensor in enumerate(owns[0].values())}
        self._homes = [
            (home, key, numbers[id(tensor)], tensor)
            for module in first.imodel.modules()
            for home in (module._parameters, module._buffers)
            for key, tensor in home.items()
            if tensor is not None
        ]

    def advance(self, most: int) -> Sequence[list[Any] | None]:
        """Take up to so many steps. Returns each run's outputs, if it has validated them too."""
        first, stack = self.runs[0], self._stack
        schedulers = [run.scheduler for run in self.runs if run.interval == "step"]
        leaves = [stack.tensors[name] for name in stack.trained]
        totals, items, steps = torch.stack([run.loss_total for run in self.runs]), 0, 0
        ends = time.process_time() + LONGEST_SECONDS
        stack.read_settings()
        for indices in self._order(first.epoch)[first.batch :][:most]:
            batch = take_rows([first.loader.rows], indices, first.device)
            losses = self._map(self._loss, batch, first.epoch, first.batch + steps)
            stack.descend(torch.autograd.grad(losses.sum(), leaves))
            totals.add_(losses.detach(), alpha=indices.shape[1])
            items, steps = items + indices.shape[1], steps + 1
            for scheduler in schedulers:
                scheduler.step()
            if schedulers:
                stack.read_settings()
            if signals.received() or time.process_time() > ends:
                break
        stack.scatter()
        for run, total in zip(self.runs, totals, strict=True):
            run.step += steps
            run.loss_total, run.loss_items = total, run.loss_items + items
        validated: list[Any] = [] if first.batch else self._validate()
        return validated or [None] * len(self.runs)

    def _loss(self, rows: Any) -> Tensor:
        return self.runs[0].imodel.batch_loss(rows)[0]

    def _order(self, epoch: int) -> Sequence[Tensor]:
        """The rows of each of the epoch's batches, for each run."""
        orders = []
        for seed in self._seeds:
            reseed(seed_for("order", seed, epoch))
            orders.append(self.runs[0].loader.order())
        joined = torch.stack([torch.cat(list(order)) for order in orders])[self._slots.cpu()]
        return joined.split([*map(len, orders[0])], dim=1)

    @torch.no_grad()
    def _validate(self) -> list[list[Any]]:
        first = self.runs[0]
        loader = first.datamodule.val_dataloader()
        widest = max(max(each.shape[1:], default=1) for each in self._stack.tensors.values())
        if not loader or loader.batch_size * widest > _MOST_NUMBERS_EVALUATED:
            return []
        outputs: list[list[Any]] = [[] for _ in self.runs]
        first.imodel.eval()
        for indices in loader.order():
            batch = take_rows([loader.rows], indices.expand(len(self.runs), -1), first.device)
            joined = self._map(first.imodel.evaluate_batch, batch, None, 0)
            columns, structure = pytree.tree_flatten(joined)
            for own, row in zip(outputs, zip(*columns, strict=True), strict=True):
                own.append(structure.unflatten(row))
        first.imodel.train()
        return outputs

    def _map(
        self, function: Callable[[Any], Any], batch: StackedBatch, epoch: int | None, index: int
    ) -> Any:
        """Call a function of the first run's imodel with each run's tensors in its place."""
        tensors = self._stack.tensors

        def of_one(slot: Tensor, *own: Tensor) -> Any:
            # What torch.func.functional_call does, without its search for these at every step.
            for home, key, number, _ in self._homes:
                home[key] = own[number]
            with Batching(StepDraws(self._seeds, slot, epoch, index), lambda: None):
                return function(batch.of(own[len(tensors) :]))

        try:
            batched = torch.vmap(of_one, randomness="same")
            return batched(self._slots, *tensors.values(), *batch.tensors)
        finally:
            for home, key, _, original in self._homes:
                home[key] = original
