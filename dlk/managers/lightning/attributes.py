"""What objects keep in plain attributes, which no checkpoint holds and no fused step can batch."""

from __future__ import annotations

import hashlib
import inspect
import io
import itertools
import math
import random
from collections import deque
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 4
_SKIPPED = {*vars(nn.Module()), "_origin_valid_data", "_origin_test_data"}
_UNREAD = ("dlk.", "logging", "pandas")


def plain_attributes(imodel: nn.Module) -> list[dict[str, Any]]:
    """Equal for two models, or for one before and after a step, if these hold the same values."""
    return [
        {key: summary(value) for key, value in vars(module).items() if key not in _SKIPPED}
        for module in imodel.modules()
    ]


class _Generator(NamedTuple):
    state: Any


def summary(
    value: Any, depth: int = _DEPTH, largest: float = math.inf, saved: Container[int] | None = None
) -> Any:
    """Equal for equal values. Past `largest` bytes, or a thousandth as many items, none count.

    Given the ids of the modules that are `saved`, it looks into any other.
    """
    if isinstance(value, int | float | str | bytes | np.generic | None):
        return repr(value)
    if isinstance(value, random.Random):
        return _Generator(value.getstate())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return _Generator(summary(value.get_state()))
    if isinstance(value, np.random.Generator):
        return _Generator(summary(value.bit_generator.state))
    if isinstance(value, Iterator) and not isinstance(value, io.IOBase):
        return object()  # nothing tells how far it has come
    if isinstance(value, Tensor):
        value = value.detach()
        value = value if value.layout == torch.strided else value.to_sparse().coalesce().values()
        value = value.flatten()[: int(min(largest, value.numel()))]
        value = value.cpu().resolve_conj().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        start = value if value.nbytes <= largest else value.flat[: int(largest) // value.itemsize]
        return hashlib.blake2b(start.tobytes()).digest()
    if depth and isinstance(value, nn.Module) and saved is not None and id(value) not in saved:
        held = (v for each in value.modules() for k, v in vars(each).items() if k not in _SKIPPED)
        value = [*value.parameters(), *value.buffers(), *held]
    # Modules have their own entry, and dlk's factories hold the values in which runs may differ.
    if not depth or _is_code(value) or type(value).__module__.startswith(_UNREAD):
        return None
    if isinstance(value, set):
        return len(value)
    if not isinstance(value, list | tuple | deque):
        value = (value if isinstance(value, dict) else getattr(value, "__dict__", {})).values()
    items = value if largest == math.inf else itertools.islice(value, int(largest) // 1000 + 1)
    share = largest / max(len(value) / 8, 1)  # or a list of lists would take seconds
    return [len(value), *(summary(each, depth - 1, max(share, 1000), saved) for each in items)]


def holds_generator(summed: Any) -> bool:
    is_list = isinstance(summed, list)
    return isinstance(summed, _Generator) or (is_list and any(map(holds_generator, summed)))


def _is_code(value: Any) -> bool:
    """An object that can be called, such as a transform, may still count or draw."""
    is_plain = hasattr(value, "__dict__") and not isinstance(value, nn.Module | type)
    return inspect.ismodule(value) or (
        callable(value) and (inspect.isroutine(value) or not is_plain)
    )
