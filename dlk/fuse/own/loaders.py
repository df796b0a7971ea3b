"""The batches of a `VmapBatch`'s runs. Loaders that would give the same are read once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from dlk.fuse.own.fingerprint import Fingerprint, fingerprint, is_scalar
from dlk.fuse.own.proxy import Differ
from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.internals.requests import (
    EvaluationRequest,
    StepRequest,
    TrainingRequest,
)
from dlk.managers.lightning.loader import batch_of, holds_tensors


class StackedBatch(NamedTuple):
    """Its tensors have a row for each run. The rest is the same for all."""

    tensors: list[Tensor]
    leaves: list[Any]
    structure: Any

    def of(self, tensors: Sequence[Tensor]) -> Any:
        """The batch as the loader gave it, with one run's tensors."""
        own = iter(tensors)
        return self.structure.unflatten([next(own) if x is Tensor else x for x in self.leaves])


class Loaders:
    def __init__(self, sources: dict[Iterator[Any], list[int]], device: torch.device) -> None:
        """Each source comes with the runs that it feeds."""
        self._sources, self._device = list(sources), device
        self.readers = [rows[0] for rows in sources.values()]
        slots = {row: slot for slot, rows in enumerate(sources.values()) for row in rows}
        self._slots = torch.tensor([slots[row] for row in sorted(slots)], device=device)

    @classmethod
    def for_training(cls, requests: Sequence[TrainingRequest]) -> Loaders:
        """For the rest of the epoch."""
        kinds: dict[Any, list[int]] = {}
        for row, request in enumerate(requests):
            found = _loader_fingerprint(request)
            kinds.setdefault((request.seed, found, found.is_sure or row), []).append(row)
        sources: dict[Iterator[Any], list[int]] = {}
        for (_, found, _), rows in kinds.items():
            batches = requests[rows[0]].batches()
            batches = itertools.chain([next(batches)], batches)
            if (
                len(rows) > 1 and _loader_fingerprint(requests[rows[0]]) != found
            ):  # reading changes it
                sources |= {requests[row].batches(): [row] for row in rows[1:]}
                rows = rows[:1]
            sources[batches] = rows
        return cls(sources, requests[0].device)

    @classmethod
    def for_evaluation(cls, requests: Sequence[EvaluationRequest]) -> Loaders:
        """The caller sees to it that they draw no random number."""
        kinds: dict[Fingerprint, list[int]] = {}
        for row, request in enumerate(requests):
            kinds.setdefault(_loader_fingerprint(request), []).append(row)
        if not all(found.is_sure for found in kinds):
            raise Unfusable(
                "its loader holds a random generator, or cannot be compared between runs"
            )
        sources = {_stateless(requests[rows[0]], found): rows for found, rows in kinds.items()}
        return cls(sources, requests[0].device)

    def __next__(self) -> StackedBatch:
        flat = [pytree.tree_flatten(next(source)) for source in self._sources]
        kinds = [[*map(_kind, leaves), structure] for leaves, structure in flat]
        if kinds.count(kinds[0]) < len(kinds):
            which = [kinds.index(kinds[slot]) for slot in self._slots.tolist()]
            raise Differ("the shapes of its batches, or the texts in them, are its own", which)
        tensors = [
            torch.stack(column).to(self._device).index_select(0, self._slots)
            for column in zip(*(leaves for leaves, _ in flat), strict=True)
            if isinstance(column[0], Tensor)
        ]
        leaves, structure = flat[0]
        return StackedBatch(
            tensors, [Tensor if isinstance(x, Tensor) else x for x in leaves], structure
        )


def _loader_fingerprint(request: StepRequest) -> Fingerprint:
    found = fingerprint(request.loader)
    if found.holds_model:
        raise Unfusable("its loader holds the module, or its weights")
    return found


def _stateless(request: EvaluationRequest, before: Fingerprint) -> Iterator[Any]:
    loader = request.loader
    if holds_tensors(loader):
        return (batch_of(loader, indices) for indices in loader.batch_sampler)
    batches = iter(loader)  # now, since that draws a number

    def each() -> Iterator[Any]:
        first = next(batches)
        if _loader_fingerprint(request) != before:
            raise Unfusable("reading its loader changes that")
        yield first
        yield from batches

    return each()


def _kind(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype
    if not is_scalar(leaf):
        raise Unfusable(f"a batch holds a {type(leaf).__name__}")
    return repr(leaf)
