"""Numbers as spreadsheets and people spell them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dlk.data.table import TEXT

GAPS = ["", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "?", "-", "\\N"]
EXACT_BELOW = 2**53
"""From here on, a float cannot tell a whole number from the next."""
SAMPLE = 1000
"""How many cells are looked at to tell what a column is, before all of it is parsed."""

_EXPONENT = r"([eE][+-]?\d+)?"
_SPELLINGS = {
    ".": rf"[+-]?(([1-9]\d{{0,2}}((,\d\d)*(,\d{{3}})+|( \d{{3}})+)|\d+)(\.\d*)?|\.\d+){_EXPONENT}",
    ",": rf"[+-]?(([1-9]\d{{0,2}}((\.\d{{3}})+|( \d{{3}})+)|\d+)(,\d+)?|,\d+){_EXPONENT}",
}


class Numbers(NamedTuple):
    values: np.ndarray
    """NaN at each gap and each bad cell."""
    bad: np.ndarray
    """The cells that are neither a number nor a gap, or that could be either of two numbers."""


def filled(cells: pd.Series) -> pd.Series:
    """The cells as stripped text, and NaN for each usual spelling of a gap."""
    text = cells.astype(TEXT).str.strip()
    return text.mask(text.isin(GAPS))


def spells(text: pd.Series, pattern: str) -> pd.Series:
    """Which cells match as a whole; no gap does."""
    # Older pandas anchors only the first and the last alternative, and gives NaN for a gap.
    return text.str.fullmatch(f"(?:{pattern})", na=False)


def decimal_mark(columns: Iterable[pd.Series]) -> str:
    """The mark that these columns' numbers prove, "." or ","; "" if they prove neither or both."""
    proven = set()
    for cells in columns:
        text = _bare(filled(cells.iloc[:SAMPLE]).dropna())
        point, comma = (spells(text, pattern) for pattern in _SPELLINGS.values())
        if (point | comma).all():
            proven.add(_proven(point, comma))
    proven.discard("")
    return proven.pop() if len(proven) == 1 else ""


def parse_numbers(cells: pd.Series, mark: str = "") -> Numbers:
    """Read cells as numbers. The file's decimal `mark` settles 1,234 if the column does not."""
    if cells.dtype.kind in "biuf":
        return Numbers(cells.to_numpy("float64", na_value=np.nan), np.zeros(len(cells), bool))
    if cells.dtype.kind == "m":
        return parse_numbers(cells.dt.total_seconds())
    text = filled(cells)
    if mark != ",":
        try:
            return Numbers(_cast(text), np.zeros(len(text), bool))
        except pa.ArrowInvalid:
            pass
    bare = _bare(text)
    point, comma = (spells(bare, pattern) for pattern in _SPELLINGS.values())
    mark = _proven(point, comma) or mark
    if mark == ",":
        point &= ~comma
    elif not mark:
        either = point & comma & bare.str.contains(",", regex=False, na=False)
        point, comma = point & ~either, comma & ~either
    with_point = bare.str.replace("[, ]", "", regex=True)
    from_comma = bare.str.replace("[. ]", "", regex=True).str.replace(",", ".", regex=False)
    values = _cast(with_point.where(point, from_comma.where(comma)))
    values = np.where(text.str.endswith("%", na=False), values / 100, values)
    return Numbers(values, text.notna().to_numpy() & np.isnan(values))


def looks_like_number(text: pd.Series) -> pd.Series:
    """Which cells are spelled as a number in either convention."""
    return spells(_bare(text), "|".join(_SPELLINGS.values()))


def is_code(cells: pd.Series) -> bool:
    """Whether cells such as 007 or 0x1F make this a column of codes, not of amounts."""
    text = filled(cells).dropna()
    padded = spells(text, r"0\d+").any() and text.str.isdigit().all()
    return bool(padded or text.str.match("0[xX]").any())


def _proven(point: pd.Series, comma: pd.Series) -> str:
    only_point, only_comma = (point & ~comma).any(), (comma & ~point).any()
    return "" if only_point == only_comma else "." if only_point else ","


def _bare(text: pd.Series) -> pd.Series:
    """Without currency and percent signs, and with plain minus signs and spaces."""
    text = text.str.replace("[\u00a0\u202f\u2009'\u2019]", " ", regex=True)
    text = text.str.replace(" ?[$€£¥₹] ?| ?%$", "", regex=True)
    text = text.str.replace("^[\u2212\u2013]", "-", regex=True)
    return text.str.replace(r"^\((.+)\)$", r"-\1", regex=True).str.strip()


def _cast(text: pd.Series) -> np.ndarray:
    return np.asarray(pa.array(text).cast(pa.float64()))
