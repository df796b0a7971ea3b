"""The target column: classes as indices, or numbers in their own units."""

from __future__ import annotations

from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dlk.data.forms import inferred
from dlk.data.numbers import parse_numbers
from dlk.data.table import Table, listing
from dlk.data.values import coded, look_alikes, plain, spelling
from dlk.errors import ConfigError
from dlk.facts import Facts

Target = Literal["auto", "classes", "numbers"]

MOST_GUESSED_CLASSES = 20
SLIP_RARITY = 10
NAME_IT = "The datamodule's `label` names the target column."


def fit_label(train: Table, label: str, target: Target, fitted: Facts | None = None) -> Facts:
    """The label's part of the facts. Complete them with `dataclasses.replace`.

    For numbers, `preprocessing["target"]` holds the mean and spread that `regressor` scales by.
    """
    cells = _cells(train, label)
    if (_guess(cells, fitted) if target == "auto" else target) == "classes":
        cells = _unboxed(cells)
        classes = _distinct(train, label, cells)
        if fitted and set(map(spelling, classes)) <= set(map(spelling, fitted.classes)):
            classes = fitted.classes
        _refuse_slips(train, label, cells)
        # With "auto" the imodel is the user's own, which may have no use for two classes.
        if len(classes) < 2 and target == "classes":
            message = f"every training row has the same label, {listing(classes)}."
            raise ConfigError(train.origin.fault(None, message, NAME_IT))
        return Facts(label=label, classes=classes, output_width=len(classes))
    values = _numbers(train, label, cells).reshape(len(train), -1)
    scale = {"mean": values.mean(0).tolist(), "std": [s or 1.0 for s in values.std(0).tolist()]}
    if fitted and not fitted.classes and fitted.output_width == values.shape[1]:
        scale = fitted.preprocessing.get("target", scale)
    return Facts(label=label, output_width=values.shape[1], preprocessing={"target": scale})


def encode_label(table: Table, facts: Facts) -> Tensor:
    """Class indices, or float32 of shape (rows,) or (rows, targets)."""
    cells = _cells(table, facts.label)
    if not facts.classes:
        values = _numbers(table, facts.label, cells)
        if values[0].size != facts.output_width:
            problem = f"holds {{}}, but in train it has {facts.output_width} numbers a row."
            table.refuse(facts.label, np.ones(len(table)), problem)
        return torch.tensor(values, dtype=torch.float32)
    cells = _unboxed(cells)
    _distinct(table, facts.label, cells)
    codes, distinct = pd.factorize(cells)
    index = {spelling(name): position for position, name in enumerate(facts.classes)}
    indices = np.array([index.get(spelling(name), -1) for name in distinct])[codes]
    hint = f"Train has {listing(facts.classes)}. Correct the label, or add it to train."
    if cells.dtype.kind in "iuf":
        hint += ' If these are amounts, use "regressor" (the datamodule\'s target: "numbers").'
    table.refuse(facts.label, indices < 0, "holds {}, a label that no training row has.", hint)
    return torch.tensor(indices, dtype=torch.int64)


def describe_label(facts: Facts) -> str:
    if facts.classes:
        kind = f"{facts.num_classes} classes ({listing(facts.classes, 6)})"
        for group in look_alikes(map(spelling, facts.classes)):
            kind += f"; {listing(group)} look alike but are kept apart"
    else:
        kind = "a number" if facts.output_width == 1 else f"{facts.output_width} numbers"
    return f"{listing([facts.label])}: the label, {kind}"


def _cells(table: Table, label: str) -> Any:
    cells = table.column(label, NAME_IT)
    if isinstance(cells, np.ndarray):
        return cells
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = inferred(cells.astype(object))
    gaps = cells.isna()
    if isinstance(cells.dtype, pd.StringDtype):
        cells = cells.str.strip()
        gaps |= cells.isin(["", "nan", "NaN", "#N/A"])
    table.refuse(label, gaps, "has no value.", "Give the row a label, or remove it.")
    return cells


def _unboxed(cells: Any) -> Any:
    """Labels of shape (rows, 1) are one class a row."""
    boxed = isinstance(cells, np.ndarray) and cells.shape[1:] == (1,) and not pd.isna(cells).any()
    return pd.Series(cells[:, 0]) if boxed else cells


def _guess(cells: Any, fitted: Facts | None) -> Target:
    if isinstance(cells, np.ndarray) or np.ndim(cells.iloc[0]):
        return "numbers"
    if cells.dtype.kind not in "iuf":
        return "classes"
    if cells.dtype.kind == "f":  # 2.0 and 4.0 must not reach the user's loss as 0 and 1
        return "numbers"
    if fitted:
        return "classes" if fitted.classes else "numbers"
    count = cells.nunique()
    counted_off = cells.min() in (0, 1) and cells.max() <= count < len(cells) / 2
    return "classes" if count <= MOST_GUESSED_CLASSES or counted_off else "numbers"


def _distinct(table: Table, label: str, cells: Any) -> list[Any]:
    if isinstance(cells, np.ndarray):
        table.refuse(label, np.ones(len(table)), "holds {}, which is not one class.")
    if cells.dtype == object:
        table.refuse(label, ~cells.map(pd.api.types.is_scalar), "holds {}, which is not one class.")
    if cells.dtype.kind == "f":
        table.refuse(label, np.isinf(cells), "holds {}, which is not a class.")
    classes = {spelling(value): plain(value) for value in cells.unique().tolist()}
    return sorted(classes.values(), key=lambda value: (isinstance(value, str), value))


def _refuse_slips(train: Table, label: str, cells: pd.Series) -> None:
    """A rare look-alike of a common class is a slip of the hand, not a class of its own."""
    codes, spellings = coded(cells)
    counts = dict(zip(spellings, np.bincount(codes, minlength=len(spellings)), strict=True))
    for group in look_alikes(spellings):
        rarest, *_, commonest = sorted(group, key=counts.__getitem__)
        if counts[rarest] * SLIP_RARITY <= counts[commonest]:
            hint = f"Other rows have {listing([commonest])}. Spell them alike, or clearly apart."
            problem = "holds {}, which is nearly another label."
            train.refuse(label, codes == spellings.index(rarest), problem, hint)


def _numbers(table: Table, label: str, cells: Any) -> np.ndarray:
    if isinstance(cells, pd.Series) and np.ndim(cells.iloc[0]):
        shapes = cells.map(np.shape)
        problem = "holds {}, which is not as long as the first row's."
        table.refuse(label, [shape != shapes.iloc[0] for shape in shapes], problem)
        cells = np.stack(list(cells))
    flat = cells if isinstance(cells, pd.Series) else pd.Series(cells.ravel())
    values = parse_numbers(flat).values.reshape(cells.shape)
    usable = (np.abs(values) <= np.finfo("float32").max).reshape(len(values), -1).all(1)
    hint = "A regressor needs a finite number in every row; for classes, use `classifier`."
    table.refuse(label, ~usable, "holds {}, which is not a number.", hint)
    return values
