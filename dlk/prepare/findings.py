"""The faults that the checks find, each placed on the line that caused it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from dlk.config import PlannedRun
from dlk.errors import ConfigError, Diagnostic
from dlk.registry.component import Steps


class Findings:
    def __init__(self) -> None:
        self.faults: list[Diagnostic] = []
        self._results: dict[Hashable, tuple[Any, list[Diagnostic]]] = {}

    def attempt(self, run: PlannedRun, path: Steps, check: Callable[..., Any], *args: Any) -> Any:
        """The check's result; or None, if it raises, and a fault at `path`."""
        try:
            return check(*args)
        except Exception as error:
            self.faults += _as_faults(error, run, path)
            return None

    def once(
        self, run: PlannedRun, path: Steps, key: Hashable, check: Callable[..., Any], *args: Any
    ) -> Any:
        """As `attempt`, but only for the first run that comes with this key."""
        if (path, key) not in self._results:
            before = len(self.faults)
            self._results[path, key] = self.attempt(run, path, check, *args), self.faults[before:]
        result, faults = self._results[path, key]
        self.faults += faults
        return result

    def in_order(self) -> list[Diagnostic]:
        return sorted(self.faults, key=_by_place)


def placed(run: PlannedRun, faults: Iterable[Diagnostic]) -> list[Diagnostic]:
    return [fault._replace(place=run.place(fault.path), path=()) for fault in faults]


def _by_place(fault: Diagnostic) -> tuple[str, int]:
    return (fault.place.file, fault.place.line or 0) if fault.place else ("", 0)


def _as_faults(error: Exception, run: PlannedRun, path: Steps) -> list[Diagnostic]:
    if not isinstance(error, ConfigError):
        kind = "" if type(error) is ValueError else f"{type(error).__name__}: "
        return [Diagnostic(f"{path[-1]}: {kind}{error}", run.place(path))]
    faults = []
    for fault in error.faults:
        at = fault.path or _named_in(fault, run, path)
        if fault.place and fault.place.line is None:
            fault = fault._replace(message=f"{fault.place}: {fault.message}", place=None)
        faults.append(fault._replace(place=fault.place or run.place(at)))
    return faults


def _named_in(fault: Diagnostic, run: PlannedRun, path: Steps) -> Steps:
    """A user's manager may begin its message with the parameter at fault, as in "image: ..."."""
    key = fault.message.partition(":")[0].split(".")
    written = run.root.get("task", {}).get("manager", {}).get("config", {})
    return (*path, "config", *key) if path == ("task", "manager") and key[0] in written else path
