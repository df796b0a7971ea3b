"""What loggers share: one entry for a run, which a later attempt takes up again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from dlk.process import trees
from dlk.runs.context import RunContext
from dlk.runs.folder import Row


class Logger:
    """A subclass writes. Its entry is opened at the first row, when the resume point is known."""

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self._is_open = False

    def open(self, kept: Sequence[Row]) -> None:
        """`kept` are the rows of earlier attempts that still hold."""

    def write(self, metrics: Mapping[str, float], step: int) -> None:
        raise NotImplementedError

    def close(self, state: str) -> None:
        raise NotImplementedError

    def add(self, row: Row) -> None:
        self._open_once(len(self.context.history) - 1)
        self.write(metrics_of(row), row["step"])

    def end(self, state: str) -> None:
        history = self.context.history
        self._open_once(len(history))
        if state in ("done", "pruned"):
            # A best value at the last step would bend its curve.
            curves = {key for row in history for key in row}
            result = {
                f"result/{k}" if k in curves else k: v for k, v in self.context.metrics.items()
            }
            self.write(result, history[-1]["step"] if history else 0)
        self.close(state)

    def _open_once(self, rows_kept: int) -> None:
        if not self._is_open:
            self._is_open = True
            with trees.hiding_variables(trees.MARK):  # wandb's helper must outlive a failed run
                self.open(self.context.history[:rows_kept])


class Foreign(Logger):
    """Any logger with Lightning's methods, beside a manager that takes none."""

    def __init__(self, context: RunContext, logger: Any) -> None:
        super().__init__(context)
        self._logger = logger

    def open(self, kept: Sequence[Row]) -> None:
        self._logger.log_hyperparams(self.context.record.params)

    def write(self, metrics: Mapping[str, float], step: int) -> None:
        self._logger.log_metrics(dict(metrics), step)

    def close(self, state: str) -> None:
        self._logger.finalize("success" if state == "done" else "failed")


def metrics_of(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if key not in ("step", "epoch")}
