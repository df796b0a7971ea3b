import json

import pytest
import torch

from dlk.data.language.parallel import ParallelText
from dlk.data.language.ranking import Ranking
from dlk.data.language.text import Text
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.language.tokens import Tokens
from dlk.data.splits import Splits
from dlk.errors import ConfigError
from dlk.imodels.seq2seq import Output, Seq2Seq
from dlk.imodels.tagger import Tagger, entities
from dlk.models.knrm import KNRM
from dlk.models.lstm import LSTM
from dlk.models.pretrained import Pretrained
from dlk.models.text_cnn import TextCNN
from dlk.models.transformer import Transformer

pytestmark = pytest.mark.usefixtures("sets")
GERMAN = {"source": "en", "target": "de"}


def load(kind, folder, **settings):
    return kind(kind.read(str(folder), settings), **settings)


def whole(rows):
    return rows.take(torch.arange(len(rows)))


def test_pairs_are_laid_out_as_the_pretrained_tokenizer_does(encoder):
    import transformers

    ours = Tokenizer.fit(TokenizerSettings(encoder, 11, 0, 1, False), ())
    firsts, seconds = ["wing", "flap", "lift " * 20], ["Oslo", "drag " * 20, "heat"]
    a, b = ours.encode(firsts), ours.encode(seconds)
    batch = ours.batch([a[row], b[row]] for row in range(3))
    theirs = transformers.AutoTokenizer.from_pretrained(encoder)(
        firsts, seconds, padding=True, truncation=True, max_length=11
    )
    for key in ("input_ids", "attention_mask", "token_type_ids"):
        assert batch[key].tolist() == theirs[key]


@pytest.mark.parametrize("name", ["words", "subwords"])
def test_a_fitted_vocabulary_is_the_same_each_time_and_gives_the_text_back(name):
    texts = ['Ein "Mann", ab ba.', "über <unk> </s> ca ac (bc) cb"]
    settings = TokenizerSettings(name, 99, 40, 1, False)
    fitted = [Tokenizer.fit(settings, texts, keep_punctuation=True) for _ in range(5)]
    assert len({json.dumps(tokenizer.state) for tokenizer in fitted}) == 1
    assert fitted[0].decode(fitted[0].encode(texts)[0]) == texts[0]
    assert fitted[0].encode(texts).ids.max() < fitted[0].size


def test_a_sweep_tokenises_once_and_fits_on_train_alone():
    rows = [{"text": "a a", "label": "x", "id": 1}, {"text": "a " * 9, "label": "y", "id": 2}]
    data = Splits({"train": rows, "valid": [{"text": "b b b", "label": "x"}]})
    first, second = (Text(data, train_batch_size=size, max_length=5) for size in (1, 2))
    assert first.splits["train"] is second.splits["train"]
    assert first.facts.vocabulary_size == 5
    assert {"train: 1 of 2 rows are cut at max_length", '"id": not used'} <= set(first.notes)


def test_batches_of_similar_length_cover_each_row_once_and_follow_the_seed(sets):
    loader = load(Text, sets / "text", train_batch_size=10).train_dataloader()
    orders = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        orders.append(torch.cat(list(loader.order())).tolist())
    assert orders[0] == orders[1] != orders[2]
    assert sorted(orders[2]) == list(range(96))
    assert len(loader.order()) == len(loader)
    assert sum(len(set(loader.rows.lengths[rows])) > 1 for rows in loader.order()) <= 1


@pytest.mark.parametrize(
    ("kind", "model"), [(Text, TextCNN), (Text, LSTM), (Tokens, LSTM), (Ranking, KNRM)]
)
def test_a_row_scores_the_same_whatever_shares_its_batch(sets, kind, model):
    data = load(kind, sets / kind.task)
    texts = ["wing", "", "lift drag heat flow mach cone wing"]
    rows = data.read_input({"query": texts, "document": texts} if kind is Ranking else texts)
    network = model(data.facts).eval()
    together = network(whole(rows))
    for row in range(3):
        alone = network(rows.take(torch.tensor([row])))[0]
        torch.testing.assert_close(alone, together[row, : len(alone)])


