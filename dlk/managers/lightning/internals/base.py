"""What the parts of the exact loop know of it, and of its Trainer."""

from __future__ import annotations

from pytorch_lightning.loops import _FitLoop

from dlk.managers.lightning.internals.logs import QuickLog
from dlk.managers.lightning.loader import Replayed
from dlk.managers.lightning.recording import TrainingRecorder
from dlk.managers.lightning.trainer import Trainer


class LoopBase(_FitLoop):
    groups_before_epoch: list[int]
    """How many parameter groups each optimizer had before `on_train_epoch_start`."""

    @property
    def loaders(self) -> list[Replayed]:
        return [] if self._combined_loader is None else self._combined_loader.flattened

    @property
    def mid_epoch(self) -> bool:
        return self.epoch_progress.total.ready > self.epoch_progress.total.completed


class ExactBase(Trainer):
    fit_loop: LoopBase
    recorder: TrainingRecorder
    quick_logs: dict[str, QuickLog]
    reload_dataloaders_every_n_epochs: int
    shares_batches: bool
    """Whether dlk, and not the user's own sampler, deals the batches out to the ranks."""
