"""Hashes of content, which stay the same wherever that content lies."""

from __future__ import annotations

import copyreg
import hashlib
import json
import pickle
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

_ITEMS_SAMPLED = 1000


def hash_text(parts: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(parts).encode(errors="surrogatepass")).hexdigest()


def hash_json(value: Any) -> str:
    return hash_text([json.dumps(value, sort_keys=True)])


def hash_file(path: str | Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_object(data: Any) -> str:
    """Data that came from a user's `get_data`, and so from no file that dlk knows."""
    if isinstance(data, Mapping):
        return hash_text(f"{key} {_hash_split(data[key])}" for key in sorted(data, key=str))
    return _hash_split(data)


def _hash_split(split: Any) -> str:
    try:
        return _hash_pickle(split)
    except (pickle.PicklingError, TypeError, AttributeError):
        # A Dataset may hold a lambda or an open file; what it gives can still be compared.
        size = len(split) if hasattr(split, "__len__") and hasattr(split, "__getitem__") else 0
        rows = [split[i] for i in range(0, size, size // _ITEMS_SAMPLED + 1)]
        return _hash_pickle([type(split).__name__, size, rows])


def _hash_pickle(value: Any) -> str:
    from joblib.hashing import NumpyHasher

    hasher = NumpyHasher("sha1")
    if torch := sys.modules.get("torch"):  # a pickled tensor holds its address

        def reduce(tensor: Any) -> Any:
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            return list, ([str(tensor.dtype), tuple(tensor.shape), flat.view(torch.uint8).numpy()],)

        hasher.dispatch_table = copyreg.dispatch_table | {torch.Tensor: reduce}
    return str(hasher.hash(value))
