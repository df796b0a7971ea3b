"""The files of a retrieval experiment: topics, documents, qrels and runs."""

from __future__ import annotations

import html
import math
import re
from collections.abc import Container, Iterator
from pathlib import Path
from typing import NamedTuple

from dlk.data.delimited import unwrap
from dlk.data.files import format_of, read_table
from dlk.data.language.lines import is_table, numbered_lines, refuse
from dlk.data.table import file_error, listing, name_key, quote
from dlk.errors import ConfigError, Diagnostic, Place

_ID_NAMES = (
    "id",
    "_id",
    "qid",
    "query_id",
    "topic_id",
    "docid",
    "doc_id",
    "docno",
    "pid",
    "document_id",
)
_TEXT_NAMES = ("title", "text", "query", "contents", "body")
_RECORD_START = re.compile(r"<(?:top|topic|doc)(?:\s[^>]*)?>", re.IGNORECASE)
_RECORD_END = re.compile(r"</(?:top|topic|doc)>", re.IGNORECASE)
_RECORD_ID = re.compile(
    r"""<(?:num|docno)>\s*(?:Number:\s*)?([^\s<]+)|<topic\s+number=["']([^"']+)""", re.IGNORECASE
)
_TOPIC_TEXT = re.compile(r"<(?:title|query)>\s*(?:Topic:)?(.*?)(?=</?[a-z]+>)", re.I | re.DOTALL)
_DOCUMENT_TEXT = re.compile(r"<(title|headline|text)>(.*?)</\1>", re.IGNORECASE | re.DOTALL)
_TAG = re.compile(r"</?[a-z][^<>]*>", re.IGNORECASE)


class Candidate(NamedTuple):
    query: str
    document: str
    score: float
    line: int


def read_texts(
    path: Path, notes: list[str], wanted: Container[str] | None = None
) -> dict[str, str]:
    """Topics or documents by id. With `wanted`, a large collection is never held whole."""
    texts: dict[str, str] = {}
    faults = []
    for place, name, text in _records(path, notes):
        if len(name.split()) != 1:
            faults.append(Diagnostic(f"the id {quote(name)} is empty or has a space in it.", place))
        elif wanted is None or name in wanted:
            text = " ".join(text.split())
            if texts.setdefault(name, text) != text:
                faults.append(Diagnostic(f"the id {quote(name)} already has another text.", place))
    refuse(faults)
    return texts


def _records(path: Path, notes: list[str]) -> Iterator[tuple[Place | None, str, str]]:
    if is_table(path) and format_of(path) != ".tsv":
        return _table_records(path, notes)
    first = next((line for _, line in numbered_lines(path) if line.strip()), "")
    return _tagged_records(path) if first.lstrip().startswith("<") else _tabbed_records(path)


def _table_records(path: Path, notes: list[str]) -> Iterator[tuple[Place | None, str, str]]:
    table = read_table(path, text=(*_ID_NAMES, *_TEXT_NAMES))
    names = [next((name for name in _ID_NAMES if table.find(name)), "id")]
    names += [name for name in _TEXT_NAMES if table.find(name)] or ["text"]
    columns = [table.ids(names[0]), *map(table.strings, names[1:])]
    notes += table.origin.described()
    if unused := [name for name in table.columns if name not in map(table.find, names)]:
        notes.append(f"{path}: the text is {listing(names[1:])}; not used: {listing(unused)}")
    for row, (name, *texts) in enumerate(zip(*columns, strict=True)):
        yield table.origin.fault(row, "").place, name.strip(), " ".join(texts)


def _tabbed_records(path: Path) -> Iterator[tuple[Place, str, str]]:
    for number, line in numbered_lines(path):
        name, tab, text = map(unwrap, line.partition("\t"))
        if not line.strip() or (number == 1 and name_key(name) in _ID_NAMES):
            continue
        place = Place(str(path), number)
        if not tab:
            hint = "Write each text on one line, after its id and a tab."
            raise ConfigError(Diagnostic(f"{quote(line)} has no tab.", place, hint))
        yield place, name.strip(), text


