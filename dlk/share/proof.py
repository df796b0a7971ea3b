"""Whether a checkpoint holds all that the rest of a run depends on, so that another can use it."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import pytorch_lightning as pl
from torchmetrics import Metric

from dlk.managers.lightning.attributes import holds_generator, summary
from dlk.managers.lightning.loader import Indexed
from dlk.process.modules import module_name
from dlk.runs.context import RunContext
from dlk.share.timelines import Timeline, settings_of

_SCHEDULES_READER = "dlk.execute.build"
_USUAL_FILES = {"config.json", "run.json", "log.txt", "history.jsonl", "metrics.json"}
_USUAL_FILES |= {"checkpoints", "plugins", "start.ckpt"}
_LIGHTNINGS = {*vars(pl.LightningModule()), *vars(pl.LightningDataModule())}
_SAVED = {"state", "param_groups", "_opt_called", "_origin_valid_data", "_origin_test_data"}
_LARGEST = 2**24


class Proof:
    """Make one before the first step. Each `why_not` is in words that follow "because"."""

    def __init__(
        self, trainer: Any, context: RunContext, timeline: Timeline, per_epoch: int
    ) -> None:
        self.trainer, self.context = trainer, context
        self.schedule = timeline.schedule(per_epoch)
        self._before = dict(self._unsaved())

    def why_not_at_all(self) -> str:
        trainer = self.trainer
        if not trainer.lightning_module.automatic_optimization:
            return "the imodel optimises by hand"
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
        return ""

    def why_not_yet(self) -> str:
        """Cheap enough for every step."""
        readers = self.context.budget_readers - {_SCHEDULES_READER if self.schedule else ""}
        return "their code reads the budget" if readers else ""

    def why_not_now(self) -> str:
        trainer, configs = self.trainer, self.trainer.lr_scheduler_configs
        if self.schedule and not (
            len(configs) == 1
            and settings_of(configs[0].scheduler) == settings_of(self.schedule)
            and (configs[0].interval, configs[0].frequency) == ("step", 1)
            and configs[0].scheduler.last_epoch == trainer.global_step
        ):
            return "the scheduler does not step as its config says"
        if {name for name in os.listdir(self.context.folder.path) if name[0] != "."} - _USUAL_FILES:
            return "they write files of their own"
        for key, now in self._unsaved():
            if self._before.setdefault(key, now) != now:
                return f"{key[0]} keeps state that no checkpoint holds"
        return ""

    def _unsaved(self) -> Iterator[tuple[tuple[str, int], Any]]:
        """What the user's objects, classes and modules hold in plain attributes."""
        trainer = self.trainer
        layers = [m for m in trainer.lightning_module.modules() if not isinstance(m, Metric)]
        loaders = [loader.loader for loader in trainer.fit_loop.loaders]
        of_data = [
            getattr(each, name, None) for each in loaders for name in ("dataset", "collate_fn")
        ]
        parts: list[Any] = [
            *layers,
            trainer.datamodule,
            *of_data,
            *trainer.callbacks,
            *trainer.optimizers,
        ]
        modules = {module_name(key) for key in self.context.record.code or ()}
        for index, part in enumerate(parts):
            kind = type(part)
            if hasattr(part, "__dict__") and not kind.__module__.startswith(
                ("dlk.", "torch.optim.", "torch.nn.")
            ):
                held = {k: v for k, v in vars(part).items() if k not in _LIGHTNINGS | _SAVED}
                held |= {
                    k: part._buffers[k] for k in vars(part).get("_non_persistent_buffers_set", ())
                }
                held |= {f"class {k}": v for k, v in vars(kind).items() if not k.startswith("__")}
                modules.add("__main__" if kind.__module__ == "__main__" else "")
                yield (kind.__name__, index), summary(held, largest=_LARGEST)
        for name in sorted(modules & sys.modules.keys()):
            names = vars(sys.modules[name]).items()
            held = {k: v for k, v in names if k[:2] != "__" and not isinstance(v, ModuleType)}
            yield (f"the module {name}", 0), summary(held, largest=_LARGEST)


def _is_own(method: Any) -> bool:
    return not method.__module__.startswith(("pytorch_lightning.", "dlk."))
