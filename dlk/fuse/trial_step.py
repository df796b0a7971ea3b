"""One step taken both ways, alone and batched, which must agree before any run is fused."""

from __future__ import annotations

import contextlib
import itertools
import re
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from dlk.data.batches import Batches
from dlk.fuse.batched import Batched, tensors_of
from dlk.fuse.feed import moved
from dlk.fuse.parts import RunObjects, evaluating
from dlk.fuse.randomness import UNSEEDED_DRAW, rng_state
from dlk.fuse.rules import Unfusable
from dlk.managers.lightning.attributes import plain_attributes
from dlk.managers.lightning.loader import seed_for
from dlk.optim.optimizers import SGD
from dlk.process.seeds import reseed
from dlk.registry.hooks import is_users

MOST_BYTES_EVALUATED = 2**23
"""Of one run's activations on one batch. Above that, batching saves nothing, and costs memory."""
_COPIES = 8
"""Of a trained weight: itself, two gradients, two moments, the best, and two while restacking."""


class TrialResult(NamedTuple):
    trained: list[str]
    """The parameters that get a gradient."""
    bytes_each: int
    """About how much memory one run takes."""
    validates: bool
    """Whether validation is batched too."""


class _SoloStep(NamedTuple):
    loss: Tensor
    gradients: dict[str, Tensor]
    changed: dict[str, Tensor]
    """What the forward pass has made of the tensors that it writes to, such as running means."""
    bytes_kept: int


def take_trial_step(runs: Sequence[RunObjects]) -> TrialResult:
    """Raises `Unfusable`. The runs are left as they were, unless it does."""
    if any(isinstance(each, nn.RNNBase) for each in runs[0].imodel.modules()):
        raise Unfusable("vmap cannot batch an LSTM or another recurrent layer")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _take_trial_step(runs)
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
    return f"{type(error).__name__}: {textwrap.shorten(first_sentence, 160).rstrip('.')}"


def _take_trial_step(runs: Sequence[RunObjects]) -> TrialResult:
    first = runs[0]
    if any(p._backward_hooks or p._post_accumulate_grad_hooks for p in first.imodel.parameters()):
        raise Unfusable("a parameter has a hook on its gradient")
    if any(map(nn.parameter.is_lazy, tensors_of(first.imodel).values())):
        raise Unfusable("the model has a lazy layer")
    attributes = plain_attributes(first.imodel)
    if any(plain_attributes(run.imodel) != attributes for run in runs[1:]):
        raise Unfusable("the runs' models differ in something that is no parameter or buffer")
    alone = [_step_alone(run) for run in runs]
    if isinstance(loader := first.datamodule.val_dataloader(), Batches):
        with _undoing(first.imodel):
            first.evaluate(itertools.islice(loader, 1))
    if plain_attributes(first.imodel) != attributes:
        raise Unfusable("the model keeps state that is neither a parameter nor a buffer")
    trained = list(alone[0].gradients)
    if len({gradient.dtype for gradient in alone[0].gradients.values()}) > 1:
        raise Unfusable("the model's parameters have several dtypes")

    each = [tensors_of(run.imodel) for run in runs]
    stacked = {name: torch.stack([own[name].detach() for own in each]) for name in each[0]}
    leaves = [stacked[name].requires_grad_() for name in trained]
    batched = Batched(runs)
    batch = batched.feed.batch(0, 0)
    before = rng_state(first.device)
    losses, _ = batched.losses(stacked, batch, 0, 0)
    if before != rng_state(first.device):
        raise Unfusable(UNSEEDED_DRAW)
    gradients = torch.autograd.grad(losses.sum(), leaves)
    for index, step in enumerate(alone):
        ours = [losses], gradients, [stacked[name] for name in step.changed]
        theirs = [step.loss], list(step.gradients.values()), list(step.changed.values())
        for batched_values, values in zip(ours, theirs, strict=True):
            if not agree([value[index] for value in batched_values], values):
                raise Unfusable("a trial step under vmap gave other numbers than the run alone")
    is_sgd = any(each.target is SGD for each in first.resolved.parts["imodel"].walk())
    if alone[0].changed and not is_sgd:
        refuse_noise(alone[0].gradients, [gradient[0] for gradient in gradients])
    validates = _validates_batched(runs, batched, alone[0].bytes_kept)
    return TrialResult(trained, weight_bytes(first.imodel) + 2 * alone[0].bytes_kept, validates)


