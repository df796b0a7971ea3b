"""`dlk table`."""

from __future__ import annotations

import enum
from typing import Annotated

from typer import Option

from dlk.cli.results import SaveDir, choose_format, echo_notes, echo_text


class Mode(enum.StrEnum):
    min = "min"
    max = "max"


def table(
    save_dir: SaveDir,
    rows: Annotated[
        str | None, Option("--rows", metavar="PATH", help="The compared axis down the side.")
    ] = None,
    columns: Annotated[
        str | None, Option("--columns", metavar="PATH", help="The compared axis along the top.")
    ] = None,
    metric: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="What to show, repeatable. By default, the test score."),
    ] = None,
    mode: Annotated[
        list[Mode] | None,
        Option(help="Which end of a metric is best, if its name does not tell; repeatable."),
    ] = None,
    digits: Annotated[
        int | None, Option(metavar="N", min=0, max=15, help="Digits after the decimal point.")
    ] = None,
    percent: Annotated[bool, Option("--percent", help="Show scores times 100.")] = False,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX; it needs booktabs.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with a row for each cell.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the table for a paper: each group's winner, as mean ± sd over its replicates."""
    from rich.console import Console

    from dlk.report import cautions, leaderboard, typeset
    from dlk.report.table import TableOptions, tabulate

    form = choose_format(markdown=markdown, latex=latex, csv=as_csv, json=as_json)
    boards = leaderboard.load_or_refuse(save_dir)
    options = TableOptions(rows, columns, metric or (), mode or (), digits, percent)
    tables = tabulate(boards, options)
    if form:
        echo_text(typeset.FORMATS[form](tables))
    else:
        typeset.print_tables(tables, Console())
    empty = [f"Stage {b.stage} has no runs yet." for b in boards if b.stage and not b.settings]
    echo_notes([*cautions.for_programs(boards), *empty])
