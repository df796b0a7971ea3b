"""Arguments in, exit code out. Each command imports what it needs only when it runs."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Sequence

import typer

from dlk.cli.care import clean, status, stop
from dlk.cli.compare import compare
from dlk.cli.eval import evaluate
from dlk.cli.init import init
from dlk.cli.listing import list_components
from dlk.cli.predict import predict
from dlk.cli.results import plot, report, results, table
from dlk.cli.train import train
from dlk.cli.version import Version
from dlk.errors import ConfigError, SweepFailed
from dlk.process import startup, streams


def _new_app() -> typer.Typer:
    return typer.Typer(
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )


app, train_app = _new_app(), _new_app()
train_app.command()(train)
for command in (init, train, status, stop, clean, results, table, plot, report, compare, predict):
    app.command()(command)
app.command("eval")(evaluate)
app.command("list")(list_components)


@app.callback()
def _overview(version: Version = False) -> None:
    """Describe a whole training study in one file, and run it with one command."""


def run(application: typer.Typer, arguments: Sequence[str] | None = None) -> int:
    """Run a command in this process, and return its exit code."""
    try:
        application(args=arguments)
    except ConfigError as error:
        print(error, file=sys.stderr)
        return 2
    except SweepFailed as error:
        print(error.summary, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except SystemExit as stop:
        return stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    return 0


def _run_as_program(application: typer.Typer) -> None:
    # Until a sweep takes the signals over nothing has been written, so they end the process.
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda received, frame: os._exit(128 + received))
    if application is train_app or sys.argv[1:2] == ["train"]:
        startup.prepare()
        streams.outlive_readers()
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    code = run(application)
    with contextlib.suppress(OSError):
        sys.stdout.flush()
    gc.freeze()  # sparing the interpreter a last collection saves most of a second
    sys.exit(code)


def main() -> None:
    _run_as_program(app)


def train_main() -> None:
    _run_as_program(train_app)
