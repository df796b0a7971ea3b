"""The `command` manager: runs a program with flags, and reads the metrics that it reports."""

from __future__ import annotations

import contextlib
import difflib
import os
import re
import shlex
import shutil
import signal
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from dlk.errors import ConfigError, Diagnostic
from dlk.managers import base
from dlk.managers.base import TrainerFailed, fault_in
from dlk.managers.command import flags, patterns
from dlk.managers.command.code import ServedCode, all_that_was_read
from dlk.managers.command.flags import Style
from dlk.managers.command.habits import Habits
from dlk.managers.command.program import Program, running
from dlk.managers.reporting import ReportingManager
from dlk.managers.reports import read_metrics
from dlk.process import signals
from dlk.process.isolation import how_it_ended
from dlk.process.signals import Interrupted
from dlk.runs import output
from dlk.runs.context import Pruned, RunContext
from dlk.runs.grouping import SEED
from dlk.usercode import modules, scripts

_LINES_SHOWN = 8
_LAST_WORDS_SECONDS = 0.5


class CommandManager(ReportingManager):
    """Runs `command` with `args` as flags in a `style`, and never through a shell.

    {output} and {seed} are filled in. It reports by the regular expressions in `metrics`, by
    printing a JSON object on a line, or in {output}/metrics.json. The content of the files and
    folders in `inputs` is part of the run.
    """

    def __init__(
        self,
        context: RunContext,
        command: list[str | int | float] | str,
        args: dict[str, Any] | None = None,
        style: Style = "--key value",
        metrics: dict[str, str] | None = None,
        inputs: list[Path] | None = None,
        gpus: NonNegativeInt = 1,
    ) -> None:
        self.context, self.command = context, _words(command)
        self.args, self.style = args or {}, style
        self._reader = patterns.LineReader(metrics or {}, context.notice)
        self._last_lines: deque[str] = deque(maxlen=_LINES_SHOWN)
        self._pruned_at: float | None = None

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        words, args = _words(arguments["command"]), arguments.get("args") or {}
        inputs = [each.expanduser() for each in arguments.get("inputs") or ()]
        faults = [
            *_command_faults(words),
            *_placeholder_faults("command", words),
            *_placeholder_faults("args", flags.flags(args, "--key=value", Habits([]))),
            *patterns.pattern_faults(arguments.get("metrics") or {}),
            *base.missing_inputs(("inputs", each) for each in inputs),
        ]
        if faults:
            raise ConfigError(*faults)
        return {"command": words, "args": args, "inputs": inputs}

    @classmethod
    def source_files(cls, arguments: Mapping[str, Any]) -> list[str]:
        words, values = _words(arguments["command"]), (arguments.get("args") or {}).values()
        program = os.path.realpath(words[0])
        is_script = os.sep in words[0] and modules.is_own(program) and _has_shebang(program)
        named = [word.rpartition("=")[2] for word in (*words, *values) if isinstance(word, str)]
        return [*[program] * is_script, *scripts.named_in(named)]

    @classmethod
    def warm_up(cls) -> None:
        all_that_was_read()

    def train(self) -> dict[str, float]:
        context, folder = self.context, self.context.folder
        metrics_file = folder.output_dir / "metrics.json"
        metrics_file.unlink(missing_ok=True)
        with ServedCode(context) as served, open(folder.log_file, "a", encoding="utf-8") as log:
            inline = [
                word.encode(errors="replace") for word in self.command if "-c" in self.command
            ]
            habits = Habits([*(source.text for source in served.sources.values()), *inline])
            words = self._command_line(habits, folder.output_dir)
            is_ambiguous = any(f"={folder.output_dir}" in word for word in words)
            if is_ambiguous and "=" in folder.name and habits.splits_at_each_equals:
                words = self._command_line(habits, folder.plain_output_dir())
            self._mind_the_seed(words, habits)
            context.log(f"running: {shlex.join(words)}")
            ours = self.variables() | served.variables | {"PYTHONUNBUFFERED": "1"}
            with running(words, os.environ | ours, log) as program:
                is_whole = self._follow(program, served)
        if is_whole and (status := program.process.returncode):
            raise TrainerFailed(f"{how_it_ended(status)}. {self._end_of_output()}")
        return read_metrics(metrics_file, context) if is_whole and metrics_file.is_file() else {}

    def _command_line(self, habits: Habits, output: Path) -> list[str]:
        for_hydra, seed = self.style == "key=value" and habits.is_hydras, self.context.seed
        words = []
        for word in self.command:
            filled = str(base.filled_in(word, seed, output))
            key, equals, value = filled.partition("=")
            if for_hydra and filled != word and re.match(r"[\w.+@/]+=[^'\"\[]", word):
                filled = f"{key}{equals}{flags.hydra_text(value)}"
            words.append(filled)
        return words + flags.flags(base.filled_in(self.args, seed, output), self.style, habits)

    def _mind_the_seed(self, words: Sequence[str], habits: Habits) -> None:
        """Copies of one run would pass for replicates that agree."""
        is_given = "{seed}" in repr([self.command, self.args]) or habits.may_read_the_seed
        is_linked = any(word.rpartition("=")[2] == str(self.context.seed) for word in words)
        if SEED in self.context.record.paths.values() and not is_given and not is_linked:
            self.context.notice(
                "The study searches seed, and the script is not given it, so these runs may all be "
                'the same. Add seed: "{seed}" to args, or have it read DLK_SEED.'
            )

    def _follow(self, program: Program, served: ServedCode) -> bool:
        """Take the reports, and say whether it ran to its end, as under --debug it need not."""
        context = self.context
        try:
            while not program.has_ended:
                if context.stop_requested:
                    raise Interrupted
                for line in program.read():
                    if self._take(line) and context.debug:
                        program.stop()
                        return False
                if self._pruned_at and time.monotonic() - self._pruned_at > _LAST_WORDS_SECONDS:
                    raise Pruned
                served.keep_used()
                context.show_progress(self.reports.step, lambda: None)
        except Interrupted:
            for line in program.stop():  # it may save after these, and never print them again
                if report := self._reader.report_in(line):
                    self.reports.add(report)
            raise
        except Pruned:
            program.stop()
            raise
        # Slurm signals every process of a job, and a script may then save and exit with 0.
        if signals.received() == signal.SIGTERM or (
            program.process.returncode and context.stop_requested
        ):
            raise Interrupted
        return True

    def _take(self, line: str) -> bool:
        """Take a line of output, and say whether it reports the monitor."""
        context = self.context
        if line.strip():
            self._last_lines.append(line[:300])
        if context.debug:
            with contextlib.suppress(OSError):
                print(line, file=output.terminal())
        report = self._reader.report_in(line)
        is_scored = context.record.monitor in report
        if is_scored and self._pruned_at:
            raise Pruned
        if report:
            self.reports.add(report)
        if is_scored:
            try:
                context.consult_pruner()
            except Pruned:  # only a moment will show whether that report was its last
                self._pruned_at = time.monotonic()
        return is_scored

    def why_unreported(self) -> str:
        why = "It has no pattern in metrics, and is in no JSON line or metrics.json."
        if pattern := self._reader.patterns.get(self.context.record.monitor):
            why = f'No line gave a number for the pattern "{pattern.pattern}".'
        return f" {why} {self._end_of_output()}"

    def _end_of_output(self) -> str:
        shown = "".join(f"\n    {line}" for line in self._last_lines)
        return f"Its output ended:{shown}" if shown else "It printed nothing."


