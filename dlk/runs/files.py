"""Files that appear whole or not at all, and that commands take turns at."""

from __future__ import annotations

import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, and rename. On any failure the old file stays as it was."""
    # A fixed name is safe under the run's lock, and a later write reuses what a kill left behind.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.filename is None:
            error.filename = str(path)
        raise


@contextlib.contextmanager
def taking_turns(lock_file: Path, patience: float = -1) -> Iterator[None]:
    """Goes on without the lock if it cannot be had: what fails then says why."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            stack.enter_context(filelock.FileLock(lock_file, timeout=patience))
        yield


def to_json(value: Any, **options: Any) -> str:
    """Valid JSON, with null for each number that JSON cannot hold."""
    try:
        return json.dumps(value, allow_nan=False, **options)
    except ValueError:
        return json.dumps(_finite(value), **options)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(path: Path, value: Any, *, sync: bool = True) -> None:
    with replacing(path, sync=sync) as file:
        file.write(f"{to_json(value, indent=2)}\n".encode())
