"""Other spellings of functions that vmap takes apart wastefully, or batches wrongly."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch._C._functorch import get_unwrapped, is_batchedtensor
from torch.nn import functional as F

_LANES = 16


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    width = len(weight) if weight.ndim == 2 else _LANES
    if width < _LANES and weight.is_cpu:  # MKL is several times slower on a narrow product
        product = input.matmul(F.pad(weight.t(), (0, _LANES - width)))[..., :width].contiguous()
    else:
        product = input.matmul(weight.t())
    return product if bias is None else product + bias


def _cross_entropy(logits: Tensor, labels: Tensor, **settings: Any) -> Tensor:
    ignored = settings.pop("ignore_index")
    if settings != _PLAIN or logits.ndim != 2 or labels.is_floating_point():
        return F.cross_entropy(logits, labels, ignore_index=ignored, **settings)
    counted = labels != ignored
    # With the classes first, the softmax is vectorised over rows, however few the classes are.
    chosen = logits.t().log_softmax(0).gather(0, (labels * counted)[None])
    return chosen.where(counted, 0).sum() / -counted.sum()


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
    """A stack may keep a weight in another order than the run's own model does."""
    try:
        return tensor.view(*args, **kwargs)
    except RuntimeError:
        return tensor.reshape(*args, **kwargs)


def _requires_grad(tensor: Tensor) -> bool:
    """Under vmap, every tensor would say no."""
    return (get_unwrapped(tensor) if is_batchedtensor(tensor) else tensor).requires_grad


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
