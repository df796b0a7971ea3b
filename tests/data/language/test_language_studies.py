"""Each example study in miniature, from raw files to predictions."""

import json
import shutil
from pathlib import Path

import hjson
import pytest
import torch

import dlk
from dlk.evaluate import evaluate

CONFIGS = Path(__file__).parents[3] / "configs"


@pytest.fixture
def study(sets, tmp_path):
    def train(example, data, name="run", model=None, ckpt="", lr=0.02, epochs=2, **blocks):
        config = json.loads(json.dumps(hjson.loads((CONFIGS / f"{example}.hjson").read_text())))
        root, task = config["root"], config["root"]["task"]
        root.pop("_search", None)
        root["config"] |= {"save_dir": str(tmp_path / name), "data_path": str(sets / data)}
        root["config"]["threads"] = 1  # more would spin beside the other tests' processes
        task["manager"]["config"] |= {"max_epochs": epochs, "max_steps": -1}
        task["manager"]["config"].pop("check_val_every_n_epoch", None)
        if "itersize" in task["manager"]["config"]:
            task["manager"]["config"]["itersize"] = 8
        task["datamodule"].setdefault("config", {}).update(train_batch_size=8)
        imodel = task["imodel"]
        imodel["model"] = model or imodel["model"]
        imodel["optimizer"]["config"]["lr"] = lr
        if imodel["model"]["_name"] != "pretrained" or not lr:
            imodel["optimizer"]["config"].pop("groups", None)
        for key, values in blocks.items():
            block = root if key == "root" else task[key]
            block["_name"] = values.pop("_name", block["_name"])
            block.setdefault("config", {}).update(values)
        dlk.Train(config, ckpt=str(ckpt)).run()
        return tmp_path / name / example

    return train


def model(kind, **config):
    return {"_name": kind, "config": config}


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def weights(run, which="best"):
    return torch.load(run / "checkpoints" / f"{which}.ckpt", weights_only=True)["state_dict"]


def repeats_its_test(run, data):
    stored = {name: value for name, value in metrics(run).items() if name.startswith("test_")}
    return evaluate(run, str(data)) == pytest.approx(stored)


def predict(run, rows):
    return [row["prediction"] for row in dlk.Predict(run).run(rows)]


def test_a_cnn_classifies_text_in_the_original_labels(study, sets, tmp_path):
    run = study("trec", "text", model=model("text_cnn", embedding=16, filters=16), lr=3, epochs=10)
    assert metrics(run)["test_accuracy"] > 0.9
    assert repeats_its_test(run, sets / "text" / "test.csv")
    (tmp_path / "new.txt").write_text("wing heat flap cone\nlift drag mach flow\n")
    assert predict(run, tmp_path / "new.txt") == ["hot", "cold"]


def test_a_regressor_reads_the_second_text_of_a_pair(study):
    run = study(
        "sst2",
        "pairs",
        model=model("lstm", embedding=16, hidden=16, dropout=0),
        epochs=8,
        imodel={"_name": "regressor"},
        root={"monitor": "val_rmse", "mode": "min"},
    )
    rows = [{"text": "lift", "text_pair": "wing"}, {"text": "lift", "text_pair": "cone"}]
    assert predict(run, rows) == pytest.approx([0, 73.5], abs=12)


def test_a_tagger_finds_entities(study, sets):
    run = study("wnut17", "tokens", model=model("lstm", embedding=16, hidden=16), epochs=4)
    assert metrics(run)["test_f1"] == 1
    assert repeats_its_test(run, sets / "tokens" / "test.conll")
    [row] = dlk.Predict(run).run(["wing Oslo drag"])
    assert row["prediction"] == ["O", "B-city", "O"]
    assert row["entities"] == [{"type": "city", "start": 1, "end": 2, "text": "Oslo"}]


