"""A steps checkpoint: a zip archive of `progress.json`, and of the trainer's state as pickles.

`state.pkl` is its `state_dict()`, and `attributes.pkl` what dlk has seen change in it.
"""

from __future__ import annotations

import contextlib
import json
import pickle
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cloudpickle

from dlk.attributes.tracker import AttributeTracker, Saved
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import replacing
from dlk.hashing import hash_file

FORMAT = 1
_PROGRESS, _STATE, _ATTRIBUTES = "progress.json", "state.pkl", "attributes.pkl"


@dataclass
class Progress:
    """All but the trainer's own state. Reading it runs no code."""

    hyperparameters: dict[str, Any]
    step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The latest value of each."""
    unwritten: dict[str, float] = field(default_factory=dict)
    """Those that were reported since the history's last row."""
    history: list[dict[str, Any]] = field(default_factory=list)
    returned: Any = None
    format: int = FORMAT


def keeps_state(trainer: Any) -> bool:
    has = [name for name in ("state_dict", "load_state_dict") if hasattr(trainer, name)]
    if len(has) == 1:
        raise ConfigError(
            f"the trainer has only {has[0]}. To resume, it needs state_dict and load_state_dict."
        )
    return bool(has)


def save(path: Path, progress: Progress, trainer: Any, attributes: Saved) -> None:
    # A ZipInfo has a fixed date, so that equal checkpoints are equal files.
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(_PROGRESS), json.dumps(vars(progress)))
        states = {_STATE: trainer.state_dict()} if keeps_state(trainer) else {}
        for name, state in (states | {_ATTRIBUTES: attributes}).items():
            with archive.open(zipfile.ZipInfo(name), "w", force_zip64=True) as member:
                cloudpickle.dump(state, member)


def read_progress(path: Path, hint: str = "", *, verify: bool = True) -> Progress:
    """`verify` also reads the state, to test its checksum."""
    with _opening(path, hint) as archive:
        if _PROGRESS not in archive.namelist():
            raise ConfigError(
                Diagnostic("no steps run wrote this checkpoint.", Place(str(path)), hint)
            )
        if verify and (damaged := archive.testzip()):
            raise ValueError(f"its part {damaged} fails its checksum")
        stored = json.loads(archive.read(_PROGRESS))
        if stored["format"] > FORMAT:
            message = f"this checkpoint has format {stored['format']}, which is too new."
            raise ConfigError(Diagnostic(message, Place(str(path)), "Upgrade dlk."))
        return Progress(**stored)


def restore(
    path: Path, trainer: Any, tracker: AttributeTracker, *, is_own: bool, hint: str
) -> list[str]:
    """Unpickle the state into the trainer, and name the attributes that it lacks.

    Of another run's checkpoint, a trainer with a `load_state_dict` gets only what that loads.
    """
    with _opening(path, hint) as archive:
        names = {_STATE, _ATTRIBUTES}.intersection(archive.namelist())
        if (has_state := _STATE in names) != keeps_state(trainer):
            message = (
                "this checkpoint holds a state, and the trainer has no load_state_dict."
                if has_state
                else "this checkpoint holds no state for the trainer's load_state_dict."
            )
            raise ConfigError(Diagnostic(message, Place(str(path)), hint))
        try:
            wanted = names if is_own or not has_state else [_STATE]
            states = {name: pickle.loads(archive.read(name)) for name in wanted}
        except (ImportError, AttributeError) as error:
            message = f"this checkpoint's state needs code that is gone: {error}."
            raise ConfigError(Diagnostic(message, Place(str(path)), hint)) from None
    attributes = states.get(_ATTRIBUTES, {"unsaved": [] if has_state else ["trainer"]})
    tracker.restore(attributes)
    with tracker.handing_over() as handed_over:
        if has_state:
            trainer.load_state_dict(states[_STATE])
    return tracker.unsaved(attributes, handed_over)


def digest(path: Path) -> str:
    read_progress(path, "Name a steps run's folder, its sweep's, or one of its checkpoints.")
    return hash_file(path)


@contextlib.contextmanager
def _opening(path: Path, hint: str) -> Iterator[zipfile.ZipFile]:
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except ConfigError:
        raise
    except Exception as error:  # a damaged archive can raise anything
        message = f"this checkpoint is damaged, or is none: {error}."
        if isinstance(error, OSError) and error.filename:
            message = f"this checkpoint cannot be read: {error.strerror}."
        raise ConfigError(Diagnostic(message, Place(str(path)), hint)) from None
