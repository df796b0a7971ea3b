"""Encoder-decoders: how they are run, and a small one to train from scratch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field, PositiveInt
from torch import Tensor, nn

from dlk.errors import ConfigError
from dlk.extras import require
from dlk.facts import Facts, require_task


class EncoderDecoder(nn.Module):
    """What `seq2seq` asks of a model, on top of a `transformers` network."""

    def __init__(self, facts: Facts, network: nn.Module) -> None:
        super().__init__()
        self.network: Any = network
        tokenizer = facts.preprocessing["tokenizer"]
        self.special_ids = {
            "pad_token_id": tokenizer["pad_id"],
            "decoder_start_token_id": tokenizer["start_id"],
            "eos_token_id": tokenizer["end_id"],
            "forced_bos_token_id": tokenizer.get("first_id"),
        }

    def forward(self, batch: Mapping[str, Any]) -> Tensor:
        """The logits of the piece that follows each of `decoder_input_ids`."""
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "decoder_input_ids")}
        logits: Tensor = self.network(**inputs, use_cache=False).logits
        return logits

    def generate(self, batch: Mapping[str, Any], beams: int, max_length: int) -> Tensor:
        """Padded output ids, without the start token."""
        # The publisher's decoding settings are replaced: a run restored offline would lack them.
        self.network.generation_config = type(self.network.generation_config)(
            num_beams=beams, max_new_tokens=max_length, use_cache=True, **self.special_ids
        )
        ids: Tensor = self.network.generate(
            input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]
        )
        return ids[:, 1:]


class Transformer(EncoderDecoder):
    """A pre-norm transformer with `layers` on each side and one embedding for input and output."""

    def __init__(
        self,
        facts: Facts,
        width: PositiveInt = 256,
        layers: PositiveInt = 3,
        heads: PositiveInt = 4,
        hidden: PositiveInt = 512,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
    ) -> None:
        require_task(facts, 'the model "transformer"', "parallel_text")
        if width % heads:
            raise ConfigError(f"width {width} must be a multiple of heads {heads}.")
        transformers = require("transformers", 'The model "transformer"')
        tokenizer = facts.preprocessing["tokenizer"]
        config = transformers.M2M100Config(
            vocab_size=facts.vocabulary_size,
            d_model=width,
            encoder_layers=layers,
            decoder_layers=layers,
            encoder_attention_heads=heads,
            decoder_attention_heads=heads,
            encoder_ffn_dim=hidden,
            decoder_ffn_dim=hidden,
            dropout=dropout,
            attention_dropout=0.0,
            encoder_layerdrop=0.0,
            decoder_layerdrop=0.0,
            pad_token_id=tokenizer["pad_id"],
            eos_token_id=tokenizer["end_id"],
            bos_token_id=tokenizer["start_id"],
            decoder_start_token_id=tokenizer["start_id"],
        )
        network = transformers.M2M100ForConditionalGeneration(config)
        # The library's 0.02 is meant for wide models; a narrow one would learn slowly from it.
        for module in network.model.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight, gain=0.5**0.5)
        nn.init.normal_(network.get_input_embeddings().weight, std=width**-0.5)
        super().__init__(facts, network)
