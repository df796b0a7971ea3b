"""What is asked of every kind of parser: the words that make it hold the run's values."""

from __future__ import annotations

import os
import sys
import time

from . import QUESTION, answer, caller
from .values import CONVERTED, EXACT, UNKNOWN, WRONG, fit, text_of, texts_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_CHECK_SECONDS = 5
"""For trying the values of a sweep's other runs. Each run checks its own in any case."""
taken: set[str] = set()
left: set[str] = set()
"""The keys that the parsers of this process have taken, and those that one has left."""
has_parsed = is_asking = is_trying = False
"""Whether any parser was called; whether one is being asked; and whether its errors are dlk's."""


class Rejected(BaseException):
    """A parser's error: its message, and the key at fault. No parser's own handler catches it."""


class Option:
    """One flag of a parser. A flag and its opposite are two, with the same `dest`."""

    keeps_text = False
    """It has been seen to keep a word as text, so it has misread any text that it converts."""

    def __init__(self, flag: str, dest: Any, default: Any = None, **facts: Any) -> None:
        self.flag, self.dest, self.default = flag, dest, default
        self.takes = facts.get("takes", "one")
        """How many words follow it: "none", "one", "many", or one at each "repeat"."""
        self.const = facts.get("const", True)
        """What it sets, if it takes none."""
        self.choices, self.required = facts.get("choices"), bool(facts.get("required"))
        self.before = facts.get("before")
        """The subcommand that it has to precede."""

    def is_given(self, value: Any) -> Any:
        """Whether a value calls for a switch. A `--shuffle` that clears `shuffle` means false."""
        name = _dashed(self.flag).lstrip("-")
        is_negation = name.startswith(("no-", "disable", "skip", "without"))
        is_inverted = self.const is False and name == _dashed(self.dest) and not is_negation
        return not value if is_inverted else value


class Parser:
    """One call of a script's parser. A subclass adapts a library."""

    is_strict = True
    """Whether a flag that it does not know is an error, and not left for another parser."""
    style: str | None = None
    """The style of the words that it is meant for, if those are not flags."""
    options: list[Option]
    commands: tuple[str, ...] = ()
    """Its subcommands, if the command line names none."""

    def parse(self, words: list[str]) -> Any:
        """What the library's own function returns. It may be called again with other words."""
        raise NotImplementedError

    def held(self, result: Any, option: Option) -> Any:
        """The value that a parse has given an option, or UNKNOWN."""
        raise NotImplementedError

    def find(self, key: str) -> Option | None:
        """The option that a key of `args` means. A dash and an underscore are alike."""
        flags = [key] if key.startswith("-") else ["--" + key, "-" + key]
        found = [each for each in self.options if _dashed(each.flag) in map(_dashed, flags)]
        return min(reversed(found), key=lambda each: each.flag not in flags, default=None)

    def texts(self, value: Any) -> list[str]:
        return texts_of(value)

    def spellings(self, option: Option, value: Any) -> list[list[str]]:
        """The words that may give an option this value, the likeliest first."""
        flag = option.flag

        def given(text: str) -> list[str]:
            return [flag + "=" + text] if flag.startswith("--") else [flag, text]

        switches = [o for o in self.options if o.dest == option.dest and o.takes == "none"]
        if option.takes == "none" and isinstance(value, int):
            opposites = [[o.flag] for o in switches if o.const is (not option.const)]
            times = option.is_given(value)
            return [[flag] * min(times, 100)] if times else [*opposites, []]
        found = [*map(given, self.texts(value))]
        if isinstance(value, list) and option.takes == "many":
            found.insert(0, [flag, *map(text_of, value)])
        elif isinstance(value, list) and option.takes == "repeat":
            groups = (
                [flag, *map(text_of, each)] if isinstance(each, list) else given(text_of(each))
                for each in value
            )
            found.insert(0, [word for group in groups for word in group])
        found += [[each.flag] for each in switches if each.const is value]
        if value is None:
            return [[], *found]
        return [*found, []] if value is False or value == [] else found


