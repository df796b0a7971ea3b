"""Dropout masks and noise under vmap, drawn as each run would draw them alone."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.loader import seed_for

UNSEEDED_DRAW = "the model draws random numbers that cannot be drawn for each run apart"
_MASKS = {F.dropout, F.dropout1d, F.dropout2d, F.dropout3d}
_NOISE_LIKE = {torch.rand_like, torch.randn_like}
RANDOM_FUNCTIONS = {*_MASKS, *_NOISE_LIKE, torch.rand, torch.randn, torch.randint, torch.randperm}


def generators() -> list[torch.Generator]:
    """torch's global generators. A run on a GPU draws on the CPU's too, as its datasets do."""
    of_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *of_gpus]


def rng_state() -> Any:
    """A value that any draw from a global generator changes."""
    _, keys, position, *_ = np.random.get_state()
    of_torch = [generator.get_state().numpy().tobytes() for generator in generators()]
    return random.getstate(), np.asarray(keys).tobytes(), position, of_torch


@contextlib.contextmanager
def keeping_rng_state() -> Iterator[None]:
    """Put the global generators back, which the other runs of a group use meanwhile."""
    python, numpy, restore = random.getstate(), np.random.get_state(), _bookmark()
    yield
    random.setstate(python)
    np.random.set_state(numpy)
    restore()


class StepDraws:
    """One step's random numbers. Each is drawn once per seed, and a run gets that of its own.

    The global generators are left as they were, so a change there betrays a draw that it missed.
    """

    def __init__(self, seeds: Sequence[int], slot: Tensor, epoch: int | None, index: int) -> None:
        """`slot` is batched: each run's place in `seeds`. Without an `epoch`, draws are refused."""
        self.seeds, self.slot, self.epoch, self.index = seeds, slot, epoch, index
        self.count = 0
        self._bookmarks: dict[int, Callable[[], object]] = {}

    def call(self, func: Callable[..., Tensor], args: Any, kwargs: dict[str, Any]) -> Tensor:
        """Call one of the `RANDOM_FUNCTIONS`."""
        is_off = func in _MASKS and not (kwargs["training"] and kwargs["p"])
        if is_off or kwargs.get("generator") is not None:
            return func(*args, **kwargs)
        if func not in _MASKS and func not in _NOISE_LIKE:
            return self._draw(lambda: func(*args, **kwargs))
        # Not `ones_like`, which would be batched.
        ones = torch.ones(args[0].shape, dtype=args[0].dtype, device=args[0].device)
        if func in _NOISE_LIKE:
            return self._draw(lambda: func(ones, **kwargs))
        # On a GPU, dropout in place has another kernel, and so draws another mask.
        mask = self._draw(lambda: func(ones.clone() if kwargs["inplace"] else ones, **kwargs))
        return args[0].mul_(mask) if kwargs["inplace"] else args[0] * mask

    def _draw(self, draw: Callable[[], Tensor]) -> Tensor:
        if self.epoch is None:
            raise Unfusable(UNSEEDED_DRAW)
        self.count += 1
        drawn = []
        # Outside vmap, whose own rule for dropout calls another kernel than a GPU does alone.
        with torch._C._DisableFuncTorch():
            restore = _bookmark()
            for seed in self.seeds:
                if seed in self._bookmarks:
                    self._bookmarks[seed]()
                else:
                    for generator in generators():
                        generator.manual_seed(seed_for("step", seed, self.epoch, self.index))
                drawn.append(draw())
                self._bookmarks[seed] = _bookmark()
            restore()
        own = self.slot.unsqueeze(0).to(drawn[0].device)
        return torch.stack(drawn).index_select(0, own).squeeze(0)


def _bookmark() -> Callable[[], object]:
    states = [(generator, generator.get_state()) for generator in generators()]
    return lambda: [generator.set_state(state) for generator, state in states]
