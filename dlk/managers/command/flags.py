"""A config's `args` as the words of a command line, before any parser has had its say."""

from __future__ import annotations

import decimal
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

Style = Literal["--key value", "--key=value", "key=value"]
GROUP = "_group"
"""In an object of `args`, the value of the object's own flag, such as one of Hydra's groups."""


def leaves(args: Mapping[str, Any], *steps: str) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Each value with its path in `args`. A group's choice comes before the values in it."""
    for key, value in sorted(args.items(), key=lambda item: item[0] != GROUP):
        if isinstance(value, dict) and value:
            yield from leaves(value, *steps, key)
        else:
            yield (*steps, key), value


def key_of(path: tuple[str, ...]) -> str:
    return ".".join(path).removesuffix(f".{GROUP}")


def words_for(key: str, value: Any, style: Style) -> list[str]:
    """A value's words. Only null may have none, as a parser's hook finds each by its words."""
    flag = key if key.startswith("-") else f"--{key}"
    if style == "key=value":
        return [f"{key}={_text(value)}"]
    if value is None:
        return []
    if style == "--key=value" or value is False or value == []:
        return [f"{flag}={_text(value)}"]
    if value is True:
        return [flag]
    return [flag, *map(_word, value if isinstance(value, list) else [value])]


def is_in_doubt(value: Any, style: Style | None) -> bool:
    """Whether only a parser can tell how to spell a value, under the style that the study gives."""
    if value is False or value == []:
        return style in (None, "--key value")
    return isinstance(value, list) and style is None


def _text(value: Any) -> str:
    """A value as Python spells it, which is what a script's `literal_eval` reads."""
    if isinstance(value, list | dict):
        return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return "null" if value is None else str(value)


def _word(value: Any) -> str:
    is_negative = isinstance(value, float) and value < 0  # -1e-05 looks like a flag
    return f"{decimal.Decimal(repr(value)):f}" if is_negative else _text(value)
