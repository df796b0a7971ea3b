import copy
import io
import pickle
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from pytorch_lightning.utilities import move_data_to_device
from torch.utils.data import Subset, TensorDataset

from dlk.data.basic import Basic
from dlk.errors import ConfigError, describe
from dlk.facts import Facts
from dlk.models.mlp import MLP

CUSTOMERS = Path(__file__).parents[2] / "configs" / "samples" / "customers.csv"


def whole(rows):
    return rows.take(torch.arange(len(rows)))


def from_files(folder, settings=None, **files):
    for name, content in files.items():
        (folder / f"{name}.csv").write_text(content)
    return Basic(Basic.read(str(folder), {}), **settings or {})


def customers(**settings):
    return Basic(Basic.read(str(CUSTOMERS), {"label": "outcome"}), label="outcome", **settings)


X = np.arange(12, dtype="float64").reshape(4, 3) * 100
Y = np.array([0, 1, 1, 0])
TENSORS = TensorDataset(torch.tensor(X), torch.tensor(Y))


@pytest.mark.parametrize(
    "split",
    [
        {"x": X, "label": Y},
        {"x": torch.tensor(X), "label": torch.tensor(Y)},
        pd.DataFrame({"x": list(X), "label": Y}, index=[7, 5, 3, 1]),
        pd.read_parquet(io.BytesIO(pd.DataFrame({"x": list(X), "label": Y}).to_parquet())),
        [{"x": x.tolist(), "label": int(y)} for x, y in zip(X, Y, strict=True)],
        [{"x": x, "label": y} for x, y in TENSORS],
        [[x, y] for x, y in TENSORS],
        {"x": X.astype(object), "label": Y},
        pd.DataFrame({"x": list(X), "label": Y}).pipe(
            lambda frame: pd.read_parquet(io.BytesIO(frame.to_parquet()), dtype_backend="pyarrow")
        ),
        TENSORS,
        Subset(TENSORS, range(4)),
    ],
)
def test_every_form_of_split_gives_the_same_unscaled_batch(split):
    module = Basic({"train": split})
    batch = whole(module.splits["train"])
    torch.testing.assert_close(dict(batch), {"x": torch.tensor(X).float(), "label": TENSORS[:][1]})
    assert (module.facts.inputs, module.facts.input_width) == (["x"], 3)


def test_classes_may_come_as_one_column_of_a_matrix():
    module = Basic({"train": {"x": X, "label": Y[:, None]}}, target="classes")
    assert whole(module.splits["train"])["label"].tolist() == Y.tolist()


def test_only_a_classifier_needs_two_classes():
    data = {"train": {"x": X, "label": np.zeros(4, int)}}
    assert whole(Basic(data).splits["train"])["label"].tolist() == [0] * 4
    with pytest.raises(ConfigError, match="every training row has the same label"):
        Basic(data, target="classes")


def test_each_column_of_a_real_table_is_treated_and_reported():
    module = customers()
    notes = "\n".join(module.notes)
    for said in (
        '"customer_id": left out',
        '"joined": dates',
        '"plan": 3 categories',
        '"age": numbers, scaled to mean 0 and deviation 1; gaps',
        '"outcome": the label, 2 classes ("left", "stayed")',
    ):
        assert said in notes
    batch = whole(module.splits["train"])
    assert "customer_id" in batch
    assert "customer_id" not in module.facts.inputs
    joined = torch.cat([batch[key].reshape(280, -1) for key in module.facts.inputs], dim=1)
    assert joined.shape[1] == module.facts.input_width
    assert torch.equal(joined, batch.matrix)
    assert batch["monthly_bill"].std() == pytest.approx(1, abs=0.01)
    assert (batch["plan"].sum(1) == 1).all()
    assert (batch["age"][batch["age_missing"] == 1] == 0).all()


def test_stored_facts_alone_prepare_raw_rows_as_in_training():
    data = Basic.read(str(CUSTOMERS), {"label": "outcome"})
    trained = Basic(data, label="outcome")
    stored = io.BytesIO()
    torch.save(asdict(trained.facts), stored)
    facts = Facts(**torch.load(io.BytesIO(stored.getvalue()), weights_only=True))
    raw = data["test"].drop(columns=["outcome", "customer_id"]).iloc[:, ::-1]
    for source in (raw, raw.rename(columns=str.upper).to_dict("records")):
        rows = Basic(None, facts).read_input(source)
        assert torch.equal(whole(rows).matrix, whole(trained.splits["test"]).matrix)


def test_preprocessing_is_fitted_on_train_alone(tmp_path):
    module = from_files(
        tmp_path, train="x,c,label\n1,u,a\n3,v,b\n", valid="C,x,label\nw,100,b\nv,,a\n"
    )
    batch = whole(module.splits["valid"])
    assert batch["x"].tolist() == [98, 0]
    assert batch["c"].tolist() == [[0, 0, 1], [0, 1, 0]]
    assert any('valid.csv:2: column "c" holds "w"' in note for note in module.notes)
    assert any('valid.csv:3: column "x" holds a gap' in note for note in module.notes)


