"""A frozen Hugging Face model that turns a text, or a pair, into one vector."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from dlk import hub
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.errors import ConfigError, Diagnostic
from dlk.hashing import hash_text

Pooling = Literal["mean", "first"]

_PIECES_PER_BATCH = 2048
_UNUSED_PARTS = ("pooler.", "decoder.")


class Encoder:
    """Making one reads the model's files, but only `encode` loads its weights."""

    def __init__(self, name: str, pooling: Pooling, max_length: int) -> None:
        self.name, self.pooling, digest = name, pooling, hub.digest(name)
        self.tokenizer = Tokenizer.fit(TokenizerSettings(name, max_length, 0, 0, False), ())
        with hub.loading(name) as transformers:
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        self.width: int = config.get_text_config().hidden_size
        self.state = {
            "name": os.path.abspath(name) if os.path.isdir(name) else name,
            "digest": digest,
            "pooling": pooling,
        }
        """What a checkpoint keeps of it."""
        sources = digest, pooling, str(self.tokenizer.max_length), *self.tokenizer.inputs
        self.key = hash_text([*sources, self.tokenizer.state["backend"]])
        """Equal for encoders that give each text the same vector."""
        self._network: Any = None

    @classmethod
    def restore(cls, state: Mapping[str, Any], name: str, max_length: int) -> Encoder:
        """`name` is as the config has it, which finds a folder that moved with its project."""
        encoder = cls(name if os.path.isdir(name) else state["name"], state["pooling"], max_length)
        encoder.require_same(state)
        return encoder

    def require_same(self, state: Mapping[str, Any]) -> None:
        if any(state[key] != self.state[key] for key in ("digest", "pooling")):
            message = f'the checkpoint was trained on other vectors than "{self.name}" gives now.'
            hint = f'It needs "{state["name"]}" as it was then, with pooling "{state["pooling"]}".'
            raise ConfigError(Diagnostic(message, hint=hint))

    def encode(self, columns: Sequence[Sequence[str]], device: torch.device) -> Tensor:
        """A vector for each row of one column of texts, or of two."""
        self._network = (self._network or self._load()).to(device)
        pieces = [self.tokenizer.encode(texts) for texts in columns]
        vectors = torch.empty(len(pieces[0]), self.width, dtype=torch.float32)
        for rows in _by_length(np.sum([each.lengths for each in pieces], axis=0).tolist()):
            batch = self.tokenizer.batch([each[row] for each in pieces] for row in rows)
            inputs = {key: ids.to(device) for key, ids in batch.items() if key != "segments"}
            with torch.no_grad():
                states = self._network(**inputs).last_hidden_state
            mask = inputs["attention_mask"][..., None]
            mean = (states * mask).sum(1) / mask.sum(1).clamp(min=1)
            vectors[rows] = (mean if self.pooling == "mean" else states[:, 0]).cpu()
        return vectors

    def unload(self) -> None:
        self._network = None

    def _load(self) -> Any:
        with hub.loading(self.name) as transformers, torch.random.fork_rng(devices=[]):
            network, found = transformers.AutoModel.from_pretrained(
                self.name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
            )
        if hub.digest(self.name) != self.state["digest"]:  # its vectors would be kept as the old's
            message = f'"{self.name}" has changed since this command began.'
            raise ConfigError(Diagnostic(message, hint="Run the command again."))
        if missing := sorted(k for k in found["missing_keys"] if not k.startswith(_UNUSED_PARTS)):
            raise ConfigError(f'"{self.name}" lacks some of its weights, such as {missing[0]}.')
        return (network.get_encoder() if network.config.is_encoder_decoder else network).eval()


def _by_length(lengths: list[int]) -> Iterator[list[int]]:
    """Batches of rows of similar length, so that little of each is padding."""
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while rows:
        size = max(_PIECES_PER_BATCH // (lengths[rows[0]] + 2), 1)
        yield rows[:size]
        rows = rows[size:]
