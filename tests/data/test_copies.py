"""No split that dlk makes parts a row from its copies, and labels do not merge as numbers."""

import json
import random
from pathlib import Path

import pandas as pd
import pytest

import dlk
from dlk.data.basic import Basic
from dlk.data.language.conll import read_tagged
from dlk.data.language.parallel import read_parallel
from dlk.data.language.text import Text
from dlk.data.splitting import Splitting
from dlk.errors import ConfigError


def oversampled(folder):
    """Each rare row five times, and each copy with an id of its own."""
    draw = random.Random(0).random
    rows = [{"x": draw(), "y": draw(), "label": "ab"[n >= 80]} for n in range(100)]
    frame = pd.DataFrame(rows[:80] + rows[80:] * 5)
    frame.assign(id=range(len(frame))).to_csv(path := folder / "rows.csv", index=False)
    return str(path)


def shared(first, second):
    return len(set(first) & set(second))


def test_copies_stay_in_one_split_and_one_fold(tmp_path):
    data = Basic.read(oversampled(tmp_path), {})
    assert sum(map(len, data.values())) == 180 and set(data["test"].label) == {"a", "b"}
    assert data.notes[0].startswith("80 of 180 rows repeat")
    assert not shared(data["train"].x, data["valid"].x) + shared(data["train"].x, data["test"].x)
    for fold in range(3):
        tables = Splitting().parts(data, 3, fold).tables
        assert not shared(tables["train"].columns["x"], tables["valid"].columns["x"])
    parted = Basic.read(oversampled(tmp_path), {"repeats": "allow"})
    assert shared(parted["train"].x, parted["test"].x)


def test_texts_and_sentences_stay_with_their_copies(tmp_path):
    texts = [f"word{n} end" for n in range(40)] * 3
    frame = pd.DataFrame({"text": texts, "label": "a", "weight": [n / 7 for n in range(120)]})
    frame.to_csv(tmp_path / "t.csv", index=False)
    (tmp_path / "t.conll").write_text("".join(f"{t.split()[0]} O\nend O\n\n" for t in texts))
    (tmp_path / "pairs").mkdir()
    for side in ("src", "tgt"):
        (tmp_path / f"pairs/all.{side}").write_text("\n".join(texts))
    for data, inputs in [
        (Text.read(str(tmp_path / "t.csv"), {}), lambda rows: rows.text),
        (read_tagged(str(tmp_path / "t.conll"), 0, -1), lambda rows: [s.words[0] for s in rows]),
        (read_parallel(str(tmp_path / "pairs"), "src", "tgt"), lambda rows: [p[0] for p in rows]),
    ]:
        assert len(data["test"]) and not shared(inputs(data["train"]), inputs(data["test"]))


def test_inputs_that_must_recur_are_split_by_row(tmp_path):
    rows = [{"a": n % 6, "b": n // 6 % 7, "label": n % 2} for n in range(420)]
    pd.DataFrame(rows).to_csv(path := tmp_path / "t.csv", index=False)
    usual, plain = (Basic.read(str(path), {"repeats": way}) for way in ("together", "allow"))
    assert usual["test"].equals(plain["test"])


def test_a_folder_from_before_copies_were_kept_together_keeps_its_split(lab):
    lab.config["root"]["config"]["data_path"] = oversampled(lab.path)
    lab.task["datamodule"]["config"]["repeats"] = "allow"
    [first] = lab.train()
    del lab.task["datamodule"]["config"]["repeats"]
    stored = first.path / "config.json"
    config = json.loads(stored.read_text())
    del config["root"]["task"]["datamodule"]["config"]["repeats"]
    stored.write_text(json.dumps(config))

    evaluated = json.loads(lab.dlk("eval", first.path, "--json").out)
    assert evaluated["test_loss"] == pytest.approx(first.metrics["test_loss"])
    old, new = lab.train(search=["seed=[0,1]"])
    assert (old.trained, new.trained) == (False, True) and len(dlk.results("runs")) == 1
    assert '"allow"' in (new.path / "config.json").read_text()

    lab.task["datamodule"]["config"]["repeats"] = "together"
    with pytest.raises(ConfigError, match='repeats was "allow" and is now "together"'):
        lab.train()


def test_section_numbers_are_refused_as_one_class_and_can_be_two(lab):
    labels = ["3.1"] * 1500 + ["3.2", "3.10"] * 20
    Path("t.csv").write_text("x,label\n" + "".join(f"{n / 7},{c}\n" for n, c in enumerate(labels)))
    with pytest.raises(ConfigError, match=r't.csv:1503: .*"3.1", "3.10"'):
        Basic(Basic.read("t.csv", {}), target="classes")
    assert Basic(Basic.read("t.csv", {}), target="numbers").facts.classes == []
    as_text = Basic(Basic.read("t.csv", {"target": "text"}), target="text")
    assert as_text.facts.classes == ["3.1", "3.10", "3.2"]


def test_a_row_of_totals_is_refused(tmp_path):
    (path := tmp_path / "t.csv").write_text("shop,label\na,1\nb,2\nc,4\nd,8\nTotal,15\n")
    with pytest.raises(ConfigError, match=r"t\.csv:6: this row is the total"):
        Basic.read(str(path), {})


def test_far_more_folds_than_rows_are_refused_at_once(tmp_path):
    with pytest.raises(ConfigError, match="too few rows"):
        Basic(Basic.read(oversampled(tmp_path), {}), folds=10**12)
