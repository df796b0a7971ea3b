"""Each run's training batches, in the order that it would see them alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils import _pytree as pytree

from dlk.data.batches import Batches
from dlk.data.language.features import FeatureRows
from dlk.data.rows import TableRows
from dlk.managers.lightning.loader import seed_for
from dlk.process.seeds import reseed


def can_stack(loader: Batches) -> bool:
    """Whether all rows have one shape. If not, only runs with one seed can share a step."""
    rows = loader.rows
    return type(rows) is FeatureRows or (type(rows) is TableRows and not rows.sequences)


def moved(batch: Any, device: torch.device) -> Any:
    return batch if device.type == "cpu" else move_data_to_device(batch, device)


class Feed:
    """One batch per run, stacked along a new first axis; or one batch that the runs share."""

    def __init__(self, loader: Batches, seeds: Sequence[int], device: torch.device) -> None:
        self.loader, self.seeds, self.device = loader, seeds, device
        self.is_stacked = can_stack(loader)
        self._epoch = -1
        self._order: Sequence[Tensor] = ()

    def batch(self, epoch: int, index: int) -> Any:
        if epoch != self._epoch:
            self._epoch, self._order = epoch, self._arrange(epoch)
        indices, rows = self._order[index], self.loader.rows
        if not self.is_stacked:
            reseed(seed_for("rows", self.seeds[0], epoch, index))
            return moved(rows.take(indices), self.device)
        joined = moved(rows.take(indices.flatten()), self.device)
        return pytree.tree_map(lambda column: column.unflatten(0, indices.shape), joined)

    def _arrange(self, epoch: int) -> Sequence[Tensor]:
        orders = {}
        for seed in set(self.seeds):
            reseed(seed_for("order", seed, epoch))
            orders[seed] = self.loader.order()
        if not self.is_stacked:
            return orders[self.seeds[0]]
        joined = {seed: torch.cat(list(order)) for seed, order in orders.items()}
        sizes = [len(indices) for indices in orders[self.seeds[0]]]
        return torch.stack([joined[seed] for seed in self.seeds]).split(sizes, dim=1)
