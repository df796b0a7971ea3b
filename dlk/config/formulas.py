"""The source of a link that is computed from other values, or read from the built datamodule."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dlk.config.expressions import CONSTANTS, Evaluator
from dlk.config.node import Steps
from dlk.errors import Place

_TOKEN = re.compile(
    r"""'[^']*'|"[^"]*"|\d[\w.]*|([A-Za-z_][\w@]*(?:\.(?:-?\d+|[\w@]+))*)(\s*\()?"""
)
_LOOP = re.compile(r"\bfor\b(.*?)\bin\b")
_DEFERRED = re.compile(r"\{=(.*\bdatamodule\..*)\}", re.DOTALL)


class Formula(NamedTuple):
    text: str
    place: Place
    reads: dict[str, Steps]
    """Each path in the text that names a value of the run."""
    attributes: dict[str, str]
    """Each that names an attribute of the datamodule, spelled from the word `datamodule` on."""

    def value(self, values: Mapping[str, Any]) -> Any:
        """The result, given what it reads; or "{=TEXT}", if that must wait for the datamodule."""
        waiting = {p: text for p, value in values.items() if (text := deferred_text(value))}
        if not (waiting or self.attributes):
            return compute(self.text, values, self.place)
        known = {path: f"({waiting.get(path, repr(value))})" for path, value in values.items()}
        return f"{{={_replaced(self.text, (known | self.attributes).__getitem__)}}}"

    @property
    def spelled_out(self) -> str:
        """The text as it would be written beside `root`."""
        paths = {path: ".".join(steps) for path, steps in self.reads.items()}
        paths |= {path: f"root.task.{name}" for path, name in self.attributes.items()}
        return _replaced(self.text, paths.__getitem__)


def deferred_text(value: Any) -> str | None:
    """The formula of a value that waits for the datamodule."""
    found = _DEFERRED.fullmatch(value) if isinstance(value, str) else None
    return found[1] if found else None


def paths_in(text: str) -> list[str]:
    return list(_numbered(text)[1])


def compute(text: str, values: Mapping[str, Any], place: Place) -> Any:
    """Evaluate a formula, given a value for each path in it. A lone path gives its very object."""
    numbered, names = _numbered(text)
    if text.strip("() ") in names:
        return values[text.strip("() ")]
    return Evaluator().result(numbered, {names[path]: values[path] for path in names}, text, place)


@functools.lru_cache(maxsize=1024)
def _numbered(text: str) -> tuple[str, dict[str, str]]:
    """The text with a Python name for each path, as `sizes.0` is none; and those names."""
    names: dict[str, str] = {}
    return _replaced(text, lambda path: names.setdefault(path, f"_{len(names)}")), names


def _replaced(text: str, replace: Callable[[str], str]) -> str:
    no_paths = {*keyword.kwlist, *CONSTANTS, *re.findall(r"\w+", " ".join(_LOOP.findall(text)))}
    return _TOKEN.sub(
        lambda token: token[0] if token[2] or token[1] in {None, *no_paths} else replace(token[1]),
        text,
    )
