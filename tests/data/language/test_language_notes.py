"""What a reader passes over is said, with the file's name, in training and in `predict`."""

import pytest

from dlk.data.basic import Basic
from dlk.data.language.parallel import ParallelText
from dlk.data.language.text import Text
from dlk.data.language.tokens import Tokens
from dlk.data.language.trec import read_texts
from dlk.errors import ConfigError

pytest.importorskip("tokenizers")

MESSY = 'Title\ntext,n,label\ngood,1,a\n,,\n,2,b\n"one,1,a\ntwo,2,b\nthree",3,a\n'


@pytest.fixture
def load(tmp_path):
    def load(kind, files):
        for name, content in files.items():
            (tmp_path / name).write_text(content)
        return kind(kind.read(str(tmp_path), {}))

    return load


@pytest.mark.parametrize("kind", [Basic, Text])
def test_titles_empty_rows_and_suspect_quotes_are_reported_for_each_file(load, tmp_path, kind):
    module = load(kind, {"train.csv": MESSY, "valid.csv": MESSY, "new.csv": MESSY})
    trained, module.notes = module.notes, []
    module.read_input(tmp_path / "new.csv")
    notes = "\n".join(trained + module.notes)
    for name in ("train", "valid", "new"):
        for said in ("the header is line 2", "skipped rows of empty", "line 6 opens a quote"):
            assert f"{name}.csv: {said}" in notes
        assert kind is Basic or f"{name}.csv:5: this row lacks a text" in notes


def test_the_faults_of_every_split_come_together(load):
    files = {"train.csv": MESSY, "valid.csv": "text,label\nx,c\n", "test.csv": "txt,label\nx,a\n"}
    with pytest.raises(ConfigError, match=r'(?s)valid.csv:2: .*test.csv: .* no column "text"'):
        load(Text, files)


def test_json_is_never_read_as_lines_of_text(load, tmp_path):
    module = load(Text, {"train.csv": MESSY, "new.json": '[\n{"text": "good"}\n]'})
    with pytest.raises(ConfigError, match="cannot be read as lines of text"):
        module.read_input(tmp_path / "new.json")
    (tmp_path / "all.jsonl").write_text('{"tokens": ["a"], "tags": ["O"]}\n')
    with pytest.raises(ConfigError, match="cannot be read as CoNLL"):
        Tokens.read(str(tmp_path / "all.jsonl"), {})


def test_slips_in_tags_are_pointed_out(load):
    notes = "\n".join(load(Tokens, {"train.txt": "a B-loc\nb B-LOC\nc 0\nd I_loc\ne O\n"}).notes)
    assert '"B-LOC", "B-loc" look alike' in notes
    assert '"0", "I_loc": without a prefix' in notes


def test_a_target_file_without_its_source_is_mentioned(load):
    module = load(ParallelText, dict.fromkeys(["train.src", "train.tgt", "valid.tgt"], "a\n"))
    assert 'fit no split: "valid.tgt"' in module.notes[0]


def test_a_column_of_documents_that_is_not_read_is_mentioned(tmp_path):
    (tmp_path / "docs.csv").write_text("Title\nid,title,abstract\n1,wing,lift\n")
    notes = []
    assert read_texts(tmp_path / "docs.csv", notes) == {"1": "wing"}
    assert "the header is line 2" in notes[0]
    assert 'not used: "abstract"' in notes[1]
