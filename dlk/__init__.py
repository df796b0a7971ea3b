"""Describe a whole training study in one file, and run it with one command."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from dlk import lightning_alias
from dlk.version import __version__ as __version__

if TYPE_CHECKING:
    from dlk.errors import ConfigError, SweepFailed
    from dlk.facts import Facts
    from dlk.predict import Predict
    from dlk.process.signals import Interrupted
    from dlk.registry import register
    from dlk.report import history, results
    from dlk.runs.context import RunContext
    from dlk.train import Train
    from dlk.trained import export, load

__all__ = [
    "ConfigError",
    "Facts",
    "Interrupted",
    "Predict",
    "RunContext",
    "SweepFailed",
    "Train",
    "export",
    "history",
    "load",
    "register",
    "results",
]

# Loaded on first use, so that `dlk --help` and `dlk results` never wait for torch.
_HOMES = {
    "ConfigError": "dlk.errors",
    "Facts": "dlk.facts",
    "Interrupted": "dlk.process.signals",
    "Predict": "dlk.predict",
    "RunContext": "dlk.runs.context",
    "SweepFailed": "dlk.errors",
    "Train": "dlk.train",
    "history": "dlk.report",
    "export": "dlk.trained",
    "load": "dlk.trained",
    "register": "dlk.registry",
    "results": "dlk.report",
}

lightning_alias.install()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dlk' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
