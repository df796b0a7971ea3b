"""One imodel's loss, computed for many runs' weights at once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dlk.fuse.feed import Feed, moved
from dlk.fuse.parts import RunObjects, evaluating
from dlk.fuse.randomness import UNSEEDED_DRAW, PerRunRandom, rng_state
from dlk.fuse.rules import Unfusable


def tensors_of(imodel: nn.Module) -> dict[str, Tensor]:
    return dict(imodel.named_parameters()) | dict(imodel.named_buffers())


class Batched:
    """The first run lends its code, and each brings its own weights, rows and seed."""

    def __init__(self, runs: Sequence[RunObjects]) -> None:
        first, seeds = runs[0], [run.job.spec.seed for run in runs]
        self._imodel = first.imodel
        self.feed = Feed(first.datamodule.train_dataloader(), seeds, first.device)
        self._seeds = sorted(set(seeds))
        self._slots = torch.tensor([*map(self._seeds.index, seeds)], device=first.device)
        numbers = {id(tensor): n for n, tensor in enumerate(tensors_of(self._imodel).values())}
        self._places: list[tuple[dict[str, Any], str, int, Tensor]] = [
            (home, key, numbers[id(tensor)], tensor)
            for module in self._imodel.modules()
            for home in (module._parameters, module._buffers)
            for key, tensor in home.items()
            if tensor is not None
        ]

    def losses(
        self, tensors: dict[str, Tensor], batch: Any, epoch: int, index: int
    ) -> tuple[Tensor, int]:
        """Each run's loss on the feed's batch at this position, and the items in that mean."""
        sizes = []

        def loss_of(rows: Any) -> Tensor:
            loss, size = self._imodel.batch_loss(rows)
            sizes.append(size)
            return loss

        return self._map(loss_of, tensors, batch, self.feed.is_stacked, (epoch, index)), sizes[0]

    @torch.no_grad()
    def evaluate(self, tensors: dict[str, Tensor], batches: Iterable[Any]) -> list[list[Any]]:
        """For each run, what `evaluate_batch` gives for these batches, which they all share."""
        device, evaluate_batch = self._slots.device, self._imodel.evaluate_batch
        outputs: list[list[Any]] = [[] for _ in range(len(self._slots))]
        before = rng_state(device)
        with evaluating(self._imodel):
            for batch in batches:
                joined = self._map(evaluate_batch, tensors, moved(batch, device), False, (None, 0))
                columns, structure = pytree.tree_flatten(joined)
                for own, row in zip(outputs, zip(*columns, strict=True), strict=True):
                    own.append(structure.unflatten(row))
        if rng_state(device) != before:
            raise Unfusable(UNSEEDED_DRAW)
        return outputs

    def _map(
        self,
        function: Callable[[Any], Any],
        tensors: dict[str, Tensor],
        batch: Any,
        is_stacked: bool,
        position: tuple[int | None, int],
    ) -> Any:
        # Flat arguments, because vmap searches nested ones several times over.
        columns, structure = pytree.tree_flatten(batch) if is_stacked else ([], None)

        def of_one(slot: Tensor, *own: Tensor) -> Any:
            # What torch.func.functional_call does, without its search for these at every step.
            for home, key, number, _ in self._places:
                home[key] = own[number]
            rows = batch if structure is None else structure.unflatten(own[len(tensors) :])
            with PerRunRandom(self._seeds, slot, *position):
                return function(rows)

        try:
            # "same" only lets `PerRunRandom` draw unbatched; the rehearsal refuses any other draw.
            return torch.vmap(of_one, randomness="same")(self._slots, *tensors.values(), *columns)
        finally:
            for home, key, _, original in self._places:
                home[key] = original
