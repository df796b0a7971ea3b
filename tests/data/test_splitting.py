"""Folds, groups, time and marks: who trains, who validates, and what is fitted on whom."""

import numpy as np
import pandas as pd
import pytest
import torch

import dlk
from dlk.data import partition
from dlk.data.basic import Basic
from dlk.data.language.text import Text
from dlk.errors import ConfigError

ROWS = np.arange(200)
TABLE = pd.DataFrame(
    {
        "id": ROWS,
        "x": np.random.default_rng(0).normal(size=200).round(4) + ROWS / 50,
        "text": [f"word{row} word{row}" for row in ROWS],
        "patient": [f"p{row * 7 % 40}" for row in ROWS],
        "day": ROWS * 37 % 50,
        "label": np.where(ROWS % 5 == 0, "rare", "common"),
    }
)


@pytest.fixture
def load(tmp_path):
    def load(table=TABLE, kind=Basic, **settings):
        files = table if isinstance(table, dict) else {"all": table}
        for name, frame in files.items():
            frame.to_csv(tmp_path / f"{name}.csv", index=False)
        path = tmp_path if isinstance(table, dict) else tmp_path / "all.csv"
        data = kind.read(str(path), settings)
        folds = range(settings.get("folds", 1)) if "fold" not in settings else [settings["fold"]]
        return [kind(data, **settings | {"fold": fold}) for fold in folds]

    return load


def batch(module, split):
    return module.splits[split].take(torch.arange(len(module.splits[split])))


def rows(module, split):
    return TABLE.iloc[batch(module, split)["id"].numpy()]


def test_folds_share_out_train_and_valid_by_class_and_leave_test_alone(load):
    [plain], folds = load(), load(folds=5)
    pool = sorted([*rows(plain, "train").id, *rows(plain, "valid").id])
    assert sorted(pd.concat(rows(fold, "valid") for fold in folds).id) == pool
    for fold in folds:
        assert sorted([*rows(fold, "train").id, *rows(fold, "valid").id]) == pool
        assert rows(fold, "test").equals(rows(plain, "test"))
        assert len(rows(fold, "valid")) == 34
        assert (rows(fold, "valid").label == "rare").sum() in (6, 7)


def test_the_folds_and_groups_never_change():
    labels = pd.Series(list("aab") * 4)
    assert partition.deal(12, labels, 3).tolist() == [2, 0, 2, 1, 0, 1, 1, 1, 0, 0, 2, 2]
    groups = np.arange(12) // 2
    assert partition.by_group(groups, labels, partition.SHARES).tolist() == [
        0,
        0,
        2,
        2,
        0,
        0,
        0,
        0,
        0,
        0,
        1,
        1,
    ]


def test_amounts_are_spread_over_the_folds_too():
    parts = partition.deal(100, pd.Series(np.arange(100.0) ** 2), 4)
    assert (np.sort(parts.reshape(25, 4)) == np.arange(4)).all()


def test_each_fold_is_scaled_by_its_own_training_rows(load):
    table = TABLE.assign(label=ROWS * 1.5)
    for fold in load(table, folds=3, target="numbers"):
        train = table.iloc[batch(fold, "train")["id"].numpy()]
        expected = (rows(fold, "valid").x - train.x.mean()) / train.x.std(ddof=0)
        assert batch(fold, "valid")["x"].tolist() == pytest.approx(expected.tolist(), abs=1e-5)
        assert fold.facts.preprocessing["target"]["mean"] == pytest.approx([train.label.mean()])


def test_each_fold_has_the_vocabulary_of_its_own_training_rows(load):
    pytest.importorskip("tokenizers")
    for fold in load(kind=Text, folds=2):
        unknown = fold.tokenizer.state["unknown_id"]
        assert (batch(fold, "valid")["input_ids"][:, 0] == unknown).all()
        assert (batch(fold, "train")["input_ids"] != unknown).all()


def test_folds_agree_on_the_classes_and_on_what_each_column_is(load):
    table = TABLE.rename(columns={"id": "n"}).assign(label=["once", *TABLE.label[1:]])
    first, second = load(table, folds=2)
    assert first.facts.classes == second.facts.classes == ["common", "once", "rare"]
    assert "n" not in first.facts.inputs + second.facts.inputs
    assert 'no training row has "once"' in str(first.notes + second.notes)


def test_a_group_stays_in_one_split_and_one_fold_and_is_no_input(load):
    for fold in load(split_by="patient", folds=3):
        patients = [set(rows(fold, split).patient) for split in ("train", "valid", "test")]
        assert sum(map(len, patients)) == len(set().union(*patients)) == 40
        assert len(patients[2]) == 6 and len(patients[1]) in (11, 12)
        assert "rare" in set(rows(fold, "valid").label) & set(rows(fold, "test").label)
        assert "patient" not in fold.facts.inputs


@pytest.mark.parametrize("settings", [{}, {"folds": 3}, {"split_by": "day"}])
def test_valid_and_test_come_later_than_train(load, settings):
    sizes = []
    days = pd.to_datetime(TABLE.day, unit="D").dt.strftime("%d/%m/%Y")
    for fold in load(TABLE.assign(day=days), order_by="day", **settings):
        train, valid, test = (rows(fold, split).day for split in fold.splits)
        assert train.max() < valid.min() and valid.max() < test.min()
        sizes.append(len(train))
    assert sizes == ([40, 84, 124] if "folds" in settings else [140])


