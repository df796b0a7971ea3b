"""Fine-tuning: a run's starting weights, and the parameters that it leaves frozen."""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.facts import Facts
from dlk.patterns import describe_unmatched, matches
from dlk.weights import files, frozen, tensors

BuildAnew = Callable[[int], nn.Module]
"""Builds the imodel as this seed would."""

_MOST_LISTED = 20
_STATISTICS = ("running_mean", "weight_u", "_u")
"""Buffers that move in training mode: of batch normalisation, and of both spectral ones."""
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
        are_tensors = [isinstance(value, torch.Tensor) for value in values]
        keys = ("shards", "left_out", "starts")
        self._parts = {} if is_bare else {key: checkpoint[key] for key in keys if key in checkpoint}
        if not (any(are_tensors) or self._parts) or (is_bare and not all(are_tensors)):
            message = "this file is neither a Lightning checkpoint nor a state dict."
            hint = f"Its keys are: {', '.join(map(str, list(checkpoint)[:_MOST_LISTED]))}."
            raise ConfigError(Diagnostic(message, Place(str(path)), hint))
        ours = {} if is_bare else checkpoint.get("dlk", {})
        self.facts = Facts(**ours["facts"]) if ours.get("facts") else None
        self._seed = ours.get("root", {}).get("config", {}).get("seed", 0)
        self.digest = self._hash()

    def load_into(self, module: nn.Module, reinit: Sequence[str], anew: BuildAnew) -> None:
        """Load every tensor that `reinit` does not name, or list those that do not fit."""
        wanted = module.state_dict()
        try:
            whole = self._whole(wanted, reinit)
        except ConfigError:  # its seed may have drawn what it leaves out, as for a PEFT head
            drawn = anew(int(self._seed)).state_dict()
            whole = self._whole(drawn, reinit)
            frozen.keep(module, [k for k in drawn if not tensors.same(drawn[k], wanted.get(k))])
        given = tensors.renamed(whole, wanted)
        if problem := describe_unmatched(reinit, list(wanted | given)):
            raise ConfigError(Diagnostic.at("config.reinit", f"reinit: {problem}"))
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
            raise ConfigError(Diagnostic(message, Place(str(self.path)), hint))
        kept = {name: value for name, value in given.items() if not matches(name, reinit)}
        module.load_state_dict(kept, strict=False)

    def _whole(self, built: dict[str, Any], reinit: Sequence[str]) -> dict[str, Any]:
        left_out = self._parts.get("left_out", {})
        needed = {name: hashed for name, hashed in left_out.items() if not matches(name, reinit)}
        checkpoint = self._parts | {"state_dict": self.tensors, "left_out": needed}
        return frozen.whole(checkpoint, self.path, built)

    def _hash(self) -> str:
        digest = hashlib.sha256()
        for name, value in sorted(self.tensors.items()):
            if isinstance(value, torch.Tensor):
                digest.update(f"{name} {value.dtype} {_shape(value)}".encode())
                digest.update(tensors.content(value))
        for name, hashed in sorted(self._parts.get("left_out", {}).items()):
            digest.update(f"{name} {hashed}".encode())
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

    def load_into(self, module: nn.Module, reinit: Sequence[str], anew: BuildAnew) -> None:
        weights = self._make() or {}
        if weights and not any(map(nn.parameter.is_lazy, weights.values())):
            self.tensors, self._parts = weights, {}
            super().load_into(module, reinit, anew)
            del self.tensors


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    parameters = dict(module.named_parameters())
    norms = {
        f"{name}.{buffer}": layer
        for name, layer in module.named_modules()
        for buffer, _ in layer.named_buffers(recurse=False)
        if buffer in _STATISTICS
    }
    if problem := describe_unmatched(patterns, [*parameters, *norms]):
        raise ConfigError(Diagnostic.at("config.freeze", f"freeze: {problem}"))
    for name, parameter in parameters.items():
        if matches(name, patterns):
            parameter.requires_grad_(False)
    for name, layer in norms.items():
        if matches(name, patterns):  # its statistics stay too, whoever calls `train`
            vars(layer)["train"] = functools.partial(_stay_in_eval, layer.eval())
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError(Diagnostic.at("config.freeze", "freeze: no parameter is left to train."))


def _stay_in_eval(layer: nn.Module, mode: bool = True) -> nn.Module:
    return type(layer).train(layer, False)


def _shape(value: Any) -> list[int] | None:
    return list(value.shape) if isinstance(value, torch.Tensor) else None
