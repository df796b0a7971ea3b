"""The metrics in a line that a script prints."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping

from dlk.errors import Fault
from dlk.managers.base import fault_in

_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NO_DIGITS = r"(?:nan|inf(?:inity)?)\b"
_NUMBER = re.compile(rf"\s*([-+]?(?:{_DIGITS}|{_NO_DIGITS}))", re.IGNORECASE | re.ASCII)
_UNUSUAL = re.compile(
    rf"(?<![\w.])(?:-?{_NO_DIGITS}|-{_DIGITS}|[\d.]+e[-+]?\d+)", re.IGNORECASE | re.ASCII
)


def pattern_faults(patterns: Mapping[str, str]) -> list[Fault]:
    faults = []
    for name, pattern in patterns.items():
        try:
            groups = re.compile(pattern).groups
        except re.error as error:
            faults.append(fault_in(f"metrics.{name}", f"it is no regular expression: {error}."))
            continue
        if not groups:
            hint = 'Put brackets round the number, as in "val loss ([0-9.]+)".'
            faults.append(fault_in(f"metrics.{name}", "it has no group.", hint))
    return faults


def report_in(line: str, patterns: Mapping[str, re.Pattern[str]]) -> dict[str, float]:
    report = _json_numbers(line)
    for name, pattern in patterns.items():
        if (value := _number(pattern, line)) is not None:
            report[name] = value
    return report


def _json_numbers(line: str) -> dict[str, float]:
    if line.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(line, parse_int=float)
            return {key: value for key, value in found.items() if isinstance(value, float)}
    return {}


def _number(pattern: re.Pattern[str], line: str) -> float | None:
    """The whole number where the first group begins: `[0-9.]+` alone would read 3e-05 as 3."""
    if match := pattern.search(line):
        number = _NUMBER.match(line, start) if (start := _start(match)) >= 0 else None
        return float(number[1]) if number else None
    # Nor must such a pattern pass over a loss that has become nan, or negative.
    unusual: dict[int, str] = {}
    usual = ""
    for index, piece in enumerate(re.split(f"({_UNUSUAL.pattern})", line, flags=_UNUSUAL.flags)):
        if index % 2:
            unusual[len(usual)] = piece
        usual += "1.0" if index % 2 else piece
    match = pattern.search(usual) if unusual else None
    with contextlib.suppress(KeyError, ValueError):
        return float(unusual[_start(match)]) if match else None
    return None


def _start(match: re.Match[str]) -> int:
    """Of the first group that took part, as a pattern may have alternatives."""
    return next((match.start(i) for i, g in enumerate(match.groups(), 1) if g is not None), -1)
