"""A training loader whose batches are a pure function of (seed, epoch, position)."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    TensorDataset,
    default_collate,
)

from dlk.attributes.shapes import sum_of_numbers
from dlk.data.batches import Batches
from dlk.process.seeds import bookmark, derive_seed, reseed

Key = tuple[int, Any]
"""The seed under which a batch is built, and its indices."""

_USERS_SEEDS: dict[int, int] = {}
"""For each seed given to a user's own generator, the seed that they gave it."""


def seed_for(purpose: str, seed: int, epoch: int, batch: int = 0, rank: int = 0) -> int:
    """The seed of an epoch's "order", or of a batch's "rows" or training "step"."""
    return derive_seed(purpose, seed, epoch, batch, rank)


def resumable(loader: Any, seed: int, built_in_epoch: int, rank: int, shards: int) -> Replayed:
    """Wrap a loader so that an epoch can be entered at any batch.

    With several `shards` this rank takes its share of the batches; the loader must then be plain.
    """
    if is_plain(loader):
        return Indexed(loader, seed, built_in_epoch, rank, shards)
    return (SizedReplayed if _length(loader) is not None else Replayed)(loader, seed, rank)


def is_plain(loader: Any) -> bool:
    """Whether a batch's rows are known without loading those before it."""
    return isinstance(loader, Batches) or (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, IterableDataset)
        and isinstance(loader.sampler, Sized)
        and isinstance(loader.batch_sampler, Sized)
    )


def is_whole(loader: Any) -> bool:
    """Whether it surely gives every rank the same rows. A stream may split itself."""
    if not isinstance(loader, DataLoader):
        return isinstance(loader, Batches)
    samplers = (
        loader.sampler,
        loader.batch_sampler,
        getattr(loader.batch_sampler, "sampler", None),
    )
    is_split = any(isinstance(sampler, DistributedSampler) for sampler in samplers)
    return not is_split and not isinstance(loader.dataset, IterableDataset)


def is_in_order(loader: Any) -> bool:
    """Whether a plain loader gives its rows as they stand, and so draws no random order."""
    if isinstance(loader, Batches):
        return not loader.shuffle
    batches = loader.batch_sampler
    return type(batches) is BatchSampler and type(batches.sampler) is SequentialSampler


def holds_tensors(loader: Any) -> bool:
    """Whether its batches are just rows of some tensors."""
    if type(loader) is not DataLoader or loader.collate_fn is not default_collate:
        return False
    dataset = loader.dataset
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if type(dataset) is not TensorDataset or loader.batch_sampler is None or loader.num_workers:
        return False
    return all(
        type(each) is Tensor and each.layout is torch.strided and each.is_contiguous()
        for each in dataset.tensors
    )


def batch_of(loader: DataLoader[Any], indices: Any) -> list[Tensor]:
    """As a loader that `holds_tensors` would build it, row by row, at ten times the cost."""
    dataset: Any = loader.dataset
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [*map(dataset.indices.__getitem__, indices)]
    rows = torch.from_numpy(np.array(indices))
    try:
        return [column.index_select(0, rows) for column in dataset.tensors]
    except (IndexError, RuntimeError):  # it takes no negative index, nor one on another device
        return [column[rows] for column in dataset.tensors]


