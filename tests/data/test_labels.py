"""Labels as people write them: several to a cell, very long, or not at all."""

import json

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from dlk.data.basic import Basic
from dlk.data.files import read_table
from dlk.errors import ConfigError


@pytest.fixture
def load(tmp_path):
    def load(labels, suffix=".csv", sep=",", decimal=".", files=(), **settings):
        rows = [{"x": row + 0.125, "label": label} for row, label in enumerate(labels)]
        path = tmp_path / f"train{suffix}"
        if suffix == ".jsonl":
            path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        else:
            frame = pd.DataFrame(rows, dtype=object).astype({"x": float})
            frame.to_csv(path, index=False, sep=sep, decimal=decimal)
        for name, content in dict(files).items():
            (tmp_path / f"{name}.csv").write_text(content)
        return Basic(Basic.read(str(tmp_path), settings), **{"target": "classes"} | settings)

    return load


def targets(module):
    rows = module.splits["train"]
    return rows.take(torch.arange(len(rows)))["label"].tolist()


@pytest.mark.parametrize(
    ("labels", "suffix", "separator", "classes"),
    [
        (["1,10", "2", "", "10, 2,"], ".csv", ",", [1, 2, 10]),
        (["a|c d", "b", None, "c d | b"], ".jsonl", "|", ["a", "b", "c d"]),
        ([["a", "c"], ["b"], [], ["c", "b"]], ".jsonl", ",", ["a", "b", "c"]),
        ([["a", "c, d's"], ["b"], [], ["c, d's", "b"]], ".csv", ",", ["a", "b", "c, d's"]),
        (["['a' 'c']", "[b]", "[]", "{c,b}"], ".csv", ",", ["a", "b", "c"]),
        (["[np.int64(1), np.int64(10)]", "2.0", "set()", "[10.0, 2.0]"], ".csv", ",", [1, 2, 10]),
        (
            [json.dumps(x) for x in (["a", "😀"], ["b"], [], ["😀", "b"])],
            ".csv",
            ",",
            ["a", "b", "😀"],
        ),
        ([[1, 0, 1], "[0 1 0]", "[0. 0. 0.]", "0,1,1"], ".csv", ",", [0, 1, 2]),
    ],
)
def test_every_way_of_listing_labels_gives_the_same_targets(
    load, labels, suffix, separator, classes
):
    module = load(labels, suffix, label_separator=separator)
    assert (module.facts.classes, module.facts.multilabel) == (classes, True)
    assert targets(module) == [[1, 0, 1], [0, 1, 0], [0, 0, 0], [0, 1, 1]]


@pytest.mark.parametrize("odd", [[0, 1], [], [0, -1, 1], [0.2, 0.8, 0]])
def test_an_odd_row_among_zeros_and_ones_is_refused(load, odd):
    with pytest.raises(ConfigError, match=r"train.jsonl:3: .* not 3 zeros and ones"):
        load([[1, 0, 1], [0, 1, 0], odd], ".jsonl", label_separator=",")


@pytest.mark.parametrize(
    ("labels", "settings", "note"),
    [
        (["a|b", "a", "b"], {"label_separator": ","}, 'label_separator: "|"'),
        (["a,b", "NA"], {"label_separator": ","}, '"NA" counts as a class'),
        (["1,5", "1", "5"], {}, "reads as 1.5; if it lists labels"),
    ],
)
def test_a_doubtful_reading_of_the_labels_is_pointed_out(load, labels, settings, note):
    assert note in "".join(load(labels, **settings).notes)


def test_a_listed_label_that_train_lacks_is_refused(load):
    with pytest.raises(ConfigError, match=r'valid.csv:3: .*"a;z", with a label that no training'):
        load(["a;b"], files={"valid": "x,label\n1,a\n2,a;z\n"}, label_separator=";")


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (["1", "1,2", "2"], {}),
        (["100", "100,200", "200"], {}),
        (["101", "101 102", "102"], {}),
        (["2,3", "1,10", "1"], {"sep": ";", "decimal": ","}),
    ],
)
def test_a_list_of_class_numbers_is_never_taken_for_one_number(load, labels, options):
    with pytest.raises(
        ConfigError, match=r"(?s)train.csv:[23]: .* list of labels.*label_separator"
    ):
        load(labels, **options)
    assert not load(labels, target="numbers", **options).facts.classes


def test_classes_with_a_decimal_comma_are_still_read(load):
    assert load(["4,5", "5"]).facts.classes == [4.5, 5]
    grades = load(["1,3", "2,0"], sep=";", decimal=",")
    assert grades.facts.classes == [1.3, 2] and "label_separator" in grades.notes[0]


