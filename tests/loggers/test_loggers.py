"""Each run is one entry in each dashboard, read back with the real library."""

import json
import struct
from pathlib import Path

import pytest

from dlk import SweepFailed

CURVE = """
import os

def curve(level, output):
    for step, loss in enumerate([3, 1, 2], 1):
        if step == 3 and os.path.exists("break"):
            raise OSError("it broke")
        yield {"step": step, "val_loss": level + loss}
    yield {"test_loss": 7}
"""
BREAKER = """
import os, dlk, pytorch_lightning as pl

@dlk.register("callback", "breaker")
class Breaker(pl.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        assert module.logger.experiment
        if trainer.global_step == 9 and os.path.exists("break"):
            raise OSError("it broke")
"""


class TensorBoard:
    def __init__(self, lab):
        self.events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
        self.block = {"_name": "tensorboard"}

    def read(self, run):
        from tensorboard.plugins.hparams.metadata import parse_session_start_info_plugin_data

        (folder,) = {file.parent for file in run.path.rglob("events.out.*")}
        assert folder.name == run.name
        written = self.events.EventAccumulator(str(folder)).Reload()
        (content,) = written.PluginTagToContent("hparams").values()
        values = parse_session_start_info_plugin_data(content).hparams
        curves = {tag: [e.value for e in written.Scalars(tag)] for tag in written.Tags()["scalars"]}
        return {key: value.number_value for key, value in values.items()}, curves


class MLflow:
    def __init__(self, lab):
        self.mlflow = pytest.importorskip("mlflow")
        pytest.importorskip("alembic")
        self.uri = f"sqlite:///{lab.path / 'store.db'}"
        self.block = {"_name": "mlflow", "config": {"tracking_uri": self.uri}}

    def entries(self):
        self.client = self.mlflow.MlflowClient(self.uri)
        return self.client.search_runs([self.client.get_experiment_by_name("dlk").experiment_id])

    def read(self, run):
        (entry,) = self.entries()
        assert (entry.info.run_name, entry.info.status) == (run.name, "FINISHED")
        histories = (
            self.client.get_metric_history(entry.info.run_id, k) for k in entry.data.metrics
        )
        curves = {h[0].key: [m.value for m in sorted(h, key=lambda m: m.step)] for h in histories}
        return {key: float(entry.data.params[key]) for key in run.params}, curves


