"""A trained run's test metrics, on its own data or on other data."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.data.files import FORMATS, format_of, read_table
from dlk.data.opening import existing
from dlk.data.splits import Splits
from dlk.data.tables import PICKLES
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.execute.build import run_supplies
from dlk.execute.data import load_data
from dlk.files import to_json
from dlk.managers.lightning.manager import LightningManager
from dlk.registry import hooks
from dlk.runs.context import RunContext
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record
from dlk.trained import TrainedRun, no_bytecode, rebuild


def evaluate(
    run: str | os.PathLike[str], data_path: str | None = None, overrides: Sequence[str] = ()
) -> dict[str, float]:
    """Test as the run did, on one device. Nothing is written into its folder."""
    with no_bytecode():
        trained = rebuild(run, overrides, with_manager=True)
        if data_path is None:
            data = _own_data(trained, is_changed=bool(overrides))
            datamodule = _serving(trained, data)
        elif trained.reads_raw_input:
            data, datamodule = _for_built_in(trained, data_path)
        elif _takes_data(trained):
            data = _with_test(_own_data(trained, is_changed=bool(overrides)), trained, data_path)
            datamodule = trained.datamodule(data)
        else:
            _refuse_unless_linked(trained)
            overrides = [*overrides, f"data_path={to_json(data_path)}"]
            trained = rebuild(run, overrides, with_manager=True)
            data = load_data(trained.resolved)
            datamodule = trained.datamodule(data)
        is_as_trained = data_path is None and not overrides
        metrics = _test(trained, data, datamodule, is_as_trained, is_whole=data_path is not None)
    if steps := trained.checkpoint["dlk"].get("steps"):
        _note(f"A subclass of Train overrode {', '.join(steps)} for this run; eval uses dlk's own.")
    if is_as_trained:
        _note_differences(trained, metrics)
    return metrics


def _own_data(trained: TrainedRun, *, is_changed: bool) -> Splits:
    try:
        data = load_data(trained.resolved)
    except ConfigError as error:
        hint = "If it has moved, add --set data_path=PATH."
        raise ConfigError(
            *error.faults, Diagnostic("eval reads the run's data.", hint=hint)
        ) from None
    record = trained.folder and trained.folder.read_record()
    if record and data.digest != record.hashes.get("data", "") and not is_changed:
        path = trained.resolved.settings.data_path
        message = f"{path} is not the data that the run was trained on."
        if trained.reads_raw_input and "test" not in data:
            hint = "A new split of it would test on training rows. Name a labelled file as DATA."
            raise trained.error(message, hint)
        _note(message)
    return data


def _serving(trained: TrainedRun, data: Splits) -> Any:
    datamodule, facts = trained.datamodule(data), trained.facts
    if trained.reads_raw_input and facts:
        if "test" not in datamodule.splits:
            raise trained.error("the data has no test split.", "Name a labelled file as DATA.")
        found = datamodule.facts
        if (found.classes, found.output_width) != (facts.classes, facts.output_width):
            raise trained.error("the data has other labels than the run was trained on.")
    return datamodule


def _for_built_in(trained: TrainedRun, data_path: str) -> tuple[Splits, Any]:
    """One file is tested whole. What has splits of its own gives its test split."""
    if _has_splits(data_path):
        data = _read(trained, data_path)
        return data, _serving(trained, data)
    datamodule = trained.datamodule()
    datamodule.notes = []
    rows = datamodule.read_test(existing(data_path))
    if not len(rows):
        raise ConfigError(Diagnostic("there is nothing to test on in this file.", Place(data_path)))
    for note in datamodule.notes:
        _note(note)
    trained_on = Path(trained.resolved.settings.data_path or "").expanduser()
    if trained_on.exists() and trained_on.samefile(existing(data_path)):
        _note(f"All {len(rows):,} rows are tested, also those that the run was trained on.")
    datamodule.splits = {"test": rows}
    return Splits(), datamodule


def _has_splits(data_path: str) -> bool:
    if data_path.startswith("sklearn:"):
        return True
    return (path := existing(data_path)).is_dir() or format_of(path) in PICKLES


def _read(trained: TrainedRun, data_path: str) -> Splits:
    settings = dataclasses.replace(trained.resolved.settings, data_path=data_path)
    return load_data(dataclasses.replace(trained.resolved, settings=settings))


def _takes_data(trained: TrainedRun) -> bool:
    datamodule = trained.resolved.parts.get("datamodule")
    return datamodule is not None and "data" in datamodule.supplied


def _with_test(data: Splits, trained: TrainedRun, data_path: str) -> Splits:
    """The run's train split stays, as the user's datamodule may fit its preprocessing on it."""
    if not _has_splits(data_path) and format_of(path := existing(data_path)) in FORMATS:
        return Splits(data | {"test": read_table(path).frame()})
    if "test" not in (other := _read(trained, data_path)):
        raise ConfigError(Diagnostic("this data has no test split.", Place(data_path)))
    return Splits(data | {"test": other["test"]})


def _refuse_unless_linked(trained: TrainedRun) -> None:
    if "config.data_path" not in trained.config.get("_run", {}).get("links", {}):
        message = "this run's own code finds its data, so dlk cannot hand it DATA."
        raise trained.error(
            message, "Change the parameter that names it: --set datamodule.NAME=DIR"
        )


def _test(
    trained: TrainedRun, data: Splits, datamodule: Any, is_as_trained: bool, *, is_whole: bool
) -> dict[str, float]:
    module = trained.for_trainer(trained.untrained())
    sources = [source for source in (module, datamodule) if source is not None]
    if not hooks.overrides(module, "test_step"):
        raise trained.error(f"{type(module).__name__} has no test_step.")
    if not any(hooks.overrides(source, "test_dataloader") for source in sources):
        raise trained.error(f"{type(sources[-1]).__name__} has no test_dataloader.")
    vars(module).update(_origin_valid_data=data.get("valid"), _origin_test_data=data.get("test"))
    if any(hooks.overrides(source, "setup") for source in sources):
        # The run's test came after a fit, whose `setup` it may lean on. Other data may have no
        # training files, and then gets the `setup` of a test alone.
        with contextlib.suppress(*(() if is_as_trained else (OSError,))):
            trained.set_up_as_for_fit(module, datamodule)
    with tempfile.TemporaryDirectory() as scratch:
        context = _context(trained, RunFolder(Path(scratch, "run")))
        context.begin_testing(trained.checkpoint["dlk"].get("metrics"))
        manager = _manager(trained, context, is_whole)
        manager.callbacks.insert(0, trained.restoring())
        manager.test(model=module, datamodule=datamodule)
    if not context.metrics:
        raise trained.error(f"{type(module).__name__} logged no metric in its test.")
    return context.metrics


def _context(trained: TrainedRun, folder: RunFolder) -> RunContext:
    folder.path.mkdir()
    settings = trained.resolved.settings
    return RunContext(folder, Record(monitor=settings.monitor, mode=settings.mode), settings.seed)


def _manager(trained: TrainedRun, context: RunContext, is_whole: bool) -> LightningManager:
    """The run's own, for its precision, limits and callbacks, on a device of this machine."""
    component = trained.resolved.parts["manager"]
    if not (isinstance(component.target, type) and issubclass(component.target, LightningManager)):
        raise trained.error(
            f'this run\'s manager is "{component.name}", and eval needs "lightning".'
        )
    here = {"devices": 1, "strategy": "auto", "logger": False, "profiler": None}
    if component.value("accelerator") != "cpu":
        here["accelerator"] = "auto"
    if is_whole:
        here["limit_test_batches"] = None
    supplies = {"context": lambda: context, "dirpath": lambda: str(context.folder.output_dir)}
    manager: LightningManager = component.build(run_supplies(trained.resolved) | supplies, **here)
    return manager


def _note_differences(trained: TrainedRun, metrics: Mapping[str, float]) -> None:
    folder = trained.folder
    if folder is None or trained.path.name != folder.checkpoint("best").name:
        return
    for name, stored in folder.read_metrics().items():
        if stored is None or name not in metrics:
            continue
        if not math.isclose(metrics[name], stored, rel_tol=1e-3, abs_tol=1e-6):
            _note(f"{name} is {metrics[name]:.6g} here, and the run stored {stored:.6g}.")


def _note(text: str) -> None:
    print(text, file=sys.stderr)
