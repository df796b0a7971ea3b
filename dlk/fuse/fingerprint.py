"""Whether two objects hold the same, or one has changed, by a hash of what pickle would save."""

from __future__ import annotations

import copyreg
import hashlib
import io
import os
import pickle
import random
import sys
import types
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pytorch_lightning as pl
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from dlk.weights.tensors import content

_SCALARS = {type(None), bool, int, float, str, torch.device, torch.dtype}
_GENERATORS = (random.Random, torch.Generator, np.random.RandomState, np.random.Generator)
_GLOBAL_GENERATORS = {id(random._inst), id(np.random.mtrand._rand), id(torch.default_generator)}
_OUTPUT_PACKAGES = ("logging", "loguru", "rich", "tqdm")
_COLUMNS = 1021
"""A prime, so that values that change places seldom stay in their column."""
_digests = WeakIdKeyDictionary()


class Fingerprint(NamedTuple):
    digest: bytes
    size: int = 0
    """In bytes."""
    is_sure: bool = True
    """False if it holds a random generator, or something that cannot be looked into."""
    holds_model: bool = False
    """Whether it leads to weights other than by the modules in `places`."""


def is_scalar(value: Any) -> bool:
    return type(value) in _SCALARS


def fingerprint(value: Any, places: Mapping[int, int] | None = None) -> Fingerprint:
    """`places` numbers objects by their ids, such as a run's modules. Only that number counts."""
    hasher = _Hasher(value, places or {})
    return Fingerprint(
        hasher.sink.hash.digest(), hasher.sink.size, hasher.is_sure, hasher.holds_model
    )


def objects_in(value: Any) -> dict[int, Any]:
    """By their ids, all the objects in `value` that could be changed."""
    fixed = (str, bytes, tuple, type, types.FunctionType, types.BuiltinFunctionType)
    met = _Hasher(value, {}).memo.copy().items()
    return {key: each for key, (_, each) in met if not isinstance(each, fixed)}


class _Sink:
    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha1(usedforsecurity=False), 0

    def write(self, data: Any) -> None:
        self.hash.update(data)
        self.size += memoryview(data).nbytes


def _token(*parts: Any) -> None:
    """Stands in the stream for what was left out of it."""


class _Hasher(pickle.Pickler):
    def __init__(self, value: Any, places: Mapping[int, int]) -> None:
        self.sink, self.places = _Sink(), places
        self.is_sure, self.holds_model = True, False
        super().__init__(self.sink, protocol=5)
        try:
            self.dump(value)
        except Exception:  # a class's own way of pickling can raise anything
            self.is_sure = False

    def reducer_override(self, value: Any) -> Any:
        if value is _token or type(value) in copyreg.dispatch_table:
            return NotImplemented
        if id(value) in self.places:
            return _token, ("place", self.places[id(value)])
        if isinstance(value, type):
            return _token, (_name_of(value),)
        if isinstance(value, types.FunctionType):
            return _token, (id(value.__code__), self._enclosed(value))
        if isinstance(value, types.MethodType):
            return _token, (value.__func__, value.__self__)
        if isinstance(value, types.ModuleType):
            return _token, (value.__name__,)
        if type(value) in (Tensor, nn.Parameter) and value.layout is torch.strided:
            self.holds_model |= value.requires_grad or type(value) is nn.Parameter
            self.sink.size += value.nbytes
            return _token, (_digest(value),)
        return self._reduce_other(value)

    def _reduce_other(self, value: Any) -> Any:
        package = type(value).__module__.partition(".")[0]
        if isinstance(value, nn.Module):
            self.holds_model |= isinstance(value, pl.LightningModule)
            if package == "torch" and "training" not in type(value).forward.__code__.co_names:
                # A validation switches the mode of a loss or an activation, to no effect.
                return _token, (type(value),), vars(value) | {"training": None}
        self.is_sure &= not isinstance(value, (*_GENERATORS, pl.Trainer))
        is_opaque = isinstance(value, pl.Trainer) or package in _OUTPUT_PACKAGES
        if is_opaque or id(value) in _GLOBAL_GENERATORS:
            return _token, ()
        try:
            return value.__reduce_ex__(5)
        except Exception:  # such as a lock or a file; what follows it still counts
            self.is_sure = False
            may_move = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
            return _token, (may_move and os.urandom(8),)

    def _enclosed(self, function: types.FunctionType) -> Any:
        """A copy of a function keeps these, and so would keep one run's own modules."""
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        kept = function.__defaults__, function.__kwdefaults__, vars(function) or None
        if not (cells or any(kept)):
            return None
        inner = fingerprint((cells, kept), {id(function): 0})
        self.is_sure &= inner.is_sure
        self.holds_model |= inner.holds_model
        self.sink.size += inner.size
        return inner.digest


def _name_of(kind: type) -> str | int:
    """A class's name, which every process knows it by; or its `id`, if it has none to itself."""
    is_named = getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind
    return f"{kind.__module__}.{kind.__qualname__}" if is_named else id(kind)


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
