"""The target column: classes as indices, or numbers in their own units."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dlk.data import label_lists as lists
from dlk.data.forms import inferred, joined
from dlk.data.numbers import GAPS, parse_numbers
from dlk.data.splits import FEWEST_ALIKE, PLACEHOLDER, SPLITS, UNSCORED, bad_setting
from dlk.data.table import Table, listing, quote
from dlk.data.values import coded, look_alikes, plain, spelling
from dlk.errors import ConfigError, did_you_mean
from dlk.facts import Facts

Target = Literal["auto", "classes", "numbers", "text"]
"""With "text", labels are classes as they are typed: 3.1 and 3.10 are two."""

MOST_GUESSED_CLASSES = 20
SLIP_RARITY = 10
NAME_IT = "The datamodule's `label` names the target column."


def fit_label(
    train: Table,
    labelled: Sequence[Table],
    label: str,
    target: Target,
    separator: str | None,
    fitted: Facts | None,
) -> Facts:
    """The label's part of the facts. Complete them with `dataclasses.replace`.

    The classes are those of `labelled`, which includes train's rows. In `preprocessing`, "counts"
    holds how many of train's "rows" have each class, and "target" the mean and spread of numbers.
    """
    whole = joined([table.only(label, NAME_IT) for table in labelled])
    if separator:
        if target == "numbers":
            raise bad_setting("label_separator", "it lists classes, but this label is numbers.")
        return _counted(_fit_lists(whole, label, separator, fitted), train)
    cells = _cells(whole, label)
    if (_guess(cells, fitted) if target == "auto" else target) != "numbers":
        if whole.origin.as_classes:
            raise ConfigError(whole.origin.as_classes)
        cells = _unboxed(cells)
        classes = _as_fitted(_distinct(whole, label, cells), fitted)
        _refuse_slips(whole, label, cells)
        # With "auto" the imodel is the user's own, which may have no use for two classes.
        if len(classes) < 2 and target != "auto":
            message = f"every training row has the same label, {listing(classes)}."
            raise train.error(message, NAME_IT)
        return _counted(Facts(label=label, classes=classes, output_width=len(classes)), train)
    values = _numbers(train, label, _cells(train, label)).reshape(len(train), -1)
    scale = {"mean": values.mean(0).tolist(), "std": [s or 1.0 for s in values.std(0).tolist()]}
    if fitted and not fitted.classes and fitted.output_width == values.shape[1]:
        scale = fitted.preprocessing.get("target", scale)
    return Facts(label=label, output_width=values.shape[1], preprocessing={"target": scale})


def encode_label(table: Table, facts: Facts) -> Tensor:
    """Class indices, or float32 of shape (rows,), (rows, targets) or (rows, classes)."""
    if facts.multilabel:
        return _encode_lists(table, facts)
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


def label_as_text(facts: Facts) -> list[str]:
    """The label's name, if a later file's labels must be kept as they are typed."""
    is_text = facts.multilabel or any(isinstance(name, str) for name in facts.classes)
    return [facts.label] * is_text


def strata_of(table: Table, label: str, separator: str | None) -> pd.Series | None:
    """What splits and folds should share out evenly: the label, or the rarest of a row's labels."""
    if table.find(label) is None:
        return None
    if separator:
        rows = lists.read_lists(table, label, separator)
        rows = lists.positions(rows) if lists.indicator_width(rows) else rows
        counts = Counter(itertools.chain.from_iterable(rows))
        rarest = [min(row, key=lambda name: (counts[name], name), default="") for row in rows]
        return pd.Series(rarest, dtype=object)
    cells = _unboxed(table.column(label))
    if isinstance(cells, np.ndarray):
        return None
    return cells if cells.dtype != object or cells.map(pd.api.types.is_scalar).all() else None


def without_unlabelled(
    tables: dict[str, Table], label: str, separator: str | None, notes: list[str]
) -> dict[str, Table]:
    """The splits, without a test split that lacks its labels, as a competition's does."""
    train, valid, test = map(tables.get, SPLITS)
    if train is None or train.find(label) is None:
        return tables
    if valid and _lacks_column(valid, train, label):
        hint = "Label it, or move it out of the data and give it to `dlk predict`."
        raise valid.error("the valid split has no labels.", hint)
    if not test:
        return tables
    is_bare = _lacks_column(test, train, label)
    held = _held(test, label, separator)
    if held is not None and len(held) <= 1:
        known, is_long = _held(train, label, separator) or set(), len(test) >= FEWEST_ALIKE
        is_filler = held <= {*GAPS, "-1"} or (is_long and not re.fullmatch(r"[\d.]+", min(held)))
        is_bare = is_filler and not held & known
        if not is_bare and is_long and len(known) > 1:
            message = f"every test row has the label {min(held)}; {PLACEHOLDER}"
            notes.append(str(test.origin.fault(None, message)))
    if is_bare:
        notes.append(str(test.origin.fault(None, UNSCORED)))
    return {split: table for split, table in tables.items() if split != "test" or not is_bare}


