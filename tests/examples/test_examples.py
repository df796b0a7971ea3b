"""The projects under examples/ sweep, evaluate and predict as docs/migrating.md says."""

import json
import random
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch

import dlk


@pytest.fixture
def project(lab, repository):
    def copy(name):
        shutil.copytree(repository / "examples" / name, lab.path, dirs_exist_ok=True)

    yield copy
    for name in [n for n in sys.modules if n.partition(".")[0] in ("src", "gan", "finetune")]:
        del sys.modules[name]


def test_the_vision_classifier(lab, project):
    project("vision")
    overrides = ["manager.max_epochs=2", "net.channels=8", "optimizer.lr=0.01", "threads=1"]
    runs = dlk.Train("study.hjson", overrides=overrides).run()
    assert [len(lab.checkpoint(run.path)["lr_schedulers"]) for run in runs] == [0, 1]
    accuracy = runs[1].metrics["test/acc"]
    assert accuracy > 0.7
    assert json.loads(lab.dlk("eval", runs[1].path, "--json").out)["test/acc"] == accuracy
    assert lab.dlk("predict", runs[1].path, "-o", "digits.csv").code == 0
    labels = sys.modules["src.data"].Images("data/test.npz").labels.numpy()
    assert (pd.read_csv("digits.csv").prediction == labels).mean() == pytest.approx(accuracy)


def test_the_gan(lab, project):
    project("gan")
    overrides = ["manager.max_epochs=5", "threads=1"]
    (run,) = dlk.Train("study.hjson", overrides=overrides, only="*0.0005*latent=8_seed=0").run()
    optimizers = lab.checkpoint(run.path)["optimizer_states"]
    assert [state["param_groups"][0]["lr"] for state in optimizers] == [0.0005, 0.002]
    assert run.metrics["test_distance"] < 0.5  # an untrained generator is at about 1.4
    stored = {"test_distance": run.metrics["test_distance"]}
    assert json.loads(lab.dlk("eval", "runs/gan", "--json").out) == stored
    assert dlk.load("runs/gan")(5).shape == (5, 2)


def test_the_fine_tune_with_adapters(lab, project):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft")
    project("adapters")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "a", "film", "book"]
    vocabulary = {word: index for index, word in enumerate(words)}
    transformers.DistilBertTokenizer(vocab=vocabulary).save_pretrained("base")
    torch.manual_seed(0)
    sizes = {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2, "initializer_range": 0.3}
    config = transformers.DistilBertConfig(vocab_size=len(words), **sizes)
    transformers.DistilBertModel(config).save_pretrained("base")
    chance = random.Random(0)
    Path("texts").mkdir()
    for split, count in (("train", 160), ("valid", 16), ("test", 16)):
        texts = [f"a {words[5 + row % 2]} {chance.choice(words[8:])}" for row in range(count)]
        rows = [{"text": text, "label": int("good" in text)} for text in texts]
        Path(f"texts/{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    overrides = ["data_path=texts", "base=base", "optimizer.lr=0.02", "peft_config.r=4"]
    (run,) = dlk.Train("study.hjson", overrides=[*overrides, "threads=1"]).run()
    assert run.metrics["test_accuracy"] == 1
    assert not any("embeddings" in name for name in lab.checkpoint(run.path, "best")["state_dict"])
    evaluated = json.loads(lab.dlk("eval", run.path, "texts", "--json").out)
    assert evaluated["test_loss"] == run.metrics["test_loss"]
    assert [row["prediction"] for row in dlk.Predict(run.path).run()] == [1, 0] * 8
    tuned = dlk.load(run.path).net.base_model.model.distilbert.transformer.layer[0].attention.q_lin
    base = transformers.AutoModel.from_pretrained("base").transformer.layer[0].attention.q_lin
    assert torch.equal(tuned.base_layer.weight, base.weight)
    assert tuned.lora_B["default"].weight.shape == (16, 4) and tuned.lora_B["default"].weight.any()
