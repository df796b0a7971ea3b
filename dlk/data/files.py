"""One CSV, TSV, JSON Lines or Parquet file, gzipped or not."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

import numpy as np
import pandas as pd

from dlk.data.forms import as_table
from dlk.data.table import Origin, Table

FORMATS = (".csv", ".tsv", ".jsonl", ".parquet")


def format_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_table(path: Path, *, text: Collection[str] = (), expect: Collection[str] = ()) -> Table:
    """Columns named in `text` stay as typed; `expect` names columns that mark the header."""
    kind = format_of(path)
    if kind == ".parquet":
        return as_table(pd.read_parquet(path), Origin(str(path)))
    if kind == ".jsonl":
        frame = pd.read_json(path, lines=True)
    else:
        sep = "," if kind == ".csv" else "\t"
        frame = pd.read_csv(path, sep=sep, converters=dict.fromkeys(text, str))
    first = 1 if kind == ".jsonl" else 2
    return as_table(frame, Origin(str(path), "", np.arange(len(frame)) + first, True))
