"""The datamodule for tables, vectors and padded sequences."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, PositiveInt

from dlk.data.arrays import encode_array, encode_sequence, fit_array, holds_arrays
from dlk.data.base import DataModule
from dlk.data.batches import Rows
from dlk.data.columns import Kind, Spec, fit_columns
from dlk.data.copies import Repeats
from dlk.data.files import read_table
from dlk.data.forms import as_table
from dlk.data.labels import NAME_IT, Target, describe_label, encode_label, fit_label, label_as_text
from dlk.data.notes import describe_columns, describe_unused, suggest_dates
from dlk.data.repeats import note_label_copies, note_repeated_rows
from dlk.data.rows import Arrangement, TableRows, encode_inputs
from dlk.data.splits import Splits, prepare_once
from dlk.data.splitting import SETTINGS, Folds, RunRows, Separator, Splitting, original_splits
from dlk.data.table import Origin, Table, gathering
from dlk.data.tables import read_tables
from dlk.errors import ConfigError, Diagnostic
from dlk.facts import Facts
from dlk.optim.losses import IGNORED


class Basic(DataModule):
    """Tables, vectors and padded sequences, as dicts of tensors by column name.

    `label` names the target column (null for none), and `target` says whether it holds classes or
    numbers; "auto" follows the imodel. `columns` overrides the guess of what a column is.
    `folds` cuts train and valid into that many parts, of which `fold`, from 0, validates.
    Rows with equal inputs stay in one split and one fold, unless `repeats` is "allow".
    """

    read_settings = SETTINGS
    original_splits = staticmethod(original_splits)

    def __init__(
        self,
        data: Mapping[str, Any] | None,
        fitted: Facts | None = None,
        label: str | None = "label",
        target: Target = "auto",
        columns: dict[str, Kind] | None = None,
        train_batch_size: PositiveInt = 32,
        predict_batch_size: PositiveInt = 256,
        shuffle: bool = True,
        num_workers: NonNegativeInt = 0,
        drop_last: bool = False,
        label_separator: Separator | None = None,
        split_column: str | None = None,
        split_by: str | None = None,
        order_by: str | None = None,
        folds: Folds | None = None,
        fold: NonNegativeInt = 0,
        repeats: Repeats = "together",
    ) -> None:
        super().__init__(train_batch_size, predict_batch_size, shuffle, num_workers, drop_last)
        if fitted and "table" not in fitted.preprocessing:
            fitted = None  # the weights come from another datamodule's run
        if data is None:
            if fitted is None:
                raise ConfigError('datamodule "basic" needs data: set data_path.')
            self.facts = fitted
            return
        splitting = Splitting(label, label_separator, split_column, split_by, order_by, repeats)

        def prepare() -> tuple[Facts, dict[str, Rows], list[str]]:
            parts = splitting.parts(data, folds, fold)
            return _prepare(parts, splitting, target, columns or {}, fitted)

        key = repr((Basic, splitting, folds, fold, target, columns, fitted and vars(fitted)))
        self.facts, splits, notes = prepare_once(data, key, prepare)
        self.serve(splits, notes)

    @classmethod
    def read(cls, data_path: str, settings: Mapping[str, Any]) -> Splits:
        return read_tables(data_path, Splitting.of(settings), target=settings.get("target"))

    def read_input(self, source: Path | Any) -> TableRows:
        specs = self.facts.preprocessing["table"]
        if isinstance(source, Path):
            text = [name for name, spec in specs.items() if _holds_words(spec)]
            table = read_table(source, text=text, expect=specs)
        else:
            table = as_table(source, Origin("input"), self.facts.label)
        rows = encode_inputs(table, Arrangement(specs if len(table) else {}))
        self.notes = table.origin.described() + rows.notes
        return rows

    def read_test(self, source: Path) -> TableRows:
        specs, label = self.facts.preprocessing["table"], self.facts.label
        text = [name for name, spec in specs.items() if _holds_words(spec)]
        text += label_as_text(self.facts)
        table = read_table(source, text=text, expect=specs)
        rows = encode_inputs(table, Arrangement(specs if len(table) else {}))
        if label and len(table):
            _add_label(table, self.facts, rows)
        self.notes = table.origin.described() + rows.notes
        return rows


def _holds_words(spec: Spec) -> bool:
    return spec["kind"] == "category" and not spec["numeric"]


def _prepare(
    parts: RunRows,
    splitting: Splitting,
    target: Target,
    kinds: Mapping[str, Kind],
    fitted: Facts | None,
) -> tuple[Facts, dict[str, Rows], list[str]]:
    train, label = parts.tables["train"], splitting.label
    with gathering() as attempt:
        with attempt:
            facts = _fit_label(parts, splitting, target, fitted)
        # Without its label, the table would be blamed for a column that is no input.
        if label is None or train.find(label):
            with attempt:
                specs = (
                    fitted.preprocessing["table"]
                    if fitted
                    else fit_columns(train, label, kinds, parts.given["train"], splitting.apart())
                )
    arrangement = Arrangement(specs)
    facts = replace(
        facts,
        inputs=arrangement.inputs,
        input_width=arrangement.input_width,
        preprocessing={**facts.preprocessing, "table": specs, "lengths": arrangement.lengths},
    )

    notes = list(parts.notes)
    if fitted:
        notes.append("columns are prepared as they were for the starting weights")
    notes += describe_columns(specs)
    if not fitted:
        notes += suggest_dates(train, specs, kinds)
    if "label" in facts.preprocessing:
        notes += describe_columns({facts.label: facts.preprocessing["label"]})
    elif label is not None:
        notes.append(describe_label(facts))
    splits: dict[str, Rows] = {}
    with gathering() as attempt:
        for split, table in parts.tables.items():
            rows = None
            with attempt:
                splits[split] = rows = encode_inputs(table, arrangement)
                notes += rows.notes
                notes += describe_unused(table, [*specs, facts.label])
            if label is not None:
                with attempt:
                    _add_label(table, facts, rows)
    inputs = [name for name, spec in specs.items() if spec["kind"] not in ("ignore", "id")]
    if label is not None and not (facts.multilabel or holds_arrays(train.column(label))):
        notes += note_label_copies(parts.given["train"], label, inputs)
    return facts, splits, notes + note_repeated_rows(parts, inputs)


def _fit_label(parts: RunRows, splitting: Splitting, target: Target, fitted: Facts | None) -> Facts:
    train, label, separator = parts.tables["train"], splitting.label, splitting.label_separator
    if label is None:
        if target != "auto":
            raise ConfigError(
                Diagnostic("this imodel needs a label, but `label` is null.", hint=NAME_IT)
            )
        return Facts()
    # Only the user's own imodel leaves `target` open, and its arrays are best left as they are.
    if target == "auto" and not separator and holds_arrays(train.column(label, NAME_IT)):
        spec = fit_array(train, label)
        if spec and (spec["kind"] == "sequence" or spec["dtype"] != "float32"):
            return Facts(label=label, preprocessing={"label": spec})
    return fit_label(train, parts.labelled, label, target, separator, fitted)


def _add_label(table: Table, facts: Facts, rows: TableRows | None) -> None:
    """`rows` is None where the inputs had faults; the label's own are still worth finding."""
    name, spec = facts.label, facts.preprocessing.get("label")
    if spec and spec["kind"] == "sequence":
        ragged = encode_sequence(table, name, spec, IGNORED if spec["dtype"] == "int64" else 0)
        if rows is not None:
            rows.sequences[name] = ragged
    else:
        labels = encode_array(table, name, spec) if spec else encode_label(table, facts)
        if rows is not None:
            rows.tensors[name] = labels