@pytest.mark.parametrize(
    ("labels", "is_said"),
    [
        ([[0, 1], [1, 1]], True),
        ([["a"], ["b"]], True),
        (["a|b", "a", "b"], True),
        (["[0,1]", "[1,1]"], True),
        (["a/b", "a", "b"], True),
        (["(0, 10]", "(10, 20]"], False),
        (["very good", "good", "Paris, Texas", "(none)"], False),
    ],
)
def test_lists_that_are_taken_for_classes_are_pointed_out(load, labels, is_said):
    assert ("looks like a list" in str(load(labels).notes)) == is_said


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_long_whole_numbers_stay_apart(load, suffix):
    labels = [2**64 + 1, 2**64 + 3, 7]
    module = load(labels, suffix)
    assert [int(module.facts.classes[index]) for index in targets(module)] == labels


def test_ids_beside_a_gap_keep_their_digits(tmp_path, monkeypatch):
    monkeypatch.setattr("dlk.data.files.ROWS_PER_CHUNK", 2)
    columns = {"long": [2**53 + 1, 4, None, 5], "short": [1, None, 3, 4]}
    rows = list(zip(*columns.values(), strict=True))
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    lines = (json.dumps(dict(zip(columns, row, strict=True))) for row in rows)
    (tmp_path / "t.jsonl").write_text("\n".join(lines))
    (tmp_path / "t.csv").write_text(
        "long,short\n" + "".join(f"{a or ''},{b or ''}\n" for a, b in rows)
    )
    for path in tmp_path.iterdir():
        table = read_table(path)
        assert table.ids("long") == ["9007199254740993", "4", "", "5"], path
        assert table.ids("short") == ["1", "", "3", "4"], path


@pytest.mark.parametrize(
    "test",
    [
        "id,x\n1,2\n",
        "x,label\n2,\n",
        "x,label\n2,?\n",
        "x,label\n2,-1\n",
        "x,label\n" + "2,unknown\n" * 20,
    ],
)
def test_a_test_file_without_labels_is_not_scored(load, test):
    module = load([0, 1], files={"test": test})
    assert list(module.splits) == ["train"]
    assert "test.csv: the test split has no labels" in module.notes[0]


def test_empty_lists_are_no_labels_and_a_constant_label_is_doubted(load):
    listed = load(["a,b", "b"], files={"test": "x,label\n2,[]\n"}, label_separator=",")
    assert list(listed.splits) == ["train"]
    filled = load([0, 1], files={"test": "x,label\n" + "2,0\n" * 20})
    assert "test" in filled.splits and "every test row has the label 0" in filled.notes[0]


def test_other_missing_labels_are_still_refused(load):
    assert "test" in load([-1, 1], files={"test": "x,label\n2,-1\n"}).splits
    with pytest.raises(ConfigError, match='Did you mean "labels"'):
        load([0, 1], files={"test": "x,labels\n2,1\n"})
    with pytest.raises(ConfigError, match=r"valid\.csv: the valid split has no labels"):
        load([0, 1], files={"valid": "x\n2\n"})


def test_a_later_file_is_tested_on_its_lists_of_class_numbers(load, tmp_path):
    facts = load(["1,10", "2"], label_separator=",").facts
    rows = Basic(None, facts).read_test(tmp_path / "train.csv")
    assert rows.tensors["label"].tolist() == [[1, 0, 1], [0, 1, 0]]


def test_long_ids_are_neither_rounded_nor_taken_for_repeats():
    rows = [{"id": 2**63 + row, "key": 2**53 + row, "label": row % 2} for row in range(8)]
    module = Basic({"train": rows}, columns={"key": "raw"})
    assert module.facts.inputs == ["key"]
    assert module.splits["train"].tensors["key"].tolist() == [row["key"] for row in rows]


def test_a_parquet_file_with_two_labels_is_refused(tmp_path):
    pq.write_table(pa.table([[0], [1]], names=["label", "label"]), tmp_path / "t.parquet")
    with pytest.raises(ConfigError, match='more than one column is named "label"'):
        read_table(tmp_path / "t.parquet")


def test_micro_f1_can_choose_among_lists_of_labels(lab):
    (lab.path / "t.csv").write_text("x,label\n" + "1,a|b\n2,b\n" * 10)
    settings = ["data_path=t.csv", "monitor=val_micro_f1", "mode=max"]
    with pytest.raises(ConfigError, match="cannot choose by"):
        lab.train(*settings)
    lab.task["datamodule"]["config"]["label_separator"] = "|"
    [run] = lab.train(*settings)
    assert run.metrics["val_micro_f1"] == max(r["val_micro_f1"] for r in lab.history(run.path))