def ask(parser: Parser, words: list[str]) -> Any:
    """Parse a command line, in which dlk's words for each value give way to the parser's own."""
    global has_parsed, is_asking
    if is_asking:
        return parser.parse(words)
    is_for_others = QUESTION["style"] == "key=value" != parser.style
    if is_for_others or (not parser.is_strict and caller() == "import"):
        return unasked(parser, words)
    has_parsed = is_asking = True
    try:
        return _ask(parser, words)
    finally:
        is_asking = False


def unasked(parser: Parser, words: list[str]) -> Any:
    """Parse a command line whose values are for another parser."""
    global is_asking
    is_asking = True
    try:
        return parser.parse(words)
    finally:
        is_asking = False


def _ask(parser: Parser, words: list[str]) -> Any:
    is_probe, runs = QUESTION["purpose"] != "train", QUESTION["runs"]
    keys = [key for key, ours in QUESTION["words"].items() if without(words, ours) != words]
    if len(keys) == sum(map(bool, QUESTION["words"].values())):
        # With the nulls. Where all are null, no word shows that this parser is the script's.
        keys = [key for key in runs[0] if keys or is_probe or parser.find(key)]
    keys += [key for key in left - taken if key not in keys and not QUESTION["words"][key]]
    if not keys and (runs[0] or not is_probe):
        if not parser.style and (missed := [key for key in runs[0] if parser.find(key)]):
            answer(missed=missed)
        return parser.parse(words)
    options = {key: option for key, option in zip(keys, map(parser.find, keys)) if option}
    for key in options:
        words = without(words, QUESTION["words"][key])
    unknown = [key for key in keys if key not in options]
    taken.update(options)
    left.update(unknown)
    faults: list[tuple[int, str, str]] = []
    is_refused = bool(unknown) and parser.is_strict
    deadline, result, given = time.monotonic() + _CHECK_SECONDS, None, {}
    is_tried = not is_refused and QUESTION["purpose"] != "describe"
    for index in reversed(range(len(runs)) if is_tried else ()):  # which ends with this run's own
        if index == 0 or time.monotonic() < deadline:
            try:
                result = (search := _WordSearch(parser, words, options, runs[index])).settle()
                given = search.respelt()
            except Rejected as error:
                faults.insert(0, (index, error.args[1], error.args[0]))
    is_told = is_probe or unknown or faults
    is_whole = taken >= set(runs[0]) if runs[0] else parser.is_strict
    answer(
        taken=list(options),
        unknown=unknown,
        respelt=given,
        is_refused=is_refused,
        faults=faults,
        options=[_described(each, is_probe) for each in parser.options] if is_told else [],
        commands=parser.commands,
        style=parser.style,
        is_last=bool(is_refused or faults or (is_probe and is_whole)),
    )
    return result if is_tried else parser.parse(words)


