"""The weights of like runs side by side, and one optimizer step for them all."""

from __future__ import annotations

import contextlib
import math
import operator
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from dlk.fuse.rules import Unfusable
from dlk.optim.optimizers import adam_kernel, adam_settings

_ALIGNMENT = 16
"""In numbers. A kernel's rounding can depend on where in a cache line its input starts."""
_SGD_SETTINGS = operator.itemgetter("lr", "momentum", "weight_decay", "nesterov")

Tensors = Mapping[str, Tensor]


class Stack:
    """A run's trained weights are one row of a matrix, as are its gradients and its moments."""

    def __init__(
        self, own: Tensors, optimizer: Optimizer, size: int, reached: Collection[str]
    ) -> None:
        """Make room for `size` runs like this one. `reached` names those that get a gradient."""
        self._shapes = {name: tensor.shape for name, tensor in own.items()}
        self._starts, self._spans = _lay_out(own, optimizer, reached)
        self.trained = list(self._starts)
        sample = own[self.trained[0]]
        self._weights = sample.new_zeros(size, max(span.stop for span in self._spans.values()))
        self._gradients = torch.zeros_like(self._weights)
        self._is_sgd = isinstance(optimizer, torch.optim.SGD)
        keys = ("momentum_buffer",) if self._is_sgd else ("exp_avg", "exp_avg_sq")
        self._moments = {key: torch.zeros_like(self._weights) for key in keys}
        self._count = torch.zeros((), dtype=torch.float32, device=sample.device)
        self.tensors = {
            name: (
                self._view(self._weights, name).detach()
                if name in self._starts
                else tensor.new_empty(size, *tensor.shape)
            ).requires_grad_(tensor.requires_grad)
            for name, tensor in own.items()
        }
        self._rows = {name: tensor.detach().unbind() for name, tensor in self.tensors.items()}
        self._moment_rows = {
            name: {key: self._view(matrix, name).unbind() for key, matrix in self._moments.items()}
            for name in self.trained
        }
        self._gradient_views = [self._view(self._gradients, name) for name in self.trained]
        self._gradient_rows = [view.unbind() for view in self._gradient_views]
        matrices = [self._weights, self._gradients, *self._moments.values()]
        self._pieces = [
            (row, group, [matrix[row, span] for matrix in matrices])
            for row in range(size)
            for group, span in self._spans.items()
        ]

    @torch.no_grad()
    def gather(self, owns: Sequence[Tensors], optimizers: Sequence[Optimizer]) -> None:
        """Copy in the runs' tensors, and their optimizers' states and settings."""
        self._runs, counts = [*zip(owns, optimizers, strict=True)], set()
        zero = self._count.new_zeros(())
        for name, rows in self._rows.items():
            torch._foreach_copy_(rows, [own[name] for own in owns])
        for name, moments in self._moment_rows.items():
            states = [each.state.get(own[name], {}) for own, each in self._runs]
            counts |= {float(state.get("step", 0)) for state in states}
            for key, rows in moments.items():
                found = [zero if (each := state.get(key)) is None else each for state in states]
                torch._foreach_copy_(rows, found)
        if len(counts) > 1:
            raise Unfusable("its parameters have not all been trained for as many steps")
        self._count.fill_(counts.pop())
        self.read_settings()

    @torch.no_grad()
    def scatter(self) -> None:
        """Leave the runs' own tensors, and their optimizers, as if those had taken the steps."""
        count = float(self._count)
        targets = [own[name] for name in self._rows for own, _ in self._runs]
        sources = [row for rows in self._rows.values() for row in rows]
        for name, gradients in zip(self.trained, self._gradient_rows, strict=True):
            group = next(n for n, span in self._spans.items() if self._starts[name] < span.stop)
            for row, (own, optimizer) in enumerate(self._runs):
                parameter, settings = own[name], optimizer.param_groups[group]
                parameter.grad = gradients[row]
                if self._is_sgd and not settings["momentum"]:
                    continue
                state = optimizer.state[parameter]
                if not self._is_sgd:
                    place = parameter.device if settings["fused"] else "cpu"
                    state["step"] = torch.full((), count, device=place)
                for key, rows in self._moment_rows[name].items():
                    if state.get(key) is None:
                        state[key] = torch.empty_like(parameter)
                    targets.append(state[key])
                    sources.append(rows[row])
        torch._foreach_copy_(targets, sources)

    def read_settings(self) -> None:
        """Take up the optimizers' rates and other settings, as a scheduler has left them."""
        found: dict[Any, list[list[Tensor]]] = {}
        for row, group, tensors in self._pieces:
            settings = self._runs[row][1].param_groups[group]
            key = _SGD_SETTINGS(settings) if self._is_sgd else adam_settings(settings)
            found.setdefault(key, []).append(tensors)
        self._settings = {values: list(zip(*some, strict=True)) for values, some in found.items()}
        """The distinct settings, each with the lists of tensors that it applies to."""

    def clip_by(self, clippings: Sequence[Mapping[str, float]]) -> None:
        """Set each run's limit on its gradient, by "norm" or "value"."""
        self._limits = {
            how: self._weights.new_tensor([[each.get(how, math.inf)] for each in clippings])
            for how in {how for each in clippings for how in each}
        }

    @torch.no_grad()
    def descend(self, gradients: Sequence[Tensor]) -> None:
        """Take one optimizer step, by the gradients of the `trained` tensors."""
        torch._foreach_copy_(self._gradient_views, tuple(gradients))
        self._clip()
        self._count += 1
        for settings, tensors in self._settings.items():
            if self._is_sgd:
                _sgd_kernel(settings, *tensors)
            else:
                adam_kernel(settings, *tensors, counts=[self._count] * len(tensors[0]))

    def _view(self, matrix: Tensor, name: str) -> Tensor:
        shape, start = self._shapes[name], self._starts[name]
        return matrix[:, start : start + shape.numel()].view(len(matrix), *shape)

    def _clip(self) -> None:
        if (limit := self._limits.get("norm")) is not None:
            norms = torch.linalg.vector_norm(self._gradients, dim=1, keepdim=True)
            factors = (limit / (norms + 1e-6)).clamp_(max=1)
            self._gradients.mul_(factors.where(limit.isfinite(), 1))
        if (limit := self._limits.get("value")) is not None:
            self._gradients.clamp_(-limit, limit)