def _words(command: Sequence[object] | str) -> list[str]:
    return base.words_of(command if isinstance(command, str) else [*map(str, command)])


def _has_shebang(program: str) -> bool:
    with contextlib.suppress(OSError), open(program, "rb") as file:
        return file.read(2) == b"#!"
    return False


def _command_faults(words: Sequence[str]) -> Iterator[Diagnostic]:
    program, *rest = words
    if not shutil.which(program):
        if os.path.isfile(program):
            hint = 'Name its interpreter first, as in ["python", "train.py"].'
        elif " " in program:
            hint = "Give each word of the command as an item of the list."
        else:
            hint = "It is looked for on PATH, or from the working directory if it has a slash."
        yield fault_in("command", f'there is no program "{program}".', hint)
    if operator := next((word for word in rest if word in ("|", "&&", ">", ">>", "2>&1")), None):
        hint = 'Put the line in a script, and give ["bash", "run.sh"].'
        yield fault_in("command", f'"{operator}" means nothing here, as there is no shell.', hint)
    script = next((word for word in rest if word not in ("-u", "-O", "-OO", "-B")), "")
    is_run = re.fullmatch(r"python[\d.]*|bash|sh|Rscript|julia", os.path.basename(program))
    if is_run and script and script[0] != "-" and "{" not in script and not os.path.exists(script):
        hint = f"Paths are from the working directory, {os.getcwd()}."
        yield fault_in("command", f"there is no file {script}.", hint)


def _placeholder_faults(parameter: str, words: Iterable[str]) -> Iterator[Diagnostic]:
    for word in (word for word in words if not re.search(r"\s", word)):  # which is code or prose
        for name in re.findall(r"(?<!\$)\{(\w+)\}", word):
            near = difflib.get_close_matches(name.lower(), ("output", "seed"), 1, 0.75)
            if near and near != [name]:
                message = f"dlk fills in {{output}} and {{seed}}, and not {{{name}}}."
                yield fault_in(parameter, message, f"Did you mean {{{near[0]}}}?")
