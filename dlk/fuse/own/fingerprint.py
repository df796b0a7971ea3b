"""Whether the objects of two runs hold the same, by a hash of all that pickle would save."""

from __future__ import annotations

import hashlib
import pickle
import random
import types
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dlk.weights.tensors import content

_SCALARS = {type(None), bool, int, float, str, torch.device, torch.dtype}
_GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)
_COLUMNS = 1021
"""A prime, so that values that change places seldom stay in their column."""
_digests = WeakIdKeyDictionary()


class Fingerprint(NamedTuple):
    digest: Any
    size: int = 0
    """In bytes."""
    is_sure: bool = True
    """False if it holds a random generator, or something that cannot be looked into."""
    holds_model: bool = False
    """Whether it leads to weights other than by the modules in `places`."""


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def fingerprint(value: Any, places: Mapping[int, int] | None = None) -> Fingerprint:
    """`places` numbers the run's modules by their ids. Those count by their place alone."""
    hasher = _Hasher(places or {})
    try:
        hasher.dump(value)
    except Exception:  # a class's own way of pickling can raise anything
        hasher.is_sure = False
    return Fingerprint(
        hasher.sink.hash.digest(), hasher.sink.size, hasher.is_sure, hasher.holds_model
    )


class _Sink:
    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha1(usedforsecurity=False), 0

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.size += memoryview(data).nbytes


def _token(*parts: Any) -> None:
    """Stands in the stream for what was left out of it."""


class _Hasher(pickle.Pickler):
    def __init__(self, places: Mapping[int, int]) -> None:
        self.sink, self.places = _Sink(), places
        self.is_sure, self.holds_model = True, False
        super().__init__(self.sink, protocol=5)

    def reducer_override(self, value: Any) -> Any:
        if value is _token:
            return NotImplemented
        if isinstance(value, type | types.ModuleType):
            return _token, (id(value),)
        if isinstance(value, types.FunctionType):
            return _token, (id(value.__code__), self._enclosed(value))
        if id(value) in self.places:
            return _token, ("module", self.places[id(value)])
        if isinstance(value, nn.Parameter | pl.LightningModule):
            self.holds_model = True
        elif isinstance(value, (*_GENERATORS, pl.Trainer)):
            self.is_sure = False
        elif type(value) is Tensor:
            self.holds_model |= value.requires_grad
            self.sink.size += value.numel() * value.element_size()
            return _token, (_digest(value),)
        elif isinstance(value, types.MethodType):
            return _token, (value.__func__, value.__self__)
        else:
            return NotImplemented
        return _token, ()

    def _enclosed(self, function: types.FunctionType) -> Any:
        """A copy of a function keeps these, and so would keep one run's own modules."""
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        if not (cells or function.__defaults__ or function.__kwdefaults__):
            return None
        inner = fingerprint((cells, function.__defaults__, function.__kwdefaults__))
        self.is_sure &= inner.is_sure
        self.holds_model |= inner.holds_model
        self.sink.size += inner.size
        return inner.digest


def _digest(tensor: Tensor) -> str:
    """A dataset's tensors are looked at in every epoch, and hashed only when they have changed."""
    values = content(tensor)
    version = (
        None if tensor.is_inference() else (tensor._version, tensor.data_ptr(), _glance(values))
    )
    known = _digests.get(tensor)
    if version is None or known is None or known[0] != version:
        digest = hashlib.sha1(values, usedforsecurity=False).hexdigest()
        known = _digests[tensor] = version, f"{tensor.dtype} {tensor.shape} {digest}"
    return str(known[1])


def _glance(values: memoryview) -> int:
    """A quick checksum, as a write through `.data` or NumPy leaves a tensor's version as it was."""
    rows = len(values) // (8 * _COLUMNS)
    words = np.frombuffer(values, np.uint64, rows * _COLUMNS).reshape(rows, _COLUMNS)
    return zlib.crc32(values[words.nbytes :], zlib.crc32(words.sum(0).data))
