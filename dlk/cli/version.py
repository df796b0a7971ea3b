"""The `--version` option that both programs have."""

from typing import Annotated

import typer

from dlk.version import __version__


def _show(wanted: bool) -> None:
    if wanted:
        print(f"dlk {__version__}")
        raise typer.Exit


Version = Annotated[
    bool, typer.Option("--version", callback=_show, is_eager=True, help="Show the version.")
]
