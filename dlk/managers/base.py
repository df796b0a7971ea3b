"""What managers share. One has `fit` and `test`, and any of the hooks in `registry/hooks.py`."""

from __future__ import annotations

from collections.abc import Mapping

from dlk.errors import Fault
from dlk.registry.blueprint import Settings
from dlk.runs.context import RunContext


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
