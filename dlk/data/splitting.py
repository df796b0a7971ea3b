"""How a datamodule's settings share out a table's rows: into splits, and into folds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field

from dlk.data import partition
from dlk.data.columns import categories_of, likely_inputs, numbers_of
from dlk.data.copies import Repeats, must_recur, row_keys, together
from dlk.data.dates import holds_dates, holds_periods, parse_days
from dlk.data.forms import joined, tables_of
from dlk.data.labels import strata_of, without_unlabelled
from dlk.data.splits import SPLIT_NAMES, SPLITS, Splits, bad_setting, prepare_once, reader_notes
from dlk.data.table import Table, name_key, quote
from dlk.errors import ConfigError

Folds = Annotated[int, Field(ge=2)]
Separator = Annotated[str, Field(min_length=1)]

SMALLEST_TABLE = 4
_MARK_NAMES = ("split", "fold", "kfold", "is_train", "is_valid", "is_val", "is_test")
_MARK = re.compile(
    r"(public|private)?[ _-]?(train|test|val|valid|validation|dev|eval|hold[ _-]?out)"
    r"(ing)?([ _-]\w+|\d)?",
    re.IGNORECASE,
)


class RunRows(NamedTuple):
    """One run's rows."""

    tables: dict[str, Table]
    given: dict[str, Table]
    """The splits before any fold was taken from them."""
    labelled: list[Table]
    """Where the classes come from: train, and what only dlk's own cut has kept out of it."""
    folds: np.ndarray | None
    """The part of each row of the given train and valid, end to end."""
    notes: list[str]


