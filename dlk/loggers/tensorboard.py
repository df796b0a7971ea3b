"""The `tensorboard` logger."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any

from dlk.loggers.base import Logger
from dlk.runs.context import RunContext
from dlk.runs.folder import Row


class TensorBoard(Logger):
    """Writes to the run's folder, unless `save_dir` names one for the whole sweep."""

    needs = "tensorboard"
    for_lightning = "dlk.managers.lightning.loggers:LightningTensorBoard"

    def __init__(self, context: RunContext, save_dir: str, name: str = "") -> None:
        super().__init__(context)
        self._folder = os.path.join(save_dir, name)

    def open(self, kept: Sequence[Row]) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        self._writer = EventFileWriter(self._folder)
        # TensorBoard forgets what an earlier attempt wrote from this step on.
        step = kept[-1]["step"] + 1 if kept else 0
        self._add(step=step, session_log=SessionLog(status=SessionLog.START))
        self._add(summary=searched_values(self.context))

    def write(self, metrics: Mapping[str, float], step: int) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        values = [Summary.Value(tag=key, simple_value=value) for key, value in metrics.items()]
        self._add(step=step, summary=Summary(value=values))
        self._writer.flush()

    def close(self, state: str) -> None:
        self._writer.close()

    def _add(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.add_event(Event(wall_time=time.time(), **fields))


def searched_values(context: RunContext) -> Any:
    """As the summary that TensorBoard's HParams tab reads."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    values = {
        key: value if isinstance(value, int | float | str) else json.dumps(value)
        for key, value in context.record.params.items()
    }
    return hparams_pb(values, trial_id=context.folder.name)
