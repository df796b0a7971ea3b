"""Fire, whose options are a function's parameters. It reads each value as Python."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from . import QUESTION, asking
from .asking import Option, Parser
from .values import UNKNOWN


class Fire(Parser):
    def __init__(self, function: Any, signature: Any, parse: Any) -> None:
        self.parse, self._signature = parse, signature  # type: ignore[method-assign]
        # Fire itself complains of a spare flag only after the function has run.
        self.is_strict = not inspect.isclass(function)
        defaults = dict(zip(signature.args[::-1], signature.defaults[::-1]))
        defaults.update(signature.kwonlydefaults)
        self.options = [
            Option("--" + name, name, defaults.get(name), required=name not in defaults)
            for name in (*signature.args, *signature.kwonlyargs)
        ]

    def find(self, key: str) -> Option | None:
        name = key.lstrip("-").replace("-", "_")
        return super().find(name) or (Option("--" + name, name) if self._signature.varkw else None)

    def texts(self, value: Any) -> list[str]:
        return [repr(value), str(value)]

    def held(self, result: Any, option: Option) -> Any:
        positional, keywords = result[0]
        held = {**dict(zip(self._signature.args, positional)), **keywords}
        return held.get(option.dest, option.default if option in self.options else UNKNOWN)


def patch(module: Any) -> None:
    original = module._MakeParseFn

    def make_parser(function: Any, metadata: Any) -> Any:
        signature = module.inspectutils.GetFullArgSpec(function)
        parser = Fire(function, signature, original(function, metadata))
        return lambda words: asking.ask(parser, list(words))

    module._MakeParseFn = make_parser
    if QUESTION["purpose"] == "describe":  # for --help, Fire would parse nothing
        sys.argv[:] = [word for word in list.copy(sys.argv) if word != "--help"]
