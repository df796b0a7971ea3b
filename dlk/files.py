"""Files that appear whole or not at all, and that commands take turns at."""

from __future__ import annotations

import contextlib
import functools
import json
import math
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO


@contextlib.contextmanager
def replacing(path: Path, *, sync: bool = True, mode: int = 0o666) -> Iterator[BinaryIO]:
    """Write beside `path`, sync, and rename. On any failure the old file stays as it was."""
    # A fixed name is safe under the run's lock, and a later write reuses what a kill left behind.
    partial = path.with_name(f".{path.name}.partial")
    try:
        with open(partial, "wb", opener=functools.partial(os.open, mode=mode)) as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        _rename(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            partial.unlink()
        if isinstance(error, OSError) and error.filename is None:
            error.filename = str(path)
        raise


def _rename(source: Path, target: Path) -> None:
    """Windows refuses while anyone reads the target, so there it waits for up to ten seconds."""
    for _ in range(500 if sys.platform == "win32" else 0):
        with contextlib.suppress(PermissionError):
            return os.replace(source, target)
        time.sleep(0.02)
    return os.replace(source, target)


def link(source: Path, target: Path) -> None:
    """Give a file that is only ever replaced a second name. Raises OSError where it cannot."""
    if not (target.exists() and target.samefile(source)):
        partial = target.with_name(f".{target.name}.{os.getpid()}.partial")
        os.link(source, partial)
        _rename(partial, target)


def link_or_copy(source: Path, target: Path) -> None:
    try:
        link(source, target)
    except OSError:
        with open(source, "rb") as original, replacing(target) as copy:
            shutil.copyfileobj(original, copy)


def write_shared(path: Path, content: bytes, twins: Iterable[Path], mode: int) -> bool:
    """Write a file; as a hard link, and then it returns True, if a twin has that content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for twin in twins:
        with contextlib.suppress(OSError):
            if not twin.stat().st_mode & 0o044 & ~mode and twin.read_bytes() == content:
                link(twin, path)
                return True
    with replacing(path, sync=False, mode=mode) as file:
        file.write(content)
    return False


@contextlib.contextmanager
def file_lock(lock_file: Path, patience: float = -1) -> Iterator[None]:
    """Goes on without the lock if it cannot be had: what fails then says why."""
    import filelock

    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError, NotImplementedError):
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


def write_json(path: Path, value: Any, *, sync: bool = True, mode: int = 0o666) -> None:
    with replacing(path, sync=sync, mode=mode) as file:
        file.write(f"{to_json(value, indent=2)}\n".encode())