def _tagged_records(path: Path) -> Iterator[tuple[Place, str, str]]:
    """TREC's markup is no XML: it has no root, bare ampersands, and fields that never close."""
    pending, start = "", 1
    for number, line in numbered_lines(path):
        if not _RECORD_START.search(pending):
            pending, start = "", number
        pending += f"{line}\n"
        if _RECORD_END.search(line):
            *records, pending = _RECORD_END.split(pending)
            for record in records:
                yield _parse_record(f"{record}</end>", Place(str(path), start))
            start = number
    if _RECORD_START.search(pending):
        raise file_error(path, "this record is never closed.", line=start)


def _parse_record(record: str, place: Place) -> tuple[Place, str, str]:
    ids = ["".join(groups) for groups in _RECORD_ID.findall(record)]
    if len(ids) != 1:
        message = f"this record has {len(ids)} ids."
        raise ConfigError(
            Diagnostic(message, place, "Each needs one <num> or <docno>, and an end tag.")
        )
    if "<docno>" in record.lower():
        parts = [text for _, text in _DOCUMENT_TEXT.findall(record)] or [_RECORD_ID.sub("", record)]
    elif not (parts := _TOPIC_TEXT.findall(record)):
        raise ConfigError(Diagnostic("this topic has no <title> or <query>.", place))
    return place, ids[0], html.unescape(_TAG.sub(" ", " ".join(parts)))


def query_id(name: str) -> str:
    """TREC's own topics say 051 where their qrels say 51."""
    return (name.lstrip("0") or "0") if name.isdecimal() else name


def _rows(path: Path, layout: str, number_at: int) -> Iterator[tuple[int, list[str], float]]:
    faults = []
    first = True
    for number, line in numbered_lines(path):
        if not (fields := line.split()):
            continue
        try:
            value = float(fields[number_at])
        except (ValueError, IndexError):
            value = math.nan
        header = first and name_key(fields[0]).replace("-", "_") in (*_ID_NAMES, "query", "topic")
        first = False
        if len(fields) in _WIDTHS[layout] and math.isfinite(value):
            yield number, fields, value
        elif not header:
            faults.append(Diagnostic(f"{quote(line)} is not `{layout}`.", Place(str(path), number)))
    refuse(faults)


_QRELS = "query 0 document grade"
_RUN = "query Q0 document rank score tag"
_WIDTHS = {_QRELS: (3, 4), _RUN: (6,)}


def read_qrels(path: Path) -> dict[str, dict[str, int]]:
    """Each query's grades by document. The unused second column may be left out."""
    qrels: dict[str, dict[str, int]] = {}
    faults = []
    width = None
    for number, fields, grade in _rows(path, _QRELS, -1):
        query, document, place = query_id(fields[0]), fields[-2], Place(str(path), number)
        width = width or len(fields)
        if len(fields) != width:
            faults.append(
                Diagnostic(f"this line has {len(fields)} columns, the first {width}.", place)
            )
        elif not grade.is_integer() or abs(grade) > 1000:
            faults.append(Diagnostic(f"the grade {fields[-1]} is not a small whole number.", place))
        elif qrels.setdefault(query, {}).setdefault(document, int(grade)) != grade:
            message = f"query {quote(query)} already has another grade for {quote(document)}."
            faults.append(Diagnostic(message, place))
    refuse(faults)
    return qrels


def read_run(path: Path) -> list[Candidate]:
    """A TREC run's candidates, in the file's order."""
    found: dict[tuple[str, str], Candidate] = {}
    faults = []
    for number, fields, score in _rows(path, _RUN, 4):
        candidate = Candidate(query_id(fields[0]), fields[2], score, number)
        earlier = found.setdefault(candidate[:2], candidate)
        if earlier is not candidate:
            message = f"this query and document are already on line {earlier.line}."
            faults.append(Diagnostic(message, Place(str(path), number)))
    refuse(faults)
    return list(found.values())
