"""Lightning's loggers for TensorBoard and MLflow, with their packages checked up front."""

from __future__ import annotations

import re
import sys
from typing import Any

import filelock
from pytorch_lightning import loggers
from pytorch_lightning.utilities import rank_zero_only

from dlk.runs.context import RunContext


class TensorBoard(loggers.TensorBoardLogger):
    """Writes to the run's `output` folder, unless `save_dir` names one for the whole sweep."""

    needs = "tensorboard"

    def __init__(self, save_dir: str, name: str = "") -> None:
        super().__init__(save_dir, name, version="", default_hp_metric=False)


class MLflow(loggers.MLFlowLogger):
    """One MLflow run for each attempt. `tracking_uri` defaults to MLflow's own setting."""

    needs = "mlflow"

    def __init__(
        self,
        context: RunContext,
        experiment_name: str = "dlk",
        tracking_uri: str | None = None,
        run_name: str = "",
    ) -> None:
        import mlflow

        self._values = context.record.values
        uri = tracking_uri or mlflow.get_tracking_uri()
        # Workers that create the store's tables, or the experiment, together fail each other.
        with filelock.FileLock(context.folder.path.parent / ".mlflow.lock"):
            super().__init__(experiment_name, run_name or None, uri)
            if self._mlflow_client.get_experiment_by_name(experiment_name) is None:
                self._mlflow_client.create_experiment(experiment_name)

    @rank_zero_only
    def log_graph(self, *args: Any, **kwargs: Any) -> None:
        """Lightning calls this as training starts, whether or not the model has hyperparameters."""
        self.log_hyperparams({re.sub(r"[^\w. -]", "_", k): v for k, v in self._values.items()})

    @rank_zero_only
    def finalize(self, status: str = "success") -> None:
        # Lightning calls every early end a failure, a pruner's and a signal's too.
        was_stopped = status == "failed" and not isinstance(sys.exception(), Exception | None)
        super().finalize("KILLED" if was_stopped else status)
