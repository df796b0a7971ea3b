"""This machine's cores and GPUs. Nothing here imports torch."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import os
import subprocess
import sys
from collections.abc import Iterator

ALL_GPUS = -1
"""In place of a count: the run takes every GPU that it sees, or picks among them itself."""

_has_used_threads = False


def cores() -> int:
    """How many this process may use, by its affinity and by a container's quota."""
    from joblib import cpu_count

    return int(cpu_count())


def gpus() -> list[str]:
    """The visible GPUs as CUDA_VISIBLE_DEVICES names them. If torch is loaded, those it can use.

    On a MIG slice, or where NVML fails, torch starts CUDA to count them.
    """
    torch, listed = sys.modules.get("torch"), listed_gpus()
    if listed is None:
        return [*map(str, range(torch.cuda.device_count()))] if torch else _ask_nvidia_smi("index")
    return listed[: torch.cuda.device_count()] if torch else listed


def visibility_variable() -> str:
    """The variable that limits a process's GPUs. On ROCm, HIP's wins where it is set."""
    is_hip = "HIP_VISIBLE_DEVICES" in os.environ
    return "HIP_VISIBLE_DEVICES" if is_hip else "CUDA_VISIBLE_DEVICES"


def emptiest_first(names: list[str]) -> list[str]:
    """These GPUs by the memory that all programs use on them now."""
    used: dict[str, int] = {}
    for line in _ask_nvidia_smi("index,uuid,memory.used"):
        *ids, mebibytes = line.split(", ")
        used |= dict.fromkeys(ids, int(mebibytes) if mebibytes.isdigit() else 0)
    return sorted(names, key=lambda name: used.get(name, 0))


def has_apple_gpu() -> bool:
    torch = sys.modules.get("torch")
    return bool(torch and sys.platform == "darwin" and torch.backends.mps.is_available())


def listed_gpus() -> list[str] | None:
    """What CUDA_VISIBLE_DEVICES names, if it is set. For CUDA, an entry of -1 ends the list."""
    if (visible := os.environ.get(visibility_variable())) is None:
        return None
    names = visible.replace(" ", "").split(",")
    return list(itertools.takewhile(lambda name: name not in ("", "-1"), names))


def _ask_nvidia_smi(fields: str) -> list[str]:
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.check_output(command, text=True, timeout=60).splitlines()
    except (OSError, subprocess.SubprocessError):
        return []


def cuda_has_started() -> bool:
    """Whether this process has started CUDA, as `is_available` or any backward pass does."""
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    # Until someone has called cuInit, this only returns CUDA_ERROR_NOT_INITIALIZED.
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)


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
    if torch and threads > 1 and (_has_used_threads or torch.get_num_threads() > 1):
        return False
    return sys.platform == "linux" and not cuda_has_started()


def one_thread() -> contextlib.AbstractContextManager[None]:
    """For work before a fork: a child that uses several threads hangs if its parent ever did."""
    return threads(1)
