"""Whether the steps that a trunk has taken are those that its branches would have taken."""

from __future__ import annotations

import math
import os
import re
from typing import Any

from dlk.registry.hooks import overrides
from dlk.runs.context import RunContext
from dlk.share.schedules import Schedule, settings_of

_USUAL_FILES = {"config.json", "run.json", "log.txt", "history.jsonl", "metrics.json"}
_USUAL_FILES |= {"checkpoints", "plugins", "start.ckpt"}
READS_BUDGET = "their code reads the budget"


class SharingGuard:
    """Each `why_not` gives a reason against sharing, in words that follow "because"; or ""."""

    def __init__(
        self, trainer: Any, context: RunContext, schedule: Schedule, per_epoch: int
    ) -> None:
        self.trainer, self.context, self.schedule = trainer, context, schedule
        self.scheduler = schedule.lr_scheduler(per_epoch)

    def why_not_at_all(self) -> str:
        trainer = self.trainer
        if not trainer.lightning_module.automatic_optimization:
            return "the imodel optimises by hand"
        has_patience = self.schedule.patience < math.inf
        if has_patience and overrides(trainer.lightning_module, "configure_callbacks"):
            return "configure_callbacks may replace their early stopping"
        if any(loader.needs_replay for loader in trainer.fit_loop.loaders):
            return "the training loader has a sampler of its own, or is no plain DataLoader"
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
        return ""

    def _reads_around_the_trainer(self) -> bool:
        """Only the Trainer's own properties tell who asks, so other ways show in the text."""
        ways = [rb"epoch_loop\.max_steps", rb"\.fraction_done\b"]
        if hasattr(self.scheduler, "total_steps"):
            ways.append(rb"(?<!self)\.total_steps\b")
        if self.schedule.patience < math.inf:
            ways.append(rb"(?<!self)\.patience\b")
        kept = self.context.folder.code(self.context.record).copies().values()
        return any(re.search(b"|".join(ways), copy.text or b"") for copy in kept)
