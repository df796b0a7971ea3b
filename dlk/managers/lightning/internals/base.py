"""What the parts of the exact loop know of it, and of its Trainer."""

from __future__ import annotations

from pytorch_lightning.loops import _FitLoop

from dlk.attributes.tracker import Saved
from dlk.managers.lightning.internals.logs import QuickLog
from dlk.managers.lightning.loader import Replayed
from dlk.managers.lightning.recording import TrainingRecorder
from dlk.managers.lightning.trainer import Trainer


class LoopBase(_FitLoop):
    groups_before_epoch: list[int]
    """How many parameter groups each optimizer had before `on_train_epoch_start`."""
    at_epoch_start: Saved | None = None
    """The changed attributes as this epoch's first batch was drawn, if a loader needs a replay."""
    loaded_rows = 0
    """A checksum of the rows that the training loader was last built anew with."""

    @property
    def loaders(self) -> list[Replayed]:
        return [] if self._combined_loader is None else self._combined_loader.flattened

    @property
    def mid_epoch(self) -> bool:
        return self.epoch_progress.total.ready > self.epoch_progress.total.completed

    @property
    def is_reload_due(self) -> bool:
        return not self.mid_epoch and bool(self._should_reload_train_dl)

    def forget_restart(self) -> None:
        for loop in (self, self.epoch_loop, self.epoch_loop.val_loop):
            loop.on_iteration_done()


class ExactBase(Trainer):
    fit_loop: LoopBase
    recorder: TrainingRecorder
    quick_logs: dict[str, QuickLog]
    reload_dataloaders_every_n_epochs: int
    shares_batches: bool
    """Whether dlk, and not the user's own sampler, deals the batches out to the ranks."""
