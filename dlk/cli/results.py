"""The commands that show results: `dlk results`, `table`, `plot` and `report`."""

from __future__ import annotations

import enum
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from dlk.errors import ConfigError, Diagnostic, Place, printable

SaveDir = Annotated[
    Path,
    typer.Argument(metavar="SAVE_DIR", help="The folder that holds the runs.", show_default=False),
]
_X_HELP = "step or epoch for learning curves (the default), a searched path, or a metric or cost."


class Mode(enum.StrEnum):
    min = "min"
    max = "max"


def results(
    save_dir: SaveDir,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    per_run: Annotated[
        bool, Option("--per-run", help="A row for each run, instead of pooling seeds.")
    ] = False,
) -> None:
    """Print a sweep's leaderboard, best first. It works while the sweep runs."""
    from rich.console import Console

    from dlk.report import cautions, export, leaderboard, terminal

    form = choose_format(json=as_json, csv=as_csv)
    boards = leaderboard.load_or_refuse(save_dir)
    if form:
        echo_text((export.as_json if as_json else export.as_csv)(boards, per_run=per_run))
        echo_notes(cautions.for_programs(boards))
    else:
        terminal.print_leaderboards(boards, Console(), per_run=per_run)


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


def plot(
    save_dir: SaveDir,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help=".pdf, .svg or .png.")],
    x: Annotated[str | None, Option("--x", metavar="NAME", help=_X_HELP)] = None,
    y: Annotated[
        str | None, Option("--y", metavar="METRIC", help="By default, the monitor.")
    ] = None,
    x_mode: Annotated[
        Mode | None, Option(help="Which end of --x is best for a Pareto front; by default min.")
    ] = None,
) -> None:
    """Draw a figure for a paper: learning curves, or a score against a value or a cost."""
    from dlk.report import cautions, drawing, figure, leaderboard

    check_suffix(output, drawing.SUFFIXES)
    boards = leaderboard.load_or_refuse(save_dir)
    panels = figure.panels(boards, x, y, x_mode)
    write_output(output, drawing.draw(panels, output.suffix.lower()))
    notes = dict.fromkeys(note for panel in panels for note in panel.notes)
    echo_notes([*cautions.for_programs(boards), *notes])


def report(
    save_dir: SaveDir,
    output: Annotated[
        Path | None,
        Option("-o", "--output", metavar="FILE", help="By default, SAVE_DIR/report.html."),
    ] = None,
) -> None:
    """Write a sweep's report: one HTML file that opens offline."""
    from dlk.report import cautions, leaderboard, page

    file = output or save_dir / "report.html"
    check_suffix(file, (".html", ".htm", ""), "For a figure, use `dlk plot`.")
    boards = leaderboard.load_or_refuse(save_dir)
    write_output(file, page.render(boards).encode(errors="backslashreplace"))
    echo_notes(note for board in boards for note in cautions.left_out(board.damaged))


def check_suffix(file: Path, suffixes: Sequence[str], hint: str = "") -> None:
    """Refuse an output file whose suffix promises a format that the command does not write."""
    if file.suffix.lower() not in suffixes:
        message = f"this command writes only {', '.join(filter(None, suffixes))} files."
        raise ConfigError(Diagnostic(message, Place(str(file)), hint))


def write_output(file: Path, content: bytes) -> None:
    """Write a command's output file, and print its name."""
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
    except OSError as error:
        message, hint = f"cannot be written: {error.strerror}.", "Name another file with -o."
        raise ConfigError(Diagnostic(message, Place(str(file)), hint)) from None
    typer.echo(printable(str(file)))


def choose_format(**flags: bool) -> str | None:
    given = [name for name, is_given in flags.items() if is_given]
    if given[1:]:
        message = f"--{given[0]} and --{given[1]} cannot be combined."
        raise ConfigError(Diagnostic(message, hint="Choose one."))
    return given[0] if given else None


def echo_text(text: str) -> None:
    """As UTF-8, and exactly, unless a terminal might obey it."""
    if sys.stdout.isatty():
        text = "\n".join(map(printable, text.split("\n")))
    typer.echo(text.encode(errors="backslashreplace"), nl=False)


def echo_notes(notes: Iterable[str]) -> None:
    for note in notes:
        typer.echo(printable(note), err=True)
