"""The runs' own step under vmap, held against the step alone whenever its op trace is new."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor
from torch.overrides import TorchFunctionMode

from dlk.fuse.loaders import Feed, StackedBatch
from dlk.fuse.proxy import ModuleLayout, ModuleProxy
from dlk.fuse.randomness import RANDOM_FUNCTIONS, UNSEEDED_DRAW, StepDraws, rng_state
from dlk.fuse.recorded import Item, Refusal, StepCalls, unwatched
from dlk.fuse.rules import Unfusable
from dlk.fuse.shortcuts import SHORTCUTS
from dlk.managers.lightning.internals.requests import TrainingRequest, batch_size
from dlk.managers.lightning.loader import seed_for
from dlk.process.seeds import reseed

_READ_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


class StepResult(NamedTuple):
    calls: StepCalls
    loss: Tensor | None
    gradients: dict[str, Tensor]
    tensors: Mapping[str, Tensor]
    """The weights and buffers, as the forward pass left them."""
    op_trace: tuple[Any, ...]
    """The torch functions that the step called."""
    bytes_kept: int = 0


class Steps:
    """The steps of like runs for one request."""

    def __init__(self, runs: Sequence[ModuleLayout], proven: set[Any], feed: Feed) -> None:
        """`proven` holds the op traces that have passed, each with its number of draws."""
        self.runs, self._proven, self._feed, self._proxy = runs, proven, feed, ModuleProxy(runs)
        request, seeds = runs[0].request, [run.request.seed for run in runs]
        self._epoch = request.epoch if isinstance(request, TrainingRequest) else None
        self._seeds = sorted(set(seeds))
        self._slots = torch.tensor([*map(self._seeds.index, seeds)], device=request.device)
        self._rng_state = rng_state()

    def next_batch(self) -> StackedBatch:
        batch = next(self._feed.batches)
        if self._feed.readers:  # which seed the generators for each batch
            self._rng_state = rng_state()
        return batch

    def together(
        self,
        tensors: Mapping[str, Tensor],
        before: dict[str, Tensor],
        batch: StackedBatch,
        index: int,
    ) -> StepResult:
        """Take all the runs' step. `before` has a copy of the `tensors` that it may write to.

        In training it gains the others too, before a step could write to them all the same.
        """
        traces, calls = [], StepCalls(0)
        weights = {name: each for name, each in tensors.items() if name not in before}
        versions = [each._version for each in weights.values()]

        def back_up() -> None:
            if self._epoch is not None and len(before) < len(tensors):
                before.update({name: each.detach().clone() for name, each in weights.items()})

        def take(slot: Tensor, *own: Tensor) -> list[Tensor]:
            rows = batch.of(own[len(tensors) :])
            calls.size = batch_size(rows)
            draws = StepDraws(self._seeds, slot, self._epoch, index)
            with Batching(draws, back_up) as mode:
                output = self._proxy(calls, own, rows, index)
            self._proxy.check_unchanged()
            traces.append((tuple(mode.op_trace), draws.count))
            return [slot if self._epoch is None else _loss_in(output), *calls.tensors]

        # Any draw that `StepDraws` does not make is the same for all runs, and is refused below.
        batched = torch.vmap(take, randomness="same")
        losses, *calls.tensors = batched(self._slots, *tensors.values(), *batch.tensors)
        if self._rng_state != rng_state():
            raise Unfusable(UNSEEDED_DRAW)
        if versions != [each._version for each in weights.values()]:
            raise Unfusable("its step writes to the weights")
        loss = None if self._epoch is None else losses
        result = StepResult(calls, loss, _gradients(loss, tensors), tensors, traces[0][0])
        if traces[0] not in self._proven:
            for row in {0, len(self.runs) - 1}:
                self._compare(result, self.alone(row, {**tensors, **before}, batch, index), row)
            self._proven.add(traces[0])
        return result

    def alone(
        self, row: int, tensors: Mapping[str, Any], batch: StackedBatch, index: int
    ) -> StepResult:
        """Take one run's step without vmap, on copies."""
        run, kept = self.runs[row], []
        own = {name: each[row].detach().contiguous().clone() for name, each in tensors.items()}
        for name, real in run.tensors.items():
            if isinstance(real, nn.Parameter):
                own[name] = nn.Parameter(own[name], real.requires_grad)
        rows = batch.of([each[row].clone() for each in batch.tensors])
        calls, proxy = StepCalls(batch_size(rows)), ModuleProxy([run])

        @unwatched
        def note(tensor: Tensor) -> Tensor:
            kept.append(tensor.nbytes)
            return tensor.detach()

        if self._epoch is not None:
            reseed(seed_for("step", run.request.seed, self._epoch, index))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), _Tracing() as mode:
            output = proxy(calls, [*own.values()], rows, index)
        proxy.check_unchanged()
        self._rng_state = rng_state()
        loss = None if self._epoch is None else _loss_in(output)
        return StepResult(calls, loss, _gradients(loss, own), own, tuple(mode.op_trace), sum(kept))

    def _compare(self, batched: StepResult, alone: StepResult, row: int) -> None:
        names = [name for name, each in alone.tensors.items() if not each.requires_grad]
        gradients = [gradient[row] for gradient in batched.gradients.values()]
        ours, theirs = batched.calls.numbers(row), alone.calls.numbers(None)
        ours += [batched.tensors[name][row] for name in names]
        theirs += [alone.tensors[name] for name in names]
        if batched.loss is not None and alone.loss is not None:
            ours, theirs = [*ours, batched.loss[row]], [*theirs, alone.loss]
        is_same = (
            batched.op_trace == alone.op_trace
            and batched.calls.methods() == alone.calls.methods()
            and list(batched.gradients) == list(alone.gradients)
            and [each.shape for each in ours] == [each.shape for each in theirs]
            and all(_agree([a.cpu()], [b.cpu()]) for a, b in zip(ours, theirs, strict=True))
            and _agree(gradients, [*alone.gradients.values()])
        )
        if not is_same:
            raise Unfusable("a trial step under vmap went otherwise than the run alone")
        is_adam = isinstance(getattr(self.runs[row].request, "optimizer", None), torch.optim.Adam)
        if is_adam and any(name.endswith("running_mean") for name in names):
            _refuse_noise(alone.gradients, gradients)


