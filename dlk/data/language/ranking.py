"""The datamodule for reranking the candidates of a first stage."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, NamedTuple, NotRequired

import numpy as np
import pandas as pd
import torch
from pydantic import ConfigDict, Field, NonNegativeInt, PositiveInt, with_config
from torch import Tensor
from typing_extensions import TypedDict

from dlk.data.batches import Batches
from dlk.data.language.base import LanguageModule, Prepared, note_cuts, tokenizer_for
from dlk.data.language.collection import Query, locate, read_candidates, read_collection
from dlk.data.language.lines import input_table, refuse
from dlk.data.language.tokenizer import Tokenizer, TokenizerSettings
from dlk.data.splits import Splits
from dlk.data.table import quote
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.facts import Facts

_ID_COLUMNS = ("query_id", "document_id")


@with_config(ConfigDict(extra="forbid"))
class QrelsBySplit(TypedDict):
    train: str
    valid: NotRequired[str]
    test: NotRequired[str]


class Pairs:
    """Queries with documents, each distinct text encoded once. `scores` are the first stage's."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        texts: Sequence[tuple[str, str]],
        scores: np.ndarray | None,
        ids: Sequence[dict[str, Any]] = (),
    ) -> None:
        self.tokenizer = tokenizer
        numbers: dict[str, int] = {}
        numbered = [numbers.setdefault(text, len(numbers)) for pair in texts for text in pair]
        self.numbers = np.array(numbered, dtype=np.int64).reshape(-1, 2)
        self.pieces = tokenizer.encode(numbers)
        self.lengths = self.pieces.lengths[self.numbers].sum(1)
        self.scores = None if scores is None else torch.tensor(scores, dtype=torch.float32)
        self.ids = ids

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, indices: Tensor) -> dict[str, Any]:
        rows = indices.tolist()
        batch = self.tokenizer.batch([self.pieces[n] for n in self.numbers[row]] for row in rows)
        if self.scores is not None:
            batch["first_stage"] = self.scores[indices]
        if self.ids:
            batch["ids"] = [self.ids[row] for row in rows]
        return batch


def _standardised(queries: Sequence[str], scores: Any, depth: int) -> np.ndarray:
    """Each score against the mean and spread of its query's best `depth`."""
    values, keys = pd.Series(scores, dtype="float64"), np.array(queries, dtype=object)
    best = values.groupby(keys).rank(method="first", ascending=False) <= depth
    groups = values.where(best).groupby(keys)
    spread = groups.transform("std", ddof=0)
    result: np.ndarray = ((values - groups.transform("mean")) / spread.where(spread > 0, 1)).values
    return result


class Judged(NamedTuple):
    """One split: its queries, and where each one's best candidates are among `pairs`."""

    queries: Sequence[Query]
    pairs: Pairs
    places: Sequence[Tensor]

    @classmethod
    def of(cls, tokenizer: Tokenizer, queries: Sequence[Query], depth: int) -> Judged:
        top = [(query, candidate) for query in queries for candidate in query.candidates[:depth]]
        scores = _standardised([q.id for q, _ in top], [c.score for _, c in top], depth)
        pairs = Pairs(tokenizer, [(q.text, q.documents[c.document]) for q, c in top], scores)
        counts = [len(query.candidates[:depth]) for query in queries]
        return cls(queries, pairs, torch.arange(len(top)).split(counts))


class TrainingRows:
    """A row is a relevant candidate, and comes with one of a lower grade, drawn afresh."""

    def __init__(self, split: Judged, negatives: int) -> None:
        self.pairs = split.pairs
        self.rows: list[tuple[int, Tensor]] = []
        self.unused = 0
        for query, places in zip(split.queries, split.places, strict=True):
            candidates = query.candidates[: len(places)]
            grades = torch.tensor([max(query.judgements.get(c.document, 0), 0) for c in candidates])
            worse = {grade: places[grades < grade] for grade in set(grades.tolist())}
            rows = zip(places.tolist(), map(worse.__getitem__, grades.tolist()), strict=True)
            usable = [(place, others) for place, others in rows if len(others)]
            self.rows += usable * negatives
            self.unused += not usable

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: Tensor) -> dict[str, Any]:
        """The better and the worse candidate of each row, in turn."""
        chosen = []
        for row in indices.tolist():
            better, worse = self.rows[row]
            chosen += [better, int(worse[torch.randint(len(worse), ())])]
        return self.pairs.take(torch.tensor(chosen))


class QueryRows:
    """A batch is one whole query, so a metric is right on any number of batches."""

    def __init__(self, split: Judged, part_size: int) -> None:
        self.split = split
        self.part_size = part_size

    def __len__(self) -> int:
        return len(self.split.queries)

    def take(self, indices: Tensor) -> dict[str, Any]:
        query, places = self.split.queries[int(indices)], self.split.places[int(indices)]
        return {
            "query": query.id,
            "judgements": query.judgements,
            "documents": [candidate.document for candidate in query.candidates],
            "parts": [self.split.pairs.take(p) for p in places.split(self.part_size) if len(p)],
        }