@dataclass(frozen=True)
class Splitting:
    """The settings that decide a row's split. Folds are taken afterwards, from train and valid."""

    label: str | None = "label"
    label_separator: str | None = None
    split_column: str | None = None
    split_by: str | None = None
    order_by: str | None = None
    repeats: Repeats = "together"
    texts: tuple[str, ...] = ()
    """The columns that a model reads, where the datamodule names them."""

    @classmethod
    def of(cls, settings: Mapping[str, Any], texts: tuple[str, ...] = ()) -> Splitting:
        named = {name: settings[name] for name in vars(cls()) if name in settings}
        return cls(**named, texts=texts)

    def cut(self, table: Table, notes: list[str]) -> dict[str, np.ndarray]:
        """Each split's rows of a single table, in file order."""
        if self.split_column:
            parts = self._marks(table)
            if not (parts == 0).any():
                message = f"column {quote(self.split_column)} marks no row as train."
                raise table.error(message)
        elif len(table) < SMALLEST_TABLE:
            message = f"{len(table)} rows are too few to split into train, valid and test."
            raise table.error(message)
        elif self.split_by or self.order_by:
            parts = self._share_out(table, partition.SHARES, "train, valid and test", notes)
        else:
            parts = partition.partition(len(table), self._strata(table))
            parts = self._with_copies_together(table, parts, partition.SHARES, notes)
        return {SPLITS[part]: np.flatnonzero(parts == part) for part in np.unique(parts)}

    def note_unused_marks(self, table: Table, *, is_train: bool = False) -> list[str]:
        """Notes on columns that seem to mark splits, in a single table or a folder's train."""
        what, how = "dlk makes its own split, 70/15/15", ""
        if is_train:
            what, how = "every row of this file trains", "give the file itself as data_path, and "
        return [
            f"{table.origin.file}: column {quote(name)} seems to mark each row's split, but "
            f"{what}. To follow marks of train, valid and test, {how}set the datamodule's "
            f"split_column: {quote(name)}"
            for name, cells in table.columns.items()
            if not self.split_column
            and name not in (table.find(used or "") for used in (self.label, self.split_by))
            and _holds_marks(name, cells)
        ]

    def parts(self, data: Mapping[str, Any], folds: int | None, fold: int) -> RunRows:
        if fold >= (folds or 1):
            hint = "Set `folds`, or set `fold` to 0."
            hint = f"The {folds} folds count from 0 to {folds - 1}." if folds else hint
            raise bad_setting("fold", f"there is no fold {fold}.", hint)
        whole = prepare_once(data, (self, folds), lambda: self._whole(data, folds))
        if whole.folds is None:
            return whole
        pool, others = whole.tables["train"], _without(whole.tables, "train")
        # In time, each fold validates on the part that follows all it has trained on.
        validates = whole.folds == (fold + 1 if self.order_by else fold)
        trains = whole.folds <= fold if self.order_by else ~validates
        tables = {"train": pool.select(trains), "valid": pool.select(validates), **others}
        return whole._replace(tables=tables)

    def apart(self) -> dict[str, str]:
        """The columns that are no input unless the user says so, each with the reason."""
        whys = {self.split_by: "is `split_by`", self.split_column: "is `split_column`"}
        return {name: why for name, why in whys.items() if name}

    def _whole(self, data: Mapping[str, Any], folds: int | None) -> RunRows:
        """The splits before a fold is taken. With folds, train holds the rows of them all."""
        given, notes = tables_of(data, self.label or "label"), reader_notes(data)
        if self.split_column:
            self._check_marks(given)
        if self.label:
            given = without_unlabelled(given, self.label, self.label_separator, notes)
        tables = dict(given)
        if folds and "valid" in tables:
            tables["train"] = joined([tables["train"], tables.pop("valid")])
        self._check_apart(tables)
        is_forced = self.split_by or self.order_by or self.label_separator
        is_ours = is_forced and isinstance(data, Splits) and data.is_cut
        labelled = list(tables.values()) if is_ours else [tables["train"]]
        if self.split_column or self.split_by or self.order_by:
            sizes = ", ".join(f"{split} {len(table):,}" for split, table in given.items())
            notes.append(f"rows: {sizes}{self._describe()}")
        if not folds:
            return RunRows(tables, given, labelled, None, notes)
        count = folds + bool(self.order_by)
        _require(tables["train"], len(tables["train"]), count, "rows", f"{folds} folds")
        parts = self._share_out(tables["train"], [1] * count, f"{folds} folds", notes)
        sizes = ", ".join(f"{size:,}" for size in np.bincount(parts))
        how = "; fold 0 trains on the first and validates on the second" * bool(self.order_by)
        notes.append(f"{folds} folds: train and valid are cut into parts of {sizes} rows{how}")
        return RunRows(tables, given, labelled, parts, notes)

    def _describe(self) -> str:
        ways = {"as marked in": self.split_column, "grouped by": self.split_by}
        ways["in the order of"] = self.order_by
        return "".join(f"; {way} {quote(name)}" for way, name in ways.items() if name)

    def _share_out(
        self, table: Table, shares: Sequence[int], purpose: str, notes: list[str]
    ) -> np.ndarray:
        groups = self._groups(table) if self.split_by else None
        if self.order_by:
            times = self._times(table)
            breaks = partition.breaks_in(times, groups)
            hint = "A part can end only where each group that has begun is over. Set only one of "
            hint = f"{hint}`split_by` and `order_by`." if self.split_by else ""
            what = f"separate stretches of {quote(self.order_by)}"
            _require(table, len(breaks) + 1, len(shares), what, purpose, hint)
            return partition.by_time(times, breaks, shares)
        if groups is None:
            parts = partition.deal(len(table), self._strata(table), len(shares))
            return self._with_copies_together(table, parts, shares, notes)
        _require(table, groups.max() + 1, len(shares), f"values of {quote(self.split_by)}", purpose)
        return partition.by_group(groups, self._strata(table), shares)

    def _with_copies_together(
        self, table: Table, parts: np.ndarray, shares: Sequence[int], notes: list[str]
    ) -> np.ndarray:
        if self.repeats == "allow":
            return parts
        try:
            named = [name for name in self.texts if table.find(name)]
            keys = row_keys(table, inputs := named or likely_inputs(table, self.label))
        except ConfigError:  # the datamodule reports a faulty column, unless it ignores that
            return parts
        if pd.Index(keys).is_unique or (not named and must_recur(table, inputs)):
            return parts
        return together(parts, keys, self._strata(table), shares, notes)

    def _check_marks(self, tables: Mapping[str, Table]) -> None:
        hint = "`split_column` splits a single table: give that file as data_path."
        for split, table in tables.items():
            wrong = self._marks(table) != SPLITS.index(split)
            table.refuse(self.split_column or "", wrong, f"holds {{}} in the {split} split.", hint)

    def _check_apart(self, tables: Mapping[str, Table]) -> None:
        """Splits that the user made must keep the promises of `split_by` and `order_by` too."""
        hint = "Correct the splits, or give data_path one table, which dlk then splits."
        for (name, first), (_, second) in itertools.combinations(tables.items(), 2):
            size = len(first)
            if self.split_by:
                groups = self._groups(_column_of([first, second], self.split_by, "split_by"))
                shared = np.isin(groups[size:], groups[:size])
                second.refuse(self.split_by, shared, f"holds {{}}, which {name} has too.", hint)
            if self.order_by and name == "train":
                times = self._times(_column_of([first, second], self.order_by, "order_by"))
                early = times[size:] < times[:size].max()
                second.refuse(self.order_by, early, "holds {}, which is before train ends.", hint)

    def _strata(self, table: Table) -> pd.Series | None:
        return strata_of(table, self.label, self.label_separator) if self.label else None

    def _marks(self, table: Table) -> np.ndarray:
        name = self.split_column or ""
        codes, spellings = categories_of(_column_of([table], name, "split_column"), name)
        known = map(_split_named, spellings)
        parts = np.array([SPLITS.index(split) if split else -1 for split in known])[codes]
        table.refuse(name, codes == spellings.index(""), "has no value.")
        hint = "Mark each row with one of those words. For parts that take turns, set `folds`."
        table.refuse(name, parts < 0, "holds {}, which is not train, valid or test.", hint)
        return parts

    def _groups(self, table: Table) -> np.ndarray:
        name = self.split_by or ""
        codes, spellings = categories_of(_column_of([table], name, "split_by"), name)
        hint = "`split_by` needs a value in every row."
        table.refuse(name, codes == spellings.index(""), "has no value.", hint)
        return np.unique(codes, return_inverse=True)[1]

    def _times(self, table: Table) -> np.ndarray:
        name = self.order_by or ""
        cells = _column_of([table], name, "order_by").column(name)
        is_date = cells.ndim == 1 and (holds_dates(cells) or holds_periods(cells))
        hint = "`order_by` needs a date or a number in every row."
        times = parse_days(table, name)[0] if is_date else numbers_of(table, name, hint)
        table.refuse(name, np.isnan(times), "has no value.", hint)
        return times