def test_marks_are_followed_or_else_pointed_out(load):
    table = TABLE.assign(part=["Training"] * 150 + ["dev"] * 20 + ["test"] * 30)
    [marked] = load(table, split_column="part")
    assert rows(marked, "valid").id.tolist() == list(range(150, 170))
    assert rows(marked, "test").id.tolist() == list(range(170, 200))
    assert "part" not in marked.facts.inputs and "split_column:" not in str(marked.notes)
    assert 'set the datamodule\'s split_column: "part"' in "".join(load(table)[0].notes)


@pytest.mark.parametrize(
    ("marks", "is_said"),
    [
        (["Training", "PublicTest"], True),
        (["holdout", "train"], True),
        (["train", "bus"], False),
        (["test", "control"], False),
    ],
)
def test_marks_in_other_words_are_pointed_out_also_in_a_train_file(load, marks, is_said):
    [module] = load({"train": TABLE.assign(usage=marks * 100)})
    assert ("every row of this file trains" in module.notes[0]) == is_said
    assert "there is no valid split" in module.notes[-1]


def test_an_input_that_gives_the_label_away_is_pointed_out(load):
    [module] = load(TABLE.assign(code=(TABLE.label == "rare") * 7))
    assert [note.split()[0] for note in module.notes if "label away" in note] == ['"code"']


FOLDER = {"train": TABLE[:150], "valid": TABLE[150:]}


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (TABLE, {"folds": 3, "fold": 3}, "count from 0 to 2"),
        (TABLE, {"fold": 1}, "Set `folds`"),
        (TABLE[:6], {"folds": 9}, "too few rows for 9 folds"),
        (TABLE, {"split_by": "patent"}, 'Did you mean "patient"'),
        (TABLE, {"split_by": "label"}, 'too few values of "label"'),
        (TABLE, {"split_by": "patient", "order_by": "day"}, "only one of `split_by` and"),
        (TABLE, {"order_by": "patient"}, "(?s)all.csv:2: .* needs a date or a number"),
        (TABLE.replace("p7", None), {"split_by": "patient"}, "all.csv:3: .* has no value"),
        (TABLE, {"split_column": "label"}, 'all.csv:2: .*"rare", which is not train, valid'),
        (FOLDER, {"split_by": "patient"}, 'valid.csv:2: .*"p10", which train has too'),
        (FOLDER, {"order_by": "day"}, "valid.csv:2: .* before train ends"),
        ({"train": TABLE.assign(s="test")}, {"split_column": "s"}, "give that file as data_path"),
        (FOLDER | {"valid": TABLE[150:].assign(x="?!")}, {"folds": 2}, r"valid.csv:\d+: .*\?!"),
    ],
)
def test_what_cannot_be_split_is_refused_with_its_cause(load, table, settings, message):
    with pytest.raises(ConfigError, match=message):
        load(table, **settings)


def test_a_folder_with_train_alone_gets_folds(load):
    folds = load({"train": TABLE}, folds=4, split_by="patient")
    assert [list(map(len, fold.splits.values())) for fold in folds] == [[150, 50]] * 4


def test_copies_of_training_rows_are_pointed_out_whatever_their_ids(load):
    thrice = pd.concat([TABLE[:60]] * 3).assign(id=range(180))
    assert "test rows repeat the input of a training row" in str(
        load(thrice, repeats="allow")[0].notes
    )
    first, second = (
        [note for note in fold.notes if "repeat" in note]
        for fold in load(thrice, folds=2, repeats="allow")
    )
    assert first == second and "a row of another fold" in first[0]
    assert "repeat" not in str(load(thrice, split_by="x")[0].notes)
    assert "repeat" not in str(load(folds=2)[0].notes)
    few = pd.DataFrame({"a": ROWS % 2, "b": ROWS % 3, "label": TABLE.label})
    assert "repeat" not in str(load(few)[0].notes)


def test_an_imodel_gets_the_raw_rows_that_its_fold_validates_on(lab):
    TABLE.to_csv("all.csv", index=False)
    lab.task["datamodule"]["config"] |= {"folds": 4, "fold": 2}
    driver = dlk.Train(lab.config, overrides=["data_path=all.csv"])
    config = driver.configs[0]["root"]
    data = driver.get_data(config)
    validated = rows(driver.get_datamodule(config, data), "valid").id.tolist()
    assert driver.get_imodel(config, data)._origin_valid_data.id.tolist() == validated


def test_a_fold_that_is_not_there_is_reported_on_its_line(lab):
    lab.task["datamodule"]["config"] |= {"folds": 4, "fold": 4}
    lines = (lab.path / lab.write()).read_text().splitlines()
    line = next(number for number, text in enumerate(lines, 1) if '"fold"' in text)
    with pytest.raises(ConfigError, match=f"study.hjson:{line}: fold: there is no fold 4"):
        dlk.Train("study.hjson").run()