class _WordSearch:
    """The search for the words of one run's values. In the usual case it parses once."""

    def __init__(
        self, parser: Parser, rest: list[str], options: dict[str, Option], values: dict[str, Any]
    ) -> None:
        self.parser, self.rest, self.options, self.values = parser, rest, options, values
        self.untried = {key: parser.spellings(options[key], values[key]) for key in options}
        self.chosen = {key: each.pop(0) for key, each in self.untried.items()}

    def settle(self) -> Any:
        """The result of a parse that holds every value. Raises `Rejected`."""
        result, held = self._first_accepted()
        has_tried_more = False
        for key, untried in self.untried.items():
            if isinstance(self.values[key], str) and self._fit(key, held) == CONVERTED:
                has_tried_more, self.options[key].keeps_text = True, self._keeps_text(key)
            while untried and self._fit(key, held) < EXACT:
                has_tried_more, other = True, {**self.chosen, key: untried.pop(0)}
                try:
                    its = self._parse(other)[1]
                except Rejected:
                    continue
                if self._fit(key, its) > self._fit(key, held):
                    self.chosen, held = other, its
        if has_tried_more:
            result, held = self._parse(self.chosen)
        for key, value in self.values.items():
            if key in held and self._fit(key, held) == WRONG:
                given = " ".join(self.chosen[key]) or "no flag"
                message = f"no words give the script {value!r}: with {given}, it has {held[key]!r}."
                hint = " Text in quotes is passed as it is."
                if isinstance(value, str):
                    hint = " If that is what you mean, write it so, without quotes."
                raise Rejected(message + hint, key)
        return result

    def respelt(self) -> dict[str, list[str]]:
        """The words of each truth value and list, which the run's log shows."""
        return {k: w for k, w in self.chosen.items() if isinstance(self.values[k], (bool, list))}

    def _keeps_text(self, key: str) -> bool:
        words = self.parser.spellings(self.options[key], "word")[0]
        try:
            return bool(self._parse({**self.chosen, key: words})[1][key] == "word")
        except Rejected:
            return False

    def _first_accepted(self) -> tuple[Any, dict[str, Any]]:
        first_errors: dict[str, str] = {}
        while True:
            try:
                return self._parse(self.chosen)
            except Rejected as error:
                key = self._blame(error.args[0])
                message = first_errors.setdefault(key, error.args[0])
                if not self.untried.get(key):
                    raise Rejected("the script's parser says: " + message, key) from None
                self.chosen[key] = self.untried[key].pop(0)

    def _blame(self, message: str) -> str:
        """The key without which the parser has no complaint, or else another one; or ""."""
        suspect = ""
        for key in reversed(list(self.chosen)):
            try:
                self._parse({**self.chosen, key: []})
                return key
            except Rejected as error:
                is_named = self.options[key].flag.lstrip("-") in message
                suspect = suspect or (key if is_named and error.args[0] != message else "")
        return suspect

    def _parse(self, chosen: dict[str, list[str]]) -> tuple[Any, dict[str, Any]]:
        global is_trying
        words, is_trying = list(self.rest), True
        for key, option in self.options.items():
            at = words.index(option.before) if option.before else len(words)
            words[at:at] = chosen[key]
        try:
            result = self.parser.parse(words)
            return result, {key: self.parser.held(result, o) for key, o in self.options.items()}
        except (Exception, SystemExit) as error:
            if isinstance(error, SystemExit) and not error.code:  # as for --version
                raise
            message = getattr(error, "format_message", error.__str__)()
            raise Rejected(message or type(error).__name__, "") from None
        finally:
            is_trying = False

    def _fit(self, key: str, held: dict[str, Any]) -> int:
        option, value = self.options[key], self.values[key]
        if option.takes == "none" and isinstance(value, bool) and held[key] is not UNKNOWN:
            return EXACT if option.is_given(value) or held[key] != option.const else WRONG
        return fit(held[key], value, option)


def without(words: list[str], part: list[str]) -> list[str]:
    """The words, less the last stretch that equals `part`."""
    for start in range(len(words) - len(part), -1, -1) if part else ():
        if [*map(_dashed, words[start : start + len(part)])] == [*map(_dashed, part)]:
            return words[:start] + words[start + len(part) :]
    return words


def arguments(given: Any) -> list[str]:
    """The words that a parser is given, which by default are the command line's."""
    return list(sys.argv[1:] if given is None else given)


def _dashed(word: str) -> str:
    return str(word).replace("_", "-")


def _described(option: Option, with_default: bool) -> tuple[Any, ...]:
    default = option.default if with_default else None
    default = os.fspath(default) if isinstance(default, os.PathLike) else default
    is_plain = type(default) in (bool, int, float, str)
    takes = "choice" if option.choices and option.takes == "one" else option.takes
    return option.flag, str(option.dest), default if is_plain else None, option.required, takes
