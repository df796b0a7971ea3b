"""Dates as people write them, and as a model can use them."""

from __future__ import annotations

import re
from datetime import date, datetime

import numpy as np
import pandas as pd

from dlk.data.numbers import SAMPLE, filled, spells
from dlk.data.table import TEXT, Table

_YEAR_FIRST = r"\d{4}[-/.]\d\d?[-/.]\d\d?([Tt ]\d.*)?"
_YEAR_LAST = r"(\d\d?)([-/.])(\d\d?)[-/.](?:\d{4}|\d\d)(?:,? \d.*)?"
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = rf"({'|'.join(_MONTHS)})[a-z]*\.?"
_DAY = r"\d\d?(st|nd|rd|th)?"
_NAMED = rf"([a-z]+,? )?({_DAY}[- ]{_MONTH}|{_MONTH} {_DAY}),?[- ](\d{{4}}|\d\d)(,? \d.*)?"
_ANY = f"{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED}"
_SHORT_MONTH = rf"({'|'.join(_MONTHS)})-\d\d"
"""As a spreadsheet saves 2015-01: Jan-15."""
_SPAN = (
    r"\d{4}[-/m](0?[1-9]|1[0-2])|(0?[1-9]|1[0-2])[-/]\d{4}"
    rf"|{_MONTH},?[- ]\d{{4}}|{_SHORT_MONTH}|\d{{4}}[- ]{_MONTH}"
    r"|\d{4}[- ]?q[1-4]|q[1-4][-/ ]?\d{4}|\d{4}-?w\d\d"
)
_DIGITS = {4: "%Y", 6: "%Y%m", 8: "%Y%m%d"}

PERIODS = (365.2425, 7.0, 1.0)
WIDTH = 1 + 2 * len(PERIODS)
ISO = "Write dates as 2024-01-31."


def holds_dates(cells: pd.Series) -> bool:
    if cells.dtype.kind == "M":
        return True
    return _mostly(cells, _ANY)


def holds_periods(cells: pd.Series) -> bool:
    """Months, quarters or weeks, which are dates only where the user says so."""
    return cells.ndim == 1 and cells.dtype.kind == "O" and _mostly(cells, _SPAN)


def _mostly(cells: pd.Series, pattern: str) -> bool:
    text = filled(cells.dropna().iloc[:SAMPLE]).dropna()
    return bool(spells(text.str.lower(), pattern).mean() >= 0.9)


def parse_days(table: Table, name: str, order: str = "") -> tuple[np.ndarray, str]:
    """Days since 1970, NaN at gaps; and which of "day" and "month" came first in 01/02/2024.

    `order` settles that where the column's own values do not.
    """
    cells = table.column(name)
    if cells.dtype.kind != "M":
        text = filled(cells)
        codes, distinct = pd.factorize(text)
        spelled = pd.Series(distinct, dtype=TEXT)
        spans = spelled[spells(spelled.str.lower(), rf"{_SPAN}|\d{{4,8}}(\.0)?")]
        spelled[spans.index] = list(map(_first_day, spans))
        stamps = _stamps(spelled.where(spells(spelled, _YEAR_FIRST)), "ISO8601")
        rest = spelled[stamps.isna() & spells(spelled.str.lower(), _ANY)]
        parts = rest[spells(rest, _YEAR_LAST)].str.extract(_YEAR_LAST)
        first, second = parts[0].astype(int), parts[2].astype(int)
        order = _order(first, second, parts[1]) or order
        unsure = parts.index[(first != second) & (first <= 12) & (second <= 12)]
        if not order:
            problem = "holds {}, where either the day or the month could come first."
            table.refuse(name, np.isin(codes, unsure), problem, ISO)
        stamps = stamps.fillna(_stamps(rest.drop(parts.index), "mixed"))
        stamps = stamps.fillna(_stamps(rest[parts.index], "mixed", dayfirst=order == "day"))
        cells = stamps.reindex(codes).reset_index(drop=True)
        table.refuse(name, text.notna() & cells.isna(), "holds {}, which is not a date.", ISO)
    since = pd.to_datetime(cells, utc=True) - pd.Timestamp("1970-01-01", tz="UTC")
    return since.dt.total_seconds().to_numpy() / 86400, order


def seasons(days: np.ndarray) -> list[np.ndarray]:
    """The place in the year, the week and the day, each as a point on a circle."""
    angles = [days % period / period * 2 * np.pi for period in PERIODS]
    return [wave(angle) for angle in angles for wave in (np.sin, np.cos)]


def _first_day(text: str) -> str:
    """Of a year, a quarter, a month or a week; or the day that digits spell, as in 20240131."""
    span = text.lower().removesuffix(".0")
    if re.fullmatch(_SHORT_MONTH, span):
        span = f"{span[:4]}{datetime.strptime(span[4:], '%y').year}"
    year = re.findall(r"\d{4}", span[-4:] if span[0] == "q" else span)[0]
    rest = span.replace(year, "", 1).strip("-/ ,.")
    try:
        if span.isdigit():
            day = datetime.strptime(span, _DIGITS.get(len(span), "")).date()
        elif rest[0] == "w":
            day = date.fromisocalendar(int(year), int(rest[1:]), 1)
        elif rest[0] == "q":
            day = date(int(year), 3 * int(rest[1]) - 2, 1)
        elif rest[-1].isdigit():
            day = date(int(year), int(rest.removeprefix("m")), 1)
        else:
            day = date(int(year), _MONTHS.index(rest[:3]) + 1, 1)
    except ValueError:
        return text
    return day.isoformat()


def _stamps(text: pd.Series, layout: str, dayfirst: bool = False) -> pd.Series:
    # Apart, as pandas 2 gives a time without a zone the zone of the time before it.
    has_zone = spells(text, r".*[Tt ]\d.*[Zz+-].*")
    zoned, plain = (
        pd.to_datetime(some, format=layout, dayfirst=dayfirst, utc=True, errors="coerce")
        for some in (text.where(has_zone), text.mask(has_zone))
    )
    return zoned.dt.as_unit("us").fillna(plain.dt.as_unit("us"))


def _order(first: pd.Series, second: pd.Series, separators: pd.Series) -> str:
    day, month = (first > 12).any(), (second > 12).any()
    if day != month:
        return "day" if day else "month"
    # Nobody who writes dots puts the month first.
    return "day" if not day and len(separators) and (separators == ".").all() else ""