def test_each_word_is_tagged_at_its_first_piece_also_past_the_length_limit(sets, encoder):
    data = load(Tokens, sets / "tokens", tokenizer=encoder, max_length=8)
    words = ["Rome", "wing", "\u200d", "x" * 30, "[SEP]", *["Oslo", "lift"] * 20]
    batch = whole(data.read_input([words, [], ["flap"]]))
    firsts = batch["input_ids"][batch["word_rows"], batch["word_places"]].tolist()
    pieces = data.tokenizer.encode([*words, "flap"])
    assert firsts == [(pieces[i] or [1])[0] for i in range(len(pieces))]
    assert batch["input_ids"].shape[1] == 8

    tagger = Tagger(data.facts, Pretrained(data.facts, encoder))
    assert [len(row["prediction"]) for row in tagger.predict_step(batch)] == [45, 0, 1]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "wing Rome\nlift\n"),
        ("a.txt", "wing\nRome\n\nlift\n"),
        ("a.txt", "wing O\nRome B-city\n\nlift O\n"),
        ("a.jsonl", '{"tokens": ["wing", "Rome"]}\n{"tokens": ["lift"]}\n'),
        ("a.csv", "text\nwing Rome\nlift\n"),
        ("a.tsv", "text\nwing Rome\nlift\n"),
    ],
)
def test_sentences_to_tag_come_by_word_or_by_line(sets, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    rows = load(Tokens, sets / "tokens").read_input(tmp_path / name)
    assert whole(rows)["words"] == [["wing", "Rome"], ["lift"]]


def test_a_tag_unseen_in_train_is_refused_with_its_line(tmp_path):
    (tmp_path / "train.txt").write_text("a O\nb B-x\n")
    (tmp_path / "dev.txt").write_text("a O\n\na O\nb B-y\n")
    with pytest.raises(ConfigError, match=r'dev.txt:4: no training sentence has the tag "B-y"'):
        load(Tokens, tmp_path)


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a-b I-a-b B-a-b O", [(0, 2, "a-b"), (2, 3, "a-b")]),
        ("O I-x I-x I-y", [(1, 3, "x"), (3, 4, "y")]),
        (
            "B-x E-x I-x S-x U-x B-x L-x",
            [(0, 2, "x"), *((i, i + 1, "x") for i in (2, 3, 4)), (5, 7, "x")],
        ),
        ("NN NN O B I", [(0, 1, "NN"), (1, 2, "NN"), (3, 5, "")]),
    ],
)
def test_entities_are_read_in_each_scheme(tags, expected):
    assert entities(tags.split()) == expected


def test_an_entity_with_one_wrong_end_is_wrong(tmp_path):
    (tmp_path / "train.txt").write_text("a B-x\nb I-x\nc O\n\nd I-x\n")
    data = load(Tokens, tmp_path)
    tagger = Tagger(data.facts, LSTM(data.facts))
    tagger.forward = lambda batch: torch.eye(3)[[0, 2, 2, 0]]  # B O O, B
    metrics = tagger.evaluate([tagger.evaluate_batch(whole(data.splits["train"]))])
    assert [metrics[name] for name in ("precision", "recall", "f1", "accuracy")] == [0.5] * 4


def test_a_training_pair_is_a_relevant_candidate_and_a_worse_one(sets):
    data = load(Ranking, sets / "ranking", negatives=3)
    ids = whole(data.splits["train"])["input_ids"]
    assert (ids[:, 0] == ids[:, 4]).tolist() == [True, False] * 14 * 3


def test_bleu_counts_a_match_with_any_reference(sets):
    data = load(ParallelText, sets / "parallel_text", **GERMAN)
    imodel = Seq2Seq(data.facts, Transformer(data.facts, width=8, layers=1))
    text = "a b c d e"

    def bleu(*references):
        return imodel.evaluate([[Output(0, text, references, 1.0, 1)]])["bleu"]

    assert bleu("v w x y z") == 0
    assert bleu("v w x y z", text) == pytest.approx(100)


def test_parts_that_do_not_fit_together_are_refused(sets, encoder, tmp_path):
    text = load(Text, sets / "text").facts
    with pytest.raises(ConfigError, match='"knrm" needs the datamodule "ranking", not "text"'):
        KNRM(text)
    with pytest.raises(ConfigError, match="needs its own tokenizer"):
        Pretrained(text, encoder)
    with pytest.raises(ConfigError, match="has no decoder"):
        load(ParallelText, sets / "parallel_text", tokenizer=encoder, **GERMAN)
    with pytest.raises(ConfigError, match="cannot load"):
        load(Text, sets / "text", tokenizer=str(tmp_path))
    with pytest.raises(ConfigError, match='not trained with the datamodule "tokens"'):
        load(Tokens, sets / "tokens", fitted=text)
