"""Random state is derived from a run's seed and its position, and so is never saved."""

from __future__ import annotations

import hashlib
import importlib.util
import random
import sys
from collections.abc import Callable
from typing import Any


def derive_seed(*position: int | str) -> int:
    """Hash a position, such as (seed, "step", epoch, batch, rank), to a 32-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def seed_run(seed: int) -> None:
    """Seed all that `reseed` does, a GPU that has yet to start, and a torch yet to be imported."""
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _SeedingTorch)]
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    else:
        sys.meta_path.insert(0, _SeedingTorch(seed))
    reseed(seed)


class _SeedingTorch:
    """An import hook that seeds torch as soon as the user's code has imported it."""

    def __init__(self, seed: int) -> None:
        self.seed = seed

    def find_spec(self, name: str, *rest: Any) -> Any:
        if name != "torch":
            return None
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self]
        spec: Any = importlib.util.find_spec(name)
        if spec:
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda torch: (load(torch), torch.manual_seed(self.seed))
        return spec


def bookmark() -> Callable[[], object]:
    """A function that brings the CPU's global generators back to their present state."""
    numpy, torch = sys.modules["numpy"].random, sys.modules["torch"].default_generator
    states = random.getstate(), numpy.get_state(), torch.get_state()
    return lambda: (
        random.setstate(states[0]),
        numpy.set_state(states[1]),
        torch.set_state(states[2]),
    )


def reseed(seed: int) -> None:
    """Seed Python, and NumPy and torch where they are loaded."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed visits every backend, which costs more than a small model's forward.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():  # never in a loader's worker, which could not use them
            for generator in torch.cuda.default_generators:
                generator.manual_seed(seed)
        if sys.platform == "darwin":
            torch.mps.manual_seed(seed)
