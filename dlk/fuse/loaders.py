"""The batches of runs that share a step. Loaders that would give the same are read once."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, Subset

from dlk.data.batches import Batches
from dlk.fuse.fingerprint import Fingerprint, fingerprint, is_scalar
from dlk.fuse.proxy import Differ
from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.internals.requests import (
    EvaluationRequest,
    StepRequest,
    TrainingRequest,
)
from dlk.managers.lightning.loader import holds_tensors

_SAMPLERS = (SequentialSampler, RandomSampler)


class StackedBatch(NamedTuple):
    """The runs' batches. Its tensors have a row for each run, and the rest is the same for all."""

    tensors: list[Tensor]
    leaves: list[Any]
    structure: Any

    def of(self, tensors: Sequence[Tensor]) -> Any:
        """The batch as the loader gave it, with one run's tensors."""
        own = iter(tensors)
        return self.structure.unflatten([next(own) if x is Tensor else x for x in self.leaves])


class Feed(NamedTuple):
    batches: Iterator[StackedBatch]
    readers: Sequence[int] = ()
    """The rows of the runs whose loaders are read. A dataset may ask its trainer where it is."""


def training_feed(requests: Sequence[TrainingRequest]) -> Feed:
    """The runs' batches for the rest of the epoch."""
    if gathered := _gathered(requests):
        return Feed(gathered)
    if any(request.loader.num_workers for request in requests):
        raise Unfusable("the training loader has worker processes (set num_workers to 0)")
    seeds, loader = [request.seed for request in requests], requests[0].loader
    if isinstance(loader, Batches) and not _table(loader) and len(set(seeds)) > 1:
        raise Differ("its batches are padded, so that their shapes follow the seed", seeds)
    kinds = defaultdict(list)
    for row, request in enumerate(requests):
        found = _fingerprint_loader(request)
        kinds[request.seed, found, found.is_sure or row].append(row)
    sources: dict[Iterator[Any], list[int]] = {}
    for (_, found, _), rows in kinds.items():
        batches = requests[rows[0]].batches()
        batches = itertools.chain([next(batches)], batches)
        if len(rows) > 1 and _fingerprint_loader(requests[rows[0]]) != found:  # reading changes it
            sources |= {requests[row].batches(): [row] for row in rows[1:]}
            rows = rows[:1]
        sources[batches] = rows
    return Feed(_stacked(sources, requests[0].device), [rows[0] for rows in sources.values()])


def evaluation_feed(requests: Sequence[EvaluationRequest]) -> Feed:
    """The runs' batches of an evaluation. The caller sees to it that they draw no random number."""
    if gathered := _gathered(requests):
        return Feed(gathered)
    kinds = defaultdict(list)
    for row, request in enumerate(requests):
        kinds[_fingerprint_loader(request)].append(row)
    if not all(found.is_sure for found in kinds):
        raise Unfusable("its loader holds a random generator, or cannot be compared between runs")
    sources = {_stateless(requests[rows[0]], found): rows for found, rows in kinds.items()}
    return Feed(_stacked(sources, requests[0].device))


def _gathered(requests: Sequence[StepRequest]) -> Iterator[StackedBatch] | None:
    """If the runs' batches are all just rows of one table, take each step's rows in one call."""
    tables = [_table(request.loader) for request in requests]
    if not all(tables):
        return None
    distinct = {tuple(map(id, table)): table for table in tables}
    if len(distinct) > 1 and len(set(map(fingerprint, distinct.values()))) > 1:
        return None
    known: dict[Any, tuple[Tensor, list[int]]] = {}
    orders = []
    for request, table in zip(requests, tables, strict=True):
        found = fingerprint(request.loader, dict.fromkeys(map(id, table), 0))
        key = request.seed if isinstance(request, TrainingRequest) else 0, found
        if key not in known or not found.is_sure:
            known[key] = _order(request)
        orders.append(known[key])
    if any(sizes != orders[0][1] for _, sizes in orders):
        return None
    indices = torch.stack([order for order, _ in orders]).split(orders[0][1], dim=1)
    return (take_rows(tables[0], each, requests[0].device) for each in indices)


def _table(loader: Any) -> Sequence[Any]:
    """The tensors, or dlk's `Rows`, that a loader only takes rows from. Empty for any other."""
    if isinstance(loader, Batches):
        return [loader.rows] if getattr(loader.rows, "has_one_shape", False) else []
    if not holds_tensors(loader):
        return []
    dataset, batches = loader.dataset, loader.batch_sampler
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return (
        []
        if type(batches) is not BatchSampler or type(batches.sampler) not in _SAMPLERS
        else dataset.tensors
    )


def _order(request: StepRequest) -> tuple[Tensor, list[int]]:
    """The rows of the `_table` that a run has yet to see, and the sizes of its batches."""
    batches = request.indices()
    sizes = [*map(len, batches)]
    if isinstance(request.loader, Batches):
        return torch.cat(list(batches)), sizes
    order, dataset = torch.tensor([*itertools.chain(*batches)]), request.loader.dataset
    while type(dataset) is Subset:
        order, dataset = torch.as_tensor(dataset.indices).cpu()[order], dataset.dataset
    return order.where(order >= 0, order + len(dataset)).long(), sizes


def take_rows(table: Sequence[Any], indices: Tensor, device: torch.device) -> StackedBatch:
    """One step's batches from a `_table`. `indices` has a row for each run."""
    rows = indices.flatten()
    if isinstance(table[0], Tensor):
        batch = [column.index_select(0, rows.to(column.device)) for column in table]
    else:
        batch = table[0].take(rows)
    leaves, structure = pytree.tree_flatten(batch)
    tensors = [each.view(*indices.shape, *each.shape[1:]).to(device) for each in leaves]
    return StackedBatch(tensors, [Tensor] * len(leaves), structure)


def _stacked(sources: dict[Iterator[Any], list[int]], device: Any) -> Iterator[StackedBatch]:
    """Join the batches of these sources, each of which comes with the runs that it feeds."""
    slots = {row: slot for slot, rows in enumerate(sources.values()) for row in rows}
    index = torch.tensor([slots[row] for row in sorted(slots)], device=device)
    while True:
        flat = [pytree.tree_flatten(next(source)) for source in sources]
        kinds = [[*map(_kind, leaves), structure] for leaves, structure in flat]
        if kinds.count(kinds[0]) < len(kinds):
            which = [kinds.index(kinds[slot]) for slot in index.tolist()]
            raise Differ("the shapes of its batches, or the texts in them, are its own", which)
        tensors = [
            torch.stack(column).to(device).index_select(0, index)
            for column in zip(*(leaves for leaves, _ in flat), strict=True)
            if isinstance(column[0], Tensor)
        ]
        leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in flat[0][0]]
        yield StackedBatch(tensors, leaves, flat[0][1])


def _fingerprint_loader(request: StepRequest) -> Fingerprint:
    found = fingerprint(request.loader)
    if found.holds_model:
        raise Unfusable("its loader holds the module, or its weights")
    return found


def _stateless(request: EvaluationRequest, before: Fingerprint) -> Iterator[Any]:
    """An evaluation's batches, refused if reading them changes the loader."""
    batches = iter(request.loader)  # now, since that draws a number

    def each() -> Iterator[Any]:
        first = next(batches)
        if _fingerprint_loader(request) != before:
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
