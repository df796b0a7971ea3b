"""The metrics in a line that a script prints."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Callable, Mapping

from dlk.errors import Diagnostic
from dlk.managers.base import fault_in

_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NO_DIGITS = r"(?:nan|inf(?:inity)?)\b"
_NUMBER = re.compile(rf"\s*([-+]?(?:{_DIGITS}|{_NO_DIGITS}))", re.IGNORECASE | re.ASCII)
_UNUSUAL = re.compile(
    rf"(?<![\w.])(?:-?{_NO_DIGITS}|-{_DIGITS}|[\d.]+e[-+]?\d+)", re.IGNORECASE | re.ASCII
)
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?(?!\d)")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+")
_PROGRESS_BAR = re.compile(r"\d%\||\dit \[")


def pattern_faults(patterns: Mapping[str, str]) -> list[Diagnostic]:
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


class LineReader:
    """Finds the report in a line: a JSON object, or what the patterns match."""

    def __init__(self, patterns: Mapping[str, str], notice: Callable[[str], None]) -> None:
        self.patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self._notice = notice
        self._drawn: dict[str, float] = {}
        self._doubted: set[str] = set()

    def report_in(self, line: str) -> dict[str, float]:
        report = _json_numbers(line)
        for name, pattern in self.patterns.items():
            if (value := _number(pattern, line)) is not None:
                report[name] = value
                if name not in self._doubted:
                    self._doubt(name, line)
        if report and _PROGRESS_BAR.search(line):  # which is drawn again and again
            new = {name: value for name, value in report.items() if self._drawn.get(name) != value}
            self._drawn |= report
            positions = {name: report[name] for name in ("step", "epoch") if name in report}
            return new and new | positions
        return report

    def _doubt(self, name: str, line: str) -> None:
        match = self.patterns[name].search(line)
        (start, end), *others = _numbered(match) if match else [(0, 0)]
        whole = _THOUSANDS.match(line, start)
        if any(other > end for other, _ in others):
            doubt = "has several groups with a number, and the first is read."
            hint = "Write the others as (?:...)."
        elif match and whole and end == match.end() < whole.end():
            doubt = "stops at a comma that may mark thousands."
            hint = "To read the whole number, let the group take it in: ([0-9.,]+)."
        else:
            return
        self._doubted.add(name)
        self._notice(f"The pattern for {name} {doubt} {hint}")


def _json_numbers(line: str) -> dict[str, float]:
    if line.lstrip().startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            found = json.loads(line, parse_int=float)
            return {key: value for key, value in found.items() if isinstance(value, float)}
    return {}


def _number(pattern: re.Pattern[str], line: str) -> float | None:
    """The whole number where the first group begins: `[0-9.]+` alone would read 3e-05 as 3."""
    if match := pattern.search(line):
        return next((_read(line, *span) for span in _numbered(match)), None)
    # Nor must such a pattern pass over a loss that has become nan, or negative.
    unusual: dict[int, str] = {}
    usual = ""
    for index, piece in enumerate(re.split(f"({_UNUSUAL.pattern})", line, flags=_UNUSUAL.flags)):
        if index % 2:
            unusual[len(usual)] = piece
        usual += "1.0" if index % 2 else piece
    match = pattern.search(usual) if unusual else None
    with contextlib.suppress(LookupError, ValueError):
        return float(unusual[_numbered(match)[0][0]]) if match else None
    return None


def _numbered(match: re.Match[str]) -> list[tuple[int, int]]:
    """The groups at which a number begins."""
    spans = (match.span(i) for i, group in enumerate(match.groups(), 1) if group is not None)
    return [span for span in spans if _NUMBER.match(match.string, span[0])]


def _read(line: str, start: int, end: int) -> float:
    """A comma is part of the number only where the group takes it in."""
    if number := _THOUSANDS.match(line, start, end):
        return float(number[0].replace(",", ""))
    if number := _DECIMAL_COMMA.match(line, start, end):
        return float(number[0].replace(",", "."))
    number = _NUMBER.match(line, start)
    assert number
    return float(number[1])