def test_a_reranker_beats_its_first_stage_and_writes_a_run_that_scores_the_same(study, sets):
    import ir_measures

    settings = {"imodel": {"first_stage": 0.001}, "datamodule": {"depth": 7}}
    run = study("cranfield", "ranking", model=model("knrm"), lr=0.3, epochs=6, **settings)
    found = metrics(run)
    assert found["test_ndcg10"] > found["test_first_stage_ndcg10"]
    assert repeats_its_test(run, sets / "ranking")

    written = list(ir_measures.read_trec_run(str(run / "test.run")))
    assert len(written) == 3 * 8
    queries = {row.query_id for row in written}
    qrels = ir_measures.read_trec_qrels(str(sets / "ranking" / "qrels.txt"))
    judged = [row for row in qrels if row.query_id in queries]
    assert ir_measures.AP.calc_aggregate(judged, written) == pytest.approx(found["test_map"])

    rows = dlk.Predict(run).run(sets / "ranking")
    assert len(rows) == 160
    assert max(rows[8:16], key=lambda row: row["prediction"])["document_id"] == "d1"
    with pytest.raises(dlk.ConfigError, match='needs the column "score"'):
        predict(run, [{"query": "wing", "document": "wing"}])


def test_a_transformer_translates_and_writes_the_test_split_in_order(study, sets):
    small = model("transformer", width=32, layers=1, hidden=32, dropout=0)
    settings = {"datamodule": {"max_length": 8}, "manager": {"check_val_every_n_epoch": 5}}
    run = study("multi30k", "parallel_text", model=small, lr=0.01, epochs=10, **settings)
    assert metrics(run)["val_bleu"] == metrics(run)["test_bleu"] == pytest.approx(100)
    expected = (sets / "parallel_text" / "test.de").read_text()
    assert (run / "test.txt").read_text() == expected
    rows = dlk.Predict(run).run(sets / "parallel_text" / "test.en")
    assert [row["prediction"] for row in rows] == expected.splitlines()
    assert all(0.5 < row["score"] <= 1 for row in rows)


@pytest.mark.parametrize(
    ("example", "data", "rows"),
    [
        ("sst2", "text", ["wing flap", "heat"]),
        ("wnut17", "tokens", ["wing Oslo", "Rome"]),
        ("cranfield", "ranking", [{"query": "wing", "document": "a wing", "score": 1}] * 2),
        ("multi30k", "parallel_text", ["wing", "heat flow"]),
    ],
)
def test_a_pretrained_run_needs_only_its_folder(
    study, encoder, encoder_decoder, tmp_path, example, data, rows
):
    source = shutil.copytree(encoder_decoder if example == "multi30k" else encoder, tmp_path / "hf")
    settings = {"model": model("pretrained", name=str(source)), "epochs": 1}
    settings["datamodule"] = {"max_length": 12}
    run = study(example, data, **settings)
    before = dlk.Predict(run).run(rows)

    shutil.rmtree(source)
    moved = shutil.move(run, tmp_path / "moved")
    assert len(before) == 2
    assert dlk.Predict(moved).run([]) == []
    assert dlk.Predict(moved).run(rows) == before
    again = study(example, data, "again", ckpt=moved, lr=0, **settings)
    torch.testing.assert_close(weights(again), weights(moved), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("example", "data", "network"),
    [
        ("trec", "text", model("text_cnn", embedding=8, filters=4)),
        ("cranfield", "ranking", model("knrm", embedding=8)),
    ],
)
def test_a_continued_run_ends_where_an_unbroken_one_does(study, example, data, network):
    settings = {"model": network, "datamodule": {"bucket": True} if data == "text" else {}}
    unbroken = study(example, data, "unbroken", epochs=3, **settings)
    study(example, data, epochs=1, **settings)
    continued = study(example, data, epochs=3, **settings)
    expected = weights(unbroken, "last")
    torch.testing.assert_close(weights(continued, "last"), expected, rtol=0, atol=0)
