"""CoNLL files: a word on each line, and a blank line between sentences."""

from __future__ import annotations

import itertools
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dlk.data.copies import Repeats, split_texts
from dlk.data.files import format_of
from dlk.data.language.lines import by_split, numbered_lines, refuse, refuse_structured
from dlk.data.opening import digest_of, existing, files_in, note_unread
from dlk.data.splits import UNSCORED, Splits
from dlk.data.table import Origin, file_error, quote
from dlk.errors import Diagnostic, Place
from dlk.hashing import hash_text

_SUFFIXES = (".conll", ".conllu", ".bio", ".iob", ".iob2")
_WORD_HEADER = re.compile(r"(word|token)s?|form|text", re.IGNORECASE)
_TAG_HEADER = re.compile(r"(\w+_)?(tag|label)s?|ner|u?pos|bio|iob", re.IGNORECASE)
_NUMBER = re.compile(r"\d+([-.]\d+)?")
_REMARK = re.compile(r"# |#[\w.]+ ?=|-DOCSTART-")
_NO_WORD = re.compile(r"\d+[-.]\d+")
"""CoNLL-U numbers a contraction 2-3, before its words, and a word that is only implied 4.1."""
_MOST_WORDS, _MOST_WORDS_ALONE = 250, 50
_CHECK_COLUMNS = (
    "The datamodule's `word_column` and `tag_column` say which to read; 0 is the first."
)


class Sentence(NamedTuple):
    words: list[str]
    tags: list[str]
    line: int | None = None
    """Of the first word."""
    passed: tuple[int, ...] = ()
    """For each line within it that is no word, how many words come before."""

    def line_of(self, word: int) -> int | None:
        return self.line and self.line + word + sum(before <= word for before in self.passed)


class Reading(NamedTuple):
    sentences: list[Sentence]
    notes: tuple[str, ...]
    has_non_words: bool


def read_tagged(
    data_path: str, word_column: int, tag_column: int, repeats: Repeats = "together"
) -> Splits:
    """A folder with a file for each split, or one file to split 70/15/15."""
    path = existing(data_path)
    hint = "Keep one file each with train, dev (or valid) and test in its name."
    paths = by_split(path, files_in(path), hint) if path.is_dir() else {"all": path}
    splits = Splits(digest=digest_of(paths))
    splits.notes = note_unread(path, paths.values()) if path.is_dir() else []
    for split, file in paths.items():
        refuse_structured(file, "CoNLL", "Write a word and its tag on each line.")
        if split == "test" and _lacks_tags(file, tag_column, splits["train"]):
            splits.notes.append(f"{file}: {UNSCORED}")
            continue
        sentences, notes, has_non_words = read_conll(file, word_column, tag_column)
        if has_non_words:  # a run that took them for words must not pass for one on this data
            splits.digest = hash_text([splits.digest, "words only"])
        if len(sentences) < (4 if split == "all" else 1):
            message = f"{len(sentences)} sentences are too few."
            raise file_error(file, message, "A blank line ends each sentence.")
        if split in ("all", "train"):
            _refuse_wrong_columns(file, sentences)
        parts = {split: sentences}
        if split == "all":
            words = (tuple(each.words) for each in sentences)
            parts = split_texts(sentences, words, repeats, splits.notes)
        for name, rows in parts.items():
            splits[name] = rows
            splits.origins[name] = Origin(str(file), notes=notes)
    return splits


def _lacks_tags(path: Path, tag_column: int, train: list[Sentence]) -> bool:
    """Whether a file holds bare words, or "_" for every tag."""
    rows = list(_rows(path))
    if rows and all(len(fields) == 1 for fields in rows):
        return True
    tags = {fields[tag_column] for fields in rows if -len(fields) <= tag_column < len(fields)}
    return tags == {"_"} and not any("_" in sentence.tags for sentence in train)


def _refuse_wrong_columns(path: Path, sentences: list[Sentence]) -> None:
    counted = (["0", "1"], ["1", "2"])
    starts = [s.words[:2] for s in sentences if len(s.words) > 1]
    if 2 * sum(start in counted for start in starts) > len(starts):
        problem = "the column of words only numbers them."
    elif all(re.fullmatch(r"O|[BIESLU]-.+", word) for s in sentences for word in s.words):
        problem = "the column of words holds tags."
    elif all(tag == "_" for s in sentences for tag in s.tags):
        problem = 'the column of tags holds only "_".'
    elif any("SpaceAfter=" in tag for s in sentences for tag in s.tags):
        problem = "the column of tags is CoNLL-U's last; parts of speech are in column 3."
    else:
        return
    raise file_error(path, problem, _CHECK_COLUMNS, sentences[0].line)


