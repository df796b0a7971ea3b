"""Lightning's loggers for TensorBoard and MLflow, with their packages checked up front."""

from __future__ import annotations

from pytorch_lightning import loggers

from dlk.extras import require


class TensorBoard(loggers.TensorBoardLogger):
    """Writes to the run's `output` folder, unless `save_dir` names one for the whole sweep."""

    needs = "tensorboard"

    def __init__(self, save_dir: str, name: str = "") -> None:
        super().__init__(save_dir, name, version="", default_hp_metric=False)


class MLflow(loggers.MLFlowLogger):
    """One MLflow run for each attempt. `tracking_uri` defaults to MLflow's own setting."""

    needs = "mlflow"

    def __init__(
        self, experiment_name: str = "dlk", tracking_uri: str | None = None, run_name: str = ""
    ) -> None:
        uri = tracking_uri or require("mlflow", "the mlflow logger").get_tracking_uri()
        super().__init__(experiment_name, run_name or None, uri)
