"""Random state is derived from a run's seed and its position, and so is never saved."""

from __future__ import annotations

import hashlib
import random
import sys


def derive_seed(*position: int | str) -> int:
    """Hash a position, such as (seed, "step", epoch, batch, rank), to a 32-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def seed_run(seed: int) -> None:
    """Seed all that `reseed` does, and a GPU that has yet to start. It is too slow for a step."""
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    reseed(seed)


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
