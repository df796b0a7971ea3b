"""How a `command` is started: its words, its folder and its environment."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dlk.managers import base
from dlk.managers.command import flags
from dlk.managers.command.flags import Style
from dlk.registry.placeholders import replaced

_PYTHON = re.compile(r"(python|pypy)[\d.]*|uv|pixi")
_SHELL = re.compile(r"(ba|z|da)?sh")


@dataclass(frozen=True)
class Script:
    """The parameters of the `command` manager that say what to start."""

    command: list[str]
    args: dict[str, Any] = field(default_factory=dict)
    style: Style | None = None
    cwd: str | None = None
    env: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Script:
        command = arguments["command"]
        words = base.words_of(command if isinstance(command, str) else [*map(str, command)])
        args, env = (arguments.get(name) or {} for name in ("args", "env"))
        return cls(words, args, arguments.get("style"), arguments.get("cwd"), env)

    @property
    def values(self) -> dict[str, Any]:
        """The value of each flag, by its dotted name."""
        return {flags.key_of(path): value for path, value in flags.leaves(self.args)}

    @property
    def flags(self) -> dict[str, list[str]]:
        style = self.style or "--key value"
        return {key: flags.words_for(key, value, style) for key, value in self.values.items()}

    @property
    def words(self) -> list[str]:
        return [*self.command, *(word for words in self.flags.values() for word in words)]

    @property
    def is_python(self) -> bool:
        """Whether the program is a Python that takes dlk's hooks, or starts nothing but one."""
        program, *rest = self.command
        options = rest[: next((i for i, word in enumerate(rest) if word[:1] != "-"), None)]
        if _PYTHON.fullmatch(os.path.basename(program)):
            return not {"-I", "-E", "-S"} & {*options}
        return bool(re.match(rb"#!.*python", _start_of(shutil.which(program) or program, 200)))

    @property
    def may_start_python(self) -> bool:
        """Whether it may come to a parser at all, as a shell script that names a Python may."""
        is_shell = _SHELL.fullmatch(os.path.basename(self.command[0]))
        texts = [*map(os.fsencode, self.command)]
        texts += [_start_of(word, 2**16) for word in self.command[: 2 if is_shell else 1]]
        return self.is_python or any(re.search(rb"\bpython|\.py\b", text) for text in texts)

    def filled_in(self, seed: int, output: Path) -> Script:
        """The script of one run. Under `cwd`, its paths still start from the working directory."""
        command = [str(base.filled_in(word, seed, output)) for word in self.command]
        args, cwd, env = (base.filled_in(v, seed, output) for v in (self.args, self.cwd, self.env))
        if cwd:
            command, args = _anchored_words(command), replaced(args, _anchored)
        return replace(
            self, command=command, args=args, cwd=cwd and os.path.expanduser(cwd), env=env
        )

    def environment(self, ours: Mapping[str, str]) -> dict[str, str]:
        """The whole environment. `ours` gives way to `env`, but leads in PYTHONPATH."""
        found = os.environ.copy() | {"PYTHONUNBUFFERED": "1"} | dict(ours)
        found |= {name: _variable(value) for name, value in self.env.items()}
        theirs = self.env.get("PYTHONPATH", os.environ.get("PYTHONPATH")) or ""
        folders = [*ours["PYTHONPATH"].split(os.pathsep)[:1], *str(theirs).split(os.pathsep)]
        folders += ["."] * bool(self.cwd and "-m" in self.command)
        kept = {name: text for name, text in found.items() if self.env.get(name, "") is not None}
        return kept | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, filter(None, folders)))}


def _variable(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _anchored_words(words: Sequence[str]) -> list[str]:
    """A command with its paths made absolute. A subcommand or a module may be named as a folder."""
    program, *rest = words
    found = [os.path.abspath(program) if os.sep in program else program]
    for before, word in zip(words, rest, strict=False):
        key, equals, value = word.rpartition("=")
        is_value = bool(equals) or (before.startswith("--") and "=" not in before)
        is_path = os.path.isdir(value) and is_value
        found.append(key + equals + (os.path.abspath(value) if is_path else _anchored(value)))
    return found


def _anchored(text: str) -> str:
    """The text made absolute, if it is the path of a file, or of a folder and has a slash."""
    exists = os.path.exists if os.sep in text else os.path.isfile
    return os.path.join(os.getcwd(), text) if exists(text) else text


def _start_of(file: str, size: int) -> bytes:
    with contextlib.suppress(OSError, ValueError), open(file, "rb") as opened:
        return opened.read(size)
    return b""
