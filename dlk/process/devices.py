"""This machine's cores and GPUs. Nothing here imports torch, or starts CUDA."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator

_has_used_threads = False


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def gpus() -> list[str]:
    """The visible GPUs as CUDA_VISIBLE_DEVICES names them; none unless torch is loaded."""
    torch = sys.modules.get("torch")
    count = torch.cuda.device_count() if torch else 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible.split(",")[:count] if visible else [str(index) for index in range(count)]


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    global _has_used_threads
    _has_used_threads |= count > 1
    torch = sys.modules.get("torch")
    before = torch.get_num_threads() if torch else count
    if torch:  # even to the same count: MKL keeps its own, which other libraries may have changed
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if torch and before != count:
            torch.set_num_threads(before)


def can_fork(threads: int) -> bool:
    """A fork cannot use CUDA, or several threads, once its parent has."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return False
    if torch and threads > 1 and (_has_used_threads or torch.get_num_threads() > 1):
        return False
    return sys.platform == "linux"


def one_thread() -> contextlib.AbstractContextManager[None]:
    """For work before a fork: a child that uses several threads hangs if its parent ever did."""
    return threads(1)
