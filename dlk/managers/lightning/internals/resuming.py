"""Bringing a run's objects, loaders and weights to where the exact loop saved them.

The run begins as its first attempt did, with its initial weights, so that `on_fit_start` and
`on_train_start` make what they made then. What has changed since is then restored.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from pytorch_lightning.trainer.call import _call_callback_hooks, _call_lightning_module_hook

from dlk.attributes.tracker import refusal
from dlk.managers.lightning.internals import state
from dlk.managers.lightning.internals.base import ExactBase
from dlk.managers.lightning.internals.patching import patched
from dlk.weights.files import Checkpoint

TRAIN_LOADER = "train_dataloader"


def resume(trainer: ExactBase, checkpoint: Checkpoint, reseed: Callable[[str], None]) -> None:
    """Call this after `on_train_start`."""
    loop, tracker, connector = trainer.fit_loop, trainer.tracker, trainer._checkpoint_connector
    saved = checkpoint["dlk"]["ranks"][trainer.global_rank]
    attributes, misfit = saved.get("attributes"), None
    if state.SCHEDULERS in (unsaved := tracker.unsaved(attributes or {})):
        raise refusal(unsaved)  # before another class of scheduler is given their state
    loop.groups_before_epoch = saved.get("groups_before_epoch", [])
    repeats_hook = loop.mid_epoch and trainer.overrides("on_train_epoch_start")
    with patched(connector, _loaded_checkpoint=checkpoint):
        if attributes:
            try:
                strict = trainer.lightning_module.strict_loading
                trainer.strategy.load_model_state_dict(checkpoint, strict=strict)
                connector.restore_optimizers_and_schedulers()
            except (RuntimeError, ValueError) as error:  # layers have been added, or pruned
                misfit = error
        if repeats_hook:
            _repeat_epoch_start(trainer, reseed)
        if attributes:
            _replay_loaders(trainer, saved)
            tracker.restore(attributes)
        with tracker.handing_over() as handed_over:
            if attributes or repeats_hook:  # undo what the hooks did to anything that was saved
                connector.restore_datamodule()
                # Lightning's pruning saves weights that fit only the layers as they were built.
                with contextlib.suppress(*[RuntimeError] * bool(attributes and not misfit)):
                    connector.restore_model()
                connector.restore_callbacks()
                connector.restore_optimizers_and_schedulers()
    if unsaved := tracker.unsaved(attributes or {}, handed_over):
        raise refusal(unsaved)
    state.put_back(trainer, saved)


def _repeat_epoch_start(trainer: ExactBase, reseed: Callable[[str], None]) -> None:
    """Let that hook make again what no checkpoint holds, such as an open file or a progress bar."""
    counts = trainer.fit_loop.groups_before_epoch
    for optimizer, count in zip(trainer.optimizers, counts, strict=False):
        for group in optimizer.param_groups[count:]:  # the hook may add these again
            for parameter in group["params"]:
                optimizer.state.pop(parameter, None)
        del optimizer.param_groups[count:]
    reseed("epoch start")
    _call_callback_hooks(trainer, "on_train_epoch_start")
    _call_lightning_module_hook(trainer, "on_train_epoch_start")
    trainer.fit_loop.forget_restart()


def _replay_loaders(trainer: ExactBase, saved: dict[str, Any]) -> None:
    """A sampler's place in its epoch cannot be saved, so draw again what it had drawn."""
    loop, tracker = trainer.fit_loop, trainer.tracker
    loop.at_epoch_start = saved["at_epoch_start"] if loop.mid_epoch else None
    if loop.at_epoch_start:
        tracker.restore(loop.at_epoch_start)
    position = loop.epoch_loop.batch_progress.current.ready if loop.mid_epoch else 0
    is_same = loop.is_reload_due or saved["loaded_rows"] == loop.loaded_rows
    for loader, place in zip(loop.loaders, saved["loaders"], strict=True):
        is_same &= loader.return_to(place, trainer.current_epoch, position)
    if not is_same and tracker.unsaved({"unsaved": [TRAIN_LOADER]}):
        why = "whose sampler or rows followed the training, or a generator with no seed"
        raise refusal([TRAIN_LOADER], why)
