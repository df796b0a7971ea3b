"""Predictions from a trained run, for raw rows or for its own predict_dataloader."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from rich.console import Console
from rich.progress import track

from dlk.data.batches import Batches
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.imodels.base import IModel
from dlk.managers.lightning import inference
from dlk.process.seeds import reseed
from dlk.registry import hooks
from dlk.trained import rebuild

Row = dict[str, Any]


class Predict:
    """`run` is a checkpoint file, a run folder (its best) or a sweep folder (its winner).

    `overrides` change its config as on the command line, to point a datamodule at other files.
    """

    def __init__(self, run: str | os.PathLike[str], *, overrides: Sequence[str] = ()) -> None:
        self._trained = trained = rebuild(run, overrides)
        self._imodel = imodel = trained.for_trainer(trained.imodel())
        self._datamodule = trained.datamodule() if trained.reads_raw_input else None
        if self._datamodule and not hooks.overrides(imodel, "predict_step"):
            hint = "Add predict_step(self, batch), returning one result for each row."
            raise trained.error(f"{type(imodel).__name__} has no predict_step.", hint)

    def run(self, input: Any = None) -> list[Row]:
        """A dict with `prediction` for each row of a file, a DataFrame or a list of dicts.

        Without input, for each row of the run's own `predict_dataloader`.
        """
        return list(self.stream(input))

    def stream(self, source: Any = None) -> Iterator[Row]:
        """The same, a batch at a time, for input whose results would not fit in memory."""
        if source is None:
            yield from self._over_own_loader()
            return
        batches = self._read(source)
        if hooks.package_of(self._imodel) == "dlk":
            yield from self._without_hooks(batches)
        elif len(batches):
            sizes = [len(indices) for indices in batches.order()]
            yield from self._with_hooks(self._datamodule, sizes, loader=batches)

    def _read(self, source: Any) -> Batches:
        if self._datamodule is None:
            message = "this run has its own datamodule, so dlk cannot prepare raw input for it."
            hint = "Leave INPUT out to use its predict_dataloader; --set changes its parameters."
            raise self._trained.error(message, hint)
        if isinstance(source, str | os.PathLike):
            source = Path(source).expanduser()
            if not source.exists():
                raise ConfigError(Diagnostic("there is no such file.", Place(str(source))))
        self._datamodule.notes = []
        rows = self._datamodule.read_input(source)
        for note in self._datamodule.notes:
            print(note, file=sys.stderr)
        return Batches(rows, self._datamodule.predict_batch_size)

    def _over_own_loader(self) -> Iterator[Row]:
        trained, datamodule = self._trained, self._datamodule or self._trained.datamodule()
        sources = [source for source in (self._imodel, datamodule) if source is not None]
        if not any(hooks.overrides(source, "predict_dataloader") for source in sources):
            if trained.reads_raw_input:
                raise trained.error("there is nothing to predict on.", "Name a file as INPUT.")
            message = f"{type(sources[-1]).__name__} has no predict_dataloader."
            raise trained.error(message, "Add one, or call the module that dlk.load(run) gives.")
        # Mixed precision is left out: it only rounds. The other kinds change the batches' types.
        given = trained.trainer_arguments
        precision = str(given.get("precision"))
        is_true = precision.startswith("64") or precision.endswith("-true")
        reseed(trained.resolved.settings.seed)
        yield from self._with_hooks(
            datamodule,
            precision=precision if is_true else None,
            inference_mode=given.get("inference_mode", True),
        )

    def _without_hooks(self, batches: Batches) -> Iterator[Row]:
        """dlk's own imodels have none, and a Trainer would cost more than a small input does."""
        imodel = self._imodel.to(self._trained.accelerator)
        console = Console(stderr=True)
        for batch in track(
            batches, "Predicting", console=console, transient=True, disable=not console.is_terminal
        ):
            with torch.inference_mode():
                rows = imodel.predict_step(move_data_to_device(batch, imodel.device))
            yield from rows

    def _with_hooks(
        self, datamodule: Any, sizes: Sequence[int] = (), **arguments: Any
    ) -> Iterator[Row]:
        """A Trainer cannot be paused, so the rows wait on disk until it ends."""
        with tempfile.TemporaryFile() as spool:

            def keep(output: Any, batch: Any, index: int, loader: int | None) -> None:
                if sizes and isinstance(self._imodel, IModel):
                    rows = output
                else:
                    rows = self._as_rows(output, {sizes[index]} if sizes else _lengths(batch))
                mark = {} if loader is None else {"dataloader": loader}
                pickle.dump([row | mark for row in rows], spool)

            arguments["accelerator"] = self._trained.accelerator
            inference.predict(
                self._imodel, datamodule, self._trained.restoring(), keep, **arguments
            )
            end = spool.tell()
            spool.seek(0)
            while spool.tell() < end:
                yield from pickle.load(spool)

    def _as_rows(self, output: Any, sizes: set[int]) -> list[Row]:
        """A user's predict_step may return a tensor, a list, or a dict or a tuple of those."""
        is_tuple = isinstance(output, tuple) and _count(map(_plain, output), sizes) is not None
        if isinstance(output, Mapping):
            columns = {str(name): _plain(part) for name, part in output.items()}
        elif is_tuple:
            columns = {"prediction": [list(row) for row in zip(*_plain(output), strict=True)]}
        else:
            columns = {"prediction": _plain(output)}
        if _count(columns.values(), sizes) is None:
            message = f"{type(self._imodel).__name__}.predict_step must give a result for each row."
            hint = "Return a tensor or a list with an item a row, or a dict or a tuple of those."
            raise self._trained.error(message, hint)
        rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        if "prediction" not in columns:
            return [{"prediction": row} for row in rows]
        return [row["prediction"] if _is_whole_row(row) else row for row in rows]


def _count(columns: Any, sizes: set[int]) -> int | None:
    """The length that these lists share, if it is one that the batch may have."""
    lengths = {len(column) if isinstance(column, list) else None for column in columns}
    count = lengths.pop() if len(lengths) == 1 else None
    return count if not sizes or count in sizes else None


def _lengths(batch: Any, is_whole: bool = True) -> set[int]:
    """How many rows a batch may hold. It is empty for an object that only the user can read."""
    if getattr(batch, "shape", None):
        return {batch.shape[0]}
    if isinstance(batch, Mapping):
        return set().union(*(_lengths(part, False) for part in batch.values()))
    if not isinstance(batch, list | tuple):
        return set()
    inner = set().union(*(_lengths(part, False) for part in batch))
    is_columns = is_whole and len(inner) <= 1
    return inner if is_columns else inner | {len(batch)}


def _is_whole_row(row: Row) -> bool:
    inner = row["prediction"]
    return len(row) == 1 and isinstance(inner, dict) and "prediction" in inner


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
