"""torch's optimizers, with parameter groups chosen by pattern."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, NotRequired

import torch
from pydantic import ConfigDict, Field, NonNegativeFloat, with_config
from torch import Tensor, nn
from typing_extensions import TypedDict

from dlk.errors import ConfigError, Diagnostic
from dlk.patterns import describe_unmatched, matches

Fraction = Annotated[float, Field(ge=0, lt=1)]


@with_config(ConfigDict(extra="forbid"))
class Group(TypedDict):
    """Values for the parameters that `match` names. Where groups overlap, the later one wins."""

    match: str | list[str]
    lr: NotRequired[NonNegativeFloat]
    weight_decay: NotRequired[NonNegativeFloat]


class NamedParameters(list[Tensor]):
    """A module's parameters: a plain list to any optimizer, with names for those below."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module.parameters())
        self.names = [name for name, _ in module.named_parameters()]


def _grouped(params: Iterable[Any], groups: Sequence[Group]) -> list[Any]:
    given = list(params)
    if not groups:
        return given
    if isinstance(params, NamedParameters):
        given = list(zip(params.names, params, strict=True))
    elif not all(isinstance(item, tuple) for item in given):
        raise ConfigError("optimizer groups need names: give it self.named_parameters().")
    patterns = [[g["match"]] if isinstance(g["match"], str) else g["match"] for g in groups]
    every_pattern = [pattern for some in patterns for pattern in some]
    if problem := describe_unmatched(every_pattern, [name for name, _ in given]):
        key = "task.imodel.optimizer.config.groups"
        raise ConfigError(Diagnostic.at(key, f"optimizer groups: {problem}"))

    # Parameters are joined by the groups they match, not by the values that those hold, so that
    # the runs of a sweep over such a value share one layout.
    members: dict[tuple[int, ...], list[Tensor]] = {}
    for name, parameter in given:
        matched = tuple(i for i, some in enumerate(patterns) if matches(name, some))
        members.setdefault(matched, []).append(parameter)
    return [
        {"params": members[matched]}
        | {key: value for i in matched for key, value in groups[i].items() if key != "match"}
        for matched in sorted(members)
    ]


def _can_fuse(params: list[Any]) -> bool:
    """Whether torch has a one-call step for these, which is several times faster on small ones."""
    return all(isinstance(p, Tensor) and p.is_floating_point() for p in _tensors(params))


def _tensors(params: Iterable[Any]) -> Iterable[Any]:
    for item in params:
        if isinstance(item, dict):
            item["params"] = [p] if isinstance(p := item["params"], Tensor) else list(p)
            yield from _tensors(item["params"])
        else:
            yield item[1] if isinstance(item, tuple) else item


def adam_settings(group: dict[str, Any]) -> tuple[Any, ...]:
    """What `adam_kernel` needs of a parameter group, as a value that can be hashed."""
    decay = group["weight_decay"], group["decoupled_weight_decay"]
    return group["lr"], *group["betas"], group["eps"], *decay


def adam_kernel(settings: tuple[Any, ...], *tensors: Any, counts: Any) -> None:
    """Update lists of weights, given their gradients and two moments, by torch's fused kernel."""
    lr, beta1, beta2, eps, decay, is_decoupled = settings
    kernel: Any = torch._fused_adamw_ if is_decoupled else torch._fused_adam_
    kernel(
        *(*tensors, [], counts),
        lr=lr,
        beta1=beta1,
        beta2=beta2,
        weight_decay=decay,
        eps=eps,
        amsgrad=False,
        maximize=False,
    )


class _Adam(torch.optim.Adam):
    """Can call torch's fused kernel directly: for a small model, the way there costs more."""

    # Lightning refuses to clip gradients under mixed precision when a fused step claims the
    # unscaling for itself.
    _step_supports_amp_scaling = property(lambda self: False, lambda self, value: None)

    def quick_step(self) -> None:
        """Take a step with the same bits as `step`, and less Python."""
        is_hooked = self._optimizer_step_pre_hooks or self._optimizer_step_post_hooks
        if is_hooked or not all(map(self._is_routine, self.param_groups)):
            self.step()
            return
        for group in self.param_groups:
            params = group["params"]
            steps, means, squares = (
                [self.state[p][key] for p in params] for key in ("step", "exp_avg", "exp_avg_sq")
            )
            gradients = [p.grad for p in params]
            with torch.no_grad():
                torch._foreach_add_(steps, _ONE, alpha=1)
                adam_kernel(adam_settings(group), params, gradients, means, squares, counts=steps)

    def _is_routine(self, group: dict[str, Any]) -> bool:
        params = group["params"]
        return bool(group["fused"] and params) and all(
            p.grad is not None and p in self.state and p.is_cpu and p.dtype is torch.float32
            for p in params
        )


_ONE = torch.tensor(1.0)


class AdamW(_Adam, torch.optim.AdamW):
    """Adam with decoupled weight decay."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegativeFloat = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.01,
        groups: Sequence[Group] = (),
    ) -> None:
        params = _grouped(params, groups)
        torch.optim.AdamW.__init__(
            self, params, lr, betas, eps, weight_decay, fused=_can_fuse(params)
        )


class Adam(_Adam):
    """Adam; its weight decay is an L2 penalty."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegativeFloat = 1e-3,
        betas: tuple[Fraction, Fraction] = (0.9, 0.999),
        eps: NonNegativeFloat = 1e-8,
        weight_decay: NonNegativeFloat = 0.0,
        groups: Sequence[Group] = (),
    ) -> None:
        params = _grouped(params, groups)
        torch.optim.Adam.__init__(
            self, params, lr, betas, eps, weight_decay, fused=_can_fuse(params)
        )


class SGD(torch.optim.SGD):
    """Stochastic gradient descent, with optional momentum."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: NonNegativeFloat = 0.01,
        momentum: Fraction = 0.0,
        weight_decay: NonNegativeFloat = 0.0,
        nesterov: bool = False,
        groups: Sequence[Group] = (),
    ) -> None:
        super().__init__(
            _grouped(params, groups), lr, momentum, weight_decay=weight_decay, nesterov=nesterov
        )
