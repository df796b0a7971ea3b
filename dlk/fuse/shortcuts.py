"""Other spellings of functions that vmap takes apart wastefully, or batches wrongly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch as functorch
from torch.nn import functional as F

_LANES = 16
"""A CPU's matrix product is several times slower where its rows are shorter than this."""


def _stacked(*tensors: Tensor) -> list[Tensor]:
    """The tensors with the runs as their first axis, or none if vmap holds one in another way."""
    level = functorch.maybe_current_level()
    for each in tensors:
        is_batched = functorch.is_batchedtensor(each) and functorch.maybe_get_level(each) == level
        if not is_batched or functorch.maybe_get_bdim(each):
            return []
    return [*map(functorch.get_unwrapped, tensors)]


def _batched(stacked: Tensor) -> Tensor:
    return functorch._add_batch_dim(stacked, 0, functorch.current_level())


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """One product for all runs, in a layout in which the weight's gradient needs no transposing."""
    stacked = _stacked(input, weight, *() if bias is None else (bias,))
    if not stacked or weight.ndim != 2 or (bias is not None and bias.ndim != 1):
        return F.linear(input, weight, bias)
    inputs, weights, *biases = stacked
    rows = inputs if inputs.ndim == 3 else inputs.reshape(len(inputs), -1, inputs.shape[-1])
    multiply: Any = torch.baddbmm if biases else torch.bmm
    if rows.shape[1] >= min(_LANES, weights.shape[1]):
        product = multiply(*[each.unsqueeze(2) for each in biases], weights, rows.mT).mT
    else:
        product = multiply(*[each.unsqueeze(1) for each in biases], rows, weights.mT)
    return _batched(product if rows is inputs else product.reshape(*inputs.shape[:-1], -1))


def _cross_entropy(logits: Tensor, labels: Tensor, **settings: Any) -> Tensor:
    """With the classes before the rows, the softmax is vectorised however few the classes are."""
    ignored, stacked = settings.pop("ignore_index"), _stacked(logits, labels)
    if not stacked or settings != _PLAIN or logits.ndim != 2 or labels.is_floating_point():
        return F.cross_entropy(logits, labels, ignore_index=ignored, **settings)
    logits, labels = stacked
    losses = F.cross_entropy(logits.mT, labels, ignore_index=ignored, reduction="none")
    return _batched(losses.sum(1) / (labels != ignored).sum(1))


def _embedding(ids: Tensor, weight: Tensor, padding_idx: int | None, **settings: Any) -> Tensor:
    """vmap joins the runs' tables, and would keep only the first one's padding from training."""
    vectors = F.embedding(ids, weight, **settings)
    if padding_idx is None:
        return vectors
    return vectors.where(ids[..., None] != padding_idx % len(weight), vectors.detach())


def _batch_norm(
    input: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **settings: Any
) -> Tensor:
    """vmap joins the runs' channels, and the rounding then depends on the size of the group."""
    count, axes = input.numel() // input.shape[1], [0, *range(2, input.ndim)]
    if count < 2 or running_mean is None or running_var is None:
        return F.batch_norm(input, running_mean, running_var, **settings)
    by_channel = (-1, *[1] * (input.ndim - 2))
    mean = input.mean(axes) if settings["training"] else running_mean
    centred, variance = input - mean.view(by_channel), running_var
    if settings["training"]:
        variance, momentum = (centred * centred).mean(axes), settings["momentum"]
        running_mean.mul_(1 - momentum).add_(mean.detach() * momentum)
        running_var.mul_(1 - momentum).add_(variance.detach() * (momentum * count / (count - 1)))
    weight, bias = settings["weight"], settings["bias"]
    scale = (1 if weight is None else weight) / (variance + settings["eps"]).sqrt()
    scaled: Tensor = centred * scale.view(by_channel)
    return scaled if bias is None else scaled + bias.view(by_channel)


def _view(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`_linear` may lay its result out in another order than the run's own model does."""
    try:
        return tensor.view(*args, **kwargs)
    except RuntimeError:
        return tensor.reshape(*args, **kwargs)


def _requires_grad(tensor: Tensor) -> bool:
    """Under vmap, every tensor would say no."""
    is_batched = functorch.is_batchedtensor(tensor)
    return (functorch.get_unwrapped(tensor) if is_batched else tensor).requires_grad


_PLAIN = {
    "weight": None,
    "size_average": None,
    "reduce": None,
    "reduction": "mean",
    "label_smoothing": 0.0,
}
SHORTCUTS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.cross_entropy: _cross_entropy,
    F.embedding: _embedding,
    F.batch_norm: _batch_norm,
    Tensor.view: _view,
    Tensor.requires_grad.__get__: _requires_grad,  # type: ignore[attr-defined]
}
