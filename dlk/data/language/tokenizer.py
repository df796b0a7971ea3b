"""From text to ids, with a vocabulary fitted on the training split or a pretrained one."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dlk import hub
from dlk.data.splits import bad_setting
from dlk.errors import ConfigError, did_you_mean
from dlk.extras import require

FITTED_KINDS = ("words", "subwords")
_SPECIAL = ["<pad>", "<unk>", "<s>", "</s>"]
_CHUNK = 4096


class TokenizerSettings(NamedTuple):
    name: str
    max_length: int
    vocabulary_size: int
    min_count: int
    lowercase: bool
    languages: tuple[str, ...] = ()
    """The source's and the target's, for a tokenizer that tags each text with its language."""


class Pieces:
    """The ids of many texts, end to end in one array."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray) -> None:
        self.ids = ids
        self.lengths = lengths
        self.ends = lengths.cumsum()

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> list[int]:
        end = self.ends[row]
        ids: list[int] = self.ids[end - self.lengths[row] : end].tolist()
        return ids


def padded(rows: Sequence[list[int]], fill: int) -> Tensor:
    array = np.full((len(rows), max(1, *map(len, rows))), fill, dtype=np.int64)
    for place, row in zip(array, rows, strict=True):
        place[: len(row)] = row
    return torch.from_numpy(array)


def _library() -> Any:
    # Once its thread pool has run, the library complains in every forked run.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    return require("tokenizers", "Working with text")


