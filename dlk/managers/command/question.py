"""Asking a script's own parser. The other side is `usercode/site/_dlk_parsers`.

The question travels in the variable `_DLK_ARGS`. Each parser that meets dlk's words appends an
answer to a file: the keys that it has taken and those that it does not know, and its complaints.
One that has a key's flag, and is not given its words, says that it has missed that key.
The purpose is to "train", or else only to "check" a sweep's values or "describe" the options.
"""

from __future__ import annotations

import contextlib
import io
import marshal
import re
import shlex
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import dlk.usercode
from dlk.config.paths import SEED_NAMES
from dlk.errors import Diagnostic, did_you_mean
from dlk.managers.base import TrainerFailed
from dlk.managers.command import flags
from dlk.managers.command.patterns import LineReader
from dlk.managers.command.program import running
from dlk.managers.command.script import Script

SITE = Path(dlk.usercode.__file__).with_name("site")
_MOST_BYTES = 60_000
"""Linux takes at most 128 KiB in one variable, and a byte takes two there."""
_MOST_PROBES, _MOST_RUNS, _CHECK_SECONDS, _PROBE_SEED = 8, 100, 60, 48_611
_UNKNOWN = "the script's parser has no such flag."
_MISSED = "the script's parser has this flag, but is not given the command line."


class ScriptOption(NamedTuple):
    flag: str
    dest: str
    """The flags that set one value share this."""
    default: Any
    """None, unless it is a number, text or a truth value."""
    is_required: bool
    takes: str

    @property
    def key(self) -> str:
        """How `args` names it."""
        return self.flag.removeprefix("--")

    @property
    def words(self) -> list[str]:
        """The words of its name's last part."""
        return re.split("[-_]+", self.flag.lower().lstrip("-").rpartition(".")[2])


