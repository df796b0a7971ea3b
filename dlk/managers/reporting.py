"""The base of the managers whose trainer reports as it goes: `command` and `function`."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from dlk.errors import did_you_mean
from dlk.managers.base import BaseManager, TrainerFailed
from dlk.managers.reports import Report, Reports
from dlk.runs import scoring
from dlk.runs.context import Pruned

Score = (
    Literal["best", "last", "mean"]
    | Annotated[dict[Literal["last"], PositiveInt], Field(min_length=1)]
)
SCORE_ASIDE = {"score": "best"}
"""For `check_arguments`: whatever its score, a run is the same run."""


class ReportingManager(BaseManager):
    """Runs the trainer once, and makes the run's result of its reports."""

    passes_text_on = True
    score: Score

    def fit(self, model: None = None, datamodule: None = None) -> None:
        context, monitor = self.context, self.context.record.monitor
        context.folder.output_dir.mkdir(exist_ok=True)
        self.reports = reports = Reports(context)
        if not reports.notes.is_cut:
            try:
                final = self.train()
                reports.notes.is_cut = False
                reports.close(final)
            except Pruned:
                reports.note_cut(True)
        notes, objective = reports.notes, context.record.objective
        metrics = scoring.result(context.history, notes, objective, self.score)
        context.keep_metrics(metrics)
        if notes.is_cut:
            raise Pruned
        if monitor not in metrics:
            names = dict.fromkeys([*reports.names(), *metrics])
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

    def consult_pruner(self) -> None:
        """Raise `Pruned` if the pruner ends the run. One that has no score is left to its end."""
        if not (self.reports.notes.repeat and self.score == "best"):
            self.context.consult_pruner()

    def variables(self) -> dict[str, str]:
        """What the trainer finds in its environment."""
        context = self.context
        pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        ours = {"DLK_OUTPUT": str(context.folder.output_dir), "DLK_SEED": str(context.seed)}
        return dict.fromkeys(pools, str(context.record.threads)) | ours
