"""Like runs take their steps together. Only steps that have succeeded reach their objects."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from dlk.data.batches import Batches
from dlk.fuse.fingerprint import fingerprint
from dlk.fuse.loaders import Feed, StackedBatch, evaluation_feed, training_feed
from dlk.fuse.proxy import ModuleLayout
from dlk.fuse.recorded import StepCalls
from dlk.fuse.rules import Unfusable
from dlk.fuse.stack import Stack
from dlk.fuse.steps import Steps
from dlk.managers.lightning.internals.requests import EvaluationRequest, TrainingRequest
from dlk.optim import optimizers
from dlk.process import signals
from dlk.registry.hooks import package_of

LONGEST_SECONDS = 1.0
"""The runs show their progress and save only between requests."""
_MOST_BYTES_EVALUATED = 2**23
"""Of one run's activations on one batch. Above that, batching saves nothing, and costs memory."""
_COPIES = 8
"""Of a trained weight: itself, two gradients, two moments, the best, and two while restacking."""
_OPTIMIZERS = (
    *(torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD),
    *(optimizers.Adam, optimizers.AdamW, optimizers.SGD),
)
_SETTINGS = ("amsgrad", "maximize", "dampening", "differentiable", "capturable")


def kind_of(run: ModuleLayout) -> Any:
    """A value that is equal for runs that can try their steps together. Raises `Unfusable`."""
    request = run.request
    assert isinstance(request, TrainingRequest | EvaluationRequest)
    if why := request.refusal():
        raise Unfusable(why)
    for name in ("log", "log_dict"):
        if package_of(getattr(request.module, name)) != "lightning":
            raise Unfusable(f"the module has its own {name}")
    if isinstance(request, EvaluationRequest):
        trainer = request.trainer
        return (
            request.hook,
            trainer.current_epoch,
            trainer.global_step,
            request.length(),
            run.shape,
        )
    return (
        request.hook,
        request.epoch,
        request.step,
        request.position,
        _wiring(run, request),
        run.shape,
    )


def _wiring(run: ModuleLayout, request: TrainingRequest) -> Any:
    optimizer = request.optimizer
    if type(optimizer) not in _OPTIMIZERS:
        raise Unfusable(f"the optimizer is {type(optimizer).__name__}, not Adam, AdamW or SGD")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise Unfusable("the optimizer has a hook")
    if any(t._backward_hooks or t._post_accumulate_grad_hooks for t in run.tensors.values()):
        raise Unfusable("a parameter has a hook on its gradient")
    groups = []
    for group in optimizer.param_groups:
        if setting := next(filter(group.get, _SETTINGS), None):
            raise Unfusable(f"the optimizer sets {setting}")
        groups.append(tuple(run.numbers.get(id(each)) for each in group["params"]))
        if None in groups[-1]:
            raise Unfusable("the optimizer trains a tensor that is no parameter of the module")
    return isinstance(optimizer, torch.optim.SGD), *groups


