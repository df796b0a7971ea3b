"""`dlk table`."""

from __future__ import annotations

from typing import Annotated, Literal

from typer import Option

from dlk.cli.results import SaveDir, choose_format, echo_notes, echo_text


def table(
    save_dir: SaveDir,
    rows: Annotated[
        str | None, Option("--rows", metavar="PATH", help="The compared axis down the side.")
    ] = None,
    columns: Annotated[
        str | None, Option("--columns", metavar="PATH", help="The compared axis along the top.")
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            "--metric", metavar="NAME", help="What to show; by default the monitor's test twin."
        ),
    ] = None,
    mode: Annotated[
        Literal["min", "max"] | None,
        Option("--mode", help="Which end of the metric is best, if its name does not tell."),
    ] = None,
    markdown: Annotated[bool, Option("--markdown", help="Print Markdown.")] = False,
    latex: Annotated[bool, Option("--latex", help="Print LaTeX; it needs booktabs.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV, with a row for each cell.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Print the table for a paper: each group's winner, as mean ± sd over its replicates."""
    from rich.console import Console

    from dlk.report import cautions, leaderboard, typeset
    from dlk.report.table import tabulate

    form = choose_format(markdown=markdown, latex=latex, csv=as_csv, json=as_json)
    boards = leaderboard.load_or_refuse(save_dir)
    tables = tabulate(boards, rows, columns, metric, mode)
    if form:
        echo_text(typeset.FORMATS[form](tables))
    else:
        typeset.print_tables(tables, Console())
    empty = [f"Stage {b.stage} has no runs yet." for b in boards if b.stage and not b.settings]
    echo_notes([*cautions.for_programs(boards), *empty])
