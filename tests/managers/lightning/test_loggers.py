import pytest


def test_tensorboard_gets_each_validation_and_the_test(lab):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    lab.task["manager"]["logger"] = {"_name": "tensorboard"}
    (result,) = lab.train()
    written = events.EventAccumulator(str(result.path / "output" / result.name)).Reload()
    losses = [row["val_loss"] for row in lab.history(result.path) if "val_loss" in row]
    assert [event.value for event in written.Scalars("val_loss")] == pytest.approx(losses)
    assert written.Scalars("test_loss")[0].value == pytest.approx(result.metrics["test_loss"])


def test_workers_share_a_new_mlflow_store(lab, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("DO_NOT_TRACK", "1")
    mlflow = pytest.importorskip("mlflow")
    pytest.importorskip("alembic")
    uri = f"sqlite:///{lab.path / 'store.db'}"
    lab.task["manager"]["logger"] = {"_name": "mlflow", "config": {"tracking_uri": uri}}
    lab.config["_pruner"] = {"_name": "asha", "config": {"grace": 1}}
    lab.config["root"]["_search"] = {"optimizer.lr": [0.03, 0.05]}
    study = lab.write()
    assert lab.dlk("train", study, "--workers", 2, "_pruner=null").code == 0
    assert lab.dlk("train", study, "--search", "optimizer.lr=[0.03,0.05,0.0]").code == 0

    client = mlflow.MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("dlk").experiment_id])
    by_rate = {run.data.params["task.imodel.optimizer.config.lr"]: run for run in runs}
    states = {rate: run.info.status for rate, run in by_rate.items()}
    assert states == {"0.03": "FINISHED", "0.05": "FINISHED", "0.0": "KILLED"}
    assert by_rate["0.03"].info.run_name == "lr=0.03"
    assert {"train_loss", "val_loss", "test_loss"} <= set(by_rate["0.03"].data.metrics)