SETTINGS = (*(name for name in vars(Splitting()) if name != "texts"), "target")
"""A datamodule's parameters of these names decide how `data_path` is read."""


def original_splits(
    data: Mapping[str, Any], settings: Mapping[str, Any], texts: tuple[str, ...] = ()
) -> Mapping[str, Any]:
    """The data, with the rows that a fold validates on as its valid split."""
    if not settings.get("folds"):
        return data
    parts = Splitting.of(settings, texts).parts(data, settings["folds"], settings.get("fold", 0))
    valid = parts.tables["valid"]
    if isinstance(data["train"], pd.DataFrame):
        return {**data, "valid": valid.frame()}
    if isinstance(data["train"], Mapping):
        return {**data, "valid": valid.columns}
    rows = zip(*valid.columns.values(), strict=True)
    return {**data, "valid": [dict(zip(valid.columns, row, strict=True)) for row in rows]}


def _require(table: Table, has: int, needs: int, what: str, purpose: str, hint: str = "") -> None:
    if has < needs:
        raise table.error(f"there are too few {what} for {purpose}: {has}, not {needs}.", hint)


def _column_of(tables: Sequence[Table], name: str, setting: str) -> Table:
    return joined([table.only(name, f"It is the datamodule's `{setting}`.") for table in tables])


def _without(tables: Mapping[str, Table], split: str) -> dict[str, Table]:
    return {name: table for name, table in tables.items() if name != split}


def _holds_marks(name: str, cells: pd.Series) -> bool:
    if name_key(name) in _MARK_NAMES:
        return cells.astype(str).nunique() > 1
    if not isinstance(first := cells.iloc[0], str) or not _MARK.fullmatch(first.strip()):
        return False
    marks = {mark.strip().lower() for mark in cells.dropna().astype(str).unique()}
    trains = {mark for mark in marks if "train" in mark}
    return bool(trains) and len(marks) <= 8 and any(map(_MARK.fullmatch, marks - trains))


def _split_named(mark: str) -> str | None:
    return SPLIT_NAMES.get(mark.strip().lower().removesuffix("ing"))
