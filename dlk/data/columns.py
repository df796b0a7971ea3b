"""What each column of the training split is, and what is learned from it.

The result, a dict of plain values for each column, is stored in checkpoints: its keys are for good.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
import pandas as pd

from dlk.data.arrays import fit_array, holds_arrays
from dlk.data.dates import holds_dates, parse_days
from dlk.data.numbers import SAMPLE, filled, is_code, looks_like_number, parse_numbers
from dlk.data.table import TEXT, Table, gathering, quote
from dlk.data.values import coded

Kind = Literal["number", "category", "date", "sequence", "raw", "ignore"]
Spec = dict[str, Any]

MOST_CATEGORIES = 200
FEWEST_ROWS_OF_A_COUNTER = 20
_ID_NAME = re.compile(r"(?i:(.*[\s_.-])?(id|idx|index|uid|uuid)|unnamed: \d+|row|#)|.*[a-z](Id|ID)")
_SURELY_ID_NAME = re.compile(r"(?i:(.*[\s_.-])?id)|.*[a-z](Id|ID)")


def fit_columns(
    train: Table,
    label: str | None,
    kinds: Mapping[str, Kind],
    sample: Table,
    apart: Mapping[str, str],
) -> dict[str, Spec]:
    """A spec for each column but the label. `kinds` holds the user's own choices.

    Other kinds are guessed from `sample`, which all folds share so that they agree. The columns
    in `apart` are no input, for the reasons that it gives.
    """
    specs = {}
    with gathering() as attempt:
        for name in kinds:
            with attempt:
                train.column(name, "It is named in the datamodule's `columns`.")
        chosen = {train.find(name): kind for name, kind in kinds.items()}
        names = [name for name in train.columns if label is None or name != train.find(label)]
        whys = {train.find(name): why for name, why in apart.items()}
        alone = len(set(names) - whys.keys()) == 1
        for name in names:
            if name in whys and name not in chosen:
                specs[name] = _left_out(whys[name], "id")
                continue
            with attempt:
                specs[name] = _fit(train, name, chosen.get(name), sample, alone=alone)
    if all(spec["kind"] in ("ignore", "id") for spec in specs.values()):
        reasons = "".join(f"{quote(name)} {spec['why']}. " for name, spec in specs.items())
        hint = f"{reasons}For text, use the datamodule `text`; `columns` overrides a guess."
        raise train.error("no column is left to learn from.", hint)
    return specs


def likely_inputs(table: Table, label: str | None) -> list[str]:
    """The columns that a model will read by default, as far as that tells rows apart.

    The copies of a row may each have an id of their own.
    """

    def is_id(name: str) -> bool:
        cells = table.columns[name]
        is_distinct = not holds_arrays(cells) and cells.dtype.kind != "f"
        is_distinct = is_distinct and cells.iloc[:SAMPLE].astype(str).is_unique
        return is_distinct and not isinstance(_guess(table, name, alone=False), str)

    names = [name for name in table.columns if label is None or name != table.find(label)]
    return [name for name in names if not is_id(name)] or names


def numbers_of(table: Table, name: str, hint: str = "") -> np.ndarray:
    """A column as float64, with NaN at its gaps."""
    cells = _scalars(table, name)
    if cells.dtype.kind not in "biufm":
        cells = cells.astype(TEXT).str.replace(r"(?i)^\s*true\s*$", "1", regex=True)
        cells = cells.str.replace(r"(?i)^\s*false\s*$", "0", regex=True)
    values, bad = parse_numbers(cells)
    if bad.any():
        problem = "holds {}, where the comma could mark decimals or thousands."
        unsure = bad & looks_like_number(filled(cells))
        table.refuse(name, unsure, problem, "Write it as 1234 or as 1.234.")
        hint = hint or (
            "Correct it, or leave the cell empty. If the column is not one of numbers, give the "
            f'datamodule columns: {{{quote(name)}: "category"}} or "ignore".'
        )
        table.refuse(name, bad, "holds {}, which is not a number.", hint)
    hint = "Correct it, or leave the cell empty."
    table.refuse(name, np.abs(values) > 1e150, "holds {}, which is too large to learn from.", hint)
    return values


def categories_of(table: Table, name: str) -> tuple[np.ndarray, list[str]]:
    return coded(_scalars(table, name))


def _scalars(table: Table, name: str) -> pd.Series:
    cells = table.column(name)
    if isinstance(cells, np.ndarray):
        table.refuse(name, np.ones(len(cells)), "holds {}, not a single value.")
    if pd.api.types.is_object_dtype(cells):
        table.refuse(name, ~cells.map(pd.api.types.is_scalar), "holds {}, not a single value.")
    return cells


def _fit(train: Table, name: str, kind: Kind | None, sample: Table, *, alone: bool) -> Spec:
    cells = train.columns[name]
    if kind == "ignore":
        return _left_out("is ignored, as `columns` says")
    if kind == "sequence" or (kind in (None, "raw") and holds_arrays(cells)):
        spec = fit_array(train, name, ragged=kind == "sequence")
        return spec or _left_out("holds lists, but not of numbers")
    if kind == "raw":
        return {"kind": "raw", "dtype": "int64" if cells.dtype.kind in "iu" else "float32"}
    if kind is None:
        guess = _guess(sample, name, alone=alone)
        if not isinstance(guess, str):
            return guess
        kind = guess
    if kind == "category":
        codes, values = categories_of(train, name)
        counts = np.bincount(codes, minlength=len(values))
        by_count = sorted(np.flatnonzero(counts), key=lambda code: (-counts[code], values[code]))
        kept = sorted(values[code] for code in by_count[:MOST_CATEGORIES])
        numeric = cells.dtype.kind in "iuf"
        return {"kind": kind, "values": kept, "distinct": len(by_count), "numeric": numeric}
    if kind == "date":
        shown = "" if sample is train else parse_days(sample, name)[1]
        days, order = parse_days(train, name, shown)
        return {"kind": kind, "order": order, **_scale(days)}
    return {"kind": kind, **_scale(numbers_of(train, name))}


def _scale(values: np.ndarray) -> Spec:
    known = values[~np.isnan(values)]
    mean = float(known.mean()) if len(known) else 0.0
    # Rounding gives a constant column a tiny spread, which would blow up any other value.
    varies = len(known) and known.min() < known.max()
    std = float(known.std()) if varies else 0.0
    return {"mean": mean, "std": std or 1.0, "gaps": len(known) < len(values)}


def _left_out(why: str, kind: str = "ignore") -> Spec:
    return {"kind": kind, "why": why}


def _guess(train: Table, name: str, *, alone: bool) -> Kind | Spec:
    cells = train.columns[name]
    if cells.isna().all():
        return _left_out("is empty in train")
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return "category"
    if pd.api.types.infer_dtype(cells) == "boolean" or cells.dtype.kind == "m":
        return "number"
    if cells.dtype.kind in "iuf":
        return "number" if alone else _guess_number(name, cells)
    if pd.api.types.is_object_dtype(cells) and not cells.map(pd.api.types.is_scalar).all():
        return _left_out("holds nested values")
    if holds_dates(cells):
        return "date"
    return _guess_text(name, filled(cells).dropna(), alone=alone)


def _guess_number(name: str, cells: pd.Series) -> Kind | Spec:
    values = parse_numbers(cells).values
    values = values[~np.isnan(values)]
    if not len(values) or np.isinf(values).any() or (values != values.round()).any():
        return "number"
    if _ID_NAME.fullmatch(name):
        distinct, surely = cells.nunique(), _SURELY_ID_NAME.fullmatch(name)
        if surely and distinct <= min(MOST_CATEGORIES, len(values) // 2):
            return "category"
        if surely or distinct == len(values):
            return _left_out("looks like an id", "id")
    # Train holds most, not all, of a single file's rows: its row numbers have holes.
    counts_up = (np.diff(values) > 0).all() and values[-1] - values[0] < 2 * len(values)
    if counts_up and len(values) >= FEWEST_ROWS_OF_A_COUNTER:
        return _left_out("counts the rows", "id")
    return "number"


def _guess_text(name: str, text: pd.Series, *, alone: bool) -> Kind | Spec:
    if text.empty:
        return _left_out("is empty in train")
    distinct = pd.Series(text.unique())
    if distinct.iloc[:3].str.lower().isin(["true", "false"]).all() and len(distinct) <= 2:
        return "number"
    sample = distinct.iloc[:SAMPLE]
    numeric = looks_like_number(sample)
    if not is_code(sample) and not _SURELY_ID_NAME.fullmatch(name):
        # A few words among many numbers are mistakes to report, not grounds to drop the column.
        others = int((~numeric).sum())
        if not others or (numeric.sum() >= 6 and others <= max(2, len(sample) // 10)):
            parsed = pd.Series(parse_numbers(text).values)
            return "number" if others or alone else _guess_number(name, parsed)
    wordy = sample.str.count(" ").mean() >= 3
    many = len(distinct) > MOST_CATEGORIES
    mostly_distinct = 2 * len(distinct) > len(text) and len(distinct) > 10
    if mostly_distinct or (many and wordy) or len(distinct) == len(text) > 4:
        return _left_out("looks like free text" if wordy else "looks like an id or a name")
    return "category"
