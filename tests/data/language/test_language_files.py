import gzip

import pytest

from dlk.data.language.collection import read_collection
from dlk.data.language.conll import read_conll, read_tagged
from dlk.data.language.parallel import read_parallel
from dlk.data.language.trec import read_qrels, read_run, read_texts
from dlk.errors import ConfigError


def texts(path):
    return read_texts(path, [])


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        content = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    "text",
    [
        "#\tO\nRome\tB-loc\n\n#go\tO\n",
        "\ufeff#\tO\r\nRome\tB-loc\r\n\t\r\n\r\n#go\tO",
        "-DOCSTART- -X- O\n\n# SYM O\nRome  NNP B-loc \n\n#go VB O\n",
        "Word\tTag\n#\tO\nRome\tB-loc\n\n#go\tO\n",
        "# id = 1\n#\tO\nRome\tB-loc\n\n# newdoc\n#go\tO\n",
    ],
)
@pytest.mark.parametrize("name", ["a.conll", "a.conll.gz"])
def test_conll_reads_the_same_however_it_was_saved(write, name, text):
    sentences = read_conll(write(name, text), 0, -1).sentences
    assert [s[:2] for s in sentences] == [(["#", "Rome"], ["O", "B-loc"]), (["#go"], ["O"])]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\tO\nb\nc\tO\n", r'train.conll:2: "b" does not have the 2 columns'),
        ("a\tO\n\tO\nc\tO\n", r"train.conll:2: "),
        ("a\nb\n", "1 column"),
        (b"a\tO\n\xf0\tO\n", "train.conll:2: this is not UTF-8"),
        ("", "too few"),
        ("1 in O\n2 Rome B-loc\n", "train.conll:1: the column of words only numbers them"),
        ("O in\nB-loc Rome\n", "the column of words holds tags"),
        ("in ADP _\nRome PROPN _\n", 'the column of tags holds only "_"'),
    ],
)
def test_a_bad_conll_file_is_refused_with_its_line(write, text, message):
    with pytest.raises(ConfigError, match=message):
        read_tagged(str(write("train.conll", text).parent), 0, -1)


def test_one_conll_file_is_split_without_losing_a_sentence(write):
    splits = read_tagged(str(write("all.txt", "".join(f"w{i} O\n\n" for i in range(20)))), 0, -1)
    assert [len(rows) for rows in splits.values()] == [14, 3, 3]
    assert len({s.words[0] for rows in splits.values() for s in rows}) == 20


def test_a_file_that_fits_no_split_is_mentioned(write, tmp_path):
    write("train.conll", "a O\n")
    write("eval.conll", "a O\n")
    assert 'fit no split: "eval.conll"' in read_tagged(str(tmp_path), 0, -1).notes[0]


def test_two_files_for_one_split_are_refused(write, tmp_path):
    write("train.conll", "a O\n")
    write("train_old.conll", "a O\n")
    with pytest.raises(ConfigError, match="could each be the train split"):
        read_tagged(str(tmp_path), 0, -1)