def test_ids_row_counters_and_free_text_are_left_out():
    frame = pd.DataFrame(
        {
            "n": range(30),
            "userId": np.random.default_rng(0).permutation(30) * 977,
            "email": [f"u{i}@example.org" for i in range(30)],
            "comment": [f"this is remark number {i}" for i in range(30)],
            "store_id": [17, 40, 3] * 10,
            "x": np.linspace(0, 1, 30),
            "label": [0, 1] * 15,
        }
    )
    module = Basic({"train": frame})
    assert module.facts.inputs == ["x", "store_id"]
    assert '"comment": left out, as it looks like free text' in module.notes
    chosen = Basic({"train": frame}, columns={"n": "number", "store_id": "raw", "x": "ignore"})
    assert chosen.facts.inputs == ["n", "store_id"]
    assert whole(chosen.splits["train"])["store_id"][:3].tolist() == [17, 40, 3]


@pytest.mark.parametrize(
    "spellings",
    [
        ["25/01/2024", "02/03/2024"],
        ["1/25/2024", "3/2/24"],
        ["25.01.2024", "2024/03/02"],
        ["Jan 25, 2024", "2 March 2024"],
        ["2024-01-25T01:00:00+01:00", "2024-03-02 00:00"],
        pd.to_datetime(["2024-01-25", "2024-03-02"]),
    ],
)
def test_dates_mean_the_same_however_they_are_written(spellings):
    iso = Basic({"train": {"day": ["2024-01-25", "2024-03-02"], "label": [0, 1]}})
    other = Basic({"train": {"day": spellings, "label": [0, 1]}})
    assert torch.equal(whole(other.splits["train"])["day"], whole(iso.splits["train"])["day"])


@pytest.mark.parametrize(
    ("spellings", "days"),
    [
        (["2015-01", "2015/7", "12/2016"], ["2015-01-01", "2015-07-01", "2016-12-01"]),
        (["Jan 2015", "2015 July", "2016M12"], ["2015-01-01", "2015-07-01", "2016-12-01"]),
        (["Jan-15", "Jul-15", "Dec-99"], ["2015-01-01", "2015-07-01", "1999-12-01"]),
        (["2015Q1", "Q32015", "2016-W02"], ["2015-01-01", "2015-07-01", "2016-01-11"]),
        ([2015, 201507, 20160111], ["2015-01-01", "2015-07-01", "2016-01-11"]),
    ],
)
def test_a_month_or_a_quarter_is_its_first_day_once_it_is_called_a_date(spellings, days):
    data = {"train": {"when": spellings, "label": [0, 1, 0]}}
    told = Basic(data, columns={"when": "date"})
    exact = Basic({"train": {"when": days, "label": [0, 1, 0]}})
    assert torch.equal(whole(told.splits["train"]).matrix, whole(exact.splits["train"]).matrix)
    is_text = isinstance(spellings[0], str)
    assert ('columns: {"when": "date"}' in Basic(data).notes[1]) == is_text


def test_drop_last_shortens_training_alone():
    module = Basic({"train": TENSORS, "valid": TENSORS}, train_batch_size=3, drop_last=True)
    assert [len(batch["x"]) for batch in module.train_dataloader()] == [3]
    assert [len(batch["x"]) for batch in module.val_dataloader()] == [4]
    with pytest.raises(ConfigError, match="drop all 4 training rows"):
        Basic({"train": TENSORS}, drop_last=True)


def test_ragged_columns_are_padded_and_masked_and_mlp_copes():
    train = [{"s": [1, 2, 3], "label": 0}, {"s": [4], "label": 1}, {"s": [], "label": 1}]
    module = Basic({"train": train, "valid": [{"s": [5, 6, 7, 8], "label": 0}]})
    batch = module.splits["train"].take(torch.tensor([1, 2, 0]))
    assert batch["s"].tolist() == [[4, 0, 0], [0, 0, 0], [1, 2, 3]]
    assert batch["s_mask"].sum(1).tolist() == [1, 0, 3]
    longer = whole(module.splits["valid"])
    assert longer["s"].tolist() == [[5, 6, 7, 8]]
    assert any("mlp reads the first 3" in note for note in module.notes)
    model = MLP(module.facts)
    assert (model(batch).shape, model(longer).shape) == ((3, 2), (1, 2))


def test_an_own_imodel_may_have_a_label_per_step_or_none():
    rows = [{"s": np.ones((n, 2)), "label": [1] * n} for n in (2, 1)]
    batch = whole(Basic({"train": rows}).splits["train"])
    assert (batch["s"].shape, batch["label"].tolist()) == ((2, 2, 2), [[1, 1], [1, -100]])
    assert list(whole(Basic({"train": {"x": X}}, label=None).splits["train"])) == ["x"]