class WandB:
    def __init__(self, lab):
        pytest.importorskip("wandb")
        self.block = {"_name": "wandb"}

    def read(self, run):
        """As its server does, it keeps a step's first row, and what came before a resumed run."""
        from wandb.proto.wandb_internal_pb2 import Record

        ids, values, rows = set(), {}, {}
        for file in sorted(
            run.path.rglob("offline-run-*/*.wandb"), key=lambda f: f.stat().st_mtime
        ):
            is_first = True
            for record in map(Record.FromString, self.records(file.read_bytes())):
                if record.HasField("run"):
                    rows = rows if record.run.resume or not is_first else {}
                    is_first = False
                    ids.add((record.run.run_id, record.run.display_name))
                    values |= {item.key: item.value_json for item in record.run.config.update}
                row = {
                    i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item
                }
                rows.setdefault(row.get("_step"), row)
        assert [name for _, name in ids] == [run.name]
        keys = {key for row in rows.values() for key in row}
        curves = {key: [row[key] for row in rows.values() if key in row] for key in keys}
        return {key: json.loads(values[key]) for key in run.params}, curves

    @staticmethod
    def records(log):
        """LevelDB's log format, after a header of seven bytes."""
        at, record = 7, b""
        while at < len(log):
            _, size, kind = struct.unpack_from("<IHB", log, at)
            record, at = record + log[at + 7 : at + 7 + size], at + 7 + size
            at += -at % 32768 if -at % 32768 < 7 else 0
            if kind in (1, 4):
                yield record
                record = b""


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(monkeypatch, tmp_path):
    variables = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}
    variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    variables |= {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CACHE", "CONFIG", "DATA")}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def use_function(lab, logger):
    Path("curves.py").write_text(CURVE)
    config = {"function": "curves.curve", "args": {"level": 0}}
    lab.config["root"]["config"] = {"save_dir": "runs"}
    lab.config["root"]["task"] = {
        "manager": {"_name": "function", "config": config, "logger": logger}
    }


def broken_and_resumed(lab, axis):
    Path("break").touch()
    with pytest.raises(SweepFailed, match="it broke"):
        lab.train(search=[axis])
    Path("break").unlink()
    (run,) = lab.train(search=[axis])
    assert not lab.record(run.path)["notices"]
    return run


@pytest.mark.parametrize("kind", [TensorBoard, MLflow, WandB])
def test_a_resumed_function_is_one_entry_with_its_searched_values(lab, kind):
    dashboard = kind(lab)
    use_function(lab, dashboard.block)
    run = broken_and_resumed(lab, "manager.args.level=[10]")
    values, curves = dashboard.read(run)
    assert values == {"manager.args.level": 10}
    assert (curves["val_loss"], curves["result/val_loss"]) == ([13, 11, 12], [11])
    assert curves["test_loss"] == [7] and not any((run.path / "output").iterdir())


@pytest.mark.parametrize("kind", [TensorBoard, MLflow, WandB])
def test_a_resumed_lightning_run_is_one_entry_with_each_validation_once(lab, kind):
    dashboard = kind(lab)
    lab.plugin(BREAKER)
    lab.task["manager"] |= {"logger": dashboard.block, "callback": {"_name": "breaker"}}
    lab.task["manager"]["config"] |= {"max_epochs": 3, "checkpoint_steps": 6}
    run = broken_and_resumed(lab, "optimizer.lr=[0.25]")
    values, curves = dashboard.read(run)
    assert values == {"optimizer.lr": 0.25} and "from step 6" in (run.path / "log.txt").read_text()
    losses = [row["val_loss"] for row in lab.history(run.path) if "val_loss" in row]
    assert curves["val_loss"] == pytest.approx(losses)
    assert curves["test_loss"] == pytest.approx([run.metrics["test_loss"]])


@pytest.mark.slow
def test_workers_share_a_new_mlflow_store(lab):
    dashboard = MLflow(lab)
    lab.task["manager"]["logger"] = dashboard.block
    lab.config["_pruner"] = {"_name": "asha", "config": {"grace": 1}}
    lab.config["root"]["_search"] = {"optimizer.lr": [0.03, 0.05]}
    study = lab.write()
    assert lab.dlk("train", study, "--workers", 2, "_pruner=null").code == 0
    assert lab.dlk("train", study, "--search", "optimizer.lr=[0.03,0.05,0.0]").code == 0
    assert lab.dlk("train", study, "--only", "lr=0.03", "manager.max_epochs=3").code == 0
    assert lab.dlk("train", study, "--debug").code == 0

    states = [
        (e.data.params["task.imodel.optimizer.config.lr"], e.info.status)
        for e in dashboard.entries()
    ]
    assert sorted(states) == [("0.0", "KILLED"), ("0.03", "FINISHED"), ("0.05", "FINISHED")]


def test_any_of_lightnings_loggers_follows_any_manager(lab):
    use_function(lab, {"_name": "pytorch_lightning.loggers.CSVLogger"})
    (run,) = lab.train()
    (file,) = run.path.rglob("metrics.csv")
    assert len(file.read_text().splitlines()) == 1 + 4 + 1


def test_a_logger_that_fails_costs_no_run(lab):
    use_function(lab, TensorBoard(lab).block | {"config": {"save_dir": "curves.py"}})
    (run,) = lab.train()
    assert run.state == "done" and "A logger failed" in lab.record(run.path)["notices"][0]
