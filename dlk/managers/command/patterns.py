"""The metrics in a line that a script prints."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Mapping

from dlk.errors import Diagnostic
from dlk.managers.base import TrainerFailed, fault_in
from dlk.managers.reports import json_report

_DIGITS = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_NO_DIGITS = r"(?:nan|inf(?:inity)?)\b"
_NUMBER = re.compile(rf"\s*([-+]?(?:{_DIGITS}|{_NO_DIGITS}))", re.IGNORECASE | re.ASCII)
_UNUSUAL = re.compile(
    rf"(?<![\w.])(?:-?{_NO_DIGITS}|-{_DIGITS}|[\d.]+e[-+]?\d+)", re.IGNORECASE | re.ASCII
)
_THOUSANDS = re.compile(r"\s*[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?(?!\d)")
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+")
_GOES_ON = re.compile(r"[-+]?\d+[,_']\d")
_FRAME = re.compile(r"^.*?(\d%\|| \[\d+:[\d:]+(<|, +)[\d?])([^\[\]]*(\[[^\]]*\]|\]|$))")
"""A tqdm bar, up to its closing bracket. What a script prints may follow on the same line."""
_RICH_FRAME = re.compile(r"(━ .*|\d/[\d-]+ +\d+:\d\d:\d\d )•")
"""Lightning's bar where Rich is installed. Its metrics go on in indented lines."""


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

    def __init__(self, patterns: Mapping[str, str], monitor: str) -> None:
        self.patterns = {name: re.compile(pattern) for name, pattern in patterns.items()}
        self.monitor = monitor
        self.was_drawn = False
        """Whether a progress bar has shown the monitor."""
        self._is_rich = False

    def report_in(self, line: str) -> dict[str, float]:
        """A bar's frame, or a line that the next overwrites, holds work in progress and is none."""
        self._is_rich = bool(_RICH_FRAME.search(line)) or (self._is_rich and line[:1] == " ")
        rest = "" if self._is_rich or line.endswith("\r") else _FRAME.sub("", line)
        if rest != line and (pattern := self.patterns.get(self.monitor)):
            self.was_drawn |= bool(pattern.search(line))
        report = {}
        if rest.lstrip().startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                report = json_report(json.loads(rest, parse_int=float), self.monitor, "its output")
        for name, pattern in self.patterns.items():
            if (match := pattern.search(rest)) and (spans := _numbered(match)):
                _refuse_doubt(name, match, spans)
                report[name] = _read(rest, *spans[0])
            elif not match and (value := _unusual_number(pattern, rest)) is not None:
                report[name] = value
        return report


def _refuse_doubt(name: str, match: re.Match[str], spans: list[tuple[int, int]]) -> None:
    """Fail the run, unless it is clear which number a pattern means."""
    line, ((start, end), *others) = match.string, spans
    longer = _GOES_ON.match(line, start)
    if any(other > end for other, _ in others):
        doubt = "has several groups with a number. Write the others as (?:...)."
    elif longer and end == match.end() < longer.end():
        doubt = (
            "stops at a comma or a like mark, which may be part of the number. To read a comma, "
            "take it into the group, as in ([0-9.,]+). To end there, put the mark after it."
        )
    else:
        return
    raise TrainerFailed(f'in "{line[:200]}", the pattern for {name} {doubt}')


def _unusual_number(pattern: re.Pattern[str], line: str) -> float | None:
    """A pattern such as `[0-9.]+` must not pass over a loss that has become nan, or negative."""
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
    """The whole number where a group begins, as in 3e-05. A comma counts only inside the group."""
    if number := _THOUSANDS.match(line, start, end):
        return float(number[0].replace(",", ""))
    if number := _DECIMAL_COMMA.match(line, start, end):
        return float(number[0].replace(",", "."))
    number = _NUMBER.match(line, start)
    assert number
    return float(number[1])
