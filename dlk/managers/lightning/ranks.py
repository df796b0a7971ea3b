"""Several devices in one run. Lightning's own launcher would start the whole sweep again."""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment

from dlk.process import devices, signals
from dlk.process.isolation import how_it_ended


class Rank(LightningEnvironment):
    """One rank of one machine, whatever Slurm's or torchrun's variables say."""

    def __init__(self, rank: int = 0) -> None:
        super().__init__()
        self._rank = rank

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return self._rank

    def node_rank(self) -> int:
        return 0


_has_sharded = False


def claim_for_sharding() -> None:
    """torch caches where a rank's shards lie, and later forks would inherit rank 0's places."""
    global _has_sharded
    if _has_sharded:
        raise RuntimeError("this process has sharded a model and cannot again: pass workers=None")
    _has_sharded = True


@contextlib.contextmanager
def group_of_one(backend: str) -> Iterator[None]:
    """Code that was written for several ranks, such as a DistributedSampler, needs a group."""
    _keep_gloo_local()
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield
    finally:
        dist.destroy_process_group()


def run_ranks(work: Callable[[int], None], count: int, backend: str) -> None:
    """Call `work(rank)` in this process as rank 0, and in a fork of it for each other rank."""
    if torch.cuda.is_initialized() or (backend == "nccl" and devices.cuda_has_started()):
        raise RuntimeError("this process has used CUDA and cannot fork ranks: pass workers=None")

    def join_and_work(rank: int) -> None:
        dist.init_process_group(
            backend, Path(meeting, "store").as_uri(), rank=rank, world_size=count
        )
        work(rank)

    def other_rank(rank: int) -> None:
        try:
            join_and_work(rank)
        except signals.Interrupted:
            pass  # rank 0 saves and reports
        except Exception as error:
            with contextlib.suppress(FileExistsError), open(Path(meeting, "error"), "x") as first:
                first.write(f"{type(error).__name__} on rank {rank}: {error}")
            raise

    def failure() -> str:
        with contextlib.suppress(FileNotFoundError):
            return Path(meeting, "error").read_text()
        ends = [(rank, process.exitcode) for rank, process in enumerate(others, 1)]
        return next((f"rank {rank}: {how_it_ended(code)}" for rank, code in ends if code), "")

    _keep_gloo_local()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a fork that uses more hangs if its parent ever did
    with tempfile.TemporaryDirectory(prefix="dlk-") as meeting:
        fork = multiprocessing.get_context("fork")
        others = [fork.Process(target=other_rank, args=(rank,)) for rank in range(1, count)]
        try:
            for process in others:
                process.start()
            with _watching(others) if backend == "nccl" else contextlib.nullcontext():
                join_and_work(0)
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
            if dist.is_initialized():
                dist.destroy_process_group()
            torch.set_num_threads(threads)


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


def _keep_gloo_local() -> None:
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
