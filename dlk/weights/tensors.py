"""State dicts as values: copied, hashed, and matched by name."""

from __future__ import annotations

import copy
import hashlib
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor


def copied(weights: dict[str, Any]) -> dict[str, Any]:
    """A copy on the CPU, in which tied weights are still one tensor."""
    copies: dict[Any, Tensor] = {}
    result = copy.copy(weights)  # a state dict has an attribute, with its modules' versions
    for name, value in weights.items():
        if not isinstance(value, Tensor):
            result[name] = copy.deepcopy(value)
        elif type(value) is not Tensor or value.layout != torch.strided:
            result[name] = value.detach().to("cpu", copy=True)
        else:
            key = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
            if key not in copies:
                copies[key] = value.detach().to("cpu", copy=True).contiguous()
            result[name] = copies[key]
    return result


def content(tensor: Tensor) -> memoryview:
    dense = tensor.int_repr() if tensor.is_quantized else tensor.detach().to_dense()
    return dense.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def digest(tensor: Tensor) -> str:
    return f"{tensor.dtype} {list(tensor.shape)} {hashlib.sha256(content(tensor)).hexdigest()}"


def digests(weights: Mapping[str, Any]) -> dict[str, str]:
    tensors = {name: value for name, value in weights.items() if isinstance(value, Tensor)}
    return {name: digest(t) for name, t in tensors.items() if not torch.nn.parameter.is_lazy(t)}


def dtype_in(digest: str) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, digest.split()[0].removeprefix("torch."))
    return dtype


def same(first: Any, second: Any) -> bool:
    """Whether two tensors, or two containers of them and of plain values, are equal."""
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and first.cpu().equal(second.cpu())
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same(first[k], second[k]) for k in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return type(first) is type(second) and (first == second) is True


def renamed(given: Mapping[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """The given weights, under the names that they have among the wanted ones.

    DDP puts the step `module` into each name of what it wraps. A bare model's names lack the
    attribute, such as `model.`, that the imodel gave it.
    """
    known = set(map(uncompiled, wanted))
    names = list(map(uncompiled, given))
    prefixes = ["", *dict.fromkeys(f"{uncompiled(name).partition('.')[0]}." for name in wanted)]
    bare = [name.removeprefix("module.") for name in names]
    inner = [f".{name}".replace(".module.", ".", 1)[1:] for name in names]
    options = ([p + name for name in each] for each in (names, bare, inner) for p in prefixes)
    best = max(options, key=lambda option: sum(name in known for name in option))
    return compiled_as(dict(zip(best, given.values(), strict=True)), wanted)


def compiled_as(given: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """`torch.compile` renames what it wraps, and a module may compile for training alone."""
    names, result = {uncompiled(name): name for name in wanted}, copy.copy(given)
    result.clear()
    result.update({names.get(uncompiled(name), name): value for name, value in given.items()})
    return result


def uncompiled(name: str) -> str:
    return f".{name}".replace("._orig_mod.", ".")[1:]
