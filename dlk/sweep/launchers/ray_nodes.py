"""The Ray launcher's two kinds of actor, and the check that a node can take part."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dlk.errors import ConfigError, Diagnostic, describe
from dlk.runs.spec import Job
from dlk.sweep.launchers.base import Task
from dlk.sweep.launchers.bundle import Bundle
from dlk.sweep.launchers.child import NodeChildren

_PATIENCE_SECONDS = 3


class StartOrder(NamedTuple):
    number: int
    task: bytes
    gpus: Sequence[str]


class SlotActor:
    """Holds one run's CPUs and GPUs in Ray's books, while the run is a fork of its node's actor.

    A task could not: Ray lends a task's CPUs out while it waits for another actor.
    """

    def where(self) -> tuple[str, list[str]]:
        import ray

        context = ray.get_runtime_context()
        return context.get_node_id(), [str(gpu) for gpu in context.get_accelerator_ids()["GPU"]]


class NodeActor:
    """Runs a node's tasks as its forks. It reserves no CPU or GPU itself."""

    def check(self, bundle: Bundle, needs: Mapping[str, Diagnostic]) -> list[Diagnostic]:
        """Load the study, and return the reasons why runs cannot train on this node."""
        import ray

        name = f"the Ray node {socket.gethostname()} ({ray.util.get_node_ip_address()})"
        faults = [
            fault._replace(message=f"{name} {fault.message}")
            for path, fault in needs.items()
            if not _appears(path)
        ]
        self._bundle, self._children = bundle, NodeChildren(bundle)
        self._numbers: dict[Task, int] = {}
        try:
            bundle.unpack()
        except Exception as error:
            hint = "Install the same packages on every node."
            faults.append(Diagnostic(f"{name} cannot load the study: {describe(error)}", hint=hint))
        return faults

    def exchange(self, orders: Sequence[StartOrder], stop: bool) -> dict[int, str]:
        """Start these tasks, wait a moment, and return the causes of those that ended."""
        for order in orders:
            self._children.start(task := self._bundle.load(order.task), order.gpus)
            self._numbers[task] = order.number
        if stop:
            self._children.stop(signal.SIGTERM)
        return {self._numbers.pop(task): cause for task, cause in self._children.collect(0.1)}


def _appears(path: str) -> bool:
    """Whether a path exists, given a moment for a network file system to show it."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while not os.path.exists(path) and time.monotonic() < deadline:
        time.sleep(0.2)
    return os.path.exists(path)


class SharedPaths:
    """The paths that every node must see, each with the fault to report if one does not."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._save_dirs = {job.folder.path.parent: job for job in jobs}
        data = {job.spec.root.get("config", {}).get("data_path"): job for job in jobs}
        hint = "Put it at this path on every node, as a shared file system does."
        self._files = {}
        for written, job in data.items():
            if isinstance(written, str) and (path := Path(written).expanduser()).exists():
                place = job.spec.place("config", "data_path")
                self._files[str(path.absolute())] = Diagnostic(
                    f"cannot see {written}.", place, hint
                )
        for weights in filter(None, {job.spec.started_from for job in jobs}):
            self._files[os.path.abspath(weights)] = Diagnostic(f"cannot see {weights}.", hint=hint)

    @contextlib.contextmanager
    def laid_out(self) -> Iterator[dict[str, Diagnostic]]:
        """Yield the paths, with a probe file for each save_dir: its name alone proves nothing."""
        needs = dict(self._files)
        hint = "Choose one on a file system that all the nodes share, under the same path."
        with contextlib.ExitStack() as probes:
            for save_dir, job in self._save_dirs.items():
                place = job.spec.place("config", "save_dir")
                nearest = next(path for path in (save_dir, *save_dir.parents) if path.exists())
                try:
                    probe = probes.enter_context(
                        tempfile.NamedTemporaryFile(dir=nearest, prefix=".dlk-probe-")
                    )
                except OSError as error:
                    message = f"cannot write in {nearest}: {error.strerror}."
                    raise ConfigError(Diagnostic(message, place)) from None
                needs[probe.name] = Diagnostic(f"cannot see the save_dir {save_dir}.", place, hint)
            yield needs