def _lacks_column(table: Table, train: Table, label: str) -> bool:
    """Whether a table has no label column, not even a misspelled one."""
    others = (name for name in table.columns if not train.find(name))
    return table.find(label) is None and not did_you_mean(label, others)


def _held(table: Table, label: str, separator: str | None) -> set[str] | None:
    """The labels' spellings, without gaps; None for what are no labels, such as images."""
    if separator and table.find(label):
        return set(itertools.chain.from_iterable(lists.read_lists(table, label, separator)))
    cells = strata_of(table, label, None)
    return None if cells is None else set(map(spelling, cells.dropna().unique())) - {""}


def describe_label(facts: Facts) -> str:
    if facts.classes:
        kind = f"{facts.num_classes} classes ({listing(facts.classes, 6)})"
        counts = zip(facts.classes, facts.preprocessing["counts"], strict=True)
        if facts.multilabel:
            kind = f"any number of {kind}"
            kind += ", one for each place in its lists" * facts.preprocessing["indicators"]
            if blank := facts.preprocessing["blank"]:
                kind += f"; training rows with none: {blank:,}"
        found = lists.find_list(facts.classes)
        if found and found[1] != facts.preprocessing.get("separator"):
            kind += f"; {quote(found[0])} looks like a list, but counts as one class. "
            kind += f"{lists.SET_IT}{quote(found[1])}"
        if gaps := [name for name in facts.classes if name in GAPS and name != "-"]:
            kind += f"; {listing(gaps)} counts as a class, not as a missing label"
        if absent := [name for name, count in counts if not count]:
            kind += f"; no training row has {listing(absent, 6)}"
        for group in look_alikes(map(spelling, facts.classes)):
            kind += f"; {listing(group)} look alike but are kept apart"
    else:
        kind = "a number" if facts.output_width == 1 else f"{facts.output_width} numbers"
    return f"{listing([facts.label])}: the label, {kind}"


def _as_fitted(classes: list[Any], fitted: Facts | None) -> list[Any]:
    is_subset = fitted and set(map(spelling, classes)) <= set(map(spelling, fitted.classes))
    return fitted.classes if fitted and is_subset else classes


def _counted(facts: Facts, train: Table) -> Facts:
    labels = encode_label(train, facts).numpy()
    counts = (
        labels.sum(0, "int64")
        if facts.multilabel
        else np.bincount(labels, None, len(facts.classes))
    )
    counted = {"counts": counts.tolist(), "rows": len(train)}
    if facts.multilabel:
        counted["blank"] = int((~labels.any(1)).sum())
    return replace(facts, preprocessing=facts.preprocessing | counted)


def _fit_lists(table: Table, label: str, separator: str, fitted: Facts | None) -> Facts:
    rows = lists.read_lists(table, label, separator)
    width = lists.indicator_width(rows)
    names: list[Any] = sorted(set(itertools.chain.from_iterable(rows)))
    if not names:
        raise table.error("no training row has a label.", NAME_IT)
    if width:
        names = list(range(width))
    elif all(re.fullmatch(r"0|-?[1-9][0-9]*", name) for name in names):
        names = sorted(map(int, names))
    classes = _as_fitted(names, fitted)
    reading = {"separator": separator, "indicators": bool(width)}
    return Facts(
        label=label,
        classes=classes,
        output_width=len(classes),
        preprocessing=reading,
        multilabel=True,
    )


def _encode_lists(table: Table, facts: Facts) -> Tensor:
    table.column(facts.label, NAME_IT)
    rows = lists.read_lists(table, facts.label, facts.preprocessing["separator"])
    if facts.preprocessing["indicators"]:
        odd = [not lists.is_indicator(row, facts.num_classes) for row in rows]
        table.refuse(facts.label, odd, f"holds {{}}, not {facts.num_classes} zeros and ones.")
        rows = lists.positions(rows)
    index = {spelling(name): position for position, name in enumerate(facts.classes)}
    unknown = [not all(name in index for name in row) for row in rows]
    hint = f"Train has {listing(facts.classes)}. Correct the label, or add it to train."
    table.refuse(facts.label, unknown, "holds {}, with a label that no training row has.", hint)
    targets = np.zeros((len(rows), facts.num_classes), "float32")
    owners = np.repeat(np.arange(len(rows)), list(map(len, rows)))
    targets[owners, [index[name] for row in rows for name in row]] = 1
    return torch.from_numpy(targets)


def _cells(table: Table, label: str) -> Any:
    cells = table.column(label, NAME_IT)
    if isinstance(cells, np.ndarray):
        return cells
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = inferred(cells.astype(object))
    gaps = cells.isna()
    if isinstance(cells.dtype, pd.StringDtype):
        cells = cells.str.strip()
        gaps |= cells.isin(lists.NO_VALUE)
    hint = "Give the row a label, or remove it. Rows for `dlk predict` go in a file of their own."
    table.refuse(label, gaps, "has no value.", hint)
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
    several = "holds {}, which is not one class.", f'{lists.SET_IT}",".'
    if isinstance(cells, np.ndarray):
        table.refuse(label, np.ones(len(table)), *several)
    if cells.dtype == object:
        table.refuse(label, ~cells.map(pd.api.types.is_scalar), *several)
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
