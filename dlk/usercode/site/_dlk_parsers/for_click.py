"""Click, and Typer's copy of it."""

from __future__ import annotations

import functools
from typing import Any

from . import asking
from .asking import Option, Parser
from .values import UNKNOWN


class Click(Parser):
    def __init__(self, command: Any, context: Any, words: list[str], original: Any) -> None:
        self._call, self._context = functools.partial(original, command, context), context
        names = command.list_commands(context) if hasattr(command, "list_commands") else ()
        chosen = next((word for word in words if word in names), None)
        self.commands = () if chosen else tuple(names)
        self.is_strict = not chosen and not context.ignore_unknown_options
        self.options = _options(command, chosen)
        if chosen:  # whose own options come first
            inner = {each.flag for each in _options(command.get_command(context, chosen), None)}
            self.options = [each for each in self.options if each.flag not in inner]

    def parse(self, words: list[str]) -> Any:
        for name in ("params", "_parameter_source", "_param_default_explicit"):
            getattr(self._context, name, {}).clear()
        return self._call(words)

    def held(self, result: Any, option: Option) -> Any:
        return self._context.params.get(option.dest, UNKNOWN)


def _options(command: Any, before: str | None) -> list[Option]:
    found = []
    for each in (each for each in command.params if each.param_type_name == "option"):
        takes = "repeat" if each.multiple else "one" if each.nargs == 1 else "many"
        facts = {
            "takes": "none" if each.is_flag or each.count else takes,
            "choices": getattr(getattr(each, "type", None), "choices", None),
            "required": each.required,
            "before": before,
        }
        # In later versions, `flag_value` is a sentinel unless the script has set it.
        on = getattr(each, "flag_activation_value", getattr(each, "flag_value", True))
        on = on if each.is_flag else True
        for flags, const in ((each.opts, on), (each.secondary_opts, False)):
            found += [Option(flag, each.name, each.default, const=const, **facts) for flag in flags]
    return found


def patch(module: Any) -> None:
    original = module.Command.parse_args

    @functools.wraps(original)
    def parse_args(self: Any, ctx: Any, args: list[str]) -> Any:
        return asking.ask(Click(self, ctx, args, original), list(args))

    module.Command.parse_args = parse_args
