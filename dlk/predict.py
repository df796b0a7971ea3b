"""Predictions from a trained run, for raw rows."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import move_data_to_device
from rich.console import Console
from rich.progress import track

from dlk.data.base import DataModule
from dlk.data.batches import Batches
from dlk.errors import ConfigError, Fault, Place
from dlk.imodels.base import IModel
from dlk.load import restore
from dlk.weights.locate import find_checkpoint


class Predict:
    """`run` is a checkpoint file, a run folder (its best) or a sweep folder (its winner)."""

    def __init__(self, run: str | os.PathLike[str]) -> None:
        checkpoint = find_checkpoint(os.fspath(run))
        self._place = Place(str(checkpoint))
        datamodule, imodel = restore(checkpoint)
        if not isinstance(datamodule, DataModule):
            message = "this run has its own datamodule, so dlk cannot prepare raw input for it."
            hint = "Load the checkpoint into your module, and call it with your own batches."
            raise ConfigError(Fault(message, self._place, hint))
        if type(imodel).predict_step is pl.LightningModule.predict_step:
            message = f"{type(imodel).__name__} has no predict_step."
            hint = "Add predict_step(self, batch), returning one result for each row."
            raise ConfigError(Fault(message, self._place, hint))
        self._datamodule = datamodule
        self._imodel = imodel.to("cuda" if torch.cuda.is_available() else "cpu")

    def run(self, input: Any) -> list[dict[str, Any]]:
        """A dict with `prediction` for each row of a file, a DataFrame or a list of dicts."""
        return list(self.stream(input))

    def stream(self, source: Any) -> Iterator[dict[str, Any]]:
        """The same, a batch at a time, for input whose results would not fit in memory."""
        if isinstance(source, str | os.PathLike):
            source = Path(source).expanduser()
            if not source.exists():
                raise ConfigError(Fault("there is no such file.", Place(str(source))))
        self._datamodule.notes = []
        rows = self._datamodule.read_input(source)
        for note in self._datamodule.notes:
            print(note, file=sys.stderr)
        order = Batches(rows, self._datamodule.predict_batch_size).order()
        console = Console(stderr=True)
        shown = track(
            order, "Predicting", console=console, transient=True, disable=not console.is_terminal
        )
        wants_index = len(inspect.signature(self._imodel.predict_step).parameters) > 1
        for index, indices in enumerate(shown):
            batch = move_data_to_device(rows.take(indices), self._imodel.device)
            with torch.inference_mode():
                output = self._imodel.predict_step(*((batch, index) if wants_index else (batch,)))
            yield from (
                output if isinstance(self._imodel, IModel) else self._as_rows(output, indices)
            )

    def _as_rows(self, output: Any, indices: torch.Tensor) -> list[dict[str, Any]]:
        """A user's predict_step may return a tensor, a list, or a dict of those."""
        parts = output if isinstance(output, Mapping) else {"prediction": output}
        columns = {name: _plain(part) for name, part in parts.items()}
        if "prediction" not in columns or not all(
            isinstance(column, list) and len(column) == len(indices) for column in columns.values()
        ):
            message = f"{type(self._imodel).__name__}.predict_step must give a result for each row."
            hint = 'Return a tensor, a list, or a dict of those that has the key "prediction".'
            raise ConfigError(Fault(message, self._place, hint))
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        return [row["prediction"] if _is_whole_row(row) else row for row in rows]


def _is_whole_row(row: dict[str, Any]) -> bool:
    inner = row["prediction"]
    return len(row) == 1 and isinstance(inner, dict) and "prediction" in inner


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
