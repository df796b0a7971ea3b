"""Several devices in one run. Lightning's own launcher would start the whole sweep again."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import cloudpickle
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment

from dlk.managers.base import temporarily
from dlk.process import devices, signals
from dlk.process.isolation import how_it_ended
from dlk.usercode import snapshot as snapshots


class Rank(LightningEnvironment):
    """One rank of one machine, whatever Slurm's or torchrun's variables say."""

    def __init__(self, rank: int = 0) -> None:
        super().__init__()
        self._rank = rank
        self.set_global_rank(rank)  # or `rank_zero_only` would go by RANK or SLURM_PROCID

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0


def group_options(strategy: Any) -> dict[str, Any]:
    """The backend and the timeout with which a strategy would start its process group."""
    usual = "nccl" if strategy.root_device.type == "cuda" else "gloo"
    backend = getattr(strategy, "process_group_backend", None) or usual
    return {"backend": backend, "timeout": getattr(strategy, "_timeout", None)}


@contextlib.contextmanager
def group_of_one(options: Mapping[str, Any]) -> Iterator[None]:
    """Code that was written for several ranks, such as a DistributedSampler, needs a group."""
    with _group(options, store=dist.HashStore(), rank=0, world_size=1):
        yield


@contextlib.contextmanager
def _group(options: Mapping[str, Any], **place: Any) -> Iterator[None]:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    variables = {"LOCAL_RANK": str(place["rank"]), "WORLD_SIZE": str(place["world_size"])}
    with temporarily(os.environ, variables):  # as Lightning's own launchers do
        try:
            dist.init_process_group(**options, **place)
            yield
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()


_has_sharded = False


def run_ranks(
    work: Callable[[int], None], count: int, options: Mapping[str, Any], *, shards: bool = False
) -> None:
    """Call `work(rank)` in this process as rank 0, and in a process of its own for each other.

    Those are forks, unless a fork could not use CUDA, or would inherit the places of rank 0's
    shards, which torch caches. They then start a new Python, and get a pickle of `work`.
    """
    global _has_sharded
    forks = devices.can_fork(threads=1) and not (shards and _has_sharded)
    _has_sharded |= shards
    sent = work if forks else _Sent(snapshots.active(), cloudpickle.dumps(work))

    def failure() -> str:
        with contextlib.suppress(FileNotFoundError):
            return Path(meeting, "error").read_text()
        ends = [(rank, process.exitcode) for rank, process in enumerate(others, 1)]
        return next((f"rank {rank}: {how_it_ended(code)}" for rank, code in ends if code), "")

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a fork that uses more hangs if its parent ever did
    with tempfile.TemporaryDirectory(prefix="dlk-") as meeting, contextlib.ExitStack() as group:
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        place = {"init_method": Path(meeting, "store").as_uri(), "world_size": count}
        others = [
            context.Process(target=_other_rank, args=(sent, options, place, rank, meeting))
            for rank in range(1, count)
        ]
        try:
            # A new Python would run the user's script again, guarded or not.
            with temporarily(sys.modules, {} if forks else {"__main__": ModuleType("__main__")}):
                for process in others:
                    process.start()
            with _watching(others) if "nccl" in options["backend"] else contextlib.nullcontext():
                group.enter_context(_group(options, **place, rank=0))
                work(0)
            for process in others:
                process.join()
        except RuntimeError as error:  # rank 0 itself sees only a closed connection
            if cause := failure():
                raise RuntimeError(cause) from error
            raise
        else:
            if cause := failure():
                raise RuntimeError(cause)
        finally:
            for process in others:
                if process.is_alive():
                    process.kill()
                    process.join()
            torch.set_num_threads(threads)


def _other_rank(
    work: Callable[[int], None], options: Any, place: Any, rank: int, meeting: str
) -> None:
    with contextlib.ExitStack() as group:
        try:
            group.enter_context(_group(options, **place, rank=rank))
            work(rank)
        except signals.Interrupted:
            pass  # rank 0 saves and reports
        except Exception as error:
            with contextlib.suppress(FileExistsError), open(Path(meeting, "error"), "x") as first:
                first.write(f"{type(error).__name__} on rank {rank}: {error}")
            traceback.print_exc()
            os._exit(1)  # closing the group could wait for the other ranks


class _Sent(NamedTuple):
    """A rank's work, for a process that has yet to import the user's code."""

    snapshot: snapshots.Snapshot
    pickled: bytes

    def __call__(self, rank: int) -> None:
        signals.exit_with_parent()
        torch.set_num_threads(1)
        with signals.catching(repeat_raises=False), self.snapshot.serving():
            cloudpickle.loads(self.pickled)(rank)


@contextlib.contextmanager
def _watching(others: Sequence[BaseProcess]) -> Iterator[None]:
    """NCCL would wait for a dead rank until its timeout, so abort the group when one fails."""
    is_over, was_aborted = threading.Event(), threading.Event()

    def watch() -> None:
        while not is_over.wait(0.2):
            if dist.is_initialized() and any(process.exitcode for process in others):
                was_aborted.set()
                dist.distributed_c10d._abort_process_group()
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        if was_aborted.is_set():
            raise RuntimeError("another rank failed") from error
        raise
    finally:
        is_over.set()
        watcher.join()