class _Tracing(TorchFunctionMode):
    """Notes the torch functions that a step calls."""

    def __init__(self) -> None:
        super().__init__()
        self.op_trace: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_trace.append(func)
        return func(*args, **kwargs or {})


class Batching(_Tracing):
    """Under vmap, it also gives each run its own random numbers, and takes the shortcuts."""

    def __init__(self, draws: StepDraws, back_up: Callable[[], None]) -> None:
        super().__init__()
        self._draws, self._back_up = draws, back_up

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_trace.append(func)
        if func == _READ_GRADIENT:
            raise Refusal("its step reads a gradient")
        if func is Tensor.detach or not torch.is_grad_enabled():  # else autograd guards the weights
            self._back_up()
        if func is Tensor.item and is_batchedtensor(args[0]):
            return Item(args[0])
        if func in RANDOM_FUNCTIONS:
            return self._draws.call(func, args, kwargs or {})
        return SHORTCUTS.get(func, func)(*args, **kwargs or {})


def _loss_in(output: Any) -> Tensor:
    loss = output["loss"] if isinstance(output, Mapping) else output
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise Unfusable("its training_step returns no loss, or that of a torchmetrics object")
    return loss


def _gradients(loss: Tensor | None, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    if loss is None:
        return {}
    leaves = {name: each for name, each in tensors.items() if each.requires_grad}
    found = torch.autograd.grad(loss.sum(), [*leaves.values()], allow_unused=True)
    return {name: each for name, each in zip(leaves, found, strict=True) if each is not None}


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Whether they are equal up to rounding, on the scale of the largest number among them."""
    if not sum(each.numel() for each in theirs):
        return True
    first, second = (torch.cat([v.detach().flatten().double() for v in s]) for s in (ours, theirs))
    scale = float(second.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=1e-3 * scale, equal_nan=True)


def _refuse_noise(alone: dict[str, Tensor], batched: Sequence[Tensor]) -> None:
    """Adam takes full steps along rounding errors, and running means carry them to the metrics."""
    for (name, theirs), ours in zip(alone.items(), batched, strict=True):
        if (ours - theirs).norm() > 0.1 * theirs.norm():
            raise Unfusable(
                f"Adam would train {name} on rounding errors alone "
                "(give a layer before batch normalisation bias=False)"
            )
