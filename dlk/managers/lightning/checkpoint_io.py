"""How a Trainer's checkpoints reach dlk, and dlk's reach the Trainer."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from pytorch_lightning.plugins.io import CheckpointIO, TorchCheckpointIO

from dlk.weights import files
from dlk.weights.files import Checkpoint


class InMemoryIO(CheckpointIO):
    """Trades checkpoints with Lightning in memory, and makes users' own saves atomic."""

    def __init__(self, given: CheckpointIO) -> None:
        self.theirs = None if type(given) is TorchCheckpointIO else given
        self.held: dict[Path, Checkpoint | None] = {}
        """A load of one of these paths takes the checkpoint from here, and a save puts it here."""

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> Checkpoint:
        if held := self.held.pop(Path(path), None):
            return dict(held)  # it may be loaded twice, and `on_load_checkpoint` may pop from it
        if self.theirs:
            return self.theirs.load_checkpoint(path, *args, **kwargs)
        return files.load(Path(path))

    def save_checkpoint(
        self, checkpoint: Checkpoint, path: Any, storage_options: Any = None
    ) -> None:
        if Path(path) in self.held:
            self.held[Path(path)] = checkpoint
        elif self.theirs:
            self.theirs.save_checkpoint(checkpoint, path, storage_options=storage_options)
        else:
            files.save(checkpoint, Path(path))

    def remove_checkpoint(self, path: Any) -> None:
        (self.theirs or TorchCheckpointIO()).remove_checkpoint(path)

    def teardown(self) -> None:
        if self.theirs:
            self.theirs.teardown()
