import gzip

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dlk.data.files import read_table
from dlk.data.table import TEXT
from dlk.errors import ConfigError

CLEAN = "price,city,label\n1234.5,Köln,a\n-0.25,Oslo,b\n7,Rome,a\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="données 表.csv", **options):
        content = content if isinstance(content, bytes) else content.encode()
        (tmp_path / name).write_bytes(content)
        return read_table(tmp_path / name, expect=["label"], **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        CLEAN.replace("1234.5", '"$1,234.50"').replace("-0.25", "(0.25)"),
        CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("\n", ",,\n"),
        "Sales, by city\n\n" + CLEAN,
        "Sales,2024,\n,,\n" + CLEAN,
        "Label,exported today\n" + CLEAN,
        "# one, two, three, four, five\n" + CLEAN,
        CLEAN.replace("price,city,label", " Price ,CITY,Label "),
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, content):
    table = read(content)
    assert len(table.columns) == 3
    assert table.column("price").tolist() == [1234.5, -0.25, 7]
    assert table.strings("city") == ["Köln", "Oslo", "Rome"]
    assert table.strings("label") == ["a", "b", "a"]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv.gz", "t.jsonl", "T.JSONL.GZ", "t.parquet"])
def test_every_format_gives_the_same_columns(read, name):
    frame = pd.DataFrame({"x": [0.5, None], "n": [1, 2], "label": ['say "a",\tb\nc', "é"]})
    content = {
        "csv": frame.to_csv(index=False).encode(),
        "tsv": frame.to_csv(index=False, sep="\t").encode(),
        "jsonl": frame.to_json(orient="records", lines=True).encode(),
        "parquet": frame.to_parquet(),
    }[name.lower().split(".")[1]]
    content = gzip.compress(content, mtime=0) if name.lower().endswith(".gz") else content
    pd.testing.assert_frame_equal(read(content, name).frame(), frame.astype({"label": TEXT}))


def test_stray_quotes_in_a_tsv_swallow_nothing(read):
    texts = ['"so it begins', "plain", 'a 5" nail"', '"Hi," she said', '"']
    table = read("text\tlabel\n" + "".join(f"{text}\ta\n" for text in texts), "t.tsv")
    assert table.strings("text") == texts


def test_rows_keep_their_lines_and_what_is_skipped_is_noted(read):
    table = read('Title\n\nx,label\n"two\nlines",a\n,\n\nlast,b\n')
    assert table.origin.numbers.tolist() == [4, 8]
    assert '"Title"' in table.origin.notes[0]
    assert "from line 6" in table.origin.notes[1]


@pytest.mark.parametrize("between", ["two,b", "two, or so,b", "\ntwo,b"])
def test_quotes_that_join_whole_csv_rows_are_pointed_out(read, between):
    table = read(f'text,label\n"one,a\n{between}\nthree",a\nfour,b\n')
    assert "line 2 opens a quote" in table.origin.notes[0]


def test_a_title_as_wide_as_the_table_is_no_header(read):
    assert read("Reviews, March\ntext,label\nx,a\n", text=["text"]).strings("text") == ["x"]


def test_a_doubtful_reading_of_a_number_is_noted(read):
    assert "read as a fraction" in read("a;label\n1.234;x\n9.870;y\n").origin.notes[0]
    assert read("a;b\n1.234;1.234.567\n987;1\n").column("a").tolist() == [1234, 987]
    with pytest.raises(ConfigError, match="may be 1234"):
        read("a;label\n1.234;x\n987;y\n")
    assert not read("a;label\n1.234;x\n0.5;y\n").origin.notes
    assert '"1.1", "1.10" are read as the same' in read("a,label\n1,1.1\n2,1.10\n").origin.notes[0]
    assert not read("a,label\n1,1.1\n1.0,1.1\n").origin.notes


def test_text_and_codes_stay_as_typed(read):
    table = read("text,zip,label\n1.50,02134,a\nNA,10001,b\n", text=["Text"])
    assert table.strings("text") == ["1.50", "NA"]
    assert table.strings("zip") == ["02134", "10001"]


