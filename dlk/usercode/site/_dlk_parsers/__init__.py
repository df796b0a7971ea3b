"""Gives a script the run's values by way of its own parser, at the moment that it parses.

This runs in the script's Python, which may be any from 3.8 on, so it imports nothing of dlk. The
other side is `dlk/managers/command/question.py`, which explains `QUESTION` and the answers.
"""

from __future__ import annotations

import marshal
import os
import sys
from importlib import import_module
from types import FrameType, ModuleType

TYPE_CHECKING = False  # every script starts with this module, and `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any

QUESTION = marshal.loads(bytes.fromhex(os.environ["_DLK_ARGS"]))
ADAPTERS = {
    "argparse": "for_argparse",
    "jsonargparse._core": "for_jsonargparse",
    "click.core": "for_click",
    "typer._click.core": "for_click",
    "hydra._internal.config_loader_impl": "for_hydra",
    "tyro._backends._tyro_backend": "for_tyro",
    "tyro._argparse": "for_argparse",
    "absl.flags._flagvalues": "for_absl",
    "fire.core": "for_fire",
}
"""For each module that parses, the one here whose `patch` is called once that is imported."""
_LIBRARIES = (os.path.dirname(os.__file__), os.path.dirname(__file__), "<frozen")


def answer(**facts: Any) -> None:
    """Tell dlk what a parser has said. A last answer also ends this process."""
    try:
        with open(QUESTION["answers"], "ab", buffering=0) as file:
            file.write(marshal.dumps(facts, 2))
    except OSError:  # this process has outlived its run
        pass
    if facts.get("is_last"):
        os._exit(2)


def is_own(file: str) -> bool:
    """Whether a file is the user's code, and not a library's."""
    return not (file.startswith(_LIBRARIES) or "site-packages" in file or "dist-packages" in file)


def caller() -> str:
    """Who is behind this call: the "user", the "import" of a library, or an "installed" program."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            return "import"
        if is_own(frame.f_globals.get("__file__") or "<frozen"):
            return "user"
        frame = frame.f_back
    return "installed"


def _patch(module: ModuleType) -> Any:
    try:
        import_module("." + ADAPTERS[module.__name__], __name__).patch(module)
    except (AttributeError, ImportError):  # a version that is built otherwise is not asked
        return


class _Finder:
    """Finds nothing itself, and has a parser's module patched as soon as it has been executed."""

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in ADAPTERS:
            return None
        others = [f for f in sys.meta_path if f is not cls and hasattr(f, "find_spec")]
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        if spec and hasattr(spec.loader, "exec_module"):
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: execute(module) or _patch(module)
        return spec


def install() -> None:
    for name in ADAPTERS.keys() & sys.modules.keys():
        _patch(sys.modules[name])
    sys.meta_path.insert(0, _Finder)
    if QUESTION["style"] == "--key=value" or QUESTION["purpose"] == "describe":
        import_module(".for_globals", __name__)
    if QUESTION["purpose"] != "train":
        import_module(".guard", __name__)
