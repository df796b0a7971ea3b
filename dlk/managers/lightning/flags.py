"""The process-wide settings that a Trainer touches: log levels, warnings and torch's flags."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator

import lightning_fabric
import pytorch_lightning
import torch
from pytorch_lightning.utilities.warnings import PossibleUserWarning


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Silence Lightning's banners and tips, and the warnings about choices that dlk has made."""
    loggers = [logging.getLogger(each.__name__) for each in (pytorch_lightning, lightning_fabric)]
    loggers = [logger for logger in loggers if logger.level != logging.WARNING]  # each is slow
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=PossibleUserWarning)
        warnings.filterwarnings("ignore", module=".*utilities._pytree")
        warnings.filterwarnings("ignore", ".*(Total length of|LeafSpec)")
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextlib.contextmanager
def restoring_flags() -> Iterator[None]:
    """Undo a Trainer's `deterministic` and `benchmark`, which the next run must not inherit."""
    deterministic = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        if deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(deterministic, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
