"""What dlk raises, and how a mistake is described: where, what, and what to do next."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from dlk.credentials import redact


class Place(NamedTuple):
    """A line of a file, or a source without lines such as the command line."""

    file: str
    line: int | None = None

    def __str__(self) -> str:
        return self.file if self.line is None else f"{self.file}:{self.line}"


class Diagnostic(NamedTuple):
    """One mistake, or one warning."""

    message: str
    place: Place | None = None
    hint: str = ""
    path: tuple[str, ...] = ()
    """The value under `root` that is at fault. Only the plan can turn that into a `place`."""

    @classmethod
    def at(cls, path: str | Sequence[str], message: str, hint: str = "") -> Diagnostic:
        """A mistake in the value at a path under `root`, given as dotted text or as steps."""
        steps = path.split(".") if isinstance(path, str) else path
        return cls(message, hint=hint.strip(), path=tuple(steps))

    def __str__(self) -> str:
        text = f"{self.place}: {self.message}" if self.place else self.message
        lines = redact(f"{text}\n  {self.hint}" if self.hint else text).split("\n")
        return "\n".join(map(printable, lines))

    def as_warning(self) -> Diagnostic:
        return self._replace(message=f"warning: {self.message}")


class ConfigError(ValueError):
    """A bad config, data file or flag, found before anything trained. Holds each fault once."""

    def __init__(self, *faults: Diagnostic | str) -> None:
        unique = dict.fromkeys(Diagnostic(f) if isinstance(f, str) else f for f in faults)
        self.faults = list(unique)
        super().__init__(*self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


class NameCollision(ConfigError, NameError):
    """Two runs would share one folder."""


class SweepFailed(RuntimeError):
    """Some runs failed; the others still ran. `records` holds every run's outcome."""

    def __init__(self, message: str, records: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.records = list(records)

    @classmethod
    def of(cls, records: Sequence[Any], obstacles: Sequence[str] = ()) -> SweepFailed:
        """`obstacles` say which stages could not go on."""
        failed = [record for record in records if record.state == "failed"]
        count = [f"{len(failed)} of {len(records)} runs failed"] if failed else []
        causes = "".join(f"\n  {record.name}: {record.error}" for record in failed[:10])
        return cls("; ".join([*count, *obstacles]) + (causes and f":{causes}"), records)

    @property
    def summary(self) -> str:
        return str(self).partition("\n")[0].removesuffix(":")


def describe(error: BaseException) -> str:
    is_ours = type(error).__module__.startswith("dlk.")
    text = str(error) if is_ours else f"{type(error).__name__}: {error}"
    if "Expected more than 1 value per channel" in text:  # torch's words name no cure
        text += ". Batch normalisation got a batch of one row: give the datamodule drop_last: true"
    return str(redact(text))


def did_you_mean(word: str, valid: Iterable[str]) -> str:
    """Return 'Did you mean "x"? ' for the nearest valid name, or "" if none is near."""
    by_lower = {name.lower(): name for name in valid}
    nearest = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f'Did you mean "{by_lower[nearest[0]]}"? ' if nearest else ""


def printable(text: str) -> str:
    """Users' text, with whatever a terminal would obey spelled out."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def some(names: Sequence[str]) -> str:
    """The first two, and how many more there are."""
    more = f" and {len(names) - 2:,} more" if len(names) > 2 else ""
    return f"{', '.join(names[:2])}{more}"
