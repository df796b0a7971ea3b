"""Runs on a Ray cluster that the user has started."""

from __future__ import annotations

import concurrent.futures
import contextlib
import itertools
import os
import signal
import socket
import sys
import time
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat

from dlk import extras
from dlk.errors import ConfigError, Diagnostic
from dlk.process.devices import ALL_GPUS
from dlk.runs.spec import Job
from dlk.runs.store import record_of
from dlk.sweep.launchers.base import Ended, Launcher, Task, Work
from dlk.sweep.launchers.bundle import Bundle, pack
from dlk.sweep.launchers.ray_nodes import NodeActor, SharedPaths, SlotActor, StartOrder

_RECOUNT_SECONDS = 5


@dataclass(eq=False)
class _Slot:
    actor: Any
    answer: Future[Any]
    node: str = ""
    """The id of the slot's node, once Ray has placed it."""
    gpus: Sequence[str] = ()
    task: Task | None = None
    number: int = 0


@dataclass(eq=False)
class _NodeState:
    actor: Any
    answer: Future[Any] | None
    probes: contextlib.ExitStack | None
    """The probe files of its check, until the node has passed that."""
    orders: list[StartOrder] = field(default_factory=list)


class Ray(Launcher):
    """The running Ray cluster at `address` (or RAY_ADDRESS), with `cpus` and `gpus` for each run.

    A run that is lost with its node is resumed on another, up to `retries` times.
    """

    def __init__(
        self,
        address: str | None = None,
        cpus: PositiveFloat | None = None,
        gpus: NonNegativeFloat | None = None,
        retries: NonNegativeInt = 3,
    ) -> None:
        self.address = address or os.environ.get("RAY_ADDRESS", "")
        self.cpus, self.gpus, self.retries = cpus, gpus, retries
        self._is_borrowed = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        host, _, port = self.address.rpartition(":")
        is_named = self.address == "auto" or (host and "/" not in host and port.isdigit())
        if not is_named and not self._is_borrowed:
            got = f', not "{self.address}"' if self.address else ""
            message = f'launcher "ray" needs the address of a running cluster, as HOST:PORT{got}.'
            hint = "Pass _launcher.address=HOST:6379, or set RAY_ADDRESS. dlk never starts one."
            raise ConfigError(Diagnostic(message, hint=hint))
        if any(amount and amount > 1 and amount % 1 for amount in (cpus, gpus)):
            raise ValueError("Ray takes cpus and gpus above 1 only in whole numbers.")
        self._queue: deque[Task] = deque()
        self._held: list[_Slot] = []
        self._nodes: dict[str, _NodeState] = {}
        self._unfit: set[str] = set()
        self._losses: Counter[Task] = Counter()
        self._numbers = itertools.count(1)
        self._is_stopping = False

    def open(self, work: Work, jobs: Sequence[Job], workers: int | None) -> None:
        self._ray = extras.require("ray", "--launcher ray")
        bundle, self._shared_paths, self._workers = Bundle(work), SharedPaths(jobs), workers
        self._connect()
        try:
            self._bundle = self._ray.put(bundle)
            self._slot_class, self._node_class = (
                self._ray.remote(SlotActor),
                self._ray.remote(NodeActor),
            )
            self._size_slots(jobs)
            nodes = [self._node(node_id) for node_id in self._count()]
            if not nodes:
                hint = "Lower cpus or gpus in the config of _launcher; `ray status` lists them."
                message = f"no Ray node has {self.cpus:g} CPU and {self.gpus:g} GPU for a run."
                raise ConfigError(Diagnostic(message, hint=hint))
            if faults := [fault for node in nodes for fault in self._check_result(node)]:
                raise ConfigError(*faults)
        except BaseException:
            self.close()
            raise

    def submit(self, tasks: Sequence[Task]) -> None:
        self._queue += tasks

    def collect(self, timeout: float) -> list[Ended]:
        if time.monotonic() - self._counted > _RECOUNT_SECONDS:
            self._count()
        self._dispatch()
        answers = [slot.answer for slot in self._held if not slot.node]
        answers += [node.answer for node in self._nodes.values() if node.answer]
        concurrent.futures.wait(answers or [Future()], timeout, concurrent.futures.FIRST_COMPLETED)
        for slot in [slot for slot in self._held if not slot.node and slot.answer.done()]:
            if slot.answer.exception():
                self._release(slot)
            else:
                slot.node, slot.gpus = slot.answer.result()
        done = [key for key, node in self._nodes.items() if node.answer and node.answer.done()]
        return [ended for node_id in done for ended in self._read_answer(node_id)]

    def interrupt(self, signum: int) -> None:
        self._is_stopping = True

    def under_way(self) -> list[Task]:
        return [slot.task for slot in self._held if slot.task]

    def withdraw(self) -> list[Task]:
        # One that was lost goes on, or is told as lost, so that its folder says what happened.
        unstarted = [task for task in self._queue if self._is_stopping or not self._losses[task]]
        self._queue = deque(task for task in self._queue if task not in unstarted)
        return unstarted

    def close(self) -> None:
        for slot in list(self._held):
            self._release(slot)
        for node_id in list(self._nodes):
            self._dismiss(node_id)
        if not self._is_borrowed:
            self._ray.shutdown()

    def _connect(self) -> None:
        if self._is_borrowed:
            return
        handler = signal.getsignal(signal.SIGTERM)
        try:
            if self.address != "auto":  # Ray itself would keep trying for minutes
                host, _, port = self.address.rpartition(":")
                socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
            self._ray.init(self.address, log_to_driver=False, logging_level="ERROR")
        except Exception as error:  # of many kinds: no answer, another version, a wrong token
            hint = "Start it with `ray start`, and run this command on one of its nodes."
            message = f"cannot attach to a Ray cluster at {self.address}: {error}"
            raise ConfigError(Diagnostic(message, hint=hint)) from None
        if signal.getsignal(signal.SIGTERM) is not handler:
            signal.signal(signal.SIGTERM, handler)

    def _resources(self) -> dict[str, dict[str, float]]:
        nodes = [n for n in self._ray.nodes() if n["Alive"] and n["NodeID"] not in self._unfit]
        return {node["NodeID"]: {"CPU": 0, "GPU": 0} | node["Resources"] for node in nodes}

    def _size_slots(self, jobs: Sequence[Job]) -> None:
        nodes = self._resources().values()
        if self.cpus is None:  # a lone run's threads are this machine's cores, which none may have
            largest = max(node["CPU"] for node in nodes) or 1
            self.cpus = min(max(job.spec.threads for job in jobs), largest)
        if self.gpus is None:
            whole = min((node["GPU"] for node in nodes if node["GPU"]), default=0)
            wanted = (whole if job.spec.gpus == ALL_GPUS else job.spec.gpus for job in jobs)
            self.gpus = max(wanted) if whole else 0

    def _count(self) -> list[str]:
        """Set `slots` from the nodes that are up now, and return those that can hold a run."""
        wanted = {kind: each for kind, each in (("CPU", self.cpus), ("GPU", self.gpus)) if each}
        room = {
            node_id: min(int(has[kind] / each + 1e-6) for kind, each in wanted.items())
            for node_id, has in self._resources().items()
        }
        self.slots, self._counted = self._workers or max(sum(room.values()), 1), time.monotonic()
        return [node_id for node_id, count in room.items() if count]

    def _dispatch(self) -> None:
        """Give queued tasks to free slots, hold a slot for each task, and poll each busy node."""
        for slot in [slot for slot in self._held if slot.node and not slot.task]:
            if slot.node in self._unfit:
                self._release(slot)
            elif not (node := self._node(slot.node)).probes and (task := self._next_task()):
                slot.task, slot.number = task, next(self._numbers)
                node.orders.append(StartOrder(slot.number, pack(task), slot.gpus))
        idle = sorted((slot for slot in self._held if not slot.task), key=lambda s: not s.node)
        for slot in idle[len(self._queue) :]:
            self._release(slot)
        for _ in range(len(self._queue) - len(idle)):
            labels = {"ray.io/node-id": f"!in({','.join(self._unfit)})"} if self._unfit else None
            options = {"num_cpus": self.cpus, "num_gpus": self.gpus, "label_selector": labels}
            actor = self._slot_class.options(**options).remote()
            self._held.append(_Slot(actor, actor.where.remote().future()))
        for node_id in {slot.node for slot in self._held if slot.task}:
            if (node := self._nodes[node_id]).answer is None:
                node.answer = node.actor.exchange.remote(node.orders, self._is_stopping).future()
                node.orders = []

    def _next_task(self) -> Task | None:
        for task in self._queue:
            # A lost run's process can outlive the news by a moment, and holds its lock till then.
            if not (self._losses[task] and any(job.folder.is_live() for job in task)):
                self._queue.remove(task)
                return task
        return None

    def _node(self, node_id: str) -> _NodeState:
        if node_id not in self._nodes:
            probes = contextlib.ExitStack()
            needs = probes.enter_context(self._shared_paths.laid_out())
            there = self._ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
            actor = self._node_class.options(
                num_cpus=0, scheduling_strategy=there(node_id, soft=False)
            ).remote()
            answer = actor.check.remote(self._bundle, needs).future()
            self._nodes[node_id] = _NodeState(actor, answer, probes)
        return self._nodes[node_id]

    def _check_result(self, node: _NodeState) -> list[Diagnostic]:
        assert node.answer and node.probes
        error = node.answer.exception()
        hint = "Every node needs the same Python, Ray and dlk."
        faults: list[Diagnostic] = (
            [Diagnostic(f"a Ray node cannot run dlk: {_last_line(error)}", hint=hint)]
            if error
            else node.answer.result()
        )
        node.probes.close()
        node.answer = node.probes = None
        return faults

    def _read_answer(self, node_id: str) -> list[Ended]:
        node = self._nodes[node_id]
        slots = [slot for slot in self._held if slot.node == node_id]
        assert node.answer
        if node.probes:  # it has joined, or come back, since the sweep began
            if faults := self._check_result(node):
                print(f"{faults[0].as_warning()}\n  The sweep goes on without it.", file=sys.stderr)
                self._unfit.add(node_id)
                self._dismiss(node_id)
            return []
        if error := node.answer.exception():
            cause = f"it was lost with its Ray node: {_last_line(error)}"
            causes = {slot.number: cause for slot in slots}
            self._dismiss(node_id)
            for slot in slots:
                self._release(slot)
        else:
            causes, node.answer = node.answer.result(), None
        ended = []
        for slot in slots:
            if (task := slot.task) and slot.number in causes:
                slot.task = None
                ended += self._end(task, causes[slot.number], is_lost=bool(error))
        return ended

    def _end(self, task: Task, cause: str, *, is_lost: bool) -> list[Ended]:
        # A node that shuts down can stop or kill its runs first, and still tell of that.
        if not self._is_stopping and (is_lost or any(map(_was_cut_short, task))):
            self._losses[task] += 1
            cause = cause or "it was stopped on its Ray node"
            if self._losses[task] <= self.retries:
                print(f"{task[0].name}: {cause}; it will be resumed.", file=sys.stderr)
                self._queue.appendleft(task)
                return []
        return [Ended(task, cause)]

    def _release(self, slot: _Slot) -> None:
        self._held.remove(slot)
        self._ray.kill(slot.actor)

    def _dismiss(self, node_id: str) -> None:
        node = self._nodes.pop(node_id)
        if node.probes:
            node.probes.close()
        self._ray.kill(node.actor)


def _was_cut_short(job: Job) -> bool:
    with contextlib.suppress(ConfigError):
        record = record_of(job)
        has_begun = record and record.attempts > job.seen_attempts
        if record and has_begun and record.state in ("running", "interrupted"):
            return not job.folder.is_live() and not job.folder.is_stopped
    return False


def _last_line(error: BaseException) -> str:
    return str(error).strip().rpartition("\n")[2].strip().removesuffix(".")
