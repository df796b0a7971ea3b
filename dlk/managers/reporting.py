"""The base of the managers whose trainer reports as it goes: `command` and `function`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dlk.errors import did_you_mean
from dlk.managers.base import BaseManager, TrainerFailed
from dlk.managers.reports import Report, Reports
from dlk.runs.context import Pruned


class ReportingManager(BaseManager):
    """Runs the trainer once, and makes the run's result of its reports."""

    @classmethod
    def gpus_wanted(cls, arguments: Mapping[str, Any]) -> int:
        return int(arguments.get("gpus", 1))

    def fit(self, model: None = None, datamodule: None = None) -> None:
        context, monitor = self.context, self.context.record.monitor
        context.folder.output_dir.mkdir(exist_ok=True)
        self.reports = reports = Reports(context)
        try:
            final = self.train()
        except Pruned:
            context.keep_metrics(reports.best(is_cut=True))
            raise
        if not reports.conclude(final):
            names = dict.fromkeys([*reports.names(), *final])
            raise TrainerFailed(
                f'it ended without reporting the monitor, "{monitor}". '
                f"{did_you_mean(monitor, names)}It reported: {', '.join(names) or 'nothing'}."
                f"{self.why_unreported()}"
            )

    def train(self) -> Report:
        """Run the trainer, add to `reports`, and return the result that it gives itself, if any."""
        raise NotImplementedError

    def why_unreported(self) -> str:
        """What else may help to find out why the monitor is missing."""
        return ""

    def variables(self) -> dict[str, str]:
        """What the trainer finds in its environment."""
        context, pools = (
            self.context,
            ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"),
        )
        ours = {"DLK_OUTPUT": str(context.folder.output_dir), "DLK_SEED": str(context.seed)}
        return dict.fromkeys(pools, str(context.record.threads)) | ours
