"""The datamodule for tagging each word of a sentence."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from dlk.data.copies import Repeats
from dlk.data.files import format_of
from dlk.data.language.base import LanguageModule, Prepared, tokenizer_for
from dlk.data.language.conll import Sentence, is_conll, read_conll, read_tagged
from dlk.data.language.lines import input_table, is_table, numbered_lines, refuse
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.repeats import note_repeated_texts
from dlk.data.splits import FEWEST_ALIKE, PLACEHOLDER, Splits
from dlk.data.table import Origin, listing, name_key, quote
from dlk.data.values import look_alikes
from dlk.errors import Diagnostic, Place
from dlk.facts import Facts


class TokenRows:
    """A sentence longer than `max_length` fills several rows of a batch, so no word is lost."""

    def __init__(
        self, tokenizer: Tokenizer, sentences: Sequence[Sentence], tags: Sequence[str] = ()
    ) -> None:
        self.tokenizer = tokenizer
        self.sentences = sentences
        self.tag_ids = {tag: index for index, tag in enumerate(tags)}
        self.room = tokenizer.room()
        words = list(dict.fromkeys(word for sentence in sentences for word in sentence.words))
        # Some tokenizers spell a word differently without the space before it. Some drop a word
        # whole, such as a lone joiner, which must still have a place for its tag.
        encoded = tokenizer.encode(f" {word}" for word in words)
        unknown = [tokenizer.state["unknown_id"]]
        self.pieces = {word: encoded[i][: self.room] or unknown for i, word in enumerate(words)}
        self.lengths = np.array([sum(len(self.pieces[w]) for w in s.words) for s in sentences])

    def __len__(self) -> int:
        return len(self.sentences)

    def take(self, indices: Tensor) -> dict[str, Any]:
        sentences = [self.sentences[row] for row in indices.tolist()]
        windows: list[list[int]] = []
        places = []
        for sentence in sentences:
            windows.append([])
            for word in sentence.words:
                if len(windows[-1]) + len(self.pieces[word]) > self.room:
                    windows.append([])
                places.append((len(windows) - 1, self.tokenizer.first_place + len(windows[-1])))
                windows[-1] += self.pieces[word]
        batch = self.tokenizer.batch([window] for window in windows)
        batch["word_rows"], batch["word_places"] = torch.tensor(places).long().view(-1, 2).T
        batch["word_counts"] = torch.tensor([len(sentence.words) for sentence in sentences])
        if self.tag_ids:
            batch["label"] = torch.tensor([self.tag_ids[t] for s in sentences for t in s.tags])
        else:
            batch["words"] = [sentence.words for sentence in sentences]
        return batch


class Tokens(LanguageModule):
    """Sentences with a tag for each word, from CoNLL files. Column 0 is the first, -1 the last."""

    task = "tokens"
    read_settings = ("word_column", "tag_column", "repeats")

    def __init__(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None = None,
        word_column: int = 0,
        tag_column: int = -1,
        tokenizer: str = "words",
        max_length: PositiveInt = 256,
        vocabulary_size: PositiveInt = 30_000,
        min_count: PositiveInt = 2,
        lowercase: bool = False,
        bucket: bool = True,
        train_batch_size: PositiveInt = 32,
        predict_batch_size: PositiveInt = 64,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
        drop_last: bool = False,
        repeats: Repeats = "together",
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers, drop_last)
        self.bucket = bucket
        self.word_column, self.tag_column = word_column, tag_column
        settings = TokenizerSettings(tokenizer, max_length, vocabulary_size, min_count, lowercase)

        def build(data: Mapping[str, Any]) -> Prepared:
            tags = sorted({tag for sentence in data["train"] for tag in sentence.tags})
            if fitted and set(tags) <= set(fitted.classes):
                tags = fitted.classes
            refuse(_unseen(data, tags))
            texts = (" ".join(sentence.words) for sentence in data["train"])
            encoder = tokenizer_for(fitted, settings, texts, keep_punctuation=True)
            facts = self.describe(encoder, fitted, Facts(classes=tags, output_width=len(tags)))
            splits = {split: TokenRows(encoder, rows, tags) for split, rows in data.items()}
            notes = [f"{len(tags)} tags ({listing(tags, 6)})", *_note_odd(tags)]
            for split, rows in splits.items():
                if long := int((rows.lengths > rows.room).sum()):
                    notes.append(
                        f"{split}: {long:,} sentences pass max_length; each is read in parts"
                    )
            tested = [tag for sentence in data.get("test", ()) for tag in sentence.tags]
            if len(tested) >= FEWEST_ALIKE and len(set(tested)) == 1 < len(tags):
                notes.append(f"every test word has the tag {quote(tested[0])}; {PLACEHOLDER}")
            words = {split: (tuple(s.words) for s in rows) for split, rows in data.items()}
            notes += note_repeated_texts(words)
            return Prepared(facts, encoder, splits, notes)

        self.prepare(data, fitted, settings, (), build)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        columns = settings.get("word_column", 0), settings.get("tag_column", -1)
        return read_tagged(data_path, *columns, settings.get("repeats", "together"))

    def read_input(self, source: Path | Any) -> TokenRows:
        """CoNLL, or a sentence to a row: a list of words, or a string to split at its spaces."""
        if isinstance(source, Path) and self._is_conll(source):
            sentences, notes, _ = read_conll(source, self.word_column, None)
            self.notes += [f"{source}: {note}" for note in notes]
            return TokenRows(self.tokenizer, sentences)
        if isinstance(source, list) and all(isinstance(row, list | str) for row in source):
            cells: Any = source
        else:
            table = input_table(source, ["text"], self.notes)
            cells = table.column(table.find("words") or table.find("tokens") or "text")
        return TokenRows(self.tokenizer, [Sentence(_words(cell), []) for cell in cells])

    def read_test(self, source: Path) -> TokenRows:
        data = Splits()
        data["test"], notes, _ = read_conll(source, self.word_column, self.tag_column)
        data.origins["test"] = Origin(str(source))
        refuse(_unseen(data, self.facts.classes))
        self.notes += [f"{source}: {note}" for note in notes]
        return TokenRows(self.tokenizer, data["test"], self.facts.classes)

    def _is_conll(self, path: Path) -> bool:
        if format_of(path) == ".tsv":
            header = next((line for _, line in numbered_lines(path)), "")
            return "text" not in map(name_key, header.split("\t"))
        return not is_table(path) and is_conll(path, self.facts.classes)


def _words(cell: Any) -> list[str]:
    if np.ndim(cell):
        return [str(word) for word in cell]
    return [] if pd.isna(cell) else str(cell).split()


def _note_odd(tags: list[str]) -> Iterator[str]:
    """Slips such as 0 for O or B_loc for B-loc, which would quietly lower entity F1."""
    for group in look_alikes(tags):
        yield f"the tags {listing(group)} look alike but are kept apart"
    bare = [tag for tag in tags if not re.fullmatch("[OBI]|[BIESLU]-.*", tag)]
    if bare and any(re.match("[BI][-_]", tag) for tag in tags):
        yield f"{listing(bare)}: without a prefix such as B-, each is an entity of one word"


def _unseen(data: Mapping[str, Any], tags: list[str]) -> Iterator[Diagnostic]:
    known = set(tags)
    hint = f"Train has {listing(tags)}. Correct the tag, or add it to train."
    for split, sentences in data.items():
        origin = getattr(data, "origins", {}).get(split)
        for sentence in sentences:
            for offset, tag in enumerate(sentence.tags):
                if tag not in known:
                    place = Place(origin.file if origin else split, sentence.line_of(offset))
                    yield Diagnostic(f"no training sentence has the tag {quote(tag)}.", place, hint)