class Replayed:
    """Any iterable. To reach a batch it loads those before it, under the same seeds."""

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        self.loader, self.seed, self.rank = loader, seed, rank
        self._epoch: int | None = None
        self._position = 0
        self._lent: _Lent | None = None
        self._next_epoch = 0
        """The first epoch that the sampler has yet to be drawn for."""
        self._ahead: Iterator[Any] | None = None
        """The pass that `return_to` has begun."""
        self.begin_epoch()

    @property
    def needs_replay(self) -> bool:
        """Whether drawing an epoch depends on more than the seed, and may change some state."""
        return True

    def begin_epoch(self) -> None:
        self._drawn = self._checksum = 0
        self._at_start = {"next_epoch": self._next_epoch, "seeds": self._users_seeds()}

    def place(self, *, mid_epoch: bool) -> dict[str, Any]:
        """How far it has been drawn, for `return_to`."""
        now = {"next_epoch": self._next_epoch, "seeds": self._users_seeds()}
        drawn = self._drawn if mid_epoch else 0
        return now | {"drawn": drawn, "sum": self._checksum, "start": self._at_start}

    def return_to(self, place: dict[str, Any], epoch: int, position: int) -> bool:
        """Draw this epoch as far as it had been drawn, and say whether that gave the same."""
        drawn, self._epoch = place["drawn"], epoch
        _USERS_SEEDS.update(place["seeds"] | place["start"]["seeds"])
        self._at_start = place["start"]
        self._next_epoch = (self._at_start if drawn else place)["next_epoch"]
        length = _length(self) or drawn + 1
        for first in range(0, drawn, length):
            items = self._pass(epoch, first)
            if position >= first + length:
                collections.deque(items, maxlen=0)
                continue
            begun = enumerate(itertools.islice(items, drawn - first), first)
            is_small = isinstance(self, Indexed)  # else each is a whole batch
            kept = [item if is_small or index >= position else None for index, item in begun]
            self._ahead = itertools.chain(kept, items)
        return not drawn or self._checksum == place["sum"]

    def enter(self, epoch: int, position: int) -> None:
        """Make the next iterator start here."""
        self._epoch, self._position = epoch, position

    def for_users(self, epoch: int) -> Any:
        """This rank's loader, for someone other than the loop to iterate."""
        return self.loader

    def __iter__(self) -> Iterator[Any]:
        if self._epoch is None:  # Lightning makes an iterator before it knows the epoch
            return
        # Beside a longer loader this one goes round again, and the position counts on.
        skip = self._position % length if (length := _length(self)) else self._position
        first = self._position - skip
        is_lent = self._lent and not first
        batches = (
            self.batches_from(self._epoch, skip)
            if is_lent
            else self._batches(self._epoch, first, skip)
        )
        for batch in batches:
            reseed(self._seed("step", self._position))
            self._position += 1
            yield batch

    def _seed(self, purpose: str, position: int) -> int:
        assert self._epoch is not None
        return seed_for(purpose, self.seed, self._epoch, position, self.rank)

    def batches_from(self, epoch: int, position: int) -> Iterator[Any]:
        """The rest of an epoch, for a caller that seeds the steps itself."""
        self.enter(epoch, position)
        if self._lent is None or not self._lent.can_go_on(epoch, position):
            self._lent = _Lent(epoch, position, self._batches(epoch, 0, position))
        return self._lent.since(position)

    def _batches(self, epoch: int, first: int, skip: int) -> Iterator[Any]:
        return itertools.islice(self._pass(epoch, first), skip, None)

    def _pass(self, epoch: int, first: int) -> Iterator[Any]:
        """What one pass over the loader draws, noted so that a replay can be held against it."""
        ahead, self._ahead = self._ahead, None
        items = ahead or self._draw(epoch, first)
        if ahead or not self.needs_replay:
            yield from items
            return
        for self._drawn, item in enumerate(items, first + 1):
            self._checksum = sum_of_numbers(item, self._checksum)
            yield item

    def _draw(self, epoch: int, first: int) -> Iterator[Any]:
        self._seed_order(epoch, first)
        batches = iter(self.loader)
        for index in itertools.count():
            reseed(self._seed("rows", first + index))
            try:
                yield next(batches)
            except StopIteration:
                return

    def _seed_order(self, epoch: int, first: int) -> None:
        seed = seed_for("order", self.seed, epoch, first)
        reseed(seed)
        for generator in self._generators():
            theirs = _USERS_SEEDS.get(generator.initial_seed(), generator.initial_seed())
            ours = derive_seed(seed, theirs) + 2**40
            _USERS_SEEDS[ours] = theirs
            generator.manual_seed(ours)

    def _generators(self) -> list[torch.Generator]:
        inner = getattr(getattr(self.loader, "batch_sampler", None), "sampler", None)
        owners = self.loader, getattr(self.loader, "sampler", None), inner
        found = (getattr(owner, "generator", None) for owner in owners)
        return [each for each in found if isinstance(each, torch.Generator)]

    def _users_seeds(self) -> dict[int, int]:
        seeds = (generator.initial_seed() for generator in self._generators())
        return {seed: _USERS_SEEDS[seed] for seed in seeds if seed in _USERS_SEEDS}

    def close(self) -> None:
        """End the loader's processes."""

    def __getattr__(self, name: str) -> Any:
        # Users reach `trainer.train_dataloader.dataset`. Lightning must not find a state to save.
        if name in ("loader", "state_dict", "load_state_dict") or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.loader, name)


class _Lent:
    """An epoch that a fused group reads. It may give up at a batch, which is not built twice."""

    def __init__(self, epoch: int, position: int, batches: Iterator[Any]) -> None:
        self._epoch, self._next, self._batches = epoch, position, batches
        self._latest: dict[int, Any] = {}

    def can_go_on(self, epoch: int, position: int) -> bool:
        return epoch == self._epoch and (position == self._next or position in self._latest)

    def since(self, position: int) -> Iterator[Any]:
        if position in self._latest:
            yield self._latest[position]
        for batch in self._batches:
            self._latest, self._next = {self._next: batch}, self._next + 1
            yield batch


class SizedReplayed(Replayed):
    def __len__(self) -> int:
        return len(self.loader)


