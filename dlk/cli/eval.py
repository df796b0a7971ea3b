"""`dlk eval`."""

from __future__ import annotations

import contextlib
import sys
from typing import Annotated

import typer

from dlk.cli.predict import Overrides, Run
from dlk.files import to_json


def evaluate(
    run: Run,
    data: Annotated[
        str | None,
        typer.Argument(help="A labelled file, tested whole, or a folder with a test split."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    overrides: Overrides = None,
) -> None:
    """Test a trained run again, on its own test split or on DATA."""
    from dlk import evaluate

    # What a model prints must not end up among the results.
    with contextlib.redirect_stdout(sys.stderr):
        metrics = evaluate.evaluate(run, data, overrides or ())
    if as_json:
        print(to_json(metrics))
        return
    width = max(map(len, metrics))
    for name, value in metrics.items():
        print(f"{name:<{width}}  {value:.6g}")
