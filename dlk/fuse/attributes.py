"""What a model keeps in plain attributes. In a shared step, the first run's stand for all."""

from __future__ import annotations

import hashlib
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_DEPTH = 4
_SKIPPED = {*vars(nn.Module()), "_origin_valid_data", "_origin_test_data"}


def plain_attributes(imodel: nn.Module) -> list[dict[str, Any]]:
    """Equal for two models, or for one before and after a step, if these hold the same values."""
    return [
        {key: _summary(value, _DEPTH) for key, value in vars(module).items() if key not in _SKIPPED}
        for module in imodel.modules()
    ]


def _summary(value: Any, depth: int) -> Any:
    if isinstance(value, int | float | str | bytes | np.generic | None):
        return repr(value)
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator | np.random.RandomState):
        return _summary(value.get_state(), _DEPTH)
    if isinstance(value, np.random.Generator):
        return _summary(value.bit_generator.state, _DEPTH)
    if isinstance(value, Tensor):
        value = value.detach().cpu().to_dense().flatten().contiguous().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray):
        return hashlib.blake2b(value.tobytes()).digest()
    # Modules have their own entry, and dlk's factories hold the values in which runs may differ.
    if not depth or callable(value) or type(value).__module__.startswith("dlk."):
        return None
    if isinstance(value, list | tuple | deque):
        return [_summary(each, depth - 1) for each in value]
    if isinstance(value, set):
        return len(value)
    entries = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return [_summary(each, depth - 1) for each in entries.values()]
