"""`dlk results` and `dlk report`."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

import typer

from dlk.errors import ConfigError, Diagnostic, Place, printable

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

    from dlk.report import cautions, export, leaderboard, terminal

    form = choose_format(json=as_json, csv=as_csv)
    boards = leaderboard.load_or_refuse(save_dir)
    if form:
        echo_text((export.as_json if as_json else export.as_csv)(boards, per_run=per_run))
        echo_notes(cautions.for_programs(boards))
    else:
        terminal.print_leaderboards(boards, Console(), per_run=per_run)


def report(
    save_dir: SaveDir,
    output: Annotated[
        Path | None,
        typer.Option("-o", "--output", metavar="FILE", help="By default, SAVE_DIR/report.html."),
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