class Indexed(Replayed):
    """dlk's `Batches`, or a plain DataLoader: used batches are skipped without being loaded."""

    def __init__(self, loader: Any, seed: int, built_in_epoch: int, rank: int, shards: int) -> None:
        super().__init__(loader, seed, rank)
        self._next_epoch = self._built_in_epoch = built_in_epoch
        self._shards = shards
        self.workers_keep_state = False
        """Whether the loader's workers may draw from a generator of their own."""
        self._source = _Source(loader)
        self._keys = _Keys()
        self._pool: DataLoader[Any] | None = None

    def __len__(self) -> int:
        return -(-len(self.loader) // self._shards)

    @property
    def needs_replay(self) -> bool:
        if isinstance(self.loader, Batches):
            return False
        batches, stock = (
            self.loader.batch_sampler,
            (SequentialSampler, RandomSampler, DistributedSampler),
        )
        return type(batches) is not BatchSampler or type(batches.sampler) not in stock

    def for_users(self, epoch: int) -> Any:
        if self._shards == 1:
            return self.loader
        share = Indexed(self.loader, self.seed, epoch, self.rank, self._shards)
        share.enter(epoch, 0)
        return share

    def _batches(self, epoch: int, first: int, skip: int) -> Iterator[Any]:
        loader, unloaded = self.loader, 0 if self.workers_keep_state else skip
        order = itertools.islice(enumerate(self._pass(epoch, first), first), unloaded, None)
        if holds_tensors(loader):
            return (batch_of(loader, indices) for _, indices in order)
        keys = ((self._seed("rows", position), indices) for position, indices in order)
        if not loader.num_workers:
            return map(self._source.__getitem__, keys)
        self._keys.current = keys
        if self._pool is None:
            self._pool = self._start_pool(epoch)
        return itertools.islice(self._pool, skip - unloaded, None)

    def _draw(self, epoch: int, first: int) -> Iterator[Any]:
        """The indices of each batch. A user's sampler is asked for each just before it is due."""
        missed, self._next_epoch = range(self._next_epoch, epoch), epoch + 1
        for earlier in missed if self.needs_replay else ():  # as it may keep a state of its own
            self._seed_order(earlier, 0)
            collections.deque(self._sampled(), maxlen=0)
        self._seed_order(epoch, first)
        if self.needs_replay and self._shards == 1:
            return _under_one_seed(self._sampled())
        order = self.loader.order() if isinstance(self.loader, Batches) else [*self._sampled()]
        # Every rank takes as many steps, so the last round wraps to the epoch's first batches.
        rounds, offset = -(-len(order) // self._shards), self.rank % self._shards
        return (order[(i * self._shards + offset) % len(order)] for i in range(rounds))

    def indices(self, epoch: int) -> list[Any]:
        """The rows of each of an epoch's batches, where drawing them needs no replay."""
        return [*self._draw(epoch, 0)]

    def _sampled(self) -> Iterator[Any]:
        """A sampler that has a length may still go on for ever."""
        return itertools.islice(self.loader.batch_sampler, len(self.loader) + self._shards)

    def _start_pool(self, epoch: int) -> DataLoader[Any]:
        def like_theirs(name: str, default: Any) -> Any:
            return getattr(self.loader, name, default)

        generator = torch.Generator()
        if not like_theirs("persistent_workers", True):  # each epoch has drawn its workers' seed
            torch.empty(epoch - self._built_in_epoch, dtype=torch.int64).random_(
                generator=generator
            )
        return DataLoader(
            self._source,
            sampler=self._keys,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=self.loader.num_workers,
            generator=generator,
            worker_init_fn=_WorkerStart(like_theirs("worker_init_fn", None)),
            persistent_workers=like_theirs("persistent_workers", True),
            pin_memory=like_theirs("pin_memory", False),
            prefetch_factor=like_theirs("prefetch_factor", None),
            timeout=like_theirs("timeout", 0),
            multiprocessing_context=like_theirs("multiprocessing_context", None),
        )

    def close(self) -> None:
        self._pool = None


class _Source(Dataset[Any]):
    """Builds each batch under its own seed, so it is the same in whichever process."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getitem__(self, key: Key) -> Any:
        seed, indices = key
        reseed(seed)
        if isinstance(self.loader, Batches):
            return self.loader.rows.take(indices)
        dataset = self.loader.dataset
        take = getattr(dataset, "__getitems__", None)
        return self.loader.collate_fn(take(indices) if take else [dataset[i] for i in indices])


class _Keys(Iterable[Key]):
    current: Iterable[Key] = ()

    def __iter__(self) -> Iterator[Key]:
        return iter(self.current)


class _WorkerStart:
    def __init__(self, users: Callable[[int], None] | None) -> None:
        self.users = users

    def __call__(self, worker: int) -> None:
        # The user's code expects their own dataset, not its wrapper.
        info: Any = torch.utils.data.get_worker_info()
        object.__setattr__(info, "dataset", getattr(info.dataset.loader, "dataset", None))
        if self.users:
            self.users(worker)


def _under_one_seed(items: Iterator[Any]) -> Iterator[Any]:
    """Let a sampler draw from one stream of random numbers, though each step seeds anew."""
    for item in items:
        go_back = bookmark()
        yield item
        go_back()


def _unchanged(batch: Any) -> Any:
    return batch


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None
