"""One step taken both ways, alone and batched, which must agree before any run is fused."""

from __future__ import annotations

import random
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dlk.data.batches import Batches
from dlk.fuse.batched import Batched, tensors_of
from dlk.fuse.chance import generator_of
from dlk.fuse.feed import moved
from dlk.fuse.parts import Parts
from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.loader import seed_for
from dlk.seeding import reseed

_COPIES = 8
"""Of a trained weight: itself, two gradients, two moments, the best, and two while restacking."""


class Findings(NamedTuple):
    trained: list[str]
    """The parameters that get a gradient."""
    bytes_each: int
    """About how much memory one run takes."""


class _Step(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]
    buffers: dict[str, Tensor]
    bytes_kept: int


def rehearse(runs: Sequence[Parts]) -> Findings:
    """Raises `Unfusable`. The runs are left as they were, unless it does."""
    if any(isinstance(each, nn.RNNBase) for each in runs[0].imodel.modules()):
        raise Unfusable("vmap cannot batch an LSTM or another recurrent layer")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _rehearse(runs)
    except Unfusable:
        raise
    except Exception as error:
        raise Unfusable(f"a trial step under vmap raised {brief(error)}") from error


def weight_bytes(imodel: nn.Module) -> int:
    """About what a member's weights take, in all their copies."""
    tensors = tensors_of(imodel).values()
    return sum(each.nbytes * (_COPIES if each.requires_grad else 3) for each in tensors)


def brief(error: BaseException) -> str:
    first_sentence = re.split(r"\n|\. ", str(error).strip())[0]
    return f"{type(error).__name__}: {first_sentence[:160].rstrip('.')}"


def _rehearse(runs: Sequence[Parts]) -> Findings:
    first = runs[0]
    attributes = _attributes(first.imodel)
    alone = [_step_alone(run) for run in runs]
    if attributes != _attributes(first.imodel):
        raise Unfusable("the model keeps state that is neither a parameter nor a buffer")
    _try_evaluation(first)
    trained = list(alone[0].gradients)
    if len({gradient.dtype for gradient in alone[0].gradients.values()}) > 1:
        raise Unfusable("the model's parameters have several dtypes")

    each = [tensors_of(run.imodel) for run in runs]
    stacked = {name: torch.stack([own[name].detach() for own in each]) for name in each[0]}
    leaves = [stacked[name].requires_grad_() for name in trained]
    batched = Batched(runs)
    batch = batched.feed.batch(0, 0)
    before = _random_state(first)
    losses, _ = batched.losses(stacked, batch, 0, 0)
    if before != _random_state(first):
        raise Unfusable("the model draws random numbers other than by dropout, rand or randn")
    gradients = torch.autograd.grad(losses.sum(), leaves)
    for index, step in enumerate(alone):
        ours = [losses], gradients, [stacked[name] for name in step.buffers]
        theirs = [step.loss], list(step.gradients.values()), list(step.buffers.values())
        for batched_values, values in zip(ours, theirs, strict=True):
            if not _agree([value[index] for value in batched_values], values):
                raise Unfusable("a trial step under vmap gave other numbers than the run alone")
    return Findings(trained, weight_bytes(first.imodel) + 2 * alone[0].bytes_kept)


def _step_alone(run: Parts) -> _Step:
    imodel, seed, loader = run.imodel, run.job.seed, run.datamodule.train_dataloader()
    reseed(seed_for("order", seed, 0))
    indices = loader.order()[0]
    reseed(seed_for("rows", seed, 0))
    batch = moved(loader.rows.take(indices), run.device)
    before = [(buffer, buffer.clone()) for buffer in imodel.buffers()]
    kept = []

    def note(tensor: Tensor) -> Tensor:
        kept.append(tensor.nbytes)
        return tensor.detach()

    reseed(seed_for("step", seed, 0))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss, _ = imodel.batch_loss(batch)
    loss.backward()
    gradients = {name: p.grad for name, p in imodel.named_parameters() if p.grad is not None}
    imodel.zero_grad()
    after = {name: buffer.clone() for name, buffer in imodel.named_buffers()}
    for buffer, value in before:
        buffer.copy_(value)
    return _Step(loss.detach(), gradients, after, sum(kept))


def _try_evaluation(run: Parts) -> None:
    loader = run.datamodule.val_dataloader()
    if not isinstance(loader, Batches):
        return
    modes = [(module, module.training) for module in run.imodel.modules()]
    batch, before = moved(next(iter(loader)), run.device), _random_state(run)
    with torch.no_grad():
        run.imodel.evaluate([run.imodel.eval().evaluate_batch(batch)])
    for module, training in modes:
        module.training = training
    if before != _random_state(run):
        raise Unfusable("the model draws random numbers in validation")


def _random_state(run: Parts) -> Any:
    _, keys, position, *_ = np.random.get_state()
    state = generator_of(run.device).get_state().tolist()
    return random.getstate(), np.asarray(keys).tobytes(), position, state


def _attributes(imodel: nn.Module) -> list[Any]:
    """Enough of the modules' plain attributes to see that a step has changed one."""

    def summary(value: Any) -> Any:
        if isinstance(value, Tensor):
            return id(value), value._version
        if isinstance(value, list | dict | set):
            return len(value)
        return repr(value) if isinstance(value, int | float | str | None) else id(value)

    return [{key: summary(value) for key, value in vars(m).items()} for m in imodel.modules()]


def _agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Up to rounding, on the scale of the largest: a gradient that should be 0 is all rounding."""
    if not theirs:
        return True
    first, second = (torch.cat([v.detach().flatten().double() for v in s]) for s in (ours, theirs))
    scale = float(second.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=1e-3 * scale, equal_nan=True)
