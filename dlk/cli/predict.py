"""`dlk predict`."""

from __future__ import annotations

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Annotated

import typer

from dlk.errors import ConfigError, Fault, Place
from dlk.runs.files import replacing, to_json


def predict(
    run: Annotated[
        str, typer.Argument(help="A checkpoint, a run folder (its best) or a sweep (its winner).")
    ],
    input: Annotated[Path, typer.Argument(help="A file of raw rows; labels are not needed.")],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write here, not stdout.")
    ] = None,
) -> None:
    """Predict for each row of INPUT, in order, as JSON Lines."""
    if output and output.exists() and input.exists() and output.samefile(input):
        raise ConfigError(Fault("this is the input too.", Place(str(output)), "Choose another."))
    if output and (output.is_dir() or not output.parent.is_dir()):
        message = "-o must name a file in a folder that exists."
        raise ConfigError(Fault(message, Place(str(output))))
    from dlk.predict import Predict

    # What a model prints must not end up among the results.
    with _whole(output) as file, contextlib.redirect_stdout(sys.stderr):
        for row in Predict(run).stream(input):
            file.write(f"{to_json(row, ensure_ascii=False)}\n".encode(errors="backslashreplace"))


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
        raise ConfigError(Fault(message, place)) from None
