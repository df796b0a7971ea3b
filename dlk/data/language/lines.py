"""Files of plain lines: reading them, and telling from their names which split they hold."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from dlk.data.files import FORMATS, format_of, read_table
from dlk.data.forms import as_table
from dlk.data.opening import files_in, opened_text
from dlk.data.table import Origin, Table, file_error, listing
from dlk.data.tables import PICKLES
from dlk.errors import ConfigError, Diagnostic

_SPLIT_MARKS = {
    "train": re.compile("train"),
    "valid": re.compile("(?<![a-z])(valid|validation|val|dev|testa)(?![a-z])"),
    "test": re.compile("(?<![a-z])(test|testb)(?![a-z])"),
}
_SHOWN_FAULTS = 5


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    with opened_text(path) as file:
        for number, line in enumerate(file, 1):
            yield number, line.removesuffix("\n")


def read_lines(path: Path) -> list[str]:
    return [line for _, line in numbered_lines(path)]


def only_one(folder: Path, paths: Sequence[Path], role: str, hint: str) -> Path:
    if len(paths) == 1:
        return paths[0]
    if paths:
        message = f"{listing(path.name for path in paths)} could each be the {role}."
    else:
        message = f"no file here is the {role}."
        hint += f" The folder has: {listing(path.name for path in files_in(folder)) or 'no files'}."
    raise file_error(folder, message, hint)


def by_split(folder: Path, paths: Iterable[Path], hint: str) -> dict[str, Path]:
    """`train`, and perhaps `valid` and `test`, among names such as `eng.train` or `dev.conll`."""
    paths = list(paths)
    found: dict[str, Path] = {}
    for split, mark in _SPLIT_MARKS.items():
        matching = [path for path in paths if mark.search(path.name.lower())]
        if matching or split == "train":
            path = only_one(folder, matching, f"{split} split", hint)
            if path in found.values():
                raise file_error(path, "this name fits two splits.", hint)
            found[split] = path
    return found


def refuse(faults: Iterable[Diagnostic]) -> None:
    """Raise the first few of these, if there are any."""
    faults = list(faults)
    shown, rest = faults[:_SHOWN_FAULTS], faults[_SHOWN_FAULTS:]
    if rest:
        shown[-1] = shown[-1]._replace(message=f"{shown[-1].message} {len(rest):,} more follow.")
    if shown:
        raise ConfigError(*(fault._replace(hint="") for fault in shown[:-1]), shown[-1])


def is_table(path: Path) -> bool:
    return format_of(path) in FORMATS


def refuse_structured(path: Path, wanted: str, hint: str) -> None:
    """Refuse a format that, read line by line, would give nonsense and no error."""
    if format_of(path) in (".json", ".jsonl", ".parquet", ".xlsx", *PICKLES):
        message = f"this kind of file cannot be read as {wanted}."
        raise file_error(path, message, hint)


def input_table(source: Any, columns: Sequence[str], notes: list[str]) -> Table:
    """Input to `predict`: a table, or strings or a file of lines that fill the first column."""
    origin = Origin("input")
    if isinstance(source, Path):
        if is_table(source):
            table = read_table(source, text=columns)
            notes += table.origin.described()
            return table
        refuse_structured(source, "lines of text", f"Use {', '.join(FORMATS)} or plain text.")
        origin, source = Origin(str(source), has_lines=True), read_lines(source)
    if isinstance(source, list | tuple) and all(isinstance(row, str) for row in source):
        source = dict.fromkeys(columns[:1] if source else columns, source)
    return as_table(source, origin)
