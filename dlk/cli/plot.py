"""`dlk plot`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Option

from dlk.cli.results import SaveDir, check_suffix, echo_notes, write_output
from dlk.errors import Diagnostic

_X_HELP = "step or epoch for learning curves (the default), a searched path, or a metric or cost."


def plot(
    save_dir: SaveDir,
    output: Annotated[Path, Option("-o", "--output", metavar="FILE", help=".pdf, .svg or .png.")],
    x: Annotated[str | None, Option("--x", metavar="NAME", help=_X_HELP)] = None,
    y: Annotated[
        str | None, Option("--y", metavar="METRIC", help="By default, the monitor.")
    ] = None,
) -> None:
    """Draw a figure for a paper: learning curves, or a score against a value or a cost."""
    from dlk.report import cautions, drawing, figure, leaderboard

    check_suffix(output, drawing.SUFFIXES)
    boards, faults = leaderboard.load_or_refuse(save_dir), list[Diagnostic]()
    write_output(output, drawing.draw(figure.panels(boards, x, y, faults), output.suffix.lower()))
    echo_notes([*cautions.for_programs(boards), *cautions.left_out(faults)])
