"""What dlk asks of a component's class. Each hook has a default, so no class needs a base."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlk.facts import Facts

if TYPE_CHECKING:
    from dlk.data.splits import Splits
    from dlk.runs.folder import RunFolder

Arguments = Mapping[str, Any]
"""The typed values that the config gives, without defaults."""


@dataclass(frozen=True)
class Hooks:
    """Class attributes and classmethods. To refuse a config, one raises ValueError."""

    forwards_to: type | None = None
    """The class that takes its constructor's `**kwargs`, and so says which there can be."""

    # Of a manager.
    needs_imodel: bool = False
    """A config without a LightningModule is an error."""
    check_arguments: Callable[[Arguments], Arguments | None] = lambda arguments: None
    """Values that join or correct the run's identity. A `Path` counts by its content.
    A datamodule may have it too."""
    gpus_wanted: Callable[[Arguments], int] = lambda arguments: 0
    """How many a launcher should pick for a run, or `ALL_GPUS`."""
    warm_up: Callable[[], None] = lambda: None
    """Does, in a process that runs will be forked from, what each would otherwise do once."""
    source_modules: Callable[[Arguments], Sequence[str]] = lambda arguments: ()
    """Modules whose source counts as a plugin's."""
    source_files: Callable[[Arguments], Sequence[str] | None] = lambda arguments: None
    """The scripts that it has another program run. They and their imports are the run's code."""
    takes_ckpt: bool = True
    hash_start: Callable[[Path], str] | None = None
    """Checks and hashes a `--ckpt` that the manager reads itself, from `record.started_from`."""
    inherit: Callable[[Arguments, RunFolder | None, Path | None], Arguments] | None = None
    """Values to use instead of the given ones, from the `--ckpt` or else from the run's folder."""

    # Of a datamodule.
    read_settings: Sequence[str] | None = None
    """The parameters that `read` needs. Without them, `data_path` is read as tables."""
    read: Callable[[str, Arguments], Splits] | None = None
    original_splits: Callable[[Any, Arguments], Mapping[str, Any]] = lambda data, _: data
    """The raw rows that it validates and tests on, for an imodel's `_origin_valid_data`."""
    borrows: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Parameters whose default is a model's value, each with that model and its parameter."""

    # Of an imodel.
    target: str | None = None
    """Whether the label holds "classes" or "numbers"."""
    reports: Sequence[str] = ()

    # Of a logger.
    needs: str | None = None
    """A package that must be installed."""
    for_lightning: str | None = None
    """The import path of the class to build instead, for an owner with a parameter for loggers."""


@functools.cache
def hooks_of(target: object) -> Hooks:
    names = (each.name for each in fields(Hooks))
    return Hooks(**{name: getattr(target, name) for name in names if hasattr(target, name)})


def declared_facts(datamodule: object) -> Facts | None:
    """The one hook of an object: what a datamodule has set as `self.facts`."""
    facts = getattr(datamodule, "facts", None)
    return facts if isinstance(facts, Facts) else None


def defines(target: object, method: str) -> bool:
    """Whether a class has this method from elsewhere than Lightning's base classes."""
    found = getattr(target, method, None)
    return found is not None and not found.__module__.startswith("pytorch_lightning.")
