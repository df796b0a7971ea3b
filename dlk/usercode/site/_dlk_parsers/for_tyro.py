"""tyro from version 1 on. Earlier versions parse with argparse."""

from __future__ import annotations

import contextlib
import functools
import io
import re
from typing import Any

from . import asking
from .asking import Option, Parser, Rejected

_SWITCHES = ("count", "store_true", "store_false", "boolean_optional_action")


class Tyro(Parser):
    def __init__(self, specification: Any, words: list[str], call: Any, is_strict: bool) -> None:
        self._call, self.is_strict, self.options = call, is_strict, []
        self._arguments: dict[str, Any] = {}
        self._read(specification, words)

    def _read(self, specification: Any, words: list[str]) -> None:
        """Take in a specification's options, and those of the subcommands that apply."""
        groups = list(specification.subparsers_from_intern_prefix.values())
        command = next((w for w in words if any(w in g.parser_from_name for g in groups)), None)
        for argument in (each.arg for each in specification.get_args_including_children()):
            if not argument.is_positional() and not argument.lowered.is_fixed():
                self._arguments[argument.lowered.dest] = argument
                self.options += _options(argument, command)
        for group in groups:
            name = next((w for w in words if w in group.parser_from_name), group.default_name)
            if name:
                self._read(group.parser_from_name[name].evaluate(), words)
            else:
                self.commands = tuple(group.parser_from_name)

    def parse(self, words: list[str]) -> Any:
        if not asking.is_trying:
            return self._call(words)
        try:
            with contextlib.redirect_stderr(io.StringIO()) as said:
                return self._call(words)
        except SystemExit:
            text = re.sub(
                r"\x1b\[[0-9;]*m|[\u2500-\u257f]|For full helptext.*", " ", said.getvalue()
            )
            raise Rejected(" ".join(text.split()), "") from None

    def held(self, result: Any, option: Option) -> Any:
        argument, words = self._arguments[option.dest], result[0].get(option.dest)
        if isinstance(words, list) and (words or option.takes != "repeat"):
            return argument.lowered.instance_from_str(words)
        return words if isinstance(words, int) else argument.field.default


def _options(argument: Any, before: str | None) -> list[Option]:
    lowered = argument.lowered
    takes = "repeat" if lowered.action == "append" else "one" if lowered.nargs == 1 else "many"
    facts = {
        "takes": "none" if lowered.action in _SWITCHES else takes,
        "required": lowered.required,
        "before": before,
    }
    flags = dict.fromkeys(lowered.name_or_flags, lowered.action != "store_false")
    if lowered.action == "boolean_optional_action":
        flags[re.sub(r"(--(.*\.)?)", r"\1no-", lowered.name_or_flags[-1], count=1)] = False
    return [
        Option(f, lowered.dest, argument.field.default, const=c, **facts) for f, c in flags.items()
    ]


def patch(module: Any) -> None:
    original = module.TyroBackend.parse_args

    @functools.wraps(original)
    def parse_args(self: Any, parser_spec: Any, args: Any, **keywords: Any) -> Any:
        def call(words: list[str]) -> Any:
            return original(self, parser_spec, words, **keywords)

        is_strict = not keywords["return_unknown_args"]
        return asking.ask(Tyro(parser_spec, list(args), call, is_strict), list(args))

    module.TyroBackend.parse_args = parse_args
