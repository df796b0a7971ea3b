"""Files to nodes: a config, and its presets. hjson parses; this adds lines and checks for traps."""

from __future__ import annotations

import bisect
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hjson import HjsonDecodeError, decoder

from dlk.config.faults import (
    MAX_FILE_BYTES,
    MAX_UNQUOTED_CHARS,
    MAX_VALUES,
    check_depth,
    error,
    past_limit,
    quote,
)
from dlk.config.node import REQUIRED, Node, Unquoted
from dlk.credentials import remember
from dlk.errors import ConfigError, Diagnostic, Place, did_you_mean

Scan = Callable[[str, int], tuple[Any, int]]

BUILT_IN = Path(__file__).parent.parent / "presets"

_LITERAL = re.compile(
    r"(true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)"
    r"[ \t]*(?:[,\]}#\n]|//|/\*)"
)
_TAIL = re.compile(r",$|(?:,|\s)(?:#|//|/\*)")
_LOOKS_LIKE_ENTRY = re.compile(r"[^\s:]+\s*:(?!//|\\)")
_OPENS_A_BRACE = re.compile(r"(\s|(#|//).*+)*+(root:\s*)?\{")
_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTES = "Put the text in quotes: without them it runs to the end of the line."
_LITERALS = "Other values are written as in JSON: 0.001, 10000, true, null."


class Misread(Diagnostic):
    """A value that Hjson reads as its writer hardly meant it. It expands, but never trains."""


def read_file(path: Path, warnings: list[Diagnostic]) -> Node:
    """Read a file that holds one object."""
    place = Place(str(path))
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as problem:
        raise error(f"cannot read this file: {problem.strerror}.", place) from None
    if len(content) > MAX_FILE_BYTES:
        message = f"this file is too large; the limit for a config is {MAX_FILE_BYTES:,} bytes."
        raise past_limit(message, place)
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as problem:
        place = Place(place.file, content.count(b"\n", 0, problem.start) + 1)
        raise error("this file is not UTF-8 text.", place, "Save it as UTF-8.") from None
    if text.count(",") + text.count("\n") > MAX_VALUES:
        raise past_limit(f"too many values or lines; the limit is {MAX_VALUES:,}.", place)
    # In Hjson, indentation means nothing: YAML would be read as something else, or not at all.
    if path.suffix.lower() in (".yaml", ".yml") and not _OPENS_A_BRACE.match(text):
        hint = (
            "Write it with braces, as {root: {...}}; docs/migrating.md shows how. To keep it as a "
            "script's own config, start from `dlk init --script train.py DIR`."
        )
        raise error("this is a YAML file, and a study is written in Hjson or JSON.", place, hint)
    if path.suffix == ".py":
        hint = f"To write one for it, run `dlk init --script {path} DIR`."
        raise error("this is a script, and not a study.", place, hint)
    return _Reader(text, place.file, warnings).read()


