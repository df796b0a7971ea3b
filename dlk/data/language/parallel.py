"""The datamodule for translation, and for any other pairs of a text and its output."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from dlk.data.copies import Repeats, split_texts
from dlk.data.language.base import LanguageModule, Prepared, note_cuts, tokenizer_for
from dlk.data.language.lines import by_split, input_table, read_lines
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings, padded
from dlk.data.opening import digest_of, existing, files_in, note_unread
from dlk.data.repeats import note_repeated_texts
from dlk.data.splits import UNSCORED, Splits, bad_setting
from dlk.data.table import file_error
from dlk.errors import ConfigError
from dlk.facts import Facts
from dlk.optim.losses import IGNORED


class Pair(NamedTuple):
    source: str
    targets: Sequence[str]


def read_parallel(
    data_path: str, source: str, target: str, repeats: Repeats = "together"
) -> Splits:
    """NAME.SOURCE goes with NAME.TARGET, and with NAME.TARGET.1 and so on for more references."""
    folder = existing(data_path)
    names = {path: path.name.removesuffix(".gz") for path in files_in(folder)}
    sources = [path for path, name in names.items() if name.endswith(f".{source}")]
    hint = (
        f"Keep one file each named like train.{source}, valid.{source} and test.{source}, or set "
        "the datamodule's `source` and `target` to the endings of yours."
    )
    # One pair of files that is not called train is a whole corpus.
    whole = len(sources) == 1 and "train" not in sources[0].name.lower()
    chosen = {"all": sources[0]} if whole else by_split(folder, sources, hint)
    splits = Splits()
    read: dict[str, Path] = {}
    for split, path in chosen.items():
        wanted = names[path].removesuffix(source) + target
        pattern = re.compile(rf"{re.escape(wanted)}(\.?(ref)?\d+)?")
        targets = [other for other, name in names.items() if pattern.fullmatch(name)]
        if not targets and split == "test":
            splits.notes.append(f"{path}: without {wanted}, {UNSCORED}")
            continue
        if not targets or len({names[other] for other in targets}) < len(targets):
            message = f"exactly one of {wanted} and {wanted}.gz must lie beside this file."
            raise file_error(path, message, hint)
        pairs = _aligned(path, targets, 4 if whole else 1)
        texts = (pair.source for pair in pairs)
        splits |= split_texts(pairs, texts, repeats, splits.notes) if whole else {split: pairs}
        read |= {f"{split}.{i}": file for i, file in enumerate([path, *targets])}
    splits.digest = digest_of(read)
    splits.notes += note_unread(folder, [*read.values(), *chosen.values()])
    return splits


def _aligned(source: Path, targets: list[Path], fewest: int) -> list[Pair]:
    columns = [read_lines(path) for path in (source, *targets)]
    # Editors leave blank lines at the end, which are no pairs.
    for lines in columns:
        while lines and not lines[-1].strip() and not _any_text_at(columns, len(lines) - 1):
            lines.pop()
    first, *others = columns
    for path, lines in zip(targets, others, strict=True):
        if len(lines) != len(first):
            message = f"this file has {len(lines):,} lines, but {source.name} has {len(first):,}."
            hint = "Lines are paired by number: look for one that is missing or broken in two."
            raise file_error(path, message, hint)
    if len(first) < fewest:
        raise file_error(source, f"{len(first)} lines are too few.")
    return list(map(Pair, first, zip(*others, strict=True)))


def _any_text_at(columns: list[list[str]], row: int) -> bool:
    return any(row < len(lines) and lines[row].strip() for lines in columns)


class ParallelRows:
    def __init__(self, tokenizer: Tokenizer, pairs: Sequence[Pair], prefix: str) -> None:
        self.tokenizer = tokenizer
        self.pairs = pairs
        self.sources = tokenizer.encode(prefix + pair.source for pair in pairs)
        self.targets = tokenizer.encode(pair.targets[0] for pair in pairs if pair.targets)
        self.lengths = self.sources.lengths
        if len(self.targets):
            self.lengths = self.lengths + self.targets.lengths

    def __len__(self) -> int:
        return len(self.pairs)

    def take(self, indices: Tensor) -> dict[str, Any]:
        rows, tokenizer = indices.tolist(), self.tokenizer
        batch = tokenizer.batch([self.sources[row]] for row in rows)
        if not len(self.targets):
            return batch
        labels = [tokenizer.target(self.targets[row]) for row in rows]
        previous = [[tokenizer.state["start_id"], *label[:-1]] for label in labels]
        return batch | {
            "label": padded(labels, IGNORED),
            "decoder_input_ids": padded(previous, tokenizer.pad_id),
            "references": [self.pairs[row].targets for row in rows],
            "rows": indices,
        }


class ParallelText(LanguageModule):
    """Files aligned by line, which end in `source` and `target`. `prefix` starts every source."""

    task = "parallel_text"
    read_settings = ("source", "target", "repeats")

    def __init__(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None = None,
        source: str = "src",
        target: str = "tgt",
        prefix: str = "",
        tokenizer: str = "subwords",
        max_length: PositiveInt = 128,
        vocabulary_size: PositiveInt = 8000,
        min_count: PositiveInt = 2,
        bucket: bool = True,
        train_batch_size: PositiveInt = 32,
        predict_batch_size: PositiveInt = 64,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
        drop_last: bool = False,
        source_language: str | None = None,
        target_language: str | None = None,
        repeats: Repeats = "together",
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers, drop_last)
        self.bucket = bucket
        self.prefix = prefix
        languages = tuple(filter(None, (source_language, target_language)))
        if len(languages) == 1:
            raise ConfigError("`source_language` and `target_language` go together: set both.")
        settings = TokenizerSettings(
            tokenizer, max_length, vocabulary_size, min_count, False, languages
        )

        def build(data: Mapping[str, Any]) -> Prepared:
            train = [Pair(text, [each]) for text, targets in data["train"] for each in targets]
            texts = itertools.chain.from_iterable((prefix + text, *t) for text, t in train)
            encoder = tokenizer_for(fitted, settings, texts, keep_punctuation=True)
            tags = encoder.state.get("languages")
            if languages and list(languages) != tags:
                raise ConfigError("the checkpoint was not trained with these language tags.")
            if tags == [] and not fitted:
                message = f'"{tokenizer}" tags each text with its language.'
                raise bad_setting("source_language", message, "Set it, and `target_language`.")
            if encoder.state["start_id"] is None or encoder.state["end_id"] is None:
                raise ConfigError(
                    f'"{tokenizer}" has no decoder: generation needs a model such as T5 or BART.'
                )
            facts = self.describe(encoder, fitted, Facts(output_width=encoder.size))
            given = {**data, "train": train}
            splits = {s: ParallelRows(encoder, pairs, prefix) for s, pairs in given.items()}
            notes = []
            for split, rows in splits.items():
                count = len(data[split][0].targets)
                notes.append(f"{split}: {len(data[split]):,} lines, with {count} reference(s)")
                for side, pieces in (("sources", rows.sources), ("targets", rows.targets)):
                    notes += note_cuts(split, pieces.lengths, encoder.room(), side)
                if empty := sum(not (s.strip() and t[0].strip()) for s, t in rows.pairs):
                    notes.append(f"{split}: {empty:,} pairs have an empty side; they are kept")
            notes += note_repeated_texts({s: (p[0] for p in rows) for s, rows in data.items()})
            return Prepared(facts, encoder, splits, notes)

        self.prepare(data, fitted, settings, (prefix,), build)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        endings = settings.get("source", "src"), settings.get("target", "tgt")
        return read_parallel(data_path, *endings, settings.get("repeats", "together"))

    def read_input(self, source: Path | Any) -> ParallelRows:
        texts = input_table(source, ["text"], self.notes).strings("text")
        rows = ParallelRows(self.tokenizer, [Pair(text, ()) for text in texts], self.prefix)
        self.notes += note_cuts("input", rows.lengths, self.tokenizer.room())
        return rows
