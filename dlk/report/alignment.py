"""Rows of text, lined up whole. A terminal's width is rich.table's job."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len, set_cell_size

Grid = Sequence[Sequence[str]]


def aligned(grid: Grid) -> list[list[str]]:
    """Each cell of a grid, padded to the width of its column."""
    widths = [max(map(cell_len, column)) for column in zip_longest(*grid, fillvalue="")]
    return [list(map(_padded, row, widths)) for row in grid]


def _padded(text: str, width: int) -> str:
    return text.ljust(width) if text.isascii() else set_cell_size(text, width)


def as_lines(grid: Grid) -> list[str]:
    """A line for each row of a grid, without the columns that are empty in every row."""
    return ["  ".join(filter(None, row)).rstrip() for row in aligned(grid)]