def test_parallel_lines_end_only_at_line_ends(write, tmp_path):
    write("train10k.en.gz", 'a\u2028b\n"c\td\n\ne\n\n')
    write("train10k.de", "1\r\n2\r\n3\r\n4")
    write("val.en", "x\n")
    write("val.de.0", "y\n")
    write("val.de.1", "z\n")
    splits = read_parallel(str(tmp_path), "en", "de")
    assert [pair.source for pair in splits["train"]] == ["a\u2028b", '"c\td', "", "e"]
    assert splits["valid"] == [("x", ("y", "z"))]

    write("val.de.1", "other\n")
    assert read_parallel(str(tmp_path), "en", "de").digest != splits.digest
    write("val.de.1", "z\nmore\n")
    with pytest.raises(ConfigError, match=r"val.de.1: this file has 2 lines, but val.en has 1"):
        read_parallel(str(tmp_path), "en", "de")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.tsv", 'id\ttext\n7\t"wing &\tflap\n8\tlift\n'),
        ("t.tsv", '"7"\t"""wing & flap"\r\n"8"\t"lift"\r\n'),
        ("t.txt", '<top>\n<num> Number: 7\n<title> "wing & flap\n<desc> no\n</top>\n'
                  "<top><num>8</num><title>lift</title></top>"),
        ("t.xml", '<topics><topic number="7"><query>"wing &amp; flap</query></topic>\n'
                  '<topic number="8"><query>lift</query></topic></topics>'),
        ("d.gz", '<DOC>\n<DOCNO> 7 </DOCNO><TITLE>"wing</TITLE><BIB>no</BIB>\n<TEXT><P>& flap</P>'
                 "</TEXT></DOC><DOC><DOCNO>8</DOCNO>\nlift</DOC>"),
        ("d.jsonl", '{"_id": "7", "title": "\\"wing", "text": "& flap"}\n'
                    '{"_id": "8", "text": "lift"}'),
    ],
)  # fmt: skip
def test_topics_and_documents_come_in_the_usual_forms(write, name, text):
    assert texts(write(name, text)) == {"7": '"wing & flap', "8": "lift"}


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (texts, "1\ta\n1\tb\n", ":2: .* already has another text"),
        (texts, "1\ta\nthe rest of it\n", ":2: .* has no tab"),
        (texts, "<top><num>1<title>a\n<top><num>2<title>b</top>", ":1: this record has 2 ids"),
        (texts, "<top><num>1<title>a</top>\n<top><num>2<title>b", ":2: .* never closed"),
        (read_qrels, "1 0 a 1\n1 0 a 0\n", ":2: .* another grade"),
        (read_qrels, "1 0 a 1\n1 0 b yes\n", ":2: .* is not `query 0 document grade`"),
        (read_qrels, "1 0 a 1\n1 0 5\n", ":2: this line has 3 columns"),
        (read_run, "1 Q0 a 1 2 x\n1 Q0 a 2 1 x\n", ":2: .* already on line 1"),
        (read_run, "1 Q0 a 1 nan x\n", ":1: "),
    ],
)
def test_a_bad_retrieval_file_is_refused_with_its_line(write, read, text, message):
    with pytest.raises(ConfigError, match=message):
        read(write("file.txt", text))


@pytest.fixture
def collection(write, tmp_path):
    def read(topics=range(1, 11), **settings):
        write("topics.tsv", "".join(f"{q:03}\tquery\n" for q in topics))
        write("docs.tsv", "a\tone\nb\ttwo\n")
        write("qrels.txt", "".join(f"{q} 0 a 1\n" for q in range(1, 11)))
        write("bm25.run", "".join(f"{q} Q0 a 1 1 x\n{q} Q0 b 2 2 x\n" for q in range(1, 10)))
        return read_collection(str(tmp_path), settings)

    return read


def test_queries_are_split_whole_whatever_the_order_of_the_file(collection):
    ids = {split: [query.id for query in queries] for split, queries in collection().items()}
    assert sorted(map(int, ids["train"] + ids["valid"] + ids["test"])) == list(range(1, 11))
    again = collection(range(10, 0, -1))
    assert ids == {split: [query.id for query in queries] for split, queries in again.items()}
    assert [candidate.document for candidate in again["train"][0].candidates] == ["b", "a"]


def test_topic_ids_that_do_not_match_the_qrels_are_reported(collection):
    with pytest.raises(ConfigError, match=r'do not match the qrels: 2 topics .*"12", "16"'):
        collection([1, 2, 4, 8, 12, 16])
    notes = "\n".join(collection(range(1, 12)).notes)
    assert '1 topics have no judgements in the qrels and are not used ("11")' in notes
    assert '1 judged queries have no candidates and score 0 ("10")' in notes


def test_published_splits_may_not_share_a_query(collection, write):
    write("a", "1 0 a 1\n2 0 a 1\n")
    write("b", "3 0 a 1\n")
    assert [len(s) for s in collection(qrels={"train": "a", "test": "b"}).values()] == [2, 1]
    with pytest.raises(ConfigError, match="also in another split"):
        collection(qrels={"train": "a", "test": "a"})
