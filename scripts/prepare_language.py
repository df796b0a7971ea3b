"""Prepare the five public sets of docs/tasks.md from their published files.

    python scripts/prepare_language.py SOURCE [SET ...]

SOURCE holds a folder for each set; docs/tasks.md lists their files. The output goes under data/.
"""

from __future__ import annotations

import argparse
import csv
import gzip
import random
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer


def read(folder: Path, pattern: str, encoding: str = "utf-8") -> str:
    """The file that `pattern` names, gzipped or not."""
    paths = [*folder.glob(pattern), *folder.glob(f"{pattern}.gz")]
    if not paths:
        raise SystemExit(f"{folder} has no file {pattern}")
    opener = gzip.open if paths[0].suffix == ".gz" else open
    with opener(paths[0], "rt", encoding=encoding) as file:
        return file.read()


def lines(folder: Path, pattern: str, encoding: str = "utf-8") -> list[str]:
    return read(folder, pattern, encoding).removesuffix("\n").split("\n")


def write_lines(path: Path, rows: Iterable[str]) -> None:
    path.write_text("".join(f"{row}\n" for row in rows), encoding="utf-8")


def write_labelled(path: Path, rows: Iterable[str]) -> None:
    """From lines of `label text`. Of a label such as LOC:city, the coarse part is kept."""
    with path.open("w", encoding="utf-8", newline="") as file:
        pairs = (row.split(" ", 1) for row in rows)
        labelled = [(text, label.partition(":")[0]) for label, text in pairs]
        csv.writer(file).writerows([("text", "label"), *labelled])


def trec(source: Path, out: Path) -> None:
    rows = lines(source, "train_5500.label", "latin-1")
    # There is no published validation split, so a tenth of train is held out.
    random.Random(0).shuffle(rows)
    held_out = len(rows) // 10
    write_labelled(out / "train.csv", rows[held_out:])
    write_labelled(out / "valid.csv", rows[:held_out])
    write_labelled(out / "test.csv", lines(source, "TREC_10.label", "latin-1"))


def sst2(source: Path, out: Path) -> None:
    for split in ("train", "dev", "test"):
        write_labelled(out / f"{split}.csv", lines(source, f"stsa.binary.{split}"))


def wnut17(source: Path, out: Path) -> None:
    for name in ("wnut17train.conll", "emerging.dev.conll", "emerging.test.annotated"):
        shutil.copyfile(source / name, out / name)


def cranfield(source: Path, out: Path) -> None:
    def fields(name: str, tag: str) -> list[str]:
        found = re.findall(rf"<{tag}>(.*?)</{tag}>", read(source, name), re.DOTALL)
        return [" ".join(text.split()) for text in found]

    ids, documents = fields("cran.all.1400.xml", "docno"), fields("cran.all.1400.xml", "text")
    queries = fields("cran.qry.xml", "title")
    write_lines(out / "documents.tsv", map("{}\t{}".format, ids, documents))
    # The judgements number the queries by position, not by their <num>.
    write_lines(out / "topics.tsv", (f"{i}\t{text}" for i, text in enumerate(queries, 1)))
    judged = filter(None, map(str.split, lines(source, "cranqrel.trec.txt")))
    write_lines(
        out / "qrels.txt", (f"{q} 0 {d} {int(int(grade) > 0)}" for q, _, d, grade in judged)
    )
    run = [
        f"{query} Q0 {ids[document]} {rank} {scores[document]:.6f} bm25"
        for query, scores in enumerate(bm25(queries, documents), 1)
        for rank, document in enumerate(np.argsort(-scores, kind="stable")[:100], 1)
    ]
    write_lines(out / "bm25.run", run)


def bm25(queries: list[str], documents: list[str], k1: float = 1.2, b: float = 0.75) -> np.ndarray:
    counter = CountVectorizer(token_pattern="[a-z0-9]+")
    counts = counter.fit_transform(documents).toarray()
    containing, lengths = (counts > 0).sum(0), counts.sum(1, keepdims=True)
    idf = np.log1p((len(documents) - containing + 0.5) / (containing + 0.5))
    weights = idf * counts * (k1 + 1) / (counts + k1 * (1 - b + b * lengths / lengths.mean()))
    return counter.transform(queries) @ weights.T


def multi30k(source: Path, out: Path) -> None:
    for language in ("en", "de"):
        for split, name in (("train", "train*"), ("valid", "val"), ("test", "test_2016_flickr")):
            write_lines(out / f"{split}.{language}", lines(source, f"{name}.{language}")[:10_000])


SETS = {prepare.__name__: prepare for prepare in (trec, sst2, wnut17, cranfield, multi30k)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path)
    parser.add_argument("sets", nargs="*", help=f"of {', '.join(SETS)}; all by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.sets) - set(SETS):
        parser.error(f"no such set: {', '.join(sorted(unknown))}")
    for name in arguments.sets or SETS:
        out = Path("data", name)
        out.mkdir(parents=True, exist_ok=True)
        SETS[name](arguments.source / name, out)
        print(out)
