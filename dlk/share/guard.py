"""Whether a checkpoint holds all that the rest of a run depends on, so that another can use it."""

from __future__ import annotations

import inspect
import math
import os
import re
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.callbacks import EarlyStopping
from pytorch_lightning.utilities import CombinedLoader
from torch.optim import Optimizer
from torchmetrics import Metric, MetricCollection

from dlk.managers.lightning.attributes import holds_generator, summary
from dlk.managers.lightning.loader import Indexed
from dlk.runs.context import RunContext
from dlk.share.schedules import Schedule, settings_of
from dlk.usercode.modules import module_name

_USUAL_FILES = {"config.json", "run.json", "log.txt", "history.jsonl", "metrics.json"}
_USUAL_FILES |= {"checkpoints", "plugins", "start.ckpt"}
_LIGHTNINGS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule())}
_LIGHTNINGS |= {"_origin_valid_data", "_origin_test_data"}
_OPTIMIZERS = {"state", "param_groups", "_opt_called"}
_SAVING = ("dlk.", "torch.optim.", "torch.nn.")
"""Their objects save all the state that they keep themselves."""
_NO_USERS = ("dlk.", "torch.", "pytorch_lightning.", "lightning_fabric.", "lightning.")
_DEPTH, _LARGEST = 6, 2**24
READS_BUDGET = "their code reads the budget"


class SharingGuard:
    """Make one before the first step. Each `why_not` is in words that follow "because"."""

    def __init__(
        self, trainer: Any, context: RunContext, schedule: Schedule, per_epoch: int
    ) -> None:
        self.trainer, self.context, self.schedule = trainer, context, schedule
        self.scheduler = schedule.lr_scheduler(per_epoch)
        self._before = dict(self._unsaved())

    def why_not_at_all(self) -> str:
        trainer = self.trainer
        if not trainer.lightning_module.automatic_optimization:
            return "the imodel optimises by hand"
        if self.schedule.patience < math.inf and _is_own(
            trainer.lightning_module.configure_callbacks
        ):
            return "configure_callbacks may replace their early stopping"
        # A resumed run calls these again, on the weights that it has loaded.
        for hook in ("on_fit_start", "on_train_start"):
            if any(
                _is_own(getattr(each, hook))
                for each in (trainer.lightning_module, *trainer.callbacks)
            ):
                return f"{hook} would run twice"
        for loader in trainer.fit_loop.loaders:
            if not isinstance(loader, Indexed):
                return "the training loader is not a plain DataLoader over an indexable dataset"
            if getattr(loader, "num_workers", 0) and holds_generator([*self._before.values()]):
                return "the loader's workers may draw from a generator of their own"
        return READS_BUDGET if self._reads_around_the_trainer() else ""

    def why_not_now(self) -> str:
        trainer, configs = self.trainer, self.trainer.lr_scheduler_configs
        if self.scheduler and not (
            len(configs) == 1
            and settings_of(configs[0].scheduler) == settings_of(self.scheduler)
            # One that steps less often has had only rates on which the runs agree.
            and configs[0].scheduler.last_epoch <= trainer.global_step
        ):
            return "the scheduler does not step as its config says"
        if {name for name in os.listdir(self.context.folder.path) if name[0] != "."} - _USUAL_FILES:
            return "they write files of their own"
        for key, now in self._unsaved():
            if self._before.setdefault(key, now) != now:
                return f"{key[0]} keeps state that no checkpoint holds"
        return ""

    def _reads_around_the_trainer(self) -> bool:
        """Only the Trainer's own properties tell who asks, so other ways show in the text."""
        ways = [rb"fit_loop\.(\w+\.)?max_(epochs|steps)", rb"\.fraction_done\b"]
        if hasattr(self.scheduler, "total_steps"):
            ways.append(rb"(?<!self)\.total_steps\b")
        if self.schedule.patience < math.inf:
            ways.append(rb"(?<!self)\.patience\b")
        kept = self.context.folder.code(self.context.record).copies().values()
        return any(re.search(b"|".join(ways), copy.text or b"") for copy in kept)

    def _unsaved(self) -> Iterator[tuple[tuple[str, int], Any]]:
        """What the user's objects, classes and modules hold in plain attributes."""
        trainer = self.trainer
        layers = [*trainer.lightning_module.modules()]
        saved = set(map(id, layers))
        layout = [(type(m), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in layers]
        yield ("the imodel", 0), layout
        validating = CombinedLoader(trainer.val_dataloaders or []).flattened
        loaders = [*(loader.loader for loader in trainer.fit_loop.loaders), *validating]
        parts: list[Any] = [
            *(layer for layer in layers if not isinstance(layer, Metric | MetricCollection)),
            trainer,
            trainer.datamodule,
            *(each for each in trainer.callbacks if not _is_saved(each)),
            *trainer.optimizers,
            *(getattr(each, name, None) for each in loaders for name in ("dataset", "collate_fn")),
        ]
        modules = {module_name(key) for key in self.context.record.code or ()}
        for index, part in enumerate(parts):
            if hasattr(part, "__dict__"):
                modules.add("__main__" if type(part).__module__ == "__main__" else "")
                yield (type(part).__name__, index), summary(_held(part), _DEPTH, _LARGEST, saved)
        for name in sorted(modules & sys.modules.keys()):
            names = vars(sys.modules[name]).items()
            held = {k: v for k, v in names if k[:2] != "__" and not isinstance(v, ModuleType)}
            yield (f"the module {name}", 0), summary(held, largest=_LARGEST, saved=saved)


def _held(part: Any) -> list[Any]:
    if isinstance(part, pl.LightningModule | pl.LightningDataModule):
        _ = part.hparams  # or Lightning would add the attribute when it first saves
    skipped = _OPTIMIZERS if isinstance(part, Optimizer) else _LIGHTNINGS
    held = {k: v for k, v in vars(part).items() if k not in skipped}
    buffers = [part._buffers[k] for k in sorted(vars(part).get("_non_persistent_buffers_set", ()))]
    if type(part).__module__.startswith(_SAVING):  # but the user may set a dropout's `p`, say
        settings = (v for k, v in held.items() if k[0] != "_" and k != "should_stop")
        return [*buffers, *(v for v in settings if isinstance(v, int | float | str))]
    classes = [c for c in type(part).__mro__ if not c.__module__.startswith(_NO_USERS)]
    shared = (v for each in classes for k, v in vars(each).items() if not k.startswith("__"))
    return [*buffers, *held.values(), *(v for v in shared if not inspect.isroutine(v))]


def _is_saved(callback: pl.Callback) -> bool:
    return type(callback) is EarlyStopping or type(callback).__module__.startswith("dlk.")


def _is_own(method: Any) -> bool:
    return not method.__module__.startswith(("pytorch_lightning.", "lightning.", "dlk."))
