"""What dlk takes from a Hugging Face model, and what it never does."""

import json
import shutil

import pytest
import torch

from dlk.data.language.parallel import Pair, ParallelText
from dlk.data.language.text import Text
from dlk.errors import ConfigError
from dlk.models.pretrained import Pretrained

transformers = pytest.importorskip("transformers")

PAIRS = {"train": [Pair("a", ["b"])]}


def test_a_models_own_code_is_refused_without_a_question(encoder, tmp_path, monkeypatch):
    folder = shutil.copytree(encoder, tmp_path / "own")
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("builtins.input", lambda prompt: pytest.fail(prompt))
    with pytest.raises(ConfigError, match="custom code"):
        Text({"train": [{"text": "a", "label": 0}]}, tokenizer=str(folder))


@pytest.mark.parametrize("tag_comes_last", [False, True])
def test_each_side_of_a_translation_gets_its_own_language_tag(tmp_path, tag_comes_last):
    pytest.importorskip("transformers", "5")  # an older one builds this tokenizer only from a file
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"]
    theirs = transformers.NllbTokenizer(
        {piece: index for index, piece in enumerate(pieces)},
        extra_special_tokens=["eng_Latn", "deu_Latn", "fra_Latn"],
        legacy_behaviour=tag_comes_last,
    )
    theirs.save_pretrained(tmp_path)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "vocab_size": len(theirs)}
    network = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(**sizes))
    network.save_pretrained(tmp_path)
    name = str(tmp_path)

    module = ParallelText(
        PAIRS, tokenizer=name, source_language="deu_Latn", target_language="fra_Latn"
    )
    batch = module.splits["train"].take(torch.tensor([0]))
    theirs.src_lang, theirs.tgt_lang = "deu_Latn", "fra_Latn"
    expected, french = theirs("a", text_target="b"), theirs.convert_tokens_to_ids("fra_Latn")
    assert batch["input_ids"][0].tolist() == expected["input_ids"]
    if tag_comes_last:
        assert [*batch["label"][0], batch["decoder_input_ids"][0, 0]] == expected["labels"]
    else:
        assert batch["label"][0].tolist() == expected["labels"]
        assert Pretrained(module.facts, name).generate(batch, 1, 3)[0, 0] == french
        with pytest.raises(ConfigError, match="tags each text with its language"):
            ParallelText(PAIRS, tokenizer=name)
        with pytest.raises(ConfigError, match='Did you mean "fra_Latn"'):
            ParallelText(
                PAIRS, tokenizer=name, source_language="deu_Latn", target_language="fr_Latn"
            )
