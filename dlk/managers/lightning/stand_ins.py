"""What code written for a stock Trainer counts on finding there, though dlk adds neither."""

from __future__ import annotations

from typing import Any

import torch
from pytorch_lightning.loggers.logger import DummyLogger

from dlk.runs.context import RunContext
from dlk.weights.checkpointer import Checkpointer


class NoLogger:
    """`trainer.logger` of a run that has none. It is false, and drops what it is given."""

    def __init__(self, context: RunContext) -> None:
        self._context = context
        self.log_dir = self.save_dir = str(context.folder.output_dir)

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._context.folder.output_dir.mkdir(exist_ok=True)
        self._context.notice(
            "Your code writes to the Trainer's logger, and the run has none, so that is dropped. "
            "Give the manager a logger block, or `logger: true` for Lightning's default."
        )
        return getattr(DummyLogger(), name)


class NoModelCheckpoint:
    """`trainer.checkpoint_callback` of a run that has none. It is false, and tells of dlk's."""

    def __init__(self, context: RunContext, checkpointer: Checkpointer | None) -> None:
        self._folder, self._checkpointer = context.folder, checkpointer
        self.monitor, self.mode = context.record.objective

    def __bool__(self) -> bool:
        return False

    @property
    def dirpath(self) -> str:
        self._folder.output_dir.mkdir(exist_ok=True)
        return str(self._folder.output_dir)

    @property
    def best_model_path(self) -> str:
        if self._checkpointer:
            self._checkpointer.write_best()
        return self._path("best")

    @property
    def last_model_path(self) -> str:
        return self._path("last")

    @property
    def best_model_score(self) -> torch.Tensor | None:
        score = self._checkpointer.metrics.get(self.monitor) if self._checkpointer else None
        return None if score is None else torch.tensor(score)

    def _path(self, name: str) -> str:
        path = self._folder.checkpoint(name)
        return str(path) if path.exists() else ""
