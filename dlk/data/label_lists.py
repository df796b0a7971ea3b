"""Cells that list several labels: "a,b", a list, a list saved as text, or a row of 0s and 1s."""

from __future__ import annotations

import ast
import contextlib
import json
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from dlk.data.table import Table
from dlk.data.values import spelling

NO_VALUE = ("", "nan", "NaN", "#N/A")
SET_IT = "For several labels a row, give the datamodule label_separator: "

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_QUOTED_LIST = re.compile(rf"[\[({{]\s*(?:(?:{_QUOTED})\s*,?\s*)+[\])}}]")
_BARE_LIST = re.compile(r"[\[({]([^\[\](){}]*)[\])}]")
_SEEMS_A_LIST = re.compile(r"\[(\d*|.*[, ].*)\]|\([^()]*,[^()]*\)|\{.*,.*\}")
_WRAPPED = re.compile(r"(?:\bnp\.\w+|^array(?=\(\[)|^set(?=\(\)$))\(([^()]*)\)")
"""How Python prints a NumPy value or an empty set: np.int64(3), set()."""
_WHOLE = re.compile(r"(-?\d+)\.0?")
_UNIT = re.compile(r"-?(1|0(\.\d+)?)|true|false")
_ON = {"0": False, "false": False, "1": True, "true": True}


def read_lists(table: Table, label: str, separator: str) -> list[Sequence[str]]:
    """Each row's items, as their spellings. A gap lists none."""
    known: dict[str, list[str]] = {}
    rows: list[Any] = []
    for cell in table.column(label):
        if isinstance(cell, list | tuple | set | frozenset | np.ndarray):
            is_flat = all(pd.api.types.is_scalar(item) and pd.notna(item) for item in cell)
            rows.append(list(map(spelling, cell)) if is_flat else None)
        elif isinstance(cell, str):
            if cell not in known:
                known[cell] = [*filter(None, map(_spelled, _items(cell, separator)))]
            rows.append(known[cell])
        elif pd.api.types.is_scalar(cell):
            rows.append([] if pd.isna(cell) else [spelling(cell)])
        else:
            rows.append(None)
    table.refuse(label, [row is None for row in rows], "holds {}, which is no list of labels.")
    return rows


def indicator_width(rows: Sequence[Sequence[str]]) -> int:
    """How many labels there are, if the rows hold a value for each; else 0.

    Most rows decide, so that a gap, a -1 or a probability is refused and not taken for a label.
    """
    width = Counter(map(len, rows)).most_common(1)[0][0]
    if width < 2:
        return 0
    if all(is_indicator(row, width) for row in rows):
        return width
    vectors = [row for row in rows if len(row) == width and all(map(_UNIT.fullmatch, row))]
    are_no_lists = any(len(set(row)) < width or "." in "".join(row) for row in vectors)
    return width if are_no_lists and 2 * len(vectors) > len(rows) else 0


def is_indicator(row: Sequence[str], width: int) -> bool:
    return len(row) == width and all(item in _ON for item in row)


def positions(rows: Sequence[Sequence[str]]) -> list[Sequence[str]]:
    """Indicators as lists of labels, where a label is a position."""
    return [[str(place) for place, item in enumerate(row) if _ON.get(item)] for row in rows]


def find_list(classes: Sequence[Any]) -> tuple[str, str] | None:
    """A class that looks like a list of labels, and the separator that would part them."""
    names = [name for name in classes if isinstance(name, str)]
    for name in names:
        if _QUOTED_LIST.fullmatch(name) or _SEEMS_A_LIST.fullmatch(name):
            return name, ","
    for separator in ",;|+/ ":
        lists = {name: [part.strip() for part in name.split(separator)] for name in names}
        seen = pd.Series([part for parts in lists.values() for part in parts]).value_counts()
        for name, parts in lists.items():
            if len(parts) > 1 and all(seen[part] > 1 for part in parts):
                return name, separator
    return None


def _spelled(item: str) -> str:
    text = spelling(item)
    return whole[1] if (whole := _WHOLE.fullmatch(text)) else text


def _items(cell: str, separator: str) -> list[str]:
    text = _WRAPPED.sub(r"\1", cell.strip())
    if _QUOTED_LIST.fullmatch(text):
        return [_unquoted(item) for item in re.findall(_QUOTED, text)]
    if bare := _BARE_LIST.fullmatch(text):
        # NumPy prints an array of numbers with spaces alone.
        between = r"[\s,]" if re.fullmatch(r"[-\d.\s,]*|(\s*(True|False))*", bare[1]) else ","
        return re.split(f"{between}|{re.escape(separator)}", bare[1])
    return [] if text in NO_VALUE else text.split(separator)


def _unquoted(item: str) -> str:
    with contextlib.suppress(ValueError):  # JSON alone joins the two halves of an emoji
        return str(json.loads(item))
    try:
        return str(ast.literal_eval(item))
    except (SyntaxError, ValueError):
        return item[1:-1]
