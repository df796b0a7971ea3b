"""The `mlflow` logger."""

from __future__ import annotations

import re
import time
from collections.abc import Mapping, Sequence

from dlk.files import file_lock
from dlk.loggers.base import Logger
from dlk.runs.context import RunContext
from dlk.runs.folder import Row

_STATUS = {"done": "FINISHED", "failed": "FAILED"}
_BATCH, _LONGEST_VALUE = 100, 250


class MLflow(Logger):
    """One MLflow run for each run. `tracking_uri` defaults to MLflow's own setting."""

    needs = "mlflow"
    for_lightning = "dlk.managers.lightning.loggers:LightningMLflow"

    def __init__(
        self,
        context: RunContext,
        experiment_name: str = "dlk",
        tracking_uri: str | None = None,
        run_name: str = "",
    ) -> None:
        import mlflow

        super().__init__(context)
        self.uri = tracking_uri or mlflow.get_tracking_uri()
        # Workers that create the store's tables, or the experiment, together fail each other.
        with file_lock(context.folder.path.parent / ".mlflow.lock"):
            client = self._client = mlflow.MlflowClient(self.uri)
            found = client.get_experiment_by_name(experiment_name)
            experiment = found.experiment_id if found else client.create_experiment(experiment_name)
        self._experiment, self._name = experiment, run_name or None

    def open(self, kept: Sequence[Row]) -> None:
        from mlflow.tracking.context.registry import resolve_tags

        context, client, experiment = self.context, self._client, self._experiment
        tag = context.folder.lasting_id()
        earlier = client.search_runs([experiment], f"tags.`dlk.id` = '{tag}'")
        if earlier:
            run = earlier[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = resolve_tags({"dlk.id": tag})
            run = client.create_run(experiment, tags=tags, run_name=self._name)
        self.run_id, self._params = run.info.run_id, dict(run.data.params)
        histories = (client.get_metric_history(self.run_id, key) for key in run.data.metrics)
        self._written = {(m.key, m.step, m.value) for each in histories for m in each}
        values = context.record.values | context.record.params
        self.write_params({re.sub(r"[^\w. -]", "_", key): value for key, value in values.items()})

    def write_params(self, values: Mapping[str, object]) -> None:
        """MLflow lets none change, so a new value, such as a larger budget, becomes a tag."""
        from mlflow.entities import Param, RunTag

        texts = [(key, str(value)[:_LONGEST_VALUE]) for key, value in values.items()]
        for start in range(0, len(texts), _BATCH // 2):
            some = texts[start : start + _BATCH // 2]
            self._client.log_batch(
                self.run_id,
                params=[Param(key, text) for key, text in some if key not in self._params],
                tags=[
                    RunTag(key, text) for key, text in some if self._params.get(key, text) != text
                ],
            )
        self._params = dict(texts) | self._params

    def write(self, metrics: Mapping[str, float], step: int) -> None:
        """MLflow forgets nothing, so what a resumed run repeats is left out."""
        from mlflow.entities import Metric

        now, new = int(time.time() * 1000), []
        for name, value in metrics.items():
            key = re.sub(r"[^a-zA-Z0-9_/. -]+", "", name)
            if not isinstance(value, str) and (key, step, float(value)) not in self._written:
                new.append(Metric(key, float(value), now, step))
        if new:
            self._client.log_batch(self.run_id, metrics=new)

    def close(self, state: str) -> None:
        self._client.set_terminated(self.run_id, _STATUS.get(state, "KILLED"))
