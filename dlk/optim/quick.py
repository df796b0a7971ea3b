"""The step of torch's own Adam on a CPU, with its bits and without most of its Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Adam, AdamW, Optimizer
from torch.optim import optimizer as base

_UNUSUAL = ("amsgrad", "maximize", "capturable", "differentiable", "fused", "foreach")


def quick_step(optimizer: Optimizer) -> Callable[[], Any]:
    """What to call in place of `optimizer.step`."""
    if type(optimizer) in (Adam, AdamW) and has_torchs_bits():
        return functools.partial(_adam, optimizer)
    return getattr(optimizer, "quick_step", optimizer.step)


def _adam(optimizer: Optimizer) -> None:
    if not _is_routine(optimizer):
        optimizer.step()
        return
    with torch.no_grad():
        for group in optimizer.param_groups:
            _update(group, optimizer.state)


def _is_routine(optimizer: Optimizer) -> bool:
    hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    if hooks or base._global_optimizer_pre_hooks or base._global_optimizer_post_hooks:
        return False
    for group in optimizer.param_groups:
        numbers = group["lr"], group["eps"], group["weight_decay"], *group["betas"]
        if any(map(group.get, _UNUSUAL)) or not {*map(type, numbers)} <= {int, float}:
            return False
        for each in group["params"]:
            is_plain = each.is_cpu and each.dtype is torch.float32
            if each.grad is not None and not (is_plain and optimizer.state.get(each)):
                return False
    return bool(optimizer.state)


def _update(group: dict[str, Any], states: Any) -> None:
    lr, decay, (beta1, beta2) = group["lr"], group["weight_decay"], group["betas"]
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            continue
        state = states[parameter]
        means, squares, count = state["exp_avg"], state["exp_avg_sq"], state["step"]
        step = count.add_(_number(1)).item()
        if decay and group["decoupled_weight_decay"]:
            parameter.mul_(_number(1 - lr * decay))
        elif decay:
            gradient = gradient.add(parameter, alpha=decay)
        means.lerp_(gradient, 1 - beta1)
        squares.mul_(_number(beta2)).addcmul_(gradient, gradient, value=1 - beta2)
        spread = squares.sqrt().div_(_number((1 - beta2**step) ** 0.5)).add_(_number(group["eps"]))
        parameter.addcdiv_(means, spread, value=-(lr / (1 - beta1**step)))


@functools.lru_cache(maxsize=64)
def _number(value: float) -> torch.Tensor:
    """A number as a tensor. torch would make one at each call, which doubles the call's cost."""
    return torch.scalar_tensor(value, dtype=torch.float32, device="cpu")


@functools.cache
def has_torchs_bits() -> bool:
    """Whether `_adam` matches this release of torch, which may order its arithmetic anew."""
    ends = []
    for step in (_adam, lambda optimizer: optimizer.step()):
        weights = [torch.linspace(-1, 1, 99, dtype=torch.float32, device="cpu") for _ in range(2)]
        optimizers = Adam(weights[:1], 0.3, weight_decay=0.1), AdamW(weights[1:], 0.3)
        for _ in range(4):
            for weight, optimizer in zip(weights, optimizers, strict=True):
                weight.grad = (7 * weight).sin()
                step(optimizer)
        ends.append(torch.cat(weights))
    return torch.equal(*ends)