class VmapBatch:
    """Like runs in training. It keeps their stack and their feed from one request to the next."""

    def __init__(self) -> None:
        self.steps: list[StepCalls] = []
        """The calls of the latest request's steps, also if an error has ended that."""
        self.errors: dict[int, Exception] = {}
        """By row, what a run's scheduler has raised."""
        self.bytes_each = self.bytes_a_row = 0
        self._stack: Stack | None = None
        self._feed: tuple[Any, Feed] | None = None
        self._proven: set[Any] = set()

    def train(self, runs: Sequence[ModuleLayout], most: int) -> None:
        requests: list[Any] = [run.request for run in runs]
        first, self.steps, self.errors = requests[0], [], {}
        known, self._feed = self._feed, None
        is_there = known and known[0] == (first.epoch, first.position)
        may_differ = any(each.follows_validation() for each in requests)  # by its hooks
        feed = known[1] if known and is_there and not may_differ else training_feed(requests)
        steps = Steps(runs, self._proven, feed)
        batch = steps.next_batch()
        stack = self._stack or self._begin(runs, steps, batch)
        stack.gather([run.tensors for run in runs], [request.optimizer for request in requests])
        stack.clip_by([request.clipping for request in requests])
        scheduled = [row for row, request in enumerate(requests) if request.has_step_scheduler]
        counting = {0, *feed.readers, *scheduled}  # the first trainer tells the step where it is
        ends = time.process_time() + LONGEST_SECONDS
        try:
            while True:
                self._step(stack, steps, batch, first.position + len(self.steps))
                for row in counting:
                    try:
                        requests[row].advance_to(len(self.steps))
                    except Exception as error:
                        self.errors[row] = error
                is_over = len(self.steps) == most or time.process_time() > ends
                if is_over or self.errors or signals.received():
                    break
                if scheduled:
                    stack.read_settings()
                batch = steps.next_batch()
            self._feed = (first.epoch, first.position + len(self.steps)), feed
        finally:
            if self.steps:
                stack.scatter()

    def _step(self, stack: Stack, steps: Steps, batch: StackedBatch, index: int) -> None:
        tensors = stack.tensors
        before = {name: each.clone() for name, each in tensors.items() if not each.requires_grad}
        try:
            taken = steps.together(tensors, before, batch, index)
            if taken.gradients.keys() != self._reached:
                raise Unfusable("its steps differ in which parameters they train")
        except BaseException:
            for name, each in before.items():
                tensors[name].detach().copy_(each)
            raise
        stack.descend([taken.gradients[name] for name in stack.trained])
        self.steps.append(taken.calls)

    def _begin(self, runs: Sequence[ModuleLayout], steps: Steps, batch: StackedBatch) -> Stack:
        first, request = runs[0], runs[0].request
        assert isinstance(request, TrainingRequest)
        if any(isinstance(each, nn.RNNBase) for each in first.modules.values()):
            raise Unfusable("vmap cannot batch an LSTM or another recurrent layer")
        if any("_orig_mod" in path for path in first.modules):
            raise Unfusable("the model is compiled")
        own = {name: [tensor] for name, tensor in first.tensors.items()}
        alone = steps.alone(0, own, batch, request.position)
        self._reached = set(alone.gradients)
        if any(each.is_sparse for each in alone.gradients.values()):
            raise Unfusable("a gradient is sparse")
        if len({each.dtype for each in alone.gradients.values()}) > 1:
            raise Unfusable("the model's parameters have several dtypes")
        weights = [t.nbytes * (_COPIES if t.requires_grad else 3) for t in first.tensors.values()]
        is_common = isinstance(request.loader, Batches)  # dlk prepares its rows once for all runs
        held = 0 if is_common else fingerprint(request.loader).size
        self.bytes_each = sum(weights) + 2 * alone.bytes_kept + held
        self.bytes_a_row = alone.bytes_kept // alone.calls.size
        self._stack = Stack(first.tensors, request.optimizer, len(runs), alone.gradients)
        return self._stack


@torch.no_grad()
def evaluate(runs: Sequence[ModuleLayout], proven: set[Any], bytes_a_row: int) -> list[StepCalls]:
    """Take all the steps of like runs' validation or test."""
    requests: list[Any] = [run.request for run in runs]
    if bytes_a_row * (requests[0].loader.batch_size or 1) > _MOST_BYTES_EVALUATED:
        raise Unfusable("its batches are too large to gain by batching")
    tensors = {name: torch.stack([run.tensors[name] for run in runs]) for name in runs[0].tensors}
    for name, tensor in tensors.items():
        tensor.requires_grad_(runs[0].tensors[name].requires_grad)
    buffers = {name: tensors[name].clone() for name, _ in requests[0].module.named_buffers()}
    steps, taken = Steps(runs, proven, evaluation_feed(requests)), []
    for index in range(requests[0].length()):
        if signals.received() and requests[0].trainer.testing:
            raise Unfusable("it was asked to stop")
        taken.append(steps.together(tensors, buffers, steps.next_batch(), index).calls)
    if not all(tensors[name].equal(was) for name, was in buffers.items()):
        raise Unfusable("its step writes to a buffer")
    is_each = any(call.kwargs.get("on_step") for step in taken for call in step.calls)
    if is_each and any(request.trainer.loggers for request in requests):
        raise Unfusable("it gives the logger a value at each step")
    return taken
