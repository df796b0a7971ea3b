"""Any Hugging Face model, with the head that the task needs."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from dlk import hub
from dlk.errors import ConfigError
from dlk.facts import Facts, require_task
from dlk.models.transformer import EncoderDecoder

_HEADS = {
    "text": "AutoModelForSequenceClassification",
    "ranking": "AutoModelForSequenceClassification",
    "tokens": "AutoModelForTokenClassification",
    "parallel_text": "AutoModelForSeq2SeqLM",
}


class Pretrained(EncoderDecoder):
    """A Hugging Face model by name or path: an encoder, or an encoder-decoder for `seq2seq`."""

    def __init__(self, facts: Facts, name: str) -> None:
        require_task(facts, 'the model "pretrained"', *_HEADS)
        super().__init__(facts, _load(facts, name))
        self.task = facts.task
        self.inputs = [key for key in facts.inputs if key != "segments"]

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        if self.task == "parallel_text":
            return super().forward(batch)
        logits: Tensor = self.network(**{key: batch[key] for key in self.inputs}).logits
        return logits


def _load(facts: Facts, name: str) -> nn.Module:
    tokenizer = facts.preprocessing["tokenizer"]
    restored = facts.preprocessing["restored"]
    if restored and tokenizer["name"] != name:
        raise ConfigError(f'the checkpoint was made with "{tokenizer["name"]}", not "{name}".')
    if tokenizer["name"] != name:
        raise ConfigError(
            f'"{name}" needs its own tokenizer, not "{tokenizer["name"]}": '
            "leave the datamodule's `tokenizer` unset."
        )
    values = copy.deepcopy(tokenizer["model_config"])
    with hub.loading(name) as transformers:
        config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(values)
        config.pad_token_id = tokenizer["pad_id"]
        if facts.task != "parallel_text":
            config.num_labels = facts.output_width
        head = getattr(transformers, _HEADS[facts.task])
        if restored:
            network = head.from_config(config, dtype=torch.float32, trust_remote_code=False)
        else:
            network = head.from_pretrained(
                name,
                config=config,
                dtype=torch.float32,
                ignore_mismatched_sizes=True,
                trust_remote_code=False,
            )
    # It arrives with dropout off, and Lightning leaves that as it is.
    trainable: nn.Module = network.train()
    return trainable
