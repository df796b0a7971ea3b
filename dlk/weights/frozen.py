"""Checkpoints that leave frozen weights out, and hold a hash of each in its place."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dlk.errors import ConfigError, Diagnostic, Place
from dlk.weights import files, tensors
from dlk.weights.files import Checkpoint


class FrozenWeights:
    """The frozen parameters that a run begins with: built with the model, or loaded into it.

    It keeps a copy, as the best weights may date from before some were thawed and trained.
    """

    def __init__(self, module: nn.Module, dtype: torch.dtype | None, starts: list[str]) -> None:
        """`starts` are the places of its starting weights, from the folder of its checkpoints."""
        kept = getattr(module, "_dlk_kept", ())
        frozen = {
            name: parameter.data.to(dtype if dtype and parameter.is_floating_point() else None)
            for name, parameter in module.named_parameters(remove_duplicate=False)
            if not parameter.requires_grad and not nn.parameter.is_lazy(parameter)
            if tensors.uncompiled(name) not in kept
        }
        self.weights = tensors.copied(frozen)
        self._digests = tensors.digests(self.weights)
        self._starts = starts

    def leave_out(self, checkpoint: Checkpoint) -> Checkpoint:
        """Drop those that are as they began: some, like a teacher's, change without a gradient."""
        weights, left_out = copy.copy(checkpoint["state_dict"]), {}
        for name, base in self.weights.items():
            if tensors.same(weights.get(name), base):
                del weights[name]
                left_out[name] = self._digests[name]
        return checkpoint | {"state_dict": weights, "left_out": left_out, "starts": self._starts}


def keep(module: nn.Module, names: Iterable[str]) -> None:
    """Never leave these out: neither this run's model nor its starting weights hold them."""
    vars(module).setdefault("_dlk_kept", set()).update(map(tensors.uncompiled, names))


def whole(checkpoint: Checkpoint, path: Path, built: Mapping[str, Any]) -> dict[str, Any]:
    """The state dict of the checkpoint at `path`, with all that it leaves out.

    That is taken from the newly `built` weights, or else from where its run started.
    """
    if checkpoint.get("shards"):
        message = f"its strategy saved these weights in parts, in {checkpoint['shards']} beside it."
        hint = "Join them with that strategy's own tool, and give the result as --ckpt."
        raise ConfigError(Diagnostic(message, Place(str(path)), hint))
    weights, missing = checkpoint["state_dict"], dict(checkpoint.get("left_out", {}))
    if not missing:
        return weights
    weights = copy.copy(weights)
    for source in itertools.chain([built], _starts(checkpoint, path, {path.resolve()})):
        for name, value in tensors.renamed(source, list(missing)).items():
            if name in missing and isinstance(value, Tensor):
                value = value.to(tensors.dtype_in(missing[name]))
                if tensors.digest(value) == missing[name]:
                    weights[name] = value
                    del missing[name]
        if not missing:
            return weights
    first, *others = missing
    names = f"{first} and {len(others)} more" if others else first
    start = "".join(f", nor in {start}" for start in checkpoint["starts"][-1:])
    message = (
        f"this checkpoint leaves frozen weights out, and its base has changed: {names} as trained "
        f"on {'are' if others else 'is'} not in the model as it is built now{start}."
    )
    hint = "Put back the weights that the run began with, or train it anew with --restart."
    raise ConfigError(Diagnostic(message, Place(str(path)), hint))


def _starts(checkpoint: Checkpoint, path: Path, seen: set[Path]) -> Iterator[Mapping[str, Any]]:
    for name in checkpoint.get("starts", ()):
        start = (path.parent / name).resolve()
        if start not in seen and start.is_file():
            seen.add(start)
            earlier = files.load(start)
            yield earlier.get("state_dict", earlier)
            if "left_out" in earlier:
                yield from _starts(earlier, start, seen)
