"""The limits of a config, and how its faults are worded and gathered."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from dlk.errors import ConfigError, Diagnostic, NameCollision, Place, printable

MAX_RUNS = 100_000
MAX_STAGES = 32
MAX_FILE_BYTES = 4_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 64
MAX_UNQUOTED_CHARS = 10_000
MAX_PRESET_USES = 5_000
MAX_LINKS = 5_000
MAX_EXPRESSION_CHARS = 10_000
MAX_EXPRESSION_STEPS = 500_000
MAX_PLAN_BYTES = 1_000_000_000
MAX_QUOTED_CHARS = 200
MAX_FAILED_STEPS = 500


class LimitError(ConfigError):
    """A limit was passed. Unlike other faults it ends the work, which would only pass it again."""


def past_limit(message: str, place: Place, hint: str = "") -> LimitError:
    return LimitError(Diagnostic(message, place, hint))


def check_runs(count: int, place: Place) -> None:
    """Refuse a sweep of more than MAX_RUNS runs."""
    if count > MAX_RUNS:
        shown = f"{count:,}" if count < 10**18 else "more than 10^18"
        message = f"this search makes {shown} runs; the limit is {MAX_RUNS:,}."
        hint = "Use fewer values, or distributions with a _sampler."
        raise past_limit(message, place, hint)


def check_plan_size(count: int, size: int, place: Place) -> None:
    """Refuse `count` runs of `size` bytes each, if they pass MAX_PLAN_BYTES together."""
    if count * size > MAX_PLAN_BYTES:
        message = f"{count:,} runs of this size pass the limit of {MAX_PLAN_BYTES:,} bytes."
        raise past_limit(message, place, "Move large data to a file.")


def check_depth(depth: int, place: Place) -> None:
    """Refuse nesting past MAX_DEPTH levels."""
    if depth > MAX_DEPTH:
        raise past_limit(f"nested too deeply; the limit is {MAX_DEPTH} levels.", place)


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