def _fields(line: str) -> list[str]:
    # Only tabs and plain spaces separate: any other blank can be a word, or part of one.
    line = line.rstrip("\t ")
    if "\t" in line:
        return [field.strip(" ") for field in line.split("\t")]
    return [field for field in line.split(" ") if field] if line.strip() else []


def _rows(path: Path) -> Iterator[list[str]]:
    lines = (line for _, line in numbered_lines(path) if not _REMARK.match(line))
    return filter(None, map(_fields, lines))


def read_conll(path: Path, word_column: int, tag_column: int | None) -> Reading:
    shapes = Counter(
        (len(fields), "\t" in line)
        for _, line in numbered_lines(path)
        if (fields := _fields(line)) and not _REMARK.match(line)
    )
    width, tabbed = max(shapes, key=shapes.__getitem__, default=(0, False))
    if tag_column is None and width == 1:
        word_column = 0  # bare words to predict for, whatever the training files' columns
    columns = [word_column] if tag_column is None else [word_column, tag_column]
    if shapes and len({c % width for c in columns if -width <= c < width}) < len(columns):
        message = f"its lines have {width} column(s), so the word and the tag cannot be read."
        hint = "Separate them with a tab or a space, and check `word_column` and `tag_column`."
        raise file_error(path, message, hint)

    sentences: list[Sentence] = []
    faults = []
    skipped, non_words, inside = 0, 0, False
    is_numbered = width > 2 and all(column % width for column in columns)
    firsts = (fields[0] for fields in itertools.islice(_rows(path), 1, None))  # after any header
    is_numbered = is_numbered and all(map(_NUMBER.fullmatch, firsts))
    for number, line in numbered_lines(path):
        fields = _fields(line)
        # "#" is also a word, so a comment is a line before a sentence that has another shape.
        odd = len(fields) != width or (tabbed and "\t" not in line)
        if not fields:
            inside = False
        elif fields[0] == "-DOCSTART-" or (_REMARK.match(line) and odd and not inside):
            skipped, inside = skipped + 1, False
        elif not sentences and not odd and _is_header(fields, word_column):
            skipped += 1
        elif is_numbered and _NO_WORD.fullmatch(fields[0]):
            non_words += 1
            if inside:
                last = sentences[-1]
                sentences[-1] = last._replace(passed=(*last.passed, len(last.words)))
        elif len(fields) != width or not all(fields[column] for column in columns):
            message = f"{quote(line)} does not have the {width} columns of the other lines."
            hint = "Each line needs a word and its tag; a blank line ends a sentence."
            faults.append(Diagnostic(message, Place(str(path), number), hint))
        else:
            if not inside:
                sentences.append(Sentence([], [], number))
                inside = True
            sentences[-1].words.append(sys.intern(fields[word_column]))
            if tag_column is not None:
                sentences[-1].tags.append(sys.intern(fields[tag_column]))
    refuse(faults)
    notes = [f"skipped header, comment or -DOCSTART- lines: {skipped:,}"] * bool(skipped)
    if non_words:
        notes.append(f"skipped lines numbered like 2-3 or 4.1, which are no words: {non_words:,}")
    return Reading(sentences, (*notes, *_note_run_on(sentences)), bool(non_words))


def _note_run_on(sentences: list[Sentence]) -> list[str]:
    most = _MOST_WORDS if len(sentences) > 1 else _MOST_WORDS_ALONE
    return [
        f"line {sentence.line} starts one sentence of {len(sentence.words):,} words; "
        "if those are several, put a blank line after each"
        for sentence in sentences
        if len(sentence.words) > most
    ][:1]


def _is_header(fields: list[str], word_column: int) -> bool:
    return bool(
        _WORD_HEADER.fullmatch(fields[word_column]) and any(map(_TAG_HEADER.fullmatch, fields))
    )


def is_conll(path: Path, tags: Collection[str]) -> bool:
    """Whether input to `predict` has a word on each line, rather than a sentence."""
    rows = (row for row in _rows(path) if not (_NO_WORD.fullmatch(row[0]) and "_" in row))
    return format_of(path) in _SUFFIXES or all(
        len(fields) < 2 or any(field in tags for field in fields[1:]) for fields in rows
    )
