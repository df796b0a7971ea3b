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


def conllu(*lines):
    return (
        "".join("\t".join([n, word, "_", tag, *"______"]) + "\n" for n, word, tag in lines) + "\n"
    )


def test_conllu_ranges_and_implied_words_are_no_words(tmp_path):
    lines = [("1-2", "zum", "_"), ("1", "zu", "ADP"), ("2", "dem", "DET"), ("2.1", "ist", "AUX")]
    (tmp_path / "train.conllu").write_text("#sent_id=1\n# text = zum\n" + conllu(*lines))
    settings = {"word_column": 1, "tag_column": 3}
    module = Tokens(Tokens.read(str(tmp_path), settings), **settings)
    assert module.facts.classes == ["ADP", "DET"]
    assert module.read_input(tmp_path / "train.conllu").sentences[0].words == ["zu", "dem"]
    (tmp_path / "dev.conllu").write_text(conllu(*lines, ("3", "Tor", "NOUN")))
    with pytest.raises(ConfigError, match=r"dev\.conllu:5: .*NOUN"):
        Tokens(Tokens.read(str(tmp_path), settings), **settings)


def test_tags_that_are_placeholders_or_another_column_are_pointed_out(load):
    files = {"train.txt": "a O\nb B-x\n", "test.txt": "c O\n\n" * 20}
    assert "every test word has the tag" in "\n".join(load(Tokens, files).notes)
    with pytest.raises(ConfigError, match="parts of speech are in column 3"):
        load(Tokens, {"train.txt": "a _\nb SpaceAfter=No\n"})


def test_words_such_as_a_score_are_kept(load):
    module = load(Tokens, {"train.txt": "2-1 CD O\n3.5 CD B-sum\n"})
    assert module.splits["train"].sentences[0].words == ["2-1", "3.5"]


def test_missing_blank_lines_are_pointed_out(load):
    notes = load(Tokens, {"train.txt": "in O\nOslo B-loc\n. O\n" * 30}).notes
    assert "line 1 starts one sentence of 90 words" in notes[0]


@pytest.mark.parametrize(
    ("kind", "files"),
    [
        (Text, {"train.csv": "text,label\na,x\nb,y\n", "dev.csv": "text,label\nA,x\n"}),
        (Tokens, {"train.txt": "a O\n\nb B-x\n", "dev.txt": "a O\n"}),
        (ParallelText, dict.fromkeys(["train.src", "train.tgt", "dev.src", "dev.tgt"], "a\n")),
    ],
)
def test_an_unlabelled_test_file_and_copied_rows_are_pointed_out(load, kind, files):
    module = load(kind, files | {next(iter(files)).replace("train", "test"): "text\nb\n"})
    assert list(module.splits) == ["train", "valid"]
    assert "the test split has no labels" in module.notes[0]
    assert "1 of 1 valid rows repeat" in str(module.notes)


def test_batches_by_length_drop_any_rows_and_not_the_longest():
    rows = [{"text": "a " * length, "label": length % 2} for length in range(1, 6)]
    loader = Text({"train": rows}, train_batch_size=2, drop_last=True).train_dataloader()
    epochs = [[batch.tolist() for batch in loader.order()] for _ in range(60)]
    assert {tuple(map(len, epoch)) for epoch in epochs} == {(2, 2)}
    assert {row for epoch in epochs for batch in epoch for row in batch} == set(range(5))
