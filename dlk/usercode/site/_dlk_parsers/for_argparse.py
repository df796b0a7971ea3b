"""argparse, and what is built on it, such as Hugging Face's parser."""

from __future__ import annotations

import functools

from . import QUESTION, asking
from .asking import Option, Parser, Rejected
from .values import UNKNOWN

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

held_back: list[str] = []
"""dlk's words, between Hydra's own argparse and the composing of its config."""


class Argparse(Parser):
    def __init__(self, parser: Any, words: list[str], original: Any, namespace: Any) -> None:
        self._call = functools.partial(original, parser)
        self._namespace, self._start = namespace, dict(getattr(namespace, "__dict__", {}))
        self.is_strict = "known" not in original.__name__
        self._is_tyros = type(parser).__module__.startswith("tyro")
        self.options, self.hands_on = [], False
        self._read(parser, words, "")

    def _read(self, parser: Any, words: list[str], prefix: str) -> None:
        """Take in a parser's options, and those of the subcommand that the words name."""
        subparsers = next((a for a in parser._actions if a.nargs == "A..."), None)
        names = tuple(subparsers.choices) if subparsers else ()
        command = next((word for word in words if word in names), None)
        self.commands = () if command else names
        for action in parser._actions:
            self.hands_on |= action.nargs == "..."
            self.options += [
                self.option(action, flag, prefix, command)
                for flag in action.option_strings
                if flag not in ("-h", "--help")
            ]
        if subparsers and command:
            rest = words[words.index(command) + 1 :]
            self._read(subparsers.choices[command], rest, f"{prefix}{command}.")

    def option(self, action: Any, flag: str, prefix: str, command: str | None) -> Option:
        takes = {0: "none", None: "one", "?": "one"}.get(action.nargs, "many")
        if takes != "none" and type(action).__name__ == "_AppendAction":
            takes = "repeat"
        const = action.const
        if const is None:  # as under BooleanOptionalAction
            const = (
                not (flag.startswith("--no-") or ".no-" in flag) or flag == action.option_strings[0]
            )
        facts = {"choices": action.choices, "required": action.required, "before": command}
        return Option(flag, action.dest, action.default, takes=takes, const=const, **facts)

    def parse(self, words: list[str]) -> Any:
        if self._namespace is not None:
            vars(self._namespace).clear()
            vars(self._namespace).update(self._start)
        return self._call(words, self._namespace)

    def held(self, result: Any, option: Option) -> Any:
        held = getattr(result if self.is_strict else result[0], option.dest, UNKNOWN)
        return None if self._is_tyros and held == ["None"] else held  # it converts words later


def patch(module: Any) -> None:
    owner = module.ArgumentParser
    for kind in ("", "known_", "intermixed_", "known_intermixed_"):
        setattr(owner, f"parse_{kind}args", _asking(getattr(owner, f"parse_{kind}args")))
    raise_errors(owner)


def raise_errors(owner: Any) -> None:
    """While a parser is being asked, have it raise its message where it would print and exit."""
    original = owner.error

    @functools.wraps(original)
    def error(self: Any, message: str, *more: Any, **keywords: Any) -> Any:
        if asking.is_trying:
            raise Rejected(message, "")
        return original(self, message, *more, **keywords)

    owner.error = error


def _asking(original: Any) -> Any:
    @functools.wraps(original)
    def parse(self: Any, args: Any = None, namespace: Any = None) -> Any:
        if asking.is_asking:
            return original(self, args, namespace)
        words = rest = asking.arguments(args)
        parser = Argparse(self, words, original, namespace)
        ours: list[str] = []
        for part in QUESTION["words"].values():
            rest, before = asking.without(rest, part), rest
            ours += part if rest != before else []
        if "--hydra-help" in self._option_string_actions and not {"-m", "--multirun"} & {*rest}:
            held_back[:] = ours
            return asking.unasked(parser, rest)
        if parser.hands_on and _is_launcher(self, rest):
            return asking.unasked(parser, words)
        return asking.ask(parser, words)

    return parse


def _is_launcher(parser: Any, words: list[str]) -> bool:
    """Whether flags after these words are another program's, as those after torchrun's script."""
    asking.is_asking = asking.is_trying = True
    try:
        return not parser.parse_known_args([*words, "--for-the-script"])[1]
    except (Rejected, SystemExit):
        return False
    finally:
        asking.is_asking = asking.is_trying = False