class Tokenizer:
    """Encodes texts and builds a model's inputs. `state` is all of it, in plain values."""

    def __init__(self, state: dict[str, Any]) -> None:
        self.state = state
        self.max_length: int = min(state["max_length"], state.get("limit") or state["max_length"])
        self.pad_id: int = state["pad_id"]
        self._backend = _library().Tokenizer.from_str(state["backend"])
        self._backend.no_padding()
        self._backend.no_truncation()
        # "[SEP]" in a user's text is text.
        self._backend.encode_special_tokens = True
        self.size: int = self._backend.get_vocab_size()
        self._templates = {1: self._template("a"), 2: self._template("a", "a")}
        self.first_place = [segment for segment, _, _ in self._templates[1]].index(1)

    @classmethod
    def fit(
        cls, settings: TokenizerSettings, texts: Iterable[str], *, keep_punctuation: bool = False
    ) -> Tokenizer:
        """Fit on `texts`, or load by name. `keep_punctuation` splits words at spaces alone."""
        if settings.name in FITTED_KINDS and settings.languages:
            raise bad_setting("source_language", "only a pretrained model has language tags.")
        if settings.name in FITTED_KINDS:
            state = _train(settings, texts, keep_punctuation)
        else:
            state = _load(settings)
        return cls({"name": settings.name, "max_length": settings.max_length, **state})

    @property
    def inputs(self) -> list[str]:
        return ["input_ids", "attention_mask", "segments"] + ["token_type_ids"] * self.state[
            "types"
        ]

    def _template(self, *texts: str) -> list[tuple[int, int, int]]:
        """(segment, id, type) of each place; a text is one place, and segment 0 is special."""
        # Each text is cut to one piece, and then has one place.
        probes = [self._backend.encode(text, add_special_tokens=False) for text in texts]
        for probe in probes:
            probe.truncate(1)
        whole = self._backend.post_process(*probes)
        segments = itertools.count(1)
        marks = zip(whole.special_tokens_mask, whole.ids, whole.type_ids, strict=True)
        return [(0 if special else next(segments), id_, type_) for special, id_, type_ in marks]

    def room(self, texts: int = 1) -> int:
        """How many pieces fit beside the special tokens."""
        room = self.max_length - (len(self._templates[texts]) - texts)
        if room < texts:
            raise ConfigError(f"max_length {self.max_length} leaves no room for any text.")
        return room

    def encode(self, texts: Iterable[str]) -> Pieces:
        """The texts' ids, without special tokens. One piece too many shows that a text is cut."""
        ids = [np.empty(0, np.int32)]
        lengths: list[int] = []
        remaining = iter(texts)
        while chunk := list(itertools.islice(remaining, _CHUNK)):
            encodings = self._backend.encode_batch_fast(chunk, add_special_tokens=False)
            rows = [encoding.ids[: self.max_length + 1] for encoding in encodings]
            ids.append(np.fromiter(itertools.chain.from_iterable(rows), np.int32))
            lengths += map(len, rows)
        return Pieces(np.concatenate(ids), np.array(lengths, dtype=np.int64))

    def decode(self, ids: list[int]) -> str:
        return " ".join(self._backend.decode(ids, skip_special_tokens=True).split())

    def batch(self, rows: Iterable[Sequence[list[int]]]) -> dict[str, Any]:
        """Pad rows of one or two encoded texts, with special tokens, cut to `max_length`."""
        ids, segments, types = zip(*map(self.join, rows), strict=True)
        marked = padded(segments, -1)
        batch = {
            "input_ids": padded(ids, self.pad_id),
            "attention_mask": (marked >= 0).long(),
            "segments": marked.clamp(min=0),
        }
        if self.state["types"]:
            batch["token_type_ids"] = padded(types, 0)
        return batch

    def join(self, texts: Sequence[list[int]]) -> tuple[list[int], list[int], list[int]]:
        """One row's ids, segments and types."""
        room = self.room(len(texts))
        # Of a pair, the longer text is cut first.
        first = texts[0][: max(room // 2, room - len(texts[1])) if texts[1:] else room]
        kept = [first, texts[-1][: room - len(first)]]
        ids: list[int] = []
        segments: list[int] = []
        types: list[int] = []
        for segment, special, type_ in self._templates[len(texts)]:
            part = kept[segment - 1] if segment else [special]
            ids += part
            segments += [segment] * len(part)
            types += [type_] * len(part)
        return ids, segments, types

    def target(self, text: list[int]) -> list[int]:
        """The ids that a decoder should write for this encoded text."""
        ids = self.join([text])[0]
        if "first_id" in self.state:
            return [self.state["first_id"], *ids[1:]]
        return ids[:-1] if self.state.get("languages") else ids

    def describe(self) -> str:
        name = self.state["name"]
        origin = f"{name}, fitted on train" if name in FITTED_KINDS else f"pieces, from {name}"
        return f"vocabulary: {self.size:,} {origin}"


def _train(settings: TokenizerSettings, texts: Iterable[str], whole: bool) -> dict[str, Any]:
    library = _library()
    normalizers, splitters = library.normalizers, library.pre_tokenizers
    words = settings.name == "words"
    options = {
        "vocab_size": settings.vocabulary_size,
        "min_frequency": settings.min_count,
        "special_tokens": _SPECIAL,
        "show_progress": False,
    }
    if words:
        backend = library.Tokenizer(library.models.WordLevel(unk_token="<unk>"))
        backend.pre_tokenizer = (
            splitters.WhitespaceSplit() if whole else splitters.BertPreTokenizer()
        )
        trainer = library.trainers.WordLevelTrainer(**options)
    else:
        backend = library.Tokenizer(library.models.BPE(unk_token="<unk>"))
        backend.pre_tokenizer = splitters.Sequence([splitters.Metaspace(), splitters.Punctuation()])
        backend.decoder = library.decoders.Metaspace()
        # With a prefix for continuations, ties between merges would fall differently each time.
        trainer = library.trainers.BpeTrainer(**options)
    cleaner = normalizers.BertNormalizer(
        handle_chinese_chars=words and not whole, strip_accents=False, lowercase=settings.lowercase
    )
    backend.normalizer = normalizers.Sequence([normalizers.NFC(), cleaner, normalizers.Strip()])
    backend.train_from_iterator(texts, trainer)
    if words:
        backend.model = _renumbered(backend, library)
    backend.post_processor = library.processors.TemplateProcessing(
        single="$A </s>", pair="$A </s> $B:1 </s>:1", special_tokens=[("</s>", 3)]
    )
    ids = {"pad_id": 0, "unknown_id": 1, "start_id": 2, "end_id": 3}
    return {"backend": backend.to_str(), "types": False, **ids}


def _renumbered(backend: Any, library: Any) -> Any:
    """The trainer numbers a word twice if it is spelled like a special token, such as <unk>."""
    known = backend.get_vocab(with_added_tokens=False)
    words = dict.fromkeys([*_SPECIAL, *sorted(known, key=known.get)])
    return library.models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>")


def _load(settings: TokenizerSettings) -> dict[str, Any]:
    _library()
    with hub.loading(settings.name) as transformers:
        config = transformers.AutoConfig.from_pretrained(settings.name, trust_remote_code=False)
        loaded = transformers.AutoTokenizer.from_pretrained(settings.name, trust_remote_code=False)
    if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_ids):
        raise ConfigError(
            f'"{settings.name}" has no tokenizer that can be stored (tokenizer.json).'
        )
    positions = getattr(config, "max_position_embeddings", None) or 2**20
    pad_id = loaded.pad_token_id if loaded.pad_token_id is not None else loaded.eos_token_id or 0
    tags = _language_tags(loaded, settings)  # first, as it changes the backend
    return {
        "backend": loaded.backend_tokenizer.to_str(),
        "limit": min(loaded.model_max_length, positions),
        "types": "token_type_ids" in loaded.model_input_names,
        "pad_id": pad_id,
        "unknown_id": pad_id if loaded.unk_token_id is None else loaded.unk_token_id,
        "start_id": getattr(config, "decoder_start_token_id", None),
        "end_id": loaded.eos_token_id,
        "model_config": json.loads(config.to_json_string(use_diff=False)),
    } | tags


def _language_tags(loaded: Any, settings: TokenizerSettings) -> dict[str, Any]:
    """NLLB and mBART-50 must write the target's tag first; mBART-25 starts its decoder with it."""
    if not settings.languages:
        return {"languages": []} if hasattr(loaded, "src_lang") else {}
    if not hasattr(loaded, "src_lang"):
        raise bad_setting("source_language", f'"{settings.name}" has no language tags.')
    known = [token.content for token in loaded.added_tokens_decoder.values()]
    for key, tag in zip(("source_language", "target_language"), settings.languages, strict=True):
        if tag not in known:
            hint = f'{did_you_mean(tag, known)}Its tags look like "{loaded.src_lang}".'
            raise bad_setting(key, f'"{settings.name}" has no tag "{tag}".', hint)
    loaded.src_lang = settings.languages[0]
    source, target = loaded.convert_tokens_to_ids(list(settings.languages))
    role = "first_id" if loaded("")["input_ids"][0] == source else "start_id"
    return {"languages": list(settings.languages), role: target}
