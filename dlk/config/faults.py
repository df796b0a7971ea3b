"""Wording and gathering the faults of a config."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from dlk.config.limits import LimitError
from dlk.errors import ConfigError, Diagnostic, NameCollision, Place, printable

MAX_QUOTED_CHARS = 200
MAX_FAILED_STEPS = 500


def error(message: str, place: Place, hint: str = "") -> ConfigError:
    """An error with one fault."""
    return ConfigError(Diagnostic(message, place, hint.strip()))


def quote(value: object) -> str:
    """A user's value on one short line, with nothing in it that a terminal would act on."""
    text = json.dumps(value, ensure_ascii=False)
    if len(text) > MAX_QUOTED_CHARS:
        text = f"{text[: MAX_QUOTED_CHARS // 2]}...{text[-MAX_QUOTED_CHARS // 2 :]}"
    return printable(text)


class Faults:
    """Lets independent steps all run, so that one report holds the faults of each."""

    def __init__(self) -> None:
        self._found: dict[Diagnostic, None] = {}
        self._failed_steps = 0
        self._kind = ConfigError

    def add(self, problem: ConfigError) -> None:
        if isinstance(problem, LimitError):
            raise problem
        if isinstance(problem, NameCollision):
            self._kind = NameCollision
        self._found.update(dict.fromkeys(problem.faults))
        self._failed_steps += 1
        # One mistake fails every point of a grid; visiting them all would only delay the report.
        if self._failed_steps >= MAX_FAILED_STEPS:
            raise LimitError(*self._found)

    @contextmanager
    def gather(self) -> Iterator[None]:
        try:
            yield
        except ConfigError as problem:
            self.add(problem)

    def raise_any(self) -> None:
        if self._found:
            raise self._kind(*self._found)