class Ranking(LanguageModule):
    """Topics, documents, qrels and a run of candidates, of which the best `depth` are reranked.

    The four are files in the `data_path` folder, found by their usual names unless given.
    `held_out` is the share of queries for each of valid and test, unless `qrels` names a file for
    each split. An epoch pairs each relevant candidate with `negatives` worse ones.
    """

    task = "ranking"
    read_settings = ("topics", "documents", "qrels", "candidates", "held_out")

    def __init__(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None = None,
        topics: str | None = None,
        documents: str | None = None,
        qrels: str | QrelsBySplit | None = None,
        candidates: str | None = None,
        held_out: Annotated[float, Field(gt=0, lt=0.5)] = 0.15,
        depth: Annotated[int, Field(ge=2)] = 100,
        negatives: PositiveInt = 1,
        tokenizer: str = "words",
        max_length: PositiveInt = 256,
        vocabulary_size: PositiveInt = 30_000,
        min_count: PositiveInt = 1,
        lowercase: bool = True,
        train_batch_size: PositiveInt = 16,
        predict_batch_size: PositiveInt = 64,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
        drop_last: bool = False,
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers, drop_last)
        self.depth = depth
        settings = TokenizerSettings(tokenizer, max_length, vocabulary_size, min_count, lowercase)

        def build(data: Mapping[str, Any]) -> Prepared:
            texts = itertools.chain.from_iterable(
                [query.text, *(query.documents[c.document] for c in query.candidates[:depth])]
                for query in data["train"]
            )
            encoder = tokenizer_for(fitted, settings, dict.fromkeys(texts))
            splits = {split: Judged.of(encoder, queries, depth) for split, queries in data.items()}
            notes = [", ".join(f"{s}: {len(queries):,} queries" for s, queries in data.items())]
            for split, judged in splits.items():
                notes += note_cuts(split, judged.pairs.lengths, encoder.room(2), "candidates")
            train = TrainingRows(splits["train"], negatives)
            lack = f"have no relevant candidate with a worse one among their best {depth}"
            if not len(train):
                hint = "Check that the qrels and the candidates use the same document ids."
                raise ConfigError(Diagnostic(f"all training queries {lack}.", hint=hint))
            if train.unused:
                notes.append(f"train: {train.unused:,} queries {lack}, and teach nothing")
            facts = self.describe(encoder, fitted, Facts())
            return Prepared(facts, encoder, {**splits, "train": train}, notes)

        self.prepare(data, fitted, settings, (depth, negatives), build)
        for split, judged in self.splits.items():
            if isinstance(judged, Judged):
                self.splits[split] = QueryRows(judged, predict_batch_size)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        return read_collection(data_path, settings)

    def _in_order(self, split: str) -> Batches | list[Batches]:
        return Batches(self.splits[split], 1) if split in self.splits else []

    def read_input(self, source: Path | Any) -> Pairs:
        """A table with `query` and `document`, or a folder of topics, documents and candidates."""
        if isinstance(source, Path) and source.is_dir():
            source = _as_columns(source, self.notes)
        table = input_table(source, ["query", "document", *_ID_COLUMNS], self.notes)
        queries = table.strings("query")
        texts = list(zip(queries, table.strings("document"), strict=True))
        names = {name: table.ids(name) for name in _ID_COLUMNS if table.find(name)}
        ids = [{name: cells[row] for name, cells in names.items()} for row in range(len(texts))]
        scores = None
        if table.find("score"):
            given = pd.to_numeric(table.column("score"), errors="coerce").astype("float64")
            table.refuse("score", ~np.isfinite(given), "holds {}, which is not a number.")
            scores = _standardised(names.get("query_id", queries), given, self.depth)
        pairs = Pairs(self.tokenizer, texts, scores, ids)
        self.notes += note_cuts("input", pairs.lengths, self.tokenizer.room(2))
        return pairs


def _as_columns(folder: Path, notes: list[str]) -> dict[str, list[Any]]:
    paths = {role: locate(folder, role) for role in ("topics", "documents", "candidates")}
    topics, documents, candidates = read_candidates(paths, notes)
    refuse(
        Diagnostic(
            f"the query {quote(c.query)} has no topic.", Place(str(paths["candidates"]), c.line)
        )
        for c in candidates
        if c.query not in topics
    )
    return {
        "query": [topics[c.query] for c in candidates],
        "document": [documents[c.document] for c in candidates],
        "query_id": [c.query for c in candidates],
        "document_id": [c.document for c in candidates],
        "score": [c.score for c in candidates],
    }
