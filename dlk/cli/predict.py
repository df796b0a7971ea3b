"""`dlk predict`."""

from __future__ import annotations

import contextlib
import itertools
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer

from dlk.cli.results import check_suffix
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import replacing

Run = Annotated[
    str, typer.Argument(help="A checkpoint, a run folder (its best) or a sweep (its winner).")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Change a value of the run's config."),
]


def predict(
    run: Run,
    input: Annotated[
        Path | None,
        typer.Argument(help="A file of raw rows. Without it, the run's own predict_dataloader."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="A .jsonl, .csv or .parquet file."),
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Predict for each row, in order. Without -o, print JSON Lines."""
    if output and output.exists() and input and input.exists() and output.samefile(input):
        raise ConfigError(
            Diagnostic("this is the input too.", Place(str(output)), "Choose another.")
        )
    if output and (output.is_dir() or not output.parent.is_dir()):
        message = "-o must name a file in a folder that exists."
        raise ConfigError(Diagnostic(message, Place(str(output))))
    if output:
        check_suffix(output, (".jsonl", ".ndjson", ".json", ".txt", ".csv", ".parquet", ""))
    from dlk.predict import Predict
    from dlk.report.predictions import write_predictions

    # What a model prints must not end up among the results.
    with contextlib.redirect_stdout(sys.stderr):
        rows = Predict(run, overrides=overrides or ()).stream(input)
        # The user's loader is done by the first row, so its errors are not blamed on the output.
        first = list(itertools.islice(rows, 1))
    with _whole(output) as file, contextlib.redirect_stdout(sys.stderr):
        write_predictions(itertools.chain(first, rows), file, output.suffix if output else "")


@contextlib.contextmanager
def _whole(output: Path | None) -> Iterator[IO[bytes]]:
    """Somewhere to write that reaches `output`, or stdout, only once nothing has failed."""
    try:
        if output and (output.is_file() or not output.exists()):
            with replacing(output.resolve()) as file:
                yield file
            return
        # A pipe or a device cannot be renamed over.
        with tempfile.TemporaryFile() as spool:
            yield spool
            spool.seek(0)
            with open(output, "wb") if output else contextlib.nullcontext(sys.stdout.buffer) as end:
                shutil.copyfileobj(spool, end)
                end.flush()
    except BrokenPipeError:
        raise
    except OSError as error:
        place = Place(str(output or "stdout"))
        message = f"the predictions were not written: {error.strerror or error}."
        raise ConfigError(Diagnostic(message, place)) from None
