"""jsonargparse, which LightningCLI uses. It reads each value as YAML."""

from __future__ import annotations

import functools
from typing import Any

from . import asking
from .asking import Option
from .for_argparse import Argparse, raise_errors
from .values import UNKNOWN, as_json, texts_of


class Jsonargparse(Argparse):
    def option(self, action: Any, flag: str, prefix: str, command: str | None) -> Option:
        option = super().option(action, flag, prefix, command)
        option.dest = prefix + action.dest
        if type(action).__name__ == "ActionYesNo":
            option.const = flag == action.option_strings[0]
        return option

    def find(self, key: str) -> Option | None:
        """The parameters of a class that is chosen on the command line have no option yet."""
        found, owner = super().find(key), key
        while not found and "." in owner:
            owner = owner.rpartition(".")[0]
            if option := super().find(owner):
                inner = key[len(owner) :]
                return Option(option.flag + inner, option.dest + inner, before=option.before)
        return found

    def texts(self, value: Any) -> list[str]:
        return [value] if isinstance(value, str) else [as_json(value), *texts_of(value)]

    def held(self, result: Any, option: Option) -> Any:
        if option.dest.endswith(("config", "+")) or option.flag.endswith("+"):
            return UNKNOWN  # a file's name, or what is appended
        for step in option.dest.split("."):
            if hasattr(result, "init_args") and not hasattr(result, step):
                result = result.init_args
            result = result.get(step, UNKNOWN) if hasattr(result, "get") else UNKNOWN
        return result


def patch(module: Any) -> None:
    original = module.ArgumentParser.parse_args

    @functools.wraps(original)
    def parse_args(
        self: Any, args: Any = None, namespace: Any = None, *more: Any, **kw: Any
    ) -> Any:
        def parse(parser: Any, words: Any, start: Any) -> Any:
            return original(parser, words, start, *more, **kw)

        if asking.is_asking:
            return parse(self, args, namespace)
        words = asking.arguments(args)
        return asking.ask(Jsonargparse(self, words, parse, namespace), words)

    module.ArgumentParser.parse_args = parse_args
    raise_errors(module.ArgumentParser)