def test_other_columns_settle_a_number_that_could_be_either(read):
    assert read("a;b;label\n1.234;0,5;x\n").column("a").tolist() == [1234]
    assert read('a,b,label\n"1,234",0.5,x\n').column("a").tolist() == [1234]
    assert read("a;label\n1,234;x\n").column("a").tolist() == [1.234]
    assert read('a,label\n"1,234",x\n').strings("a") == ["1,234"]


def test_chunks_join_up(read, monkeypatch):
    monkeypatch.setattr("dlk.data.delimited.CELLS_PER_CHUNK", 4)
    monkeypatch.setattr("dlk.data.files.ROWS_PER_CHUNK", 2)
    assert read("x,label\n" + "1,a\n" * 5 + "2.5,b\n").column("x").tolist() == [1] * 5 + [2.5]
    table = read('{"x": null}\n{"x": null}\n\n{"x": 1, "y": "b"}\n', "t.jsonl")
    np.testing.assert_array_equal(table.column("x"), [np.nan, np.nan, 1])
    assert table.strings("y") == ["", "", "b"]
    assert table.origin.numbers.tolist() == [1, 2, 4]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'x,label\n1,a\n"2,b\n3,a\n', "t.csv:3: a quote in this row is not closed"),
        ("t.csv", "x,label\n1,a\n2,b,c\n", "t.csv:3: this row has 3 cells, but the header has 2"),
        ("t.tsv", "x\tlabel\n1\ta\n2\n", "t.tsv:3: this row has 1 cells"),
        ("t.csv", "x,label\n1,a\nx,label\n", "t.csv:3: this row repeats the header"),
        ("t.csv", "x,x,label\n1,2,a\n", 'more than one column is named "x"'),
        ("t.csv", "x,label\n1,a\n2,é\n".encode("cp1252"), "t.csv:3: this is not UTF-8"),
        ("t.csv", CLEAN.encode("utf-16"), "not UTF-8"),
        ("t.csv", "\n\n", "is empty"),
        ("t.csv.gz", gzip.compress(CLEAN.encode(), mtime=0)[:-9], "cannot be read"),
        ("t.jsonl", '{"x": 1}\n{"x": 2,}\n', "t.jsonl:2: this line is not JSON"),
        ("t.jsonl", '[{"x": 1}]\n', "t.jsonl:1: this line is not a JSON object"),
        ("t.jsonl", '{"x": "\\ud83d\\ude00"}\n{"x": "\\ud83d"}\n', "t.jsonl:2: .* half of a char"),
        ("t.parquet", "PAR1", "not a whole Parquet file"),
        ("t.xlsx", "PK", "does not read this kind of file"),
    ],
)
def test_a_bad_file_is_refused_with_its_place_and_cause(read, name, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.text('a1,;\t"\n. ', max_size=30), st.sampled_from(["t.csv", "t.tsv"]))
def test_any_text_gives_a_table_or_a_fault(tmp_path_factory, body, name):
    path = tmp_path_factory.getbasetemp() / name
    path.write_text(body)
    try:
        table = read_table(path)
    except ConfigError as error:
        assert error.faults[0].place.file == str(path)
    else:
        assert {len(cells) for cells in table.columns.values()} <= {len(table.origin.numbers)}


def test_a_json_line_that_gives_a_key_two_values_is_refused(read):
    with pytest.raises(ConfigError, match=r't.jsonl:3: .* "label" two different values'):
        read('{"x": 1, "x": 1}\n\n{"x": 2, "label": "a", "label": "b"}\n', "t.jsonl")


def test_a_row_of_totals_is_pointed_out(tmp_path):
    (tmp_path / "t.csv").write_text("id,x,label\n1,2,0\n2,3,1\nTotal,5,1\n,,\n")
    assert "line 4 looks like a total" in read_table(tmp_path / "t.csv").origin.notes[0]
