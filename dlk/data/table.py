"""One split as named columns, which can say where each of its rows came from."""

from __future__ import annotations

import contextlib
import functools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean

Column = Any
"""A `pd.Series` with a cell per row, or an `np.ndarray` whose rows are arrays of one shape."""

# The type of text that keeps its gaps; before pandas 3, "str" spells a gap as "nan". It is a name,
# as one object shared by all columns would change the hash of what a user's `get_data` returns.
TEXT: Any = "str"
if pd.__version__.startswith("2.2."):
    TEXT = pd.StringDtype("pyarrow_numpy")
elif pd.__version__.startswith("2."):
    TEXT = pd.StringDtype("pyarrow", na_value=np.nan)

SHOWN_FAULTS = 3
MOST_FAULTS = 24
_CHUNK = 50_000


@functools.lru_cache(maxsize=2**16)
def name_key(name: str) -> str:
    """What two spellings of one column's name have in common."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def find_name(name: str, names: Collection[str]) -> str | None:
    """The one of `names` that spells `name`, exactly or else but for spaces and letter case."""
    if name in names:
        return name
    near = [other for other in names if name_key(other) == name_key(name)]
    return near[0] if len(near) == 1 else None


def quote(value: Any) -> str:
    """A user's value for a message: short, and with no control characters."""
    if isinstance(value, np.ndarray):
        value = value[:20].tolist()
    text = repr(value.item() if isinstance(value, np.generic) else value)
    if isinstance(value, str):
        text = f'"{repr(str(value))[1:-1]}"'
    return text if len(text) <= 60 else f"{text[:56]}...{text[-1]}"


def listing(values: Iterable[Any], most: int = 12) -> str:
    values = list(values)
    shown = ", ".join(map(quote, values[:most]))
    return shown if len(values) <= most else f"{shown} and {len(values) - most} more"


def file_error(path: Path, message: str, hint: str = "", line: int | None = None) -> ConfigError:
    """A fault in one of the user's files or folders."""
    return ConfigError(Diagnostic(message, Place(str(path), line), hint))


class _Reading:
    def __init__(self) -> None:
        self.faults: list[Diagnostic] = []

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if isinstance(error, ConfigError):
            self.faults += error.faults
        return isinstance(error, ConfigError)


@contextlib.contextmanager
def gathering() -> Iterator[_Reading]:
    """Each `with attempt:` inside may fail; their faults are raised together at the end."""
    attempt = _Reading()
    yield attempt
    if attempt.faults:
        rest = len(attempt.faults) - MOST_FAULTS
        more = [f"There are {rest} more faults in the data."] if rest > 0 else []
        raise ConfigError(*attempt.faults[:MOST_FAULTS], *more)


@dataclass(frozen=True)
class Origin:
    """Where a split's rows are in the user's file."""

    file: str
    part: str = ""
    """The split's name, where one file holds several."""
    numbers: np.ndarray | None = None
    """Each row's number, counted from 1; None when they are simply in order."""
    has_lines: bool = False
    """Whether those numbers are lines of a text file."""
    notes: tuple[str, ...] = ()
    """What the reader passed over or decided."""
    as_classes: Diagnostic | None = None
    """Why the label, which was read as numbers, must not be taken for classes."""

    def fault(self, row: int | None, message: str, hint: str = "") -> Diagnostic:
        """A fault at this position in the split, or in the whole of it."""
        where = [self.part] if self.part else []
        line = None
        if row is not None:
            number = int(row + 1 if self.numbers is None else self.numbers[row])
            if self.has_lines:
                line = number
            else:
                where.append(f"row {number}")
        prefix = f"{', '.join(where)}: " if where else ""
        return Diagnostic(prefix + message, Place(self.file, line), hint)

    def described(self) -> list[str]:
        """The reader's notes, each under the file's name."""
        return [f"{self.file}: {note}" for note in self.notes]

    def select(self, rows: np.ndarray) -> Origin:
        return replace(self, numbers=rows + 1 if self.numbers is None else self.numbers[rows])


@dataclass(frozen=True, kw_only=True)
class JoinedOrigin(Origin):
    """For rows from several splits. Here `numbers` count through those, end to end."""

    sources: tuple[Origin, ...]
    ends: np.ndarray

    def fault(self, row: int | None, message: str, hint: str = "") -> Diagnostic:
        if row is None:
            return self.sources[0].fault(None, message, hint)
        row = int(row if self.numbers is None else self.numbers[row] - 1)
        source = int(np.searchsorted(self.ends, row, side="right"))
        return self.sources[source].fault(row - [0, *self.ends][source], message, hint)


@dataclass(frozen=True)
class Table:
    columns: dict[str, Column]
    origin: Origin

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def find(self, name: str) -> str | None:
        return find_name(name, self.columns)

    def column(self, name: str, hint: str = "") -> Column:
        """The column of this name, whatever its spaces and letter case."""
        found = self.find(name)
        if found is None:
            known = f"{did_you_mean(name, self.columns)}It has: {listing(self.columns)}. {hint}"
            message = f"there is no column {quote(name)}."
            raise self.error(message, known.strip())
        return self.columns[found]

    def error(self, message: str, hint: str = "") -> ConfigError:
        """A fault of the table as a whole."""
        return ConfigError(self.origin.fault(None, message, hint))

    def only(self, name: str, hint: str = "") -> Table:
        return Table({name: self.column(name, hint)}, self.origin)

    def select(self, mask: np.ndarray) -> Table:
        columns = {
            name: cells[mask] if isinstance(cells, np.ndarray) else pd.Series(cells.array[mask])
            for name, cells in self.columns.items()
        }
        return Table(columns, self.origin.select(np.flatnonzero(mask)))

    def texts(self, name: str, hint: str = "") -> Iterator[str]:
        """A column as text, with "" for each gap. In parts, as Python's strings are large."""
        cells = self.column(name, hint)
        if cells.ndim > 1:
            self.refuse(name, np.ones(len(self)), "holds {}, which is not text.")
        if cells.dtype == object:
            self.refuse(name, ~cells.map(pd.api.types.is_scalar), "holds {}, which is not text.")
        for start in range(0, len(cells), _CHUNK):
            yield from cells.iloc[start : start + _CHUNK].astype(TEXT).fillna("").tolist()

    def strings(self, name: str) -> list[str]:
        return list(self.texts(name))

    def ids(self, name: str) -> list[str]:
        """As `strings`, but a whole number has no point, though a gap made its column floats."""
        pairs = zip(self.strings(name), self.column(name).tolist(), strict=True)
        return [f"{c:.0f}" if isinstance(c, float) and c.is_integer() else s for s, c in pairs]

    def refuse(self, name: str, bad: Any, problem: str, hint: str = "") -> None:
        """Raise if any of the mask `bad` is set. In `problem`, {} stands for the cell."""
        rows = np.flatnonzero(bad)
        if not len(rows):
            return
        column = self.column(name)
        cells = column.iloc if isinstance(column, pd.Series) else column
        shown = rows[:SHOWN_FAULTS]
        messages = [f"column {quote(name)} {problem.replace('{}', quote(cells[r]))}" for r in shown]
        if len(rows) > len(shown):
            messages[-1] += f" Rows with this fault: {len(rows):,}."
        hints = [""] * (len(shown) - 1) + [hint]
        raise ConfigError(*map(self.origin.fault, shown, messages, hints))

    def frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.columns, copy=False)
