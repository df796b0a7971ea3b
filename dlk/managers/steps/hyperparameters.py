"""A config's hyperparameters, held against a checkpoint's."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError
from dlk.managers.base import fault_in

Values = Mapping[str, Any]


def has_null(given: Values) -> bool:
    return any(v is None or (isinstance(v, dict) and has_null(v)) for v in given.values())


def inherited(given: Values, stored: Any) -> dict[str, Any]:
    """`given`, with the stored value for each null at any depth."""
    theirs = stored if isinstance(stored, dict) else {}
    return {key: _inherited(value, theirs.get(key)) for key, value in given.items()}


def _inherited(value: Any, stored: Any) -> Any:
    if isinstance(value, dict):
        return inherited(value, stored)
    return stored if value is None else value


def agreed(given: Values, stored: Values, checkpoint: Path) -> dict[str, Any]:
    """`given` with its nulls inherited, unless it contradicts the checkpoint."""
    values = inherited(given, stored)
    hint = "Give it the checkpoint's value, or null to inherit that."
    faults = [
        fault_in(key, f"{now} here, but {_show(was)} in the checkpoint {checkpoint}.", hint)
        for key, was, now in _contradictions("hyperparameters", values, stored)
    ]
    if faults:
        raise ConfigError(*faults)
    return values


def _contradictions(path: str, given: Values, stored: Values) -> Iterator[tuple[str, Any, str]]:
    for key, was in stored.items():
        if key not in given:
            yield f"{path}.{key}", was, "not set"
        elif isinstance(was, dict) and isinstance(given[key], dict):
            yield from _contradictions(f"{path}.{key}", given[key], was)
        elif given[key] != was:
            yield f"{path}.{key}", was, _show(given[key])


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
