"""What dlk asks of a component's class. Each hook has a default, so no class needs a base."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from dlk.facts import Facts

Arguments = Mapping[str, Any]
"""The typed values that the config gives, without defaults."""

_LIGHTNINGS_BASES = {"LightningModule", "LightningDataModule", "Callback"}
_LIGHTNINGS_BASES |= {"ModelHooks", "DataHooks", "CheckpointHooks"}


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
    passes_text_on: bool = False
    """Its lists and objects go to a program: it fills `{seed}` and `{output}` in them itself, and
    text in quotes stays text."""
    takes_ckpt: bool = True
    hash_start: Callable[[Path], str] | None = None
    """Checks and hashes a `--ckpt` that the manager reads itself, from `record.started_from`."""
    inherit: Callable[[Arguments, Any, Path | None], Arguments] | None = None
    """Values to use instead of the given ones, from the `--ckpt` or else the `RunFolder`."""

    # Of a datamodule.
    read_settings: Sequence[str] | None = None
    """The parameters that `read` needs. Without them, `data_path` is read as tables."""
    read: Callable[[str, Arguments], Any] | None = None
    """Loads `data_path` as `Splits`."""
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


def package_of(thing: object) -> str:
    """The top-level package that defines a class, a function, or an object's class.

    Lightning counts as "lightning", whichever of its three packages holds the thing.
    """
    defined = thing if isinstance(thing, type) or inspect.isroutine(thing) else type(thing)
    package = (getattr(defined, "__module__", None) or "").partition(".")[0]
    return "lightning" if package in ("pytorch_lightning", "lightning_fabric") else package


def is_users(thing: object) -> bool:
    """Whether a class, a function or an object's class is foreign to dlk, torch and Lightning."""
    return package_of(thing) not in ("dlk", "torch", "lightning")


def overrides(owner: object, hook: str) -> bool:
    """Whether a class or an object has a hook other than the default of Lightning's base class."""
    holders = owner.__mro__ if isinstance(owner, type) else (owner, *type(owner).__mro__)
    holder = next((each for each in holders if hook in getattr(each, "__dict__", ())), None)
    if holder is None or vars(holder)[hook] is None:
        return False
    is_base = isinstance(holder, type) and holder.__name__ in _LIGHTNINGS_BASES
    return not (is_base and package_of(holder) == "lightning")
