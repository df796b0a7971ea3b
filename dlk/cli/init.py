"""`dlk init`: a study to start from, with a small plugin or for a script."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dlk.errors import ConfigError, Diagnostic, Place

_FILES = ("study.hjson", "my_models.py")


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Made if it is missing.")],
    words: Annotated[
        list[str] | None,
        Argument(metavar="[-- WORD...]", help="What follows the script, such as a subcommand."),
    ] = None,
    script: Annotated[
        Path | None,
        Option(
            "--script",
            metavar="FILE",
            help="Sweep this script, which is started to ask its parser.",
        ),
    ] = None,
) -> None:
    """Write DIR/study.hjson, ready to run from DIR, with a small plugin or for your script."""
    if words and not script:
        raise ConfigError(f"{words[0]}: words after DIR go with --script.")
    names = _FILES[:1] if script else _FILES
    if taken := [folder / name for name in names if (folder / name).exists()]:
        hint = "Choose another folder: init never overwrites."
        raise ConfigError(
            *(Diagnostic("already exists.", Place(str(path)), hint) for path in taken)
        )
    if script:
        from dlk.cli.starter import study_for

        files = {_FILES[0]: study_for(script, words or [], folder).encode()}
    else:
        files = {name: (resources.files("dlk") / "starter" / name).read_bytes() for name in names}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise ConfigError(
            Diagnostic(f"cannot be written: {error.strerror}.", Place(str(folder)))
        ) from None
    check = " Check its monitor, mode and score against what the script reports." * bool(script)
    print(f"Wrote {' and '.join(names)}.{check} Next:")
    # A script that lies elsewhere finds its files from where it is run now.
    if folder.samefile(".") or (script and not script.resolve().is_relative_to(folder.resolve())):
        print(f"  dlk-train {shlex.quote(str(folder / _FILES[0]))}")
    else:
        print(f"  cd {shlex.quote(str(folder))}\n  dlk-train study.hjson")
