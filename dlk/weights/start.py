"""Fine-tuning: a run's starting weights, and the parameters that it leaves frozen."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlk.errors import ConfigError, Fault, Place
from dlk.facts import Facts
from dlk.patterns import describe_unmatched, matches
from dlk.weights import files

_MOST_LISTED = 20
_EXPORT_HINT = (
    "If it is whole and you trust it, keep its weights alone: "
    'torch.save(torch.load(PATH, weights_only=False)["state_dict"], "weights.pt").'
)


class StartingWeights:
    """A checkpoint's weights and preprocessing, read once for a whole sweep."""

    def __init__(self, path: Path) -> None:
        self.path = path
        checkpoint = files.load(path, _EXPORT_HINT)
        self.tensors: dict[str, Any] = checkpoint.get("state_dict", checkpoint)
        is_bare = self.tensors is checkpoint
        values = self.tensors.values() if isinstance(self.tensors, dict) else ()
        tensors = [isinstance(value, torch.Tensor) for value in values]
        if not any(tensors) or (is_bare and not all(tensors)):
            message = "this file is neither a Lightning checkpoint nor a state dict."
            hint = f"Its keys are: {', '.join(map(str, list(checkpoint)[:_MOST_LISTED]))}."
            raise ConfigError(Fault(message, Place(str(path)), hint))
        facts = None if is_bare else checkpoint.get("dlk", {}).get("facts")
        self.facts = Facts(**facts) if facts else None
        self.digest = self._hash()

    def load_into(self, module: nn.Module, reinit: Sequence[str]) -> None:
        """Load every tensor that `reinit` does not name, or list those that do not fit."""
        wanted = module.state_dict()
        given = _with_prefix(self.tensors, wanted)
        if problem := describe_unmatched(reinit, list(wanted | given)):
            raise ConfigError(Fault(f"reinit: {problem}", key="config.reinit"))
        misfits = []
        for name in (name for name in wanted | given if not matches(name, reinit)):
            if name not in given:
                misfits.append(f"{name} is missing from the checkpoint")
            elif name not in wanted:
                misfits.append(f"{name} is in the checkpoint, but not in the model")
            elif nn.parameter.is_lazy(wanted[name]):
                continue
            elif (theirs := _shape(given[name])) != (ours := _shape(wanted[name])):
                misfits.append(f"{name} is {theirs} in the checkpoint and {ours} in the model")
        if misfits:
            if len(misfits) > _MOST_LISTED:
                misfits[_MOST_LISTED:] = [f"and {len(misfits) - _MOST_LISTED} more"]
            message = "\n    ".join(["these weights do not fit the model:", *misfits])
            hint = 'To start them afresh, name them in root.config: reinit: ["PATTERN"].'
            raise ConfigError(Fault(message, Place(str(self.path)), hint))
        kept = {name: value for name, value in given.items() if not matches(name, reinit)}
        module.load_state_dict(kept, strict=False)

    def _hash(self) -> str:
        digest = hashlib.sha256()
        for name, value in sorted(self.tensors.items()):
            if isinstance(value, torch.Tensor):
                digest.update(f"{name} {value.dtype} {_shape(value)}".encode())
                flat = value.detach().to_dense().contiguous().reshape(-1)
                digest.update(flat.view(torch.uint8).numpy().data)
        return digest.hexdigest()


class UntrainedWeights(StartingWeights):
    """Stands in for a checkpoint that has yet to be trained, to check that it will fit."""

    def __init__(
        self,
        path: Path,
        digest: str,
        make: Callable[[], dict[str, Any] | None],
        facts: Facts | None,
    ) -> None:
        self.path, self.digest, self.facts, self._make = path, digest, facts, make

    def load_into(self, module: nn.Module, reinit: Sequence[str]) -> None:
        tensors = self._make() or {}
        if tensors and not any(map(nn.parameter.is_lazy, tensors.values())):
            self.tensors = tensors
            super().load_into(module, reinit)
            del self.tensors


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(module.named_parameters())
    if problem := describe_unmatched(patterns, list(parameters)):
        raise ConfigError(Fault(f"freeze: {problem}", key="config.freeze"))
    for name, parameter in parameters.items():
        if matches(name, patterns):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError(Fault("freeze: no parameter is left to train.", key="config.freeze"))


def _with_prefix(given: dict[str, Any], wanted: Collection[str]) -> dict[str, Any]:
    """A bare model's state dict lacks the attribute, such as `model.`, that the imodel gave it."""
    prefixes = ["", *dict.fromkeys(f"{name.partition('.')[0]}." for name in wanted)]
    prefix = max(prefixes, key=lambda prefix: sum(prefix + name in wanted for name in given))
    return {prefix + name: value for name, value in given.items()}


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None
