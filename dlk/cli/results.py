"""`dlk results` and `dlk report`."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

import typer

from dlk.errors import ConfigError, Fault

SaveDir = Annotated[
    Path,
    typer.Argument(metavar="SAVE_DIR", help="The folder that holds the runs.", show_default=False),
]


def results(
    save_dir: SaveDir,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    per_run: Annotated[
        bool, typer.Option("--per-run", help="A row for each run, instead of pooling seeds.")
    ] = False,
) -> None:
    """Print a sweep's leaderboard, best first. It works while the sweep runs."""
    from rich.console import Console

    from dlk.report import export, leaderboard, terminal, verdict

    if as_json and as_csv:
        raise ConfigError(Fault("--json and --csv cannot be combined.", hint="Choose one."))
    board = leaderboard.load_or_refuse(save_dir)
    if not (as_json or as_csv):
        terminal.print_leaderboard(board, Console(), per_run=per_run)
        return
    text = (export.as_json if as_json else export.as_csv)(board, per_run=per_run)
    if sys.stdout.isatty():
        text = "\n".join(map(terminal.printable, text.split("\n")))
    typer.echo(text.encode(errors="backslashreplace"), nl=False)
    for note in (*verdict.incomparable(board), *verdict.left_out(board)):
        typer.echo(terminal.printable(note), err=True)


def report(
    save_dir: SaveDir,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="By default, SAVE_DIR/report.html."),
    ] = None,
) -> None:
    """Write a sweep's report: one HTML file that opens offline."""
    from dlk.report import leaderboard, page, terminal, verdict

    board = leaderboard.load_or_refuse(save_dir)
    file = output or save_dir / "report.html"
    page.write_page(board, file)
    for note in verdict.left_out(board):
        typer.echo(terminal.printable(note), err=True)
    typer.echo(terminal.printable(str(file)))
