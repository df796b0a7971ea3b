"""The one way that a config names parameters: in optimizer groups, `freeze` and `reinit`."""

from __future__ import annotations

from collections.abc import Iterable
from fnmatch import fnmatchcase


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern, a glob, matches whole dotted steps anywhere in a parameter's name."""
    return any(fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*") for pattern in patterns)


def describe_unmatched(patterns: Iterable[str], names: list[str]) -> str:
    """Say which patterns match none of the names, or return "" if each matches some."""
    idle = [pattern for pattern in patterns if not any(matches(n, [pattern]) for n in names)]
    if not idle:
        return ""
    shown = names if len(names) <= 12 else [*names[:6], "...", *names[-6:]]
    return f"no parameter matches {', '.join(map(repr, idle))}; there are: {', '.join(shown)}"
