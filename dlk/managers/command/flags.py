"""A config's `args` as the words of a command line."""

from __future__ import annotations

import decimal
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any, Literal

from dlk.managers.command.habits import Habits

Style = Literal["--key value", "--key=value", "key=value"]

_BARE_FOR_HYDRA = re.compile(r"[\w/+.%*@?|:-]+", re.ASCII)


def flags(args: Mapping[str, Any], style: Style, habits: Habits) -> list[str]:
    words, for_hydra = [], style == "key=value" and habits.is_hydras
    for key, value in _leaves(args, ""):
        flag = key if key.startswith("-") else f"--{key}"
        if style == "key=value":
            words.append(f"{key}={hydra_text(value) if for_hydra else _text(value)}")
        elif value is None:
            continue
        elif style == "--key=value":
            is_float = type(value) is int and habits.insists_on_float(key)
            words.append(f"{flag}={_text(float(value) if is_float else value)}")
        elif isinstance(value, bool):
            words += habits.switch(flag, value)
        elif isinstance(value, str) and value.startswith("-") and habits.uses_argparse:
            words.append(f"{flag}={value}")  # or it would be taken for a flag
        else:
            words += [flag, *map(_word, value if isinstance(value, list) else [value])]
    return words


def hydra_text(value: Any) -> str:
    """Hydra parses its values, and takes a comma for a sweep and `lr=0.1/output` for a mistake."""
    if isinstance(value, list):
        return f"[{','.join(map(hydra_text, value))}]"
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{hydra_text(item)}' for key, item in value.items())}}}"
    if not isinstance(value, str):
        return json.dumps(value)
    if _BARE_FOR_HYDRA.fullmatch(value):
        return value
    escaped = re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), value)
    return f"'{escaped}'"


def _leaves(args: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in args.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _text(value: Any) -> str:
    """As Python spells it, which is what a script's `literal_eval` reads."""
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return "null" if value is None else str(value)


def _word(value: Any) -> str:
    is_negative = isinstance(value, float) and value < 0  # argparse takes -1e-05 for a flag
    return f"{decimal.Decimal(repr(value)):f}" if is_negative else _text(value)
