"""When two cells hold the same class or category."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def plain(value: Any) -> bool | int | float | str:
    """A cell as a value that JSON and a checkpoint can hold."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if type(value) in (bool, int, float):
        return value
    return " ".join(unicodedata.normalize("NFC", str(value)).split())


def spelling(value: Any) -> str:
    """1, 1.0 and "1" are one value, as are True and "TRUE": splits may differ in format."""
    text = str(plain(value))
    return text.lower() if text.lower() in ("true", "false") else text


def coded(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the column's distinct spellings, among which a gap is ""."""
    codes, distinct = pd.factorize(cells)
    merged, spellings = pd.factorize(pd.Series([*map(spelling, distinct), ""], dtype=object))
    return merged[codes], list(spellings)


def look_alikes(spellings: Iterable[str]) -> list[list[str]]:
    """Groups that differ only in letter case, letter width or a final full stop."""
    groups: dict[str, list[str]] = {}
    for text in spellings:
        key = unicodedata.normalize("NFKC", text).casefold().removesuffix(".")
        if len(key) > 1:  # "a" and "A" are likely to be meant apart
            groups.setdefault(key, []).append(text)
    return [group for group in groups.values() if len(group) > 1]
