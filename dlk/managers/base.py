"""What dlk asks of a manager: two methods, and any of the hooks in `registry/hooks.py`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, runtime_checkable

from dlk.errors import Fault
from dlk.registry.blueprint import Settings
from dlk.runs.context import RunContext


@runtime_checkable
class Manager(Protocol):
    """Trains one run. A constructor parameter annotated `RunContext` receives that run."""

    def fit(self, model: Any, datamodule: Any) -> Any:
        """Train, going on from what an earlier attempt left. Parts that a config lacks are None."""

    def test(self, model: Any, datamodule: Any) -> Any:
        """Return metrics for `metrics.json`: a mapping, a list of them, or None."""


def fault_in(parameter: str, message: str, hint: str = "") -> Fault:
    """A fault in one of a manager's parameters, to be shown at that line."""
    return Fault(f"{parameter}: {message}", hint=hint, key=f"task.manager.config.{parameter}")


def check_monitor(context: RunContext, metrics: Mapping[str, float]) -> None:
    """A monitor that the config chose must be among the metrics; the default need not be."""
    if context.record.monitor in metrics:
        return
    if metrics and context.record.monitor != Settings.monitor:
        context.score(metrics)
    context.notice(
        f'No "{context.record.monitor}" was reported, so nothing is ranked by it. '
        f"Reported: {', '.join(metrics) or 'nothing'}. The key monitor of root.config chooses."
    )