class Question:
    """What is put to the parsers of one start of a script. `scripts[0]` is the one that starts."""

    def __init__(
        self, purpose: str, scripts: Sequence[Script], words: Mapping[str, list[str]], output: Path
    ) -> None:
        self.scripts, self._file = scripts, output.parent / ".answers"
        self._file.unlink(missing_ok=True)
        asked = {"purpose": purpose, "style": scripts[0].style, "words": dict(words)}
        asked |= {"output": str(output), "answers": str(self._file)}
        runs = [script.values for script in scripts]
        while runs and len(packed := marshal.dumps(asked | {"runs": runs}, 2)) > _MOST_BYTES:
            runs = runs[: len(runs) // 2]
        is_needed = runs and (words or purpose != "train" or "=" in "".join(scripts[0].command))
        self.variables = {"_DLK_ARGS": packed.hex()} if is_needed else {}
        self.answers: list[dict[str, Any]] = []

    def listen(self) -> bool:
        """Read the answers so far, and say whether the last has come."""
        with contextlib.suppress(OSError, EOFError, ValueError), open(self._file, "rb") as file:
            self.answers = []
            while True:
                self.answers.append(marshal.load(file))
        return any(self._all("is_last"))

    def close(self) -> None:
        self.listen()
        self._file.unlink(missing_ok=True)

    @property
    def options(self) -> list[ScriptOption]:
        return [ScriptOption(*each) for listed in self._all("options") for each in listed]

    @property
    def respelt(self) -> str:
        """The words in which the parsers have been given truth values and lists."""
        found = {key: words for each in self._all("respelt") for key, words in each.items()}
        return ", ".join(f"{key} as {shlex.join(w) or 'no flag'}" for key, w in found.items())

    def faults(self, *, is_over: bool) -> Iterator[tuple[int, Diagnostic]]:
        """Each with its script's number. `is_over` says that no further parser will answer."""
        self.listen()
        for faults in self._all("faults"):
            for index, key, message in faults:
                yield index, self._fault(key, " ".join(message.split())[:600], self._nearest(key))
        taken, unknown, missed = map(self.keys, ("taken", "unknown", "missed"))
        is_refused = any(self._all("is_refused"))
        for key in (key for key in self.scripts[0].values if key in (unknown | missed) - taken):
            hint = nearest = self._nearest(key)
            if not is_refused:
                hint += f'If it reads that one by itself, write the key as "--{key}".'
            if is_refused or (not key.startswith("-") and (is_over or nearest)):
                yield 0, self._fault(key, _UNKNOWN if key in unknown else _MISSED, hint)
        is_settled = is_over or any(self._all("has_no_parser"))
        if is_refused or any(self._all("faults")) or not is_settled:
            return
        for index, script in enumerate(self.scripts):
            for key, value in script.values.items():
                if key not in taken and flags.is_in_doubt(value, script.style):
                    yield index, self._fault(key, *_doubt(key, value))

    def keys(self, name: str) -> set[str]:
        return {key for keys in self._all(name) for key in keys}

    def _all(self, name: str) -> list[Any]:
        return [answer[name] for answer in self.answers if name in answer]

    def _nearest(self, key: str) -> str:
        keys = [each.key for each in self.options if not key.startswith(f"{each.key}.")]
        is_known = key.replace("_", "-") in [each.replace("_", "-") for each in keys]
        return "" if is_known else did_you_mean(key, keys)

    def _fault(self, key: str, message: str, hint: str) -> Diagnostic:
        paths = {flags.key_of(path): path for path, _ in flags.leaves(self.scripts[0].args)}
        path = ("args", *paths.get(key, ()))
        return Diagnostic.at(
            ("task", "manager", "config", *path), f"{'.'.join(path)}: {message}", hint
        )


def _doubt(key: str, value: Any) -> tuple[str, str]:
    what = "a list" if isinstance(value, list) else "false"
    hint = f'Write the text that it takes, such as "false"; null for no flag; or "no-{key}": true.'
    if isinstance(value, list):
        hint = 'Write the text that it takes, such as "1,2"; or for 1 2, style: "--key value".'
    return f"dlk finds no parser in the script to ask how it takes {what}.", hint


class Probe(NamedTuple):
    """A start of a script that ends at its parser."""

    question: Question
    is_over: bool
    """It has ended well, or begun to report, so no parser is still to come."""
    output: str


def probe(purpose: str, scripts: Sequence[Script], reader: LineReader, patience: float) -> Probe:
    """Start the first script in a folder that is thrown away, and end it once it has answered."""
    with tempfile.TemporaryDirectory(prefix="dlk-probe-", ignore_cleanup_errors=True) as scratch:
        (output := Path(scratch, "output")).mkdir()
        scripts = [script.filled_in(_PROBE_SEED, output) for script in scripts]
        first, log, has_reported = scripts[0], io.StringIO(), False
        question = Question(purpose, scripts, first.flags, output)
        if not question.variables or not first.is_python:
            return Probe(question, not first.may_start_python, "")
        ours = {"DLK_OUTPUT": str(output), "DLK_SEED": str(_PROBE_SEED), "PYTHONPATH": str(SITE)}
        environment, deadline = first.environment(ours | question.variables), time.time() + patience
        with running(first.words, environment, log, first.cwd) as program:
            while not (program.has_ended or has_reported or question.listen()):
                with contextlib.suppress(TrainerFailed):  # which the run will say
                    has_reported = any(
                        reader.monitor in reader.report_in(x) for x in program.read()
                    )
                if time.time() > deadline:
                    break
            status = program.process.poll()
        question.close()
    is_named = status and any(f"--{k}" in log.getvalue()[-1000:] for k in question.keys("unknown"))
    return Probe(question, has_reported or status == 0 or bool(is_named), log.getvalue())


def sweep_faults(
    runs: Sequence[tuple[Script, int]], reader: LineReader
) -> Iterator[tuple[int, Diagnostic]]:
    """What the parsers say of a sweep's scripts, each with its seed; by the number of the run."""
    alike: dict[str, list[int]] = defaultdict(list)
    seeds: dict[str, set[int]] = defaultdict(set)
    seen: set[str] = set()
    for index, (script, seed) in enumerate(runs):
        kind = repr((script.command, script.style, script.cwd, [*script.values]))
        seeds[repr(script)].add(seed)
        if news := {kind, *(repr((kind, item)) for item in script.values.items())} - seen:
            seen |= news
            alike[kind].append(index)
    for numbers in list(alike.values())[:_MOST_PROBES]:
        # The one that starts should have words for each key, which null has not.
        numbers.sort(key=lambda number: [*runs[number][0].values.values()].count(None))
        scripts = [runs[number][0] for number in numbers[:_MOST_RUNS]]
        misses_seed = len(seeds[repr(scripts[0])]) > 1 and "{seed}" not in repr(scripts[0])
        if not scripts[0].args and not misses_seed:
            continue
        question, is_over, _ = probe("check", scripts, reader, _CHECK_SECONDS)
        faults = {fault: numbers[i] for i, fault in reversed([*question.faults(is_over=is_over)])}
        yield from ((number, fault) for fault, number in reversed(faults.items()))
        own = [option for option in question.options if "_".join(option.words) in SEED_NAMES]
        if misses_seed and own and all(str(option.default) != str(_PROBE_SEED) for option in own):
            message = f"the runs differ in their seed, and the script's {own[0].flag} does not."
            hint = f'They would be copies of one run. Add {own[0].key}: "{{seed}}" to args.'
            yield numbers[0], Diagnostic.at("task.manager.config.args", message, hint)
