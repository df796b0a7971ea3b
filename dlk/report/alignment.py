"""Rows of text, lined up."""

from collections.abc import Sequence
from itertools import zip_longest

from rich.cells import cell_len

Grid = Sequence[Sequence[str]]


def aligned(grid: Grid) -> list[list[str]]:
    """Each cell, padded to the width that its column has on a terminal."""
    widths = [max(map(cell_len, column)) for column in zip_longest(*grid, fillvalue="")]
    return [
        [text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=False)]
        for row in grid
    ]


def as_lines(grid: Grid) -> list[str]:
    """Without the columns that are empty in every row."""
    return ["  ".join(filter(None, row)).rstrip() for row in aligned(grid)]
