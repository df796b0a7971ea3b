"""Random state is derived from a run's seed and its position, and so is never saved."""

from __future__ import annotations

import hashlib
import random
import sys


def derive_seed(*position: int | str) -> int:
    """Hash a position, such as (seed, "step", epoch, batch, rank), to a 32-bit seed."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=4).digest())


def reseed(seed: int) -> None:
    """Seed Python, and NumPy and torch where they are loaded."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed visits every backend, which costs more than a small model's forward.
        if torch.cuda.is_initialized() or sys.platform == "darwin":
            torch.manual_seed(seed)
        else:
            torch.default_generator.manual_seed(seed)
