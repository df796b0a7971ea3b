"""`dlk init`: a small study with a plugin, to start from."""

import shlex
from importlib import resources
from pathlib import Path
from typing import Annotated

from typer import Argument

from dlk.errors import ConfigError, Fault, Place

_FILES = ("study.hjson", "my_models.py")


def init(folder: Annotated[Path, Argument(metavar="DIR", help="Made if it is missing.")]) -> None:
    """Write DIR/study.hjson and a small plugin, ready to run from DIR."""
    if taken := [folder / name for name in _FILES if (folder / name).exists()]:
        hint = "Choose another folder: init never overwrites."
        raise ConfigError(*(Fault("already exists.", Place(str(path)), hint) for path in taken))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name in _FILES:
            (folder / name).write_bytes((resources.files("dlk") / "starter" / name).read_bytes())
    except OSError as error:
        raise ConfigError(
            Fault(f"cannot be written: {error.strerror}.", Place(str(folder)))
        ) from None
    print(f"Wrote {' and '.join(_FILES)}. Next:")
    print(f"  cd {shlex.quote(str(folder))}\n  dlk-train study.hjson")
