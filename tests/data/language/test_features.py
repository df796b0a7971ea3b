"""A frozen encoder's vectors: right, computed once, and never mistaken for another model's."""

import os
import shutil
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest
import torch

import dlk
from dlk.data.language import features
from dlk.data.language.encoder import Encoder
from dlk.data.language.text import Text
from dlk.process import signals

transformers = pytest.importorskip("transformers")

TEXTS = ["wing", "heat flow over a cone", "lift and drag", "wing", ""]


@pytest.fixture(autouse=True)
def encoded(tmp_path, monkeypatch):
    """Gives the process and the text of each row that has been encoded, also in a fork."""
    monkeypatch.setenv("DLK_CACHE", str(tmp_path / "cache"))
    log, encode = tmp_path / "encoded.txt", Encoder.encode
    log.touch()

    def logging(self, columns, device):
        with log.open("a") as file:
            file.writelines(f"{os.getpid()}:{text}\n" for text in columns[0])
        return encode(self, columns, device)

    monkeypatch.setattr(Encoder, "encode", logging)
    return lambda: [line.split(":") for line in log.read_text().splitlines()]


def module(name, texts=TEXTS, pairs=None, **settings):
    table = {"text": texts, "label": [row % 2 for row in range(len(texts))]}
    table |= {"text_pair": pairs} if pairs else {}
    return Text({"train": table}, encoder=name, shuffle=False, **settings)


def vectors(module):
    return next(iter(module.train_dataloader()))["features"]


@pytest.mark.parametrize(("pooling", "pairs"), [("mean", None), ("first", ["mach"] * 5)])
def test_a_vector_is_the_models_own_for_that_text_alone(encoder, pooling, pairs):
    tokenizer = transformers.AutoTokenizer.from_pretrained(encoder)
    network = transformers.AutoModel.from_pretrained(encoder).eval()
    found = vectors(module(encoder, pairs=pairs, pooling=pooling))
    for text, vector in zip(TEXTS, found, strict=True):
        states = network(**tokenizer(text, pairs and "mach", return_tensors="pt"))[0][0]
        torch.testing.assert_close(vector, states.mean(0) if pooling == "mean" else states[0])


def test_an_encoder_decoder_lends_its_encoder(encoder_decoder):
    assert vectors(module(encoder_decoder)).shape == (5, 16)


def test_only_new_texts_models_and_damaged_files_are_encoded(encoder, encoded, tmp_path):
    first = vectors(module(encoder))
    copy = shutil.copytree(encoder, tmp_path / "copy")
    assert torch.equal(vectors(module(str(copy), [*TEXTS, "flap"]))[:5], first)
    assert sorted(text for _, text in encoded()) == sorted({*TEXTS, "flap"})

    for path in (tmp_path / "cache").rglob("*.npz"):
        path.write_bytes(path.read_bytes()[:-9])
    assert torch.equal(vectors(module(encoder)), first)

    planned = module(str(copy), ["slat", "flap"])
    retrain(copy)
    with pytest.raises(dlk.ConfigError, match="has changed since this command began"):
        vectors(planned)
    assert not torch.allclose(vectors(module(str(copy))), first)


def retrain(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    torch.manual_seed(1)
    transformers.AutoModel.from_config(config).save_pretrained(folder)


def test_a_stopped_pass_goes_on_to_the_same_bits(encoder, encoded, monkeypatch, tmp_path):
    monkeypatch.setattr(features, "TEXTS_PER_FILE", 2)
    with monkeypatch.context() as patch, pytest.raises(signals.Interrupted):
        patch.setattr(signals, "received", lambda: signal.SIGTERM * bool(encoded()))
        vectors(module(encoder))
    resumed = vectors(module(encoder))
    assert len(encoded()) == 4
    shutil.rmtree(tmp_path / "cache")
    assert torch.equal(vectors(module(encoder)), resumed)


def test_two_at_once_encode_each_text_once(encoder, encoded):
    modules = [module(encoder), module(encoder, TEXTS[::-1])]
    threads = [threading.Thread(target=each.train_dataloader) for each in modules]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert torch.equal(vectors(modules[0]), vectors(modules[1]).flip(0))
    assert len(encoded()) == 4


def test_probes_share_one_pass_fuse_and_predict_from_raw_text(lab, sets, encoder, encoded):
    shutil.copytree(encoder, "model")
    lab.config["root"]["config"]["data_path"] = str(sets / "text")
    lab.config["root"]["_search"] = {"seed": [0, 1], "datamodule.fold": [0, 1]}
    lab.task["datamodule"] = {"_name": "text", "config": {"encoder": "model", "folds": 2}}
    study = lab.write()
    budgets = "--search=manager.max_epochs=[1,2]"
    assert "Shared beginnings save" in lab.dlk("train", study, "--dry-run", budgets).err
    assert not encoded() and not Path("cache").exists()

    assert lab.dlk("train", study, "--fuse", "--workers", 1).code == 0
    everything = pd.concat(map(pd.read_csv, (sets / "text").iterdir()))
    assert sorted(text for _, text in encoded()) == sorted(set(everything.text))
    assert str(os.getpid()) not in dict(encoded())
    [solo] = lab.train("save_dir=solo", only="seed=1_fold=1")
    assert len(encoded()) == everything.text.nunique()
    run = Path("runs", solo.name)
    assert lab.record(run)["fused"]
    assert lab.history(run) == [pytest.approx(row, rel=1e-4) for row in lab.history(solo.path)]

    test = pd.read_csv(sets / "text" / "test.csv")
    rows = dlk.Predict(solo.path).run(test.text.tolist())
    scores = torch.tensor([row["scores"][name] for row, name in zip(rows, test.label, strict=True)])
    assert -scores.log().mean() == pytest.approx(solo.metrics["test_loss"], rel=1e-4)

    retrain("model")
    with pytest.raises(dlk.ConfigError, match="trained on other vectors"):
        dlk.Predict(solo.path).run(["wing"])
    with pytest.raises(dlk.ConfigError, match="encoder_sha256"):
        lab.train()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model._name=lstm"], 'Use the model "mlp"'),
        (["datamodule.tokenizer=subwords"], "has its own tokenizer"),
        (["datamodule.encoder=./nowhere"], 'cannot load "./nowhere"'),
        (["datamodule.encoder=null", "datamodule.pooling=first"], "`encoder` is not set"),
    ],
)
def test_what_does_not_go_with_an_encoder_is_refused(lab, sets, encoder, overrides, message):
    lab.task["datamodule"] = {"_name": "text", "config": {"encoder": encoder}}
    lab.task["imodel"]["model"] = {"_name": "mlp"}
    with pytest.raises(dlk.ConfigError, match=message):
        lab.train(f"data_path={sets / 'text'}", *overrides)
