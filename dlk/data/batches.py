"""Batches taken by index from data that is already tensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor


class Rows(Protocol):
    """One split, ready to batch.

    If `take` only selects rows of tensors, and so pads and draws nothing, it may say so with a
    true `has_one_shape`. `--fuse` then takes many runs' batches in one call.
    """

    def __len__(self) -> int: ...

    def take(self, indices: Tensor) -> Any:
        """Build the batch of these rows. Its random draws come from the global generators."""


class Batches:
    """A loader whose order is known before any row is touched.

    That lets a resumed run skip the batches it has used without loading them. The manager seeds
    the global generators before each call of `order` and of `rows.take`, and runs the latter in
    `num_workers` processes while training.
    """

    def __init__(
        self,
        rows: Rows,
        batch_size: int,
        *,
        shuffle: bool = False,
        drop_last: bool = False,
        num_workers: int = 0,
    ) -> None:
        self.rows = rows
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.num_workers = num_workers

    def __len__(self) -> int:
        whole, rest = divmod(len(self.rows), self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def order(self) -> Sequence[Tensor]:
        """One epoch: the row indices of each batch."""
        arrange = torch.randperm if self.shuffle else torch.arange
        return arrange(len(self.rows)).split(self.batch_size)[: len(self)]

    def __iter__(self) -> Iterator[Any]:
        return map(self.rows.take, self.order())
