"""A value as words, and how well what a parser makes of them agrees with it."""

from __future__ import annotations

from . import QUESTION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

UNKNOWN = object()
"""What a parser holds, where that cannot be looked up."""
WRONG, CONVERTED, EXACT = range(3)
_PLAIN = (bool, int, float, str, list, type(None))


def as_json(value: Any) -> str:
    import json

    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def text_of(value: Any) -> str:
    """A value as one word of several."""
    if isinstance(value, float) and value < 0:  # argparse takes -1e-05 for a flag
        import decimal

        return format(decimal.Decimal(repr(value)), "f")
    return as_json(value) if isinstance(value, (list, dict)) else str(value)


def texts_of(value: Any) -> list[str]:
    """The single words that may mean a value, the likeliest first."""
    if value is None:
        return ["None", "null", "none", ""]
    if isinstance(value, bool):
        return [str(value), str(value).lower(), str(int(value))] + [""] * (not value)
    if isinstance(value, list):
        return [",".join(map(text_of, value)), as_json(value), " ".join(map(text_of, value))]
    if isinstance(value, float):
        return [repr(value), str(int(value))] if value.is_integer() else [repr(value)]
    return [text_of(value)]


def fit(held: Any, value: Any, option: Any) -> int:
    """How well a parser's value agrees with the run's. A script may convert text as it likes."""
    if held is UNKNOWN:
        return EXACT
    held = list(held) if isinstance(held, tuple) else held
    if value is None or value == []:
        is_empty = held is None or (isinstance(held, list) and not held)
        return EXACT if is_empty or (value is None and option.takes == "none") else WRONG
    if not isinstance(held, _PLAIN) and not isinstance(value, bool):  # a path, an enum or an array
        return EXACT
    if isinstance(value, list):
        if isinstance(held, list) and len(held) == len(value):
            return min(fit(theirs, ours, option) for theirs, ours in zip(held, value))
        is_spelt = QUESTION["style"] == "--key=value" and held == as_json(value)
        return CONVERTED if is_spelt else WRONG
    if isinstance(held, list) and len(held) == 1:
        return fit(held[0], value, option)
    if isinstance(value, str):
        if isinstance(held, bool) and value.lower() in ("true", "false"):  # bool("false") is true
            return EXACT if held == (value.lower() == "true") else WRONG
        is_misread = option.keeps_text and not isinstance(held, (str, list))
        return EXACT if held == value else WRONG if is_misread else CONVERTED
    if not isinstance(held, str):
        return EXACT if held == value else WRONG
    if isinstance(value, bool):  # as text, only the option's choices show how it will be read
        is_clear = option.choices or (value and isinstance(option.default, bool))
        return CONVERTED if is_clear and held in texts_of(value) else WRONG
    return CONVERTED if held in (*texts_of(value), text_of(value)) else WRONG
