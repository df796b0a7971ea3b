"""Getting `dlk-train` through its imports, which are a third of a small sweep's time."""

from __future__ import annotations

import gc
import importlib.util
import logging
import os
import sys
from typing import Any

_USUAL, _WHILE_IMPORTING = gc.get_threshold(), (200_000, 10, 10)
_LIGHT = {"Metric": "metric", "MetricCollection": "collections", "__version__": "__about__"}


def prepare() -> None:
    """Set up a process that exists to run one sweep. Call this before torch is imported."""
    # Runs are forked from this process, and may use several threads only if it never has.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # nor may it start CUDA
    gc.set_threshold(*_WHILE_IMPORTING)  # imports make a million objects, and no garbage
    _defer_torchmetrics()


def freeze_heap() -> None:
    """Exempt what exists from garbage collection, so that a run's visits only its own objects."""
    gc.freeze()
    if gc.get_threshold() == _WHILE_IMPORTING:
        gc.set_threshold(*_USUAL)


def stop_deferring() -> None:
    """Load all of torchmetrics, so that a user's code finds it as it always is."""
    package = sys.modules.get("torchmetrics")
    if package is None or not vars(package).pop("_deferred", False):
        return
    del package.__getattr__
    if "torchmetrics.metric" in sys.modules:
        package.__spec__.loader.exec_module(package)  # type: ignore[union-attr]
    else:
        del sys.modules["torchmetrics"]


def _defer_torchmetrics() -> None:
    """Lightning needs only its base classes, but its `__init__` loads SciPy and transformers."""
    spec = importlib.util.find_spec("torchmetrics")
    if spec is None or "torchmetrics" in sys.modules:
        return
    package = sys.modules["torchmetrics"] = importlib.util.module_from_spec(spec)

    def load_on_demand(name: str) -> Any:
        if name in _LIGHT:
            importlib.import_module("torchmetrics.utilities")  # first, to break an import cycle
            return getattr(importlib.import_module(f"torchmetrics.{_LIGHT[name]}"), name)
        if name.startswith("_"):
            raise AttributeError(name)
        load_on_demand("Metric")
        stop_deferring()
        return getattr(package, name)

    logger = logging.getLogger("torchmetrics")
    vars(package).update(__getattr__=load_on_demand, _deferred=True, _logger=logger)
