"""The built-in loggers as Lightning's own, so that a module's `self.logger` is what it expects.

Each takes the parameters of its namesake in `dlk/loggers/`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from lightning_fabric.utilities.logger import _convert_params, _flatten_dict
from pytorch_lightning import loggers
from pytorch_lightning.utilities import rank_zero_only

from dlk.loggers import mlflow, tensorboard, wandb
from dlk.runs.context import RunContext
from dlk.runs.folder import Row


def _is_writer() -> bool:
    return not getattr(rank_zero_only, "rank", 0)


@dataclass
class _Closer:
    """Lightning writes the rows, but calls every early end a failure, and ends after each stage."""

    end: Callable[[str], None]

    def add(self, row: Row) -> None:
        pass


class LightningTensorBoard(loggers.TensorBoardLogger):
    needs = "tensorboard"

    def __init__(self, context: RunContext, save_dir: str, name: str = "") -> None:
        super().__init__(save_dir, name, version="", default_hp_metric=False)
        self._context = context

    @property
    def experiment(self) -> Any:
        if self._experiment is not None or not _is_writer():
            return super().experiment
        self._kwargs["purge_step"] = self._context.resumed_step
        writer: Any = super().experiment
        writer.file_writer.add_summary(tensorboard.searched_values(self._context))
        return writer


class LightningMLflow(loggers.MLFlowLogger):
    needs = "mlflow"

    def __init__(
        self,
        context: RunContext,
        experiment_name: str = "dlk",
        tracking_uri: str | None = None,
        run_name: str = "",
    ) -> None:
        self._entry = mlflow.MLflow(context, experiment_name, tracking_uri, run_name)
        super().__init__(experiment_name, run_name or None, self._entry.uri)

    @property
    def experiment(self) -> Any:
        if self._run_id is None and _is_writer():
            self._entry.open(())
            self._run_id = self._entry.run_id
            self._entry.context.loggers.append(_Closer(self._entry.close))
        return super().experiment

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        if self.experiment:
            self._entry.write_params(_flatten_dict(_convert_params(params)))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.experiment:
            self._entry.write(metrics, step or 0)

    def finalize(self, status: str = "success") -> None:
        pass


class LightningWandB(loggers.WandbLogger):
    """Each attempt is a folder, under the run's one id: a module may have logged media there."""

    needs = "wandb"

    def __init__(
        self,
        context: RunContext,
        save_dir: str,
        name: str = "",
        project: str = "dlk",
        entity: str | None = None,
    ) -> None:
        self._entry = wandb.WandB(context, save_dir, name, project, entity)
        super().__init__(name, save_dir, project=project)

    @property
    def experiment(self) -> Any:
        if self._experiment is None and _is_writer():
            self._experiment = self._entry.start(resumes=self._entry.context.record.attempts > 1)
            self._entry.context.loggers.append(_Closer(self._entry.close))
        return super().experiment

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.experiment:
            position = {} if step is None else {"trainer/global_step": step}
            self._entry.write({**metrics, **position}, step or 0)
