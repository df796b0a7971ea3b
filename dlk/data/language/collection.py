"""From a folder of retrieval files to queries with their candidates, split by query."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dlk.data.language.lines import only_one, refuse
from dlk.data.language.trec import Candidate, query_id, read_qrels, read_run, read_texts
from dlk.data.opening import digest_of, existing, files_in
from dlk.data.splits import Splits
from dlk.data.table import file_error, listing, quote
from dlk.errors import Diagnostic, Place

_USUAL_NAMES = {
    "topics": "topics|queries",
    "documents": "documents|docs|collection|corpus",
    "qrels": "qrels",
    "candidates": "candidates|run",
}


class Query(NamedTuple):
    id: str
    text: str
    judgements: dict[str, int]
    candidates: list[Candidate]
    """Best first, by the first stage."""
    documents: Mapping[str, str]
    """Texts by id; the same mapping for every query."""


def locate(folder: Path, role: str, given: str | None = None) -> Path:
    if given:
        return folder / Path(given).expanduser()
    pattern = re.compile(rf"(?<![a-z])({_USUAL_NAMES[role]})(?![a-z])")
    matching = [path for path in files_in(folder) if pattern.search(path.name.lower())]
    words = " or ".join(_USUAL_NAMES[role].split("|"))
    hint = f"Keep one file with {words} in its name, or set the datamodule's `{role}`."
    return only_one(folder, matching, role, hint)


def read_candidates(
    paths: Mapping[str, Path], notes: list[str]
) -> tuple[dict[str, str], dict[str, str], list[Candidate]]:
    """The topics, the candidates' documents, and the candidates in the file's order."""
    spelled = read_texts(paths["topics"], notes)
    topics = {query_id(name): text for name, text in spelled.items()}
    if len(topics) < len(spelled):
        message = "two topic ids differ only in leading zeros."
        raise file_error(paths["topics"], message)
    candidates = read_run(paths["candidates"])
    documents = read_texts(
        paths["documents"], notes, {candidate.document for candidate in candidates}
    )
    refuse(
        Diagnostic(
            f"the document {quote(candidate.document)} is not in {paths['documents'].name}.",
            Place(str(paths["candidates"]), candidate.line),
        )
        for candidate in candidates
        if candidate.document not in documents
    )
    return topics, documents, candidates


def read_collection(data_path: str, settings: Mapping[str, Any]) -> Splits:
    folder = existing(data_path)
    paths = {r: locate(folder, r, settings.get(r)) for r in ("topics", "documents", "candidates")}
    given = settings.get("qrels")
    named = given if isinstance(given, Mapping) else {"all": given}
    qrels_paths = {split: locate(folder, "qrels", name) for split, name in named.items()}
    notes: list[str] = []
    topics, documents, candidates = read_candidates(paths, notes)

    judgements: dict[str, dict[str, int]] = {}
    members: dict[str, list[str]] = {}
    for split, path in qrels_paths.items():
        qrels = read_qrels(path)
        if shared := [query for query in qrels if query in judgements]:
            message = f"the queries {listing(shared, 5)} are also in another split."
            raise file_error(path, message)
        judgements |= qrels
        members[split] = [query for query in qrels if query in topics]
    ranked: dict[str, list[Candidate]] = {}
    # Ties fall as they do in trec_eval, so the first stage scores here what it scores there.
    for candidate in sorted(candidates, key=lambda c: (c.score, c.document), reverse=True):
        ranked.setdefault(candidate.query, []).append(candidate)
    notes += _compare_ids(paths, topics, judgements, ranked)

    if "all" in members:
        members = _split_queries(members["all"], settings.get("held_out", 0.15))
    splits = Splits(digest=digest_of(paths | qrels_paths))
    splits.notes = notes
    for split, names in members.items():
        if not names:
            message = f"no judged query is left for the {split} split."
            raise file_error(paths["topics"], message)
        splits[split] = [
            Query(name, topics[name], judgements[name], ranked.get(name, []), documents)
            for name in names
        ]
    return splits


def _compare_ids(
    paths: Mapping[str, Path],
    topics: Mapping[str, str],
    judgements: Mapping[str, Any],
    ranked: Mapping[str, Any],
) -> tuple[str, ...]:
    unjudged = [name for name in topics if name not in judgements]
    unknown = [name for name in judgements if name not in topics]
    # Either alone is a subset, which is common. Both together mean two ways of numbering, and
    # then even the ids that do match probably pair the wrong things.
    if unjudged and unknown:
        message = (
            f"the topic ids do not match the qrels: {len(unjudged):,} topics have no judgements "
            f"({listing(unjudged, 5)}), and {len(unknown):,} judged queries have no topic "
            f"({listing(unknown, 5)})."
        )
        hint = "Give both files the same ids. Some qrels number the topics by their position."
        raise file_error(paths["topics"], message, hint)
    usable = [name for name in topics if name in judgements]
    if not any(name in ranked for name in usable):
        message = f"none of its queries ({listing(ranked, 5)}) has both a topic and judgements."
        raise file_error(paths["candidates"], message)
    cases = {
        "topics have no judgements in the qrels and are not used": unjudged,
        "queries in the qrels have no topic and are not used": unknown,
        "queries in the candidates have no topic and are not used": [
            name for name in ranked if name not in topics
        ],
        "topics have no text": [name for name in usable if not topics[name]],
        "judged queries have no candidates and score 0": [n for n in usable if n not in ranked],
    }
    return tuple(f"{len(ids):,} {case} ({listing(ids, 5)})" for case, ids in cases.items() if ids)


def _split_queries(names: list[str], held_out: float) -> dict[str, list[str]]:
    """Split queries by a hash of the id, so that no seed and no file's order moves one."""
    order = sorted(names, key=lambda name: hashlib.sha256(name.encode()).digest())
    count = max(1, round(len(order) * held_out))
    parts = {"train": order[2 * count :], "valid": order[count : 2 * count], "test": order[:count]}
    return {
        split: sorted(part, key=lambda name: (len(name), name)) for split, part in parts.items()
    }
