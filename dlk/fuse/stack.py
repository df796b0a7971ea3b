"""The members' weights side by side, and one training step for them all."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dlk.fuse.batched import Batched, tensors_of
from dlk.fuse.member import Member
from dlk.fuse.rehearsal import Findings

_ALIGNMENT = 16
"""In numbers. A kernel's rounding can depend on where in a cache line its input starts."""


class Stack:
    """A member's trained weights are one row of a matrix, as are its gradients and its moments.

    Its own modules and optimizer are left holding views of those rows. So it validates and saves
    by itself, and the next stack takes over from it when the group changes.
    """

    def __init__(self, members: Sequence[Member], findings: Findings) -> None:
        self.members, first = list(members), members[0]
        self._batched = Batched([each.parts for each in members])
        self._own = [tensors_of(each.imodel) for each in members]
        # Others' code may rely on a weight's memory layout, as `view` does.
        packages = {type(module).__module__.partition(".")[0] for module in first.imodel.modules()}
        self._transposed = {
            f"{name}.weight"
            for name, module in first.imodel.named_modules()
            if isinstance(module, nn.Linear) and packages <= {"dlk", "torch"}
        }
        self._starts, self._spans = self._lay_out(findings.trained)
        sample = self._own[0][findings.trained[0]]
        self._weights = sample.new_zeros(len(members), max(s.stop for s in self._spans.values()))
        self._gradients = torch.zeros_like(self._weights)
        is_sgd = isinstance(first.optimizer, torch.optim.SGD)
        keys = ("momentum_buffer",) if is_sgd else ("exp_avg", "exp_avg_sq")
        self._moments = {key: torch.zeros_like(self._weights) for key in keys}
        self._count = torch.tensor(float(first.step), device=sample.device)
        self._tensors = {name: self._adopt(name) for name in self._own[0]}
        self._leaves = [self._tensors[name].requires_grad_() for name in self._starts]
        self._gradient_views = [self._view(self._gradients, name) for name in self._starts]
        matrices = [self._weights, self._gradients, *self._moments.values()]
        self._pieces = [
            (member.optimizer.param_groups[group], [matrix[row, span] for matrix in matrices])
            for row, member in enumerate(members)
            for group, span in self._spans.items()
        ]
        self._update = self._sgd if is_sgd else self._adam
        self._loss_totals = torch.stack([each.loss_total for each in members])
        for member, total in zip(members, self._loss_totals, strict=True):
            member.loss_total = total
        self._limits = {
            how: sample.new_tensor([[each.clipping.get(how, math.inf)] for each in members])
            for how in {how for each in members for how in each.clipping}
        }

    def step(self) -> int:
        """Train every member on its next batch, and return how many items that held."""
        epoch, index = self.members[0].epoch, self.members[0].batch
        batch = self._batched.feed.batch(epoch, index)
        losses, size = self._batched.losses(self._tensors, batch, epoch, index)
        gradients = torch.autograd.grad(losses.sum(), self._leaves)
        with torch.no_grad():
            self._loss_totals.add_(losses, alpha=size)
            torch._foreach_copy_(self._gradient_views, gradients)
            self._clip()
            self._count += 1
            self._update()
        return size

    def _lay_out(self, trained: Sequence[str]) -> tuple[dict[str, int], dict[int, slice]]:
        """Where in a row each parameter starts, and what each of the optimizer's groups spans."""
        names = {id(self._own[0][name]): name for name in trained}
        starts, spans, end = {}, {}, 0
        for index, group in enumerate(self.members[0].optimizer.param_groups):
            begin = end
            for parameter in group["params"]:
                if id(parameter) in names:
                    starts[names[id(parameter)]] = end
                    end += math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT
            if end > begin:
                spans[index] = slice(begin, end)
        return starts, spans

    def _view(self, matrix: Tensor, name: str) -> Tensor:
        shape, start = self._own[0][name].shape, self._starts[name]
        columns = matrix[:, start : start + shape.numel()]
        if name in self._transposed:  # as its gradient arrives, which spares a slow copy
            return columns.view(-1, *reversed(shape)).mT
        return columns.view(-1, *shape)

    @torch.no_grad()
    def _adopt(self, name: str) -> Tensor:
        """Stack this tensor and its moments, and leave each member a view in place of its own."""
        owned = [own[name] for own in self._own]
        stacked = torch.stack(owned)
        if name in self._starts:
            stacked = self._view(self._weights, name).copy_(stacked).detach()
            states = [m.optimizer.state[p] for m, p in zip(self.members, owned, strict=True)]
            for key, matrix in self._moments.items():
                for state, row in zip(states, self._view(matrix, name), strict=True):
                    state[key] = row if state.get(key) is None else row.copy_(state[key])
        for tensor, row in zip(owned, stacked, strict=True):
            tensor.data = row
        return stacked

    def _clip(self) -> None:
        if (limit := self._limits.get("norm")) is not None:
            norms = torch.linalg.vector_norm(self._gradients, dim=1, keepdim=True)
            factors = (limit / (norms + 1e-6)).clamp_(max=1)
            self._gradients.mul_(factors.where(limit.isfinite(), 1))
        if (limit := self._limits.get("value")) is not None:
            self._gradients.clamp_(-limit, limit)

    def _alike(self, *keys: str) -> list[tuple[Any, list[Any]]]:
        """The pieces that share these values, as a list of each of their tensors."""
        found: dict[Any, list[list[Tensor]]] = {}
        for group, tensors in self._pieces:
            found.setdefault(tuple(map(group.__getitem__, keys)), []).append(tensors)
        return [(values, list(zip(*some, strict=True))) for values, some in found.items()]

    # These call the kernels of torch's own fused optimizers, whose Python costs more than they do.

    def _adam(self) -> None:
        keys = ("lr", "betas", "eps", "weight_decay", "decoupled_weight_decay")
        for (lr, betas, eps, decay, is_decoupled), tensors in self._alike(*keys):
            weights, gradients, means, squares = tensors
            (torch._fused_adamw_ if is_decoupled else torch._fused_adam_)(
                *(weights, gradients, means, squares, [], [self._count] * len(weights)),
                lr=lr,
                beta1=betas[0],
                beta2=betas[1],
                weight_decay=decay,
                eps=eps,
                amsgrad=False,
                maximize=False,
            )

    def _sgd(self) -> None:
        keys = ("lr", "momentum", "weight_decay", "nesterov")
        for (lr, momentum, decay, nesterov), (weights, gradients, velocities) in self._alike(*keys):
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
