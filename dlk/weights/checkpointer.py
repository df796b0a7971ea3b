"""The best weights so far."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Mapping

import torch

from dlk.errors import ConfigError, Fault, Place
from dlk.runs.context import RunContext
from dlk.weights import files
from dlk.weights.files import Checkpoint


class Best:
    """Held in memory, and written when `last.ckpt` is: a small run improves too often to wait.

    `best.ckpt` carries its own score. A kill can leave it ahead of `last.ckpt`; the resumed run
    then passes the same weights again, finds them no better, and ends with the same file.
    """

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self.path = context.folder.checkpoint("best")
        self._displaced = context.folder.checkpoint("best-before-end")
        self._unwritten = False
        self.checkpoint = files.load_own(self.path)
        if self.checkpoint and self.checkpoint["dlk"].get("closing"):
            self._undo_closing()

    @property
    def metrics(self) -> dict[str, float]:
        return dict(self.checkpoint["dlk"]["metrics"]) if self.checkpoint else {}

    def load_last(self) -> Checkpoint | None:
        """The checkpoint to resume from, which is of no use without the best weights before it."""
        last, monitor = (
            files.load_own(self.context.folder.checkpoint("last")),
            self.context.record.monitor,
        )
        if last and not self.checkpoint and any(monitor in row for row in last["dlk"]["history"]):
            message = "this checkpoint is missing, and the run cannot end as it would have."
            raise ConfigError(Fault(message, Place(str(self.path)), files.OWN_HINT))
        return last

    def offer(
        self, metrics: Mapping[str, float], dump: Callable[[], Checkpoint], *, closing: bool = False
    ) -> None:
        """Keep the current weights if their metrics are the best yet.

        `closing` marks a score that exists only because the budget ends here. A longer run would
        never see it, so the checkpoint that it displaces is kept for the day the budget grows.
        """
        if not metrics:  # nothing to choose by: best is last
            if not self.metrics:
                self._keep(dump(), {}, closing=True)
            return
        score = self.context.score(metrics)
        if self.metrics and score >= self.context.score(self.metrics):
            return
        if closing and self.checkpoint:
            files.save(self.checkpoint, self._displaced)
        self._keep(dump(), metrics, closing)

    def write(self) -> None:
        if self._unwritten and self.checkpoint:
            files.save(self.checkpoint, self.path)
            self._unwritten = False

    def _keep(self, dumped: Checkpoint, metrics: Mapping[str, float], closing: bool) -> None:
        weights = dumped.pop("state_dict")
        for name, value in weights.items():
            is_tensor = isinstance(value, torch.Tensor)
            weights[name] = value.to("cpu", copy=True) if is_tensor else copy.deepcopy(value)
        ours = self.context.portable | {"metrics": dict(metrics), "closing": closing}
        self.checkpoint = copy.deepcopy(dumped) | {"state_dict": weights, "dlk": ours}
        self._unwritten = True

    def _undo_closing(self) -> None:
        self.checkpoint = files.load_own(self._displaced)
        if self.checkpoint:
            os.replace(self._displaced, self.path)
        else:
            self.path.unlink()
