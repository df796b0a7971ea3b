"""Ends a script that was started only to be asked, before it does anything without its parser."""

from __future__ import annotations

import os
import sys
from types import FunctionType, ModuleType

from . import ADAPTERS, QUESTION, answer, asking, caller, is_own

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_ACTS = {"os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.kill", "os.system", "os.exec"}
_ACTS |= {"subprocess.Popen", "socket.connect"}
_PARSERS = {name.partition(".")[0] for name in ADAPTERS}


def _is_a_parsers(value: Any) -> bool:
    """Whether this is a parser's module, or a class or a function that comes from one."""
    names = []
    if type(value) is ModuleType:
        names = [value.__name__]
    elif issubclass(type(value), type):
        names = [each.__module__ for each in value.__mro__]
    elif type(value) is FunctionType:
        names = [value.__module__]
    return any(str(name).partition(".")[0] in _PARSERS for name in names)


def _will_parse() -> bool:
    """Whether a module of the user's has imported a parser, or a library's CLI that is one."""
    scopes = (vars(each) for each in list(sys.modules.values()) if type(each) is ModuleType)
    own = (scope for scope in scopes if is_own(scope.get("__file__") or "<frozen"))
    is_imported = any(_is_a_parsers(value) for scope in own for value in list(scope.values()))
    return is_imported or "jsonargparse" in sys.modules


def _stop_unless_it_will_parse() -> None:
    if asking.is_asking or caller() != "user":
        return
    if asking.has_parsed or not _will_parse():
        answer(is_last=True, has_no_parser=not asking.has_parsed)


def _on_event(event: str, arguments: Any) -> None:
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if event in _ACTS or (is_write and arguments[0] != QUESTION["answers"]):
        _stop_unless_it_will_parse()


class _Arguments(list):
    """`sys.argv`, which shows when the script reads its flags by hand."""

    def __getitem__(self, index: Any) -> Any:
        is_by_hand = is_own(sys._getframe(1).f_globals.get("__file__") or "<frozen")
        if index != 0 and is_by_hand and not _PARSERS & sys.modules.keys():
            _stop_unless_it_will_parse()
        return super().__getitem__(index)


sys.addaudithook(_on_event)
sys.argv = _Arguments(sys.argv)