def _validates_batched(runs: Sequence[RunObjects], batched: Batched, bytes_kept: int) -> bool:
    last, loader = runs[-1], runs[-1].datamodule.val_dataloader()
    imodel = last.imodel
    if not isinstance(loader, Batches) or is_users(imodel.evaluate):
        return False
    if bytes_kept * loader.batch_size / batched.feed.loader.batch_size > MOST_BYTES_EVALUATED:
        return False
    each, batches = [tensors_of(run.imodel) for run in runs], [*itertools.islice(loader, 1)]
    stacked = {name: torch.stack([own[name].detach() for own in each]) for name in each[0]}
    try:
        ours = batched.evaluate(stacked, batches)[-1]
    except Exception:
        return False
    with _undoing(imodel) as changed, evaluating(imodel), torch.no_grad():
        theirs = last.outputs(batches)
    pairs = zip(pytree.tree_leaves(ours), pytree.tree_leaves(theirs), strict=True)
    return not changed and all(agree([a], [b]) for a, b in pairs if a.is_floating_point())


def refuse_noise(alone: dict[str, Tensor], batched: Sequence[Tensor]) -> None:
    """Adam takes full steps along rounding errors, and running means carry them to the metrics."""
    for (name, theirs), ours in zip(alone.items(), batched, strict=True):
        if (ours - theirs).norm() > 0.1 * theirs.norm():
            raise Unfusable(
                f"Adam would train {name} on rounding errors alone "
                "(give a layer before batch normalisation bias=False)"
            )


def _step_alone(run: RunObjects) -> _SoloStep:
    imodel, seed, loader = run.imodel, run.job.spec.seed, run.datamodule.train_dataloader()
    reseed(seed_for("order", seed, 0))
    indices = loader.order()[0]
    reseed(seed_for("rows", seed, 0))
    batch = moved(loader.rows.take(indices), run.device)
    kept = []

    def note(tensor: Tensor) -> Tensor:
        kept.append(tensor.nbytes)
        return tensor.detach()

    reseed(seed_for("step", seed, 0))
    with _undoing(imodel) as changed:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            loss, _ = imodel.batch_loss(batch)
        loss.backward()
    gradients = {name: p.grad for name, p in imodel.named_parameters() if p.grad is not None}
    imodel.zero_grad()
    return _SoloStep(loss.detach(), gradients, changed, sum(kept))


@contextlib.contextmanager
def _undoing(imodel: nn.Module) -> Iterator[dict[str, Tensor]]:
    """Put the parameters and buffers back. Those that changed are then in the dict, as changed."""
    tensors = tensors_of(imodel)
    before = {name: tensor.detach().clone() for name, tensor in tensors.items()}
    changed: dict[str, Tensor] = {}
    yield changed
    for name, tensor in tensors_of(imodel).items():
        if tensor is not tensors.get(name):
            raise Unfusable(f"the model assigns to {name}, where it could change it in place")
        if not torch.equal(tensor, before[name]):
            changed[name] = tensor.detach().clone()
            tensor.detach().copy_(before[name])


def agree(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> bool:
    """Up to rounding, on the scale of the largest: a gradient that should be 0 is all rounding."""
    if not theirs:
        return True
    first, second = (torch.cat([v.detach().flatten().double() for v in s]) for s in (ours, theirs))
    scale = float(second.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(first, second, rtol=0, atol=1e-3 * scale, equal_nan=True)
