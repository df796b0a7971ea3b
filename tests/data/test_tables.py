import pickle

import pandas as pd
import pytest

from dlk.data.partition import partition
from dlk.data.tables import read_tables
from dlk.errors import ConfigError


def test_the_split_never_changes():
    def held_out(parts):
        return [[row for row, part in enumerate(parts) if part == split] for split in (1, 2)]

    assert held_out(partition(20)) == [[7, 17, 19], [0, 3, 9]]
    assert held_out(partition(20, pd.Series(["a", "b"] * 10))) == [[12, 14, 19], [0, 3, 9]]


def test_one_file_is_split_by_class_and_loses_no_row(tmp_path):
    labels = ["rare"] + ["a"] * 159 + ["b"] * 40
    pd.DataFrame({"x": range(200), "label": labels}).to_csv(tmp_path / "t.csv", index=False)
    data = read_tables(str(tmp_path / "t.csv"))
    assert [len(data[split]) for split in ("train", "valid", "test")] == [140, 30, 30]
    assert sorted(pd.concat(data.values()).x) == list(range(200))
    assert "rare" in set(data["train"].label)
    assert abs((data["test"].label == "b").sum() - 6) <= 1
    assert (data.origins["test"].numbers == data["test"].x + 2).all()


def test_the_digest_follows_content_and_not_the_path(tmp_path):
    def digest(folder, **files):
        (tmp_path / folder).mkdir()
        for name, content in files.items():
            (tmp_path / folder / f"{name}.csv").write_text(f"x,label\n{content},a\n")
        return read_tables(str(tmp_path / folder)).digest

    first = digest("a", train=1, valid=2)
    assert first == digest("b", train=1, dev=2, unrelated=3)
    assert first != digest("c", train=1, valid=3)
    assert first != digest("d", train=1, test=2)


def test_a_column_of_text_in_train_is_text_in_the_other_splits(tmp_path):
    (tmp_path / "train.csv").write_text("code,label\nA1,a\n1.10,b\n")
    (tmp_path / "valid.tsv").write_text("code\tlabel\n1.10\tb\n")
    assert read_tables(str(tmp_path))["valid"].code.tolist() == ["1.10"]


def test_a_pickles_splits_come_as_stored(tmp_path):
    stored = {"train": [{"x": 1}], "valid": {"x": [2]}}
    (tmp_path / "data.bin").write_bytes(pickle.dumps({"data": stored | {"test": None}}))
    assert read_tables(str(tmp_path / "data.bin")) == stored


def test_a_misnamed_split_is_not_passed_over_in_silence(tmp_path):
    for name in ("train.csv", "vaild.csv", "test.xlsx"):
        (tmp_path / name).write_text("x,label\n1,a\n")
    assert '"test.xlsx", "vaild.csv"' in read_tables(str(tmp_path)).notes[0]

    stored = {"train": [0], "val": [1], "dev": [2], "tset": [3]}
    (tmp_path / "d.pkl").write_bytes(pickle.dumps({"data": stored}))
    data = read_tables(str(tmp_path / "d.pkl"))
    assert data["valid"] == [1]
    assert 'not "dev", "tset"' in data.notes[0]


@pytest.mark.parametrize(
    ("files", "path", "message"),
    [
        ({"data.csv": b""}, "dta.csv", 'Did you mean "data.csv"'),
        ({"valid.csv": b""}, "", "no file named train"),
        ({"train.csv": b"", "train.jsonl": b""}, "", "both train.csv and train.jsonl"),
        ({"d.pkl": pickle.dumps([1])}, "d.pkl", "holds a list"),
        ({"d.pkl": pickle.dumps({"data": {"tran": []}})}, "d.pkl", 'only "tran"'),
        ({"d.pkl": pickle.dumps({"data": {}})[:-3]}, "d.pkl", "cannot be loaded"),
        ({"d.xlsx": b"PK"}, "d.xlsx", "does not read this kind"),
        ({"d.csv": b"x,label\n1,a\n"}, "d.csv", "too few"),
    ],
)
def test_a_wrong_data_path_says_what_is_wrong(tmp_path, files, path, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(ConfigError, match=message):
        read_tables(str(tmp_path / path))


def test_an_unknown_sample_set_gets_the_nearest_name():
    with pytest.raises(ConfigError, match='Did you mean "digits"'):
        read_tables("sklearn:digit")
