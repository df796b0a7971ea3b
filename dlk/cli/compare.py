"""`dlk compare`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from dlk.cli.results import echo_text

if TYPE_CHECKING:
    from dlk.report.comparison import Contrast

Margin = Annotated[
    float | None,
    typer.Option("--margin", metavar="X", min=0, help="A difference within X counts as the same."),
]
SameValidation = Annotated[
    bool,
    typer.Option("--same-validation", help="The data that differs is not the validation data."),
]


def compare(
    a: Annotated[Path, typer.Argument(metavar="A", help="The old save_dir, or a run's folder.")],
    b: Annotated[Path, typer.Argument(metavar="B", help="The new one.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    margin: Margin = None,
    same_validation: SameValidation = False,
) -> None:
    """Show what differs between two results, and whether B is better."""
    from dlk.report.comparison import Contrast, Side
    from dlk.runs.folder import RunFolder

    alone = RunFolder(a).is_run() and RunFolder(b).is_run()
    sides = Side.of(a, alone=alone), Side.of(b, alone=alone)
    contrast = Contrast(*sides, margin, same_validation=same_validation)
    if not as_json and (details := [*contrast.details()]):
        echo_text("\n".join([*details, "", ""]))
    show(contrast, as_json=as_json)


def show(contrast: Contrast, *, as_json: bool) -> None:
    from dlk.files import to_json

    lines = [to_json(contrast.as_json(), indent=2)] if as_json else contrast.answer()
    echo_text("\n".join([*lines, ""]))