class _Reader:
    """Wraps the scanner that hjson hands to its object and array parsers."""

    def __init__(self, text: str, file: str, warnings: list[Diagnostic]) -> None:
        self.text = re.sub(r"\r\n?", "\n", text) + "\n"
        self.file = file
        self.warnings = warnings
        self.line_starts = [0, *(match.end() for match in re.finditer("\n", self.text))]
        self.opened: list[int] = []
        self.keys: list[str] = []
        self.suspect: Diagnostic | None = None
        self.entry_start = 0

    def read(self) -> Node:
        context = decoder.HjsonDecoder()
        context.parse_object, context.parse_array = self.object, self.array
        scan, scan_without_braces = decoder.make_scanner(context)
        try:
            first, start = decoder.getNext(self.text, 0)
            if first in ("", "["):
                what = "holds a list, not an object" if first else "is empty"
                place = self.place(start if first else 0)
                raise error(f"this file {what}.", place, "A config looks like {root: {...}}.")
            value, end = (scan if first == "{" else scan_without_braces)(self.text, start)
            self.entry_start = end
            extra, end = decoder.getNext(self.text, end)
        except HjsonDecodeError as problem:
            raise self.syntax_error(problem) from None
        except IndexError:
            # hjson runs off the end of the text in an unclosed comment.
            opener = self.text.find("/*", max(self.entry_start, self.text.rfind("*/") - 1))
            raise error("invalid Hjson: this /* is never closed.", self.place(opener)) from None
        if extra:
            message = "invalid Hjson: text after the closing brace."
            raise error(message, self.place(end), "Look above for one } too many.")
        return Node(value, self.place(start))

    def place(self, index: int) -> Place:
        line = bisect.bisect_right(self.line_starts, min(index, len(self.text) - 2))
        return Place(self.file, max(line, 1))

    def syntax_error(self, problem: HjsonDecodeError) -> ConfigError:
        if self.suspect:
            return ConfigError(self.suspect)
        key_start = self.next_entry(self.entry_start)
        if re.compile(r"[^\s:{}\[\],=]+[ \t]*=").match(self.text, key_start):
            hint = "Write key: value, with a colon."
            return error('invalid Hjson: "=" does not set a value.', self.place(key_start), hint)
        if problem.pos >= len(self.text) and key_start >= len(self.text) and self.opened:
            start = self.opened[-1]
            message = f"invalid Hjson: the {self.text[start]} on this line is never closed."
            return error(message, self.place(start))
        reason = problem.msg.removesuffix(" at").removesuffix(" starting").replace(" %r", "")
        if "multiline" in reason:
            reason = "this ''' is never closed"
        elif "escape" in reason:
            reason = "a backslash in quotes starts an escape; write \\\\ or / in a path"
        at = key_start if "key name" in reason or "closed" in reason else problem.pos - 1
        return error(f"invalid Hjson: {reason}.", self.place(max(at, key_start)))

    def next_entry(self, index: int) -> int:
        char, index = decoder.getNext(self.text, index)
        return decoder.getNext(self.text, index + 1)[1] if char == "," else index

    def enter(self, index: int) -> None:
        self.opened.append(max(index - 1, 0))
        self.entry_start = index
        check_depth(len(self.opened), self.place(index))

    def object(
        self, state: tuple[str, int], encoding: str, strict: bool, scan: Scan, *rest: Any
    ) -> tuple[dict[str, Node], int]:
        def scan_value(text: str, start: int) -> tuple[Node, int]:
            key_start = self.next_entry(self.entry_start)
            place = self.place(key_start)
            if place != self.place(start) or start >= len(text):
                self.check_late_value(key_start, start)
            self.keys.append(decoder.scanKeyName(text, key_start)[0])
            scanned = self.value(scan, start, place, "{}")
            self.keys.pop()
            return scanned

        self.enter(state[1])
        memo_and_braces = rest[2:]
        pairs, end = decoder.JSONObject(
            state, encoding, strict, scan_value, None, list, *memo_and_braces
        )
        self.opened.pop()
        entries: dict[str, Node] = {}
        for key, node in pairs:
            self.check_text(key, node.place)
            if key in entries:
                lines = f"lines {entries[key].place.line} and {node.place.line}"
                message = f"{quote(key)} is written twice, on {lines}; only the last counts."
                self.warnings.append(Diagnostic(message, node.place))
            entries[key] = node
        return entries, end

    def array(self, state: tuple[str, int], scan: Scan) -> tuple[list[Node], int]:
        self.enter(state[1])
        parsed = decoder.JSONArray(state, lambda _, i: self.value(scan, i, self.place(i), "[]"))
        self.opened.pop()
        return parsed

    def value(self, scan: Scan, start: int, place: Place, brackets: str) -> tuple[Node, int]:
        literal = _LITERAL.match(self.text, start)
        unquoted = not literal and self.text[start : start + 1] not in "{[\"'"
        if unquoted or self.text.startswith("'''", start):
            self.check_line_length(start)
        try:
            value, end = scan(self.text, start)
        except (ConfigError, HjsonDecodeError):
            raise
        except (OverflowError, ValueError):
            raise error("this number is too large, or this \\u escape is bad.", place) from None
        if literal and type(value) is int and not literal[1].lstrip("-").isdigit():
            value = float(literal[1])  # hjson turns 1.0 into 1
        elif isinstance(value, str):
            self.check_text(value, place)
            if unquoted:
                value = self.unquoted(value, self.place(start), brackets)
        self.entry_start = end
        return (Unquoted if unquoted and isinstance(value, str) else Node)(value, place), end

    def unquoted(self, value: str, place: Place, brackets: str) -> str:
        opening, closing = brackets[0], brackets[1]
        if value.count(closing) > value.count(opening):
            message = f"the text {quote(value)} swallows its closing {closing}."
            opener = self.opened[-1]
            if self.text[opener] == opening and self.place(opener) == place:
                raise error(message, place, f"{_QUOTES} {_LITERALS}")
            self.suspect = self.suspect or Diagnostic(message, place, _QUOTES)
            self.warnings.append(Misread(message, place, _QUOTES))
        elif tail := _TAIL.search(value):
            message = f"the comma or comment is part of the text {quote(value)}."
            is_blank = value[: tail.start()].rstrip(", \t") == REQUIRED
            # A blank stays one, and an expression means the same with its comma or comment.
            is_harmless = is_blank or (brackets == "{}" and self.keys[-2:-1] == ["_search"])
            self.warnings.append((Diagnostic if is_harmless else Misread)(message, place, _QUOTES))
            return REQUIRED if is_blank else value
        return value

    def check_late_value(self, key_start: int, start: int) -> None:
        """A value on a later line than its key is fine, unless it is really the next entry."""
        quoted_key = re.compile(r"""("[^"\n]*"|'[^'\n]*')\s*:""").match(self.text, start)
        first = self.text[start : start + 1]
        entry = first not in "{[\"'" and _LOOKS_LIKE_ENTRY.match(self.text, start)
        if first in "}]," or quoted_key or (entry and not _LITERAL.match(self.text, start)):
            key = decoder.scanKeyName(self.text, key_start)[0]
            hint = (
                "Put text that starts with #, // or /* in quotes, and a block in {}, unlike YAML."
            )
            raise error(f"{quote(key)} has no value on its line.", self.place(key_start), hint)

    def check_line_length(self, start: int) -> None:
        # hjson's time for such text grows with the square of the line's length.
        place = self.place(start)
        line = place.line or 1
        if self.line_starts[line] - self.line_starts[line - 1] > MAX_UNQUOTED_CHARS:
            limit = f"{MAX_UNQUOTED_CHARS:,} characters"
            message = f"a line with unquoted text is too long; the limit is {limit}."
            raise past_limit(message, place, "Put the text in double quotes.")

    def check_text(self, text: str, place: Place) -> None:
        if _SURROGATE.search(text):
            raise error(f"{quote(text)} holds half of a \\u escape pair.", place)


