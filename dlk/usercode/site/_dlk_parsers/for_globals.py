"""A script that executes code by which `--key=value` replaces its globals, as nanoGPT does."""

from __future__ import annotations

import sys

from . import QUESTION, answer, is_own

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _on_event(event: str, arguments: Any) -> None:
    if event != "exec" or not {"argv", "globals"} <= {*getattr(arguments[0], "co_names", ())}:
        return
    scope = sys._getframe(1).f_globals
    if scope.get("__name__") != "__main__" or not is_own(scope.get("__file__", "<frozen")):
        return
    plain = {k: v for k, v in scope.items() if type(v) in (bool, int, float, str) and k[0] != "_"}
    words = list.copy(sys.argv)
    for key, value in QUESTION["runs"][0].items():
        # Such a script insists on the type of the global.
        if type(value) is int and type(plain.get(key)) is float and f"--{key}={value}" in words:
            sys.argv[words.index(f"--{key}={value}")] += ".0"
    is_probe = QUESTION["purpose"] != "train"
    answer(
        taken=[key for key in QUESTION["words"] if key in scope],
        unknown=[key for key in QUESTION["words"] if key not in scope],
        options=[("--" + k, k, v if is_probe else None, False, "one") for k, v in plain.items()],
        style="--key=value",
        is_last=is_probe,
    )


sys.addaudithook(_on_event)
