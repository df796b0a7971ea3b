import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import dlk
from dlk.cli.predict import predict
from dlk.data.basic import Basic

REPOSITORY = Path(__file__).parents[1]
CUSTOMERS = REPOSITORY / "configs" / "samples" / "customers.csv"

OWN_MODULES = (Path(__file__).parent / "sources/predict_own_modules.py").read_text()


def trained(folder, imodel, label="outcome", **extra):
    """Train on a copy of the data, delete that, and move the sweep."""
    data = shutil.copy(CUSTOMERS, folder / "data.csv")
    root = {
        "_name": "run",
        "config": {"save_dir": str(folder / "before"), "data_path": str(data)},
        "task": {
            "datamodule": {"_name": "basic", "config": {"label": label, "predict_batch_size": 64}},
            "manager": {"_name": "lightning", "config": {"max_epochs": 3}},
            "imodel": imodel,
        },
    }
    dlk.Train({"root": root, **extra}).run()
    data.unlink()
    return (folder / "before").rename(folder / "après") / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    imodel = {"_name": "classifier", "model": {"_name": "mlp", "config": {"dropout": 0.3}}}
    return trained(tmp_path_factory.mktemp("run"), imodel)


def test_a_moved_run_predicts_what_it_was_tested_on(run):
    test = Basic.read(str(CUSTOMERS), {"label": "outcome"})["test"]
    rows = dlk.Predict(run).run(test.drop(columns="outcome"))
    accuracy = (test.outcome == [row["prediction"] for row in rows]).mean()
    assert accuracy == pytest.approx(
        json.loads((run / "metrics.json").read_text())["test_accuracy"]
    )
    assert all(max(row["scores"], key=row["scores"].get) == row["prediction"] for row in rows)


def test_files_frames_and_dicts_give_the_same_rows_in_order(run):
    predictor, frame = dlk.Predict(run.parent), pd.read_csv(CUSTOMERS)
    rows = predictor.run(CUSTOMERS)
    assert len(rows) == 400
    assert predictor.run(frame) == predictor.run(frame.to_dict("records")) == rows
    alone = predictor.run([frame.iloc[399].to_dict()])
    assert alone[0]["scores"] == pytest.approx(rows[399]["scores"], abs=1e-5)
    assert predictor.run([]) == []


def test_the_command_writes_json_lines_to_stdout_or_a_file(run, tmp_path, capfd):
    predict(str(run), CUSTOMERS)
    predict(str(run), CUSTOMERS, tmp_path / "out.jsonl")
    printed = capfd.readouterr().out
    assert printed == (tmp_path / "out.jsonl").read_text()
    assert [json.loads(line) for line in printed.splitlines()] == dlk.Predict(run).run(CUSTOMERS)


def test_bad_input_leaves_the_old_output_as_it_was(run, tmp_path):
    bad, output = tmp_path / "bad.csv", tmp_path / "out.jsonl"
    bad.write_text(CUSTOMERS.read_text() + "1,2022-01-01,plus,old,40,1,no,left\n")
    output.write_text("old")
    with pytest.raises(dlk.ConfigError, match=r'bad\.csv:402: column "age" holds "old"'):
        predict(str(run), bad, output)
    with pytest.raises(dlk.ConfigError, match="input too"):
        predict(str(run), bad, bad)
    assert output.read_text() == "old"
    assert sorted(tmp_path.iterdir()) == [bad, output]


@pytest.mark.slow
def test_a_regressor_predicts_in_the_labels_units(tmp_path):
    run = trained(tmp_path, {"_name": "regressor", "model": {"_name": "mlp"}}, "monthly_bill")
    values = pd.Series([row["prediction"] for row in dlk.Predict(run).run(CUSTOMERS)])
    assert values.mean() == pytest.approx(pd.read_csv(CUSTOMERS).monthly_bill.mean(), rel=0.1)


@pytest.mark.slow
def test_an_own_module_predicts_only_with_a_predict_step(tmp_path):
    plugin = tmp_path / "predict_test_modules.py"
    plugin.write_text(OWN_MODULES)
    runs = {}
    for name in ("silent", "speaking"):
        (tmp_path / name).mkdir()
        imodel = {"_name": f"predict_test_{name}"}
        runs[name] = trained(tmp_path / name, imodel, _plugins=[str(plugin)])
    with pytest.raises(dlk.ConfigError, match="Silent has no predict_step"):
        dlk.Predict(runs["silent"])
    rows = dlk.Predict(runs["speaking"]).run(CUSTOMERS)
    assert rows == [{"prediction": number} for number in range(1000, 1400)]


def test_the_example_study_learns(tmp_path, monkeypatch):
    shutil.copytree(CUSTOMERS.parent, tmp_path / "configs" / "samples")
    monkeypatch.chdir(tmp_path)
    dlk.Train(str(REPOSITORY / "configs" / "tables.hjson")).run()
    rows = dlk.Predict("runs/tables").run(CUSTOMERS)
    assert (pd.read_csv(CUSTOMERS).outcome == [row["prediction"] for row in rows]).mean() > 0.8