def test_a_batch_acts_as_a_dict():
    module = customers()
    batch = whole(module.splits["valid"])
    plain = {key: batch[key] for key in batch}
    assert isinstance(batch, dict)
    copies = [{**batch}, dict(batch), {} | batch, batch | {}, copy.deepcopy(batch)]
    copies += [pickle.loads(pickle.dumps(batch)), move_data_to_device(batch, torch.device("cpu"))]
    for other in copies:
        torch.testing.assert_close(dict(other), plain)
    model = MLP(module.facts)
    torch.testing.assert_close(model(batch), model(plain))
    batch["age"] = plain["age"] = plain["age"] + 5
    assert torch.equal(batch.pop("outcome"), plain["outcome"])
    torch.testing.assert_close(model(batch), model(plain))


def test_a_second_run_reuses_the_tensors():
    data = Basic.read(str(CUSTOMERS), {})
    first, second = (Basic(data, label="outcome", train_batch_size=size) for size in (8, 16))
    assert first.splits["train"] is second.splits["train"]


def test_fine_tuning_keeps_the_inputs_scale_and_known_classes():
    fitted = Basic({"train": {"x": [0.0, 2, 0, 2], "label": list("abcc")}}).facts
    subset = Basic({"train": {"x": [5.0, 7], "label": ["c", "b"]}}, fitted)
    assert whole(subset.splits["train"])["label"].tolist() == [2, 1]
    other = Basic({"train": {"x": [5.0, 7], "label": ["z", "a"]}}, fitted)
    assert other.facts.classes == ["a", "z"]
    assert whole(other.splits["train"])["x"].tolist() == [4, 6]


def test_target_settles_what_whole_numbers_are():
    data = {"train": {"x": [0.5, 1, 2], "label": [3, 9, 5]}}
    assert Basic(data).facts.classes == [3, 5, 9]
    assert whole(Basic(data, target="numbers").splits["train"])["label"].tolist() == [3, 9, 5]


TRAIN = "x,label\n" + "".join(f"{i}.5,{'cat' if i % 2 else 'dog'}\n" for i in range(20))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"valid": "x,label\n1,cat\n\n2,cow\n"}, 'valid.csv:4: column "label" holds "cow", a lab'),
        ({"valid": "x,label\n1,\n"}, 'valid.csv:2: column "label" has no value'),
        ({"valid": "x,label\n1,NaN\n"}, 'valid.csv:2: column "label" has no value'),
        ({"valid": "x,label\n"}, "valid.csv: the valid split has no rows"),
        ({"test": "y,label\n1,cat\n"}, 'test.csv: there is no column "x"'),
        ({"test": "x,label\ninf,cat\n"}, "test.csv:2: .* too large"),
        ({"test": 'x,label\n"1,234",cat\n'}, "test.csv:2: .* decimals or thousands"),
        ({"train": TRAIN + "12 kg,cat\n"}, 'train.csv:22: column "x" holds "12 kg", which is not'),
        ({"train": TRAIN + "1,Cat\n"}, 'train.csv:22: .*"Cat", which is nearly another label'),
        ({"train": TRAIN.replace("label", "lable")}, 'Did you mean "lable"'),
        ({"train": "d,label\n01/02/2024,a\n03/04/2024,b\n"}, "train.csv:2: .* day or the month"),
        ({"train": "d,label\n2024-01-01,a\n2024-02-31,b\n"}, "train.csv:3: .* not a date"),
        ({"train": "x,label\n,a\n,b\n"}, "no column is left"),
    ],
)
def test_bad_data_is_refused_with_file_row_and_cause(tmp_path, files, message):
    with pytest.raises(ConfigError, match=message):
        from_files(tmp_path, **{"train": TRAIN} | files)


def test_faults_in_several_files_come_in_one_report(tmp_path):
    with pytest.raises(ConfigError) as caught:
        from_files(tmp_path, train=TRAIN, valid="x,label\nten,cow\n", test="x,label\n1,\n2,cat\n")
    assert len(caught.value.faults) == 3


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"x": np.where(X == 700, np.nan, X), "label": Y}, "train, row 3: .* a gap"),
        ([{"x": [1], "label": 0}, {"x": ["a", 2], "label": 1}], "row 2: .* not all numbers"),
        ({"x": X, "label": Y[:3]}, "differ in length"),
        ([1, 2], "row 1: a row must be a dict"),
        (7, "not a table"),
    ],
)
def test_bad_data_in_memory_is_refused_with_its_row(split, message):
    with pytest.raises(ConfigError, match=message):
        Basic({"train": split})


def test_batch_normalisation_on_one_row_points_to_drop_last():
    with pytest.raises(ValueError) as caught:
        torch.nn.BatchNorm1d(2)(torch.ones(1, 2))
    assert "drop_last: true" in describe(caught.value)
