"""Small made-up sets, and Hugging Face models of a few thousand weights."""

import json
import random
import string

import pytest
import torch

WORDS = ["wing", "flap", "lift", "drag", "heat", "flow", "mach", "cone"]
PLACES = ["Rome", "Oslo"]


def _save_tokenizer(folder, single, pair, **roles):
    import tokenizers
    import transformers

    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]"]
    letters = string.ascii_lowercase
    pieces = [*special, *WORDS, *letters, *(f"##{letter}" for letter in letters)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.normalizer = tokenizers.normalizers.BertNormalizer()
    backend.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single=single, pair=pair, special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]", **roles
    ).save_pretrained(folder)
    return len(pieces)


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("encoder")
    size = _save_tokenizer(
        folder,
        "[CLS] $A [SEP]",
        "[CLS] $A [SEP] $B:1 [SEP]:1",
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
    )
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=size,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        max_position_embeddings=32,
    )
    transformers.BertModel(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def encoder_decoder(tmp_path_factory):
    transformers = pytest.importorskip("transformers")
    folder = tmp_path_factory.mktemp("encoder_decoder")
    size = _save_tokenizer(
        folder,
        "$A [SEP]",
        "$A [SEP] $B [SEP]",
        eos_token="[SEP]",
        model_input_names=["input_ids", "attention_mask"],
    )
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=size, eos_token_id=3, decoder_start_token_id=0, **sizes
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def sets(tmp_path_factory):
    """A folder for each task, each with a rule that a small model learns in seconds."""
    for module in ("tokenizers", "transformers", "sacrebleu", "ir_measures"):
        pytest.importorskip(module)
    root = tmp_path_factory.mktemp("sets")
    chance = random.Random(0)

    def write(name, lines):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text("".join(f"{line}\n" for line in lines))

    for split, count in (("train", 96), ("valid", 12), ("test", 12)):
        rows = [chance.sample(WORDS, chance.randint(4, 5)) for _ in range(count)]
        texts = [" ".join(row) for row in rows]
        labelled = [f"{text},{'hot' if 'heat' in text else 'cold'}" for text in texts]
        write(f"text/{split}.csv", ["text,label", *labelled])
        pairs = [
            {"text": row[0], "text_pair": row[1], "label": 10.5 * WORDS.index(row[1])}
            for row in rows
        ]
        write(f"pairs/{split}.jsonl", map(json.dumps, pairs))
        tagged = [[*(f"{w}\tO" for w in row), f"{chance.choice(PLACES)}\tB-city"] for row in rows]
        shuffled = [chance.sample(lines, len(lines)) for lines in tagged]
        write(f"tokens/{split}.conll", ("\n".join(lines) + "\n" for lines in shuffled))
        write(f"parallel_text/{split}.en", (row[0] for row in rows))
        write(f"parallel_text/{split}.de", (f"Das ist ein {row[0].upper()}." for row in rows))

    queries = range(20)
    write("ranking/topics.tsv", (f"{q}\t{WORDS[q % 8]}" for q in queries))
    write("ranking/documents.tsv", (f"d{i}\tall about {word}" for i, word in enumerate(WORDS)))
    write("ranking/qrels.txt", (f"{q} 0 d{q % 8} 1" for q in queries))
    run = (f"{q} Q0 d{d} 0 {chance.random()} first" for q in queries for d in range(8))
    write("ranking/first.run", run)
    return root
