"""The runs' own step under vmap, held against the step alone whenever it takes a new path."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch._C._functorch import is_batchedtensor
from torch.overrides import TorchFunctionMode

from dlk.fuse.own.loaders import StackedBatch
from dlk.fuse.own.proxy import ModuleLayout, ModuleProxy
from dlk.fuse.own.recorded import Item, Refusal, StepCalls, unwatched
from dlk.fuse.randomness import UNSEEDED_DRAW, PerRunRandom, rng_state
from dlk.fuse.rules import Unfusable
from dlk.fuse.trial_step import agree, refuse_noise
from dlk.managers.lightning.internals.requests import TrainingRequest, batch_size
from dlk.managers.lightning.loader import seed_for
from dlk.process.seeds import reseed


class Taken(NamedTuple):
    step: StepCalls
    loss: Tensor | None
    gradients: dict[str, Tensor]
    tensors: Mapping[str, Tensor]
    """The weights and buffers, as the forward pass left them."""
    op_trace: tuple[Any, ...]
    """The torch functions that it called."""
    bytes_kept: int = 0


class Steps:
    """One request of like runs."""

    def __init__(self, runs: Sequence[ModuleLayout], proven: set[Any]) -> None:
        """`proven` holds the op traces that have passed, as their torch functions and draws."""
        self.runs, self._proven, self._proxy = runs, proven, ModuleProxy(runs)
        request, seeds = runs[0].request, [run.request.seed for run in runs]
        self._device, self._epoch = (
            request.device,
            request.epoch if isinstance(request, TrainingRequest) else None,
        )
        self._seeds = sorted(set(seeds))
        self._slots = torch.tensor([*map(self._seeds.index, seeds)], device=self._device)

    def together(
        self,
        tensors: Mapping[str, Tensor],
        before: dict[str, Tensor],
        batch: StackedBatch,
        index: int,
    ) -> Taken:
        """`before` has a copy of each of the `tensors` that the step may write to.

        In training it gains the others too, before a step could write to them all the same.
        """
        op_traces, step, rng = [], StepCalls(0), rng_state(self._device)
        weights = {name: each for name, each in tensors.items() if name not in before}
        versions = [each._version for each in weights.values()]

        def back_up() -> None:
            if self._epoch is not None and len(before) < len(tensors):
                before.update({name: each.detach().clone() for name, each in weights.items()})

        def take(slot: Tensor, *own: Tensor) -> list[Tensor]:
            rows = batch.of(own[len(tensors) :])
            step.size = batch_size(rows)
            with _Watching(self._seeds, slot, self._epoch, index, back_up) as watching:
                output = self._proxy(step, own, rows, index)
            op_traces.append((tuple(watching.op_trace), watching.draws))
            return [slot if self._epoch is None else _loss_in(output), *step.tensors]

        # "same" only lets `PerRunRandom` draw unbatched; any other draw is refused below.
        batched = torch.vmap(take, randomness="same")
        losses, *step.tensors = batched(self._slots, *tensors.values(), *batch.tensors)
        self._proxy.check_unchanged()
        if rng != rng_state(self._device):
            raise Unfusable(UNSEEDED_DRAW)
        if versions != [each._version for each in weights.values()]:
            raise Unfusable("its step writes to the weights")
        loss = None if self._epoch is None else losses
        taken = Taken(step, loss, _gradients(loss, tensors), tensors, op_traces[0][0])
        if op_traces[0] not in self._proven:
            for row in {0, len(self.runs) - 1}:
                self._compare(taken, self.alone(row, {**tensors, **before}, batch, index), row)
            self._proven.add(op_traces[0])
        return taken

    def alone(self, row: int, tensors: Mapping[str, Any], batch: StackedBatch, index: int) -> Taken:
        """One run's step without vmap, on copies."""
        run, kept = self.runs[row], []
        own = {name: each[row].detach().contiguous().clone() for name, each in tensors.items()}
        for name, real in run.tensors.items():
            if isinstance(real, nn.Parameter):
                own[name] = nn.Parameter(own[name], real.requires_grad)
        rows = batch.of([each[row].clone() for each in batch.tensors])
        step, proxy = StepCalls(batch_size(rows)), ModuleProxy([run])

        @unwatched
        def note(tensor: Tensor) -> Tensor:
            kept.append(tensor.nbytes)
            return tensor.detach()

        if self._epoch is not None:
            reseed(seed_for("step", run.request.seed, self._epoch, index))
        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), _Noting() as noting:
            output = proxy(step, [*own.values()], rows, index)
        proxy.check_unchanged()
        loss = None if self._epoch is None else _loss_in(output)
        return Taken(step, loss, _gradients(loss, own), own, tuple(noting.op_trace), sum(kept))

    def _compare(self, taken: Taken, alone: Taken, row: int) -> None:
        names = [name for name, each in alone.tensors.items() if not each.requires_grad]
        gradients = [gradient[row] for gradient in taken.gradients.values()]
        ours, theirs = taken.step.numbers(row), alone.step.numbers(None)
        is_same = (
            taken.op_trace == alone.op_trace
            and [call[:2] for call in taken.step.calls] == [call[:2] for call in alone.step.calls]
            and list(taken.gradients) == list(alone.gradients)
            and [each.shape for each in ours] == [each.shape for each in theirs]
            and all(
                agree([one.cpu()], [other.cpu()]) for one, other in zip(ours, theirs, strict=True)
            )
            and (taken.loss is None or agree([taken.loss[row]], [alone.loss]))  # type: ignore[list-item]
            and agree(gradients, [*alone.gradients.values()])
            and all(agree([taken.tensors[name][row]], [alone.tensors[name]]) for name in names)
        )
        if not is_same:
            raise Unfusable("a trial step under vmap went otherwise than the run alone")
        request = self.runs[row].request
        is_adam = isinstance(request, TrainingRequest) and isinstance(
            request.optimizer, torch.optim.Adam
        )
        if is_adam and any(name.endswith("running_mean") for name in names):
            refuse_noise(alone.gradients, gradients)


class _Noting(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.op_trace: list[Any] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_trace.append(func)
        return func(*args, **kwargs or {})


class _Watching(PerRunRandom):
    def __init__(
        self,
        seeds: Sequence[int],
        slot: Tensor,
        epoch: int | None,
        index: int,
        back_up: Callable[[], None],
    ) -> None:
        super().__init__(seeds, slot, epoch, index)
        self._back_up = back_up
        self.op_trace: list[Any] = []
        self.draws = 0

    def _draw(self, draw: Callable[[], Tensor]) -> Tensor:
        self.draws += 1
        return super()._draw(draw)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.op_trace.append(func)
        if func == Tensor.grad.__get__:  # type: ignore[union-attr]
            raise Refusal("its step reads a gradient")
        if func is Tensor.detach or not torch.is_grad_enabled():  # else autograd guards the weights
            self._back_up()
        if func is Tensor.item and is_batchedtensor(args[0]):
            return Item(args[0])
        return super().__torch_function__(func, types, args, kwargs)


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
