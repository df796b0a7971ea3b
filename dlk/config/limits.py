"""How much a config may ask for. Past any of these it is refused at once."""

from __future__ import annotations

from dlk.errors import ConfigError, Diagnostic, Place

MAX_RUNS = 100_000
MAX_FILE_BYTES = 4_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 64
MAX_UNQUOTED_CHARS = 10_000
MAX_PRESET_USES = 5_000
MAX_LINKS = 5_000
MAX_EXPRESSION_CHARS = 10_000
MAX_EXPRESSION_STEPS = 500_000
MAX_PLAN_BYTES = 1_000_000_000


class LimitError(ConfigError):
    """A limit was passed. Unlike other faults it ends the work, which would only pass it again."""


def check_runs(count: int, place: Place) -> None:
    """Refuse a sweep of more than MAX_RUNS runs."""
    if count > MAX_RUNS:
        shown = f"{count:,}" if count < 10**18 else "more than 10^18"
        message = f"this search makes {shown} runs; the limit is {MAX_RUNS:,}."
        hint = "Use fewer values, or distributions with a _sampler."
        raise LimitError(Diagnostic(message, place, hint))


def check_plan_size(count: int, size: int, place: Place) -> None:
    """Refuse `count` runs of `size` bytes each, if they pass MAX_PLAN_BYTES together."""
    if count * size > MAX_PLAN_BYTES:
        message = f"{count:,} runs of this size pass the limit of {MAX_PLAN_BYTES:,} bytes."
        raise LimitError(Diagnostic(message, place, "Move large data to a file."))


def check_depth(depth: int, place: Place) -> None:
    """Refuse nesting past MAX_DEPTH levels."""
    if depth > MAX_DEPTH:
        raise LimitError(Diagnostic(f"nested too deeply; the limit is {MAX_DEPTH} levels.", place))
