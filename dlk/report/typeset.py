"""The table for a paper, in each of its formats."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console

from dlk.errors import printable
from dlk.report import export, latex
from dlk.report.alignment import aligned, as_lines
from dlk.report.table import Cell, PaperTable
from dlk.report.terminal import say

# An underscore inside a word is plain text already.
_MARKDOWN = re.compile(r"[\\`*\[\]<>|~&$#]|(?<![^\W_])_|_(?![^\W_])")


def print_tables(tables: Sequence[PaperTable], console: Console) -> None:
    """Print tables as text, with a star on what is bold."""
    for table in tables:
        header, *rows = as_lines(_grid(table, printable, bold="{} *", incomplete="{}"))
        say(console, *[""] * (table is not tables[0]), header, style="bold", wrap=False)
        say(console, *rows, "", wrap=False)
        star = " A star stands for bold." * any(cell.bold for cell in table.cells)
        say(console, table.caption + star, style="dim")


def as_markdown(tables: Sequence[PaperTable]) -> str:
    def escape(text: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", printable(text))

    def one(table: PaperTable) -> str:
        header, *rows = aligned(_grid(table, escape, bold="**{}**", incomplete="*{}*"))
        rule = ["-" * max(3, cell_len(title)) for title in header]
        lines = [f"| {' | '.join(texts)} |" for texts in (header, rule, *rows)]
        return "\n".join([*lines, "", escape(table.caption), ""])

    return "\n".join(map(one, tables))


def as_latex(tables: Sequence[PaperTable]) -> str:
    def one(table: PaperTable) -> str:
        grid = _grid(table, latex.escape, bold=r"\textbf{{{}}}", incomplete=r"\textit{{{}}}")
        header, *rows = (rf"    {' & '.join(texts)} \\" for texts in aligned(grid))
        labels, cells = table.rows[0]
        lines = [
            r"\begin{table}",
            r"  \centering",
            rf"  \caption{{{latex.escape(table.caption)}}}",
            rf"  \begin{{tabular}}{{{'l' * len(labels)}{'c' * len(cells)}}}",
            r"    \toprule",
            header,
            r"    \midrule",
            *rows,
            r"    \bottomrule",
            r"  \end{tabular}",
            r"\end{table}",
        ]
        return "\n".join(lines) + "\n"

    return "\n".join(map(one, tables))


def as_json(tables: Sequence[PaperTable]) -> str:
    return export.json_array(_item(table, cell) for table in tables for cell in table.cells)


def as_csv(tables: Sequence[PaperTable]) -> str:
    """Tables as CSV, with a row for each cell."""
    pairs = [(table, cell) for table in tables for cell in table.cells]
    items = [_item(table, cell) for table, cell in pairs]
    stage = ["stage"] if any(table.stage for table in tables) else []
    own = ["metric", "mean", "sd", "n", "bold", "incomplete", "stale", "tried"]
    values = [item["group"] | item["params"] for item in items]
    labels = list(dict.fromkeys(label for each in values for label in each))
    header = [*stage, *export.distinct(labels, "params", {*stage, *own}), *own]
    rows = [
        [
            *[table.stage] * len(stage),
            *map(each.get, labels),
            cell.metric,
            *(item[key] for key in ("mean", "sd", "n")),
            *(cell.bold, bool(cell.lack), cell.is_stale, cell.tried),
        ]
        for (table, cell), item, each in zip(pairs, items, values, strict=True)
    ]
    return export.csv_text([header, *rows])


def _item(table: PaperTable, cell: Cell) -> dict[str, Any]:
    best = cell.board.best
    mean, sd, n = cell.stat or (None, None, 0)
    return {
        **({"stage": table.stage} if table.stage else {}),
        "group": cell.board.group,
        "params": export.params(cell.board, best) if best else {},
        **({"metric": cell.metric} if any(c.metric != cell.metric for c in table.cells) else {}),
        "mean": mean,
        "sd": sd,
        "n": n,
        "tried": cell.tried,
        "runs": [run.name for run in best.counted.values()] if best else [],
        **export.flags(incomplete=bool(cell.lack), stale=cell.is_stale),
    }


def _grid(
    table: PaperTable, escape: Callable[[str], str], *, bold: str, incomplete: str
) -> list[list[str]]:
    """The header and the rows, with `bold` or `incomplete` formatted around such a cell."""

    def text(cell: Cell | None) -> str:
        if cell is None:
            return "-"
        return (bold if cell.bold else incomplete if cell.lack else "{}").format(escape(cell.text))

    rows = ([*map(escape, row.labels), *map(text, row.cells)] for row in table.rows)
    return [list(map(escape, table.header)), *rows]


FORMATS = {"markdown": as_markdown, "latex": as_latex, "csv": as_csv, "json": as_json}
