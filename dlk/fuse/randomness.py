"""Dropout masks and noise under vmap, drawn as each run would draw them alone."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from dlk.fuse.rules import Unfusable
from dlk.fuse.shortcuts import SHORTCUTS
from dlk.managers.lightning.loader import seed_for

UNSEEDED_DRAW = "the model draws random numbers that cannot be drawn for each run apart"
_MASKS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
_NOISE_LIKE = {torch.rand_like, torch.randn_like}
_NOISE = {torch.rand, torch.randn, torch.randint, torch.randperm}


def generator_of(device: torch.device) -> torch.Generator:
    is_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if is_gpu else torch.default_generator


def rng_state(device: torch.device) -> Any:
    _, keys, position, *_ = np.random.get_state()
    ours = generator_of(device).get_state().numpy().tobytes()
    return random.getstate(), np.asarray(keys).tobytes(), position, ours


class PerRunRandom(TorchFunctionMode):
    """For one step: makes each draw once per seed, and hands every run that of its own seed.

    It leaves the global generator as it was, so a change there betrays a draw that it missed.
    As it sees every call anyway, it also takes the shortcuts.
    """

    def __init__(self, seeds: Sequence[int], slot: Tensor, epoch: int | None, index: int) -> None:
        """`slot` is batched: each run's place in `seeds`. Without an `epoch`, draws are refused."""
        super().__init__()
        self.seeds, self.slot, self.epoch, self.index = seeds, slot, epoch, index
        self._states: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MASKS and kwargs["training"] and kwargs["p"]:
            ones, settings = _plain_ones(args[0]), kwargs | {"inplace": False}
            mask = self._draw(lambda: func(ones, **settings))
            return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask
        if func in _NOISE_LIKE:
            ones = _plain_ones(args[0])
            return self._draw(lambda: func(ones, **kwargs))
        if func in _NOISE and kwargs.get("generator") is None:
            return self._draw(lambda: func(*args, **kwargs))
        return SHORTCUTS.get(func, func)(*args, **kwargs)

    def _draw(self, draw: Callable[[], Tensor]) -> Tensor:
        if self.epoch is None:
            raise Unfusable(UNSEEDED_DRAW)
        generator = generator_of(self.slot.device)
        before, drawn = generator.get_state(), []
        for place, seed in enumerate(self.seeds):
            if place in self._states:
                generator.set_state(self._states[place])
            else:
                generator.manual_seed(seed_for("step", seed, self.epoch, self.index))
            drawn.append(draw())
            self._states[place] = generator.get_state()
        generator.set_state(before)
        return torch.stack(drawn).index_select(0, self.slot[None])[0]


def _plain_ones(like: Tensor) -> Tensor:
    """`ones_like` would be batched."""
    return torch.ones(like.shape, dtype=like.dtype, device=like.device)