def list_presets(dirs: Iterable[Path] = ()) -> dict[str, dict[str, Path]]:
    """Each preset's file by kind and name, from `dirs` in order and then dlk's own."""
    found: dict[str, dict[str, Path]] = {}
    for folder in (*dirs, BUILT_IN):
        for file in sorted(Path(folder).glob("*/*.hjson")):
            found.setdefault(file.parent.name, {}).setdefault(file.stem, file)
    return found


class Presets:
    """Reads each FOLDER/KIND/NAME.hjson once, so that every run and trial sees the same text."""

    def __init__(self, dirs: Sequence[Path], warnings: list[Diagnostic]) -> None:
        self._files = list_presets(dirs)
        self._warnings = warnings
        self._read: dict[Path, Node] = {}

    def has(self, kind: str, name: str) -> bool:
        return name in self._files.get(kind, {})

    def get(self, kind: str, name: str, place: Place) -> Node:
        files = self._files.get(kind, {})
        if name not in files:
            listed = f"The {kind} presets are: {', '.join(sorted(files))}. " if files else ""
            direct = f"To name a component directly, write {{_name: {quote(name)}}}."
            hint = did_you_mean(name, files) + listed + direct
            raise error(f"there is no {kind} preset {quote(name)}.", place, hint)
        if files[name] not in self._read:
            self._read[files[name]] = read_file(files[name], self._warnings)
            remember(self._read[files[name]].plain)
        return self._read[files[name]]