def _sgd_kernel(settings: Any, weights: Any, gradients: Any, velocities: Any) -> None:
    """The kernel of torch's fused SGD, whose Python costs more than it does."""
    lr, momentum, decay, nesterov = settings
    torch._fused_sgd_(
        *(weights, gradients, velocities if momentum else []),
        weight_decay=decay,
        momentum=momentum,
        lr=lr,
        dampening=0.0,
        nesterov=nesterov,
        maximize=False,
        is_first_step=False,  # a velocity of zero gives the same
    )


def _lay_out(
    own: Tensors, optimizer: Optimizer, reached: Collection[str]
) -> tuple[dict[str, int], dict[int, slice]]:
    """Where in a row each parameter starts, and what each of the optimizer's groups spans."""
    names = {id(own[name]): name for name in reached}
    starts, spans, end = {}, {}, 0
    for index, group in enumerate(optimizer.param_groups):
        begin = end
        for parameter in group["params"]:
            if id(parameter) in names:
                starts[names[id(parameter)]] = end
                end += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
        if end > begin:
            spans[index] = slice(begin, end)
    return starts, spans


@contextlib.contextmanager
def flushing_denormals() -> Iterator[None]:
    """Count numbers below 1e-38 as zero: a confident model's gradients hold them, and are slow."""
    was_flushing = sys.float_info.min / 2 == 0
    # The setting belongs to a thread, and those of torch's pool would inherit it for good.
    torch.set_flush_denormal(was_flushing or torch.get_num_threads() == 1)
    try:
        yield
    finally:
        torch.set_flush_denormal(was_flushing)
