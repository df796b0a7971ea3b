"""The `command` manager: runs a program with flags, and reads the metrics that it reports."""

from __future__ import annotations

import compileall
import contextlib
import difflib
import os
import re
import shlex
import shutil
import signal
import socket
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt

from dlk.credentials import redact
from dlk.errors import ConfigError, Diagnostic
from dlk.managers import base
from dlk.managers.base import TrainerFailed, fault_in
from dlk.managers.command import patterns
from dlk.managers.command.code import ServedCode, all_that_was_read
from dlk.managers.command.flags import Style
from dlk.managers.command.metric_files import FORMATS, MetricFiles
from dlk.managers.command.program import Program, running
from dlk.managers.command.question import SITE, Question
from dlk.managers.command.script import Script
from dlk.managers.reporting import SCORE_ASIDE, ReportingManager, Score
from dlk.managers.reports import Report, read_metrics
from dlk.process import signals
from dlk.process.isolation import how_it_ended
from dlk.process.signals import Interrupted
from dlk.runs import output
from dlk.runs.context import Pruned, RunContext
from dlk.runs.scoring import POSITIONS
from dlk.usercode import modules, scripts

_LINES_SHOWN = 8
_LAST_WORDS_SECONDS = 0.5


class CommandManager(ReportingManager):
    """Runs `command` with `args` as flags, in the words that its own parser takes.

    {output} and {seed} are filled in, also in `cwd`, `env` and `metrics_from`. It reports by the
    regular expressions in `metrics`, by printing a JSON object on a line, in the files of
    `metrics_from`, or in {output}/metrics.json. `score` says which reports make the result.
    `style` spells the flags where no parser can be asked. The content of the files and folders
    in `inputs` is part of the run.
    """

    def __init__(
        self,
        context: RunContext,
        command: list[str | int | float] | str,
        args: dict[str, Any] | None = None,
        style: Style | None = None,
        metrics: dict[str, str] | None = None,
        inputs: list[Path] | None = None,
        gpus: NonNegativeInt = 1,
        cwd: str | None = None,
        env: dict[str, str | int | float | bool | None] | None = None,
        metrics_from: str | None = None,
        score: Score = "best",
    ) -> None:
        self.context, self.metrics_from, self.score = context, metrics_from, score
        self.script = Script.of(
            {"command": command, "args": args, "style": style, "cwd": cwd, "env": env}
        )
        self._reader = patterns.LineReader(metrics or {}, context.record.monitor)
        self._last_lines: deque[str] = deque(maxlen=_LINES_SHOWN)
        self._pruned_at: float | None = None
        self._question: Question | None = None
        """Until the first report, by which time the script has parsed whatever it will."""
        self._files: MetricFiles | None = None
        self._printed: set[str] = set()
        self._filed: set[str] = set()
        """The metrics in the files, which are then not also taken from the output."""

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        script = Script.of(arguments)
        inputs = [each.expanduser() for each in arguments.get("inputs") or ()]
        faults = [
            *_command_faults(script.command),
            *_placeholder_faults("command", script.command),
            *_placeholder_faults("args", map(str, script.values.values())),
            *_placeholder_faults("env", map(str, script.env.values())),
            *_place_faults(script, arguments.get("metrics_from")),
            *patterns.pattern_faults(arguments.get("metrics") or {}),
            *base.missing_inputs(("inputs", each) for each in inputs),
        ]
        if faults:
            raise ConfigError(*faults)
        checked = {"command": script.command, "args": script.args, "inputs": inputs}
        return checked | {"style": script.style or "--key value"} | SCORE_ASIDE

    @classmethod
    def source_files(cls, arguments: Mapping[str, Any]) -> list[str]:
        words, values = Script.of(arguments).command, (arguments.get("args") or {}).values()
        program = os.path.realpath(words[0])
        is_script = os.sep in words[0] and modules.is_own(program) and _has_shebang(program)
        named = [word.rpartition("=")[2] for word in (*words, *values) if isinstance(word, str)]
        return [*[program] * is_script, *scripts.named_in(named)]

    @classmethod
    def warm_up(cls) -> None:
        all_that_was_read()
        # Where Python writes no bytecode itself, each script would spend 25 ms on dlk's hooks.
        compileall.compile_dir(SITE, quiet=2)

    def train(self) -> dict[str, float]:
        context, folder = self.context, self.context.folder
        script = wired = self.script.filled_in(context.seed, folder.output_dir)
        if script.style == "--key=value" and "=" in folder.name:  # such a script may split at each
            wired = self.script.filled_in(context.seed, folder.plain_output_dir())
        question = self._question = Question("train", [script], wired.flags, folder.output_dir)
        if self.metrics_from:
            path = base.filled_in(self.metrics_from, context.seed, folder.output_dir)
            self._files = MetricFiles(Path(script.cwd or "", path), context.record.monitor)
            self._filed = {name for report in self._files.stored for name in report} - {*POSITIONS}
            self.reports.recover(self._files.stored)
        metrics_file = folder.output_dir / "metrics.json"
        written = metrics_file.is_file() and metrics_file.stat().st_mtime_ns
        with ServedCode(context) as served, open(folder.log_file, "a", encoding="utf-8") as log:
            context.log(f"running: {shlex.join(wired.words)}")
            ours = self.variables() | served.variables | question.variables | _free_port()
            with (
                contextlib.closing(question),
                running(wired.words, script.environment(ours), log, script.cwd) as program,
            ):
                is_whole = self._follow(program, served)
        status = is_whole and program.process.returncode
        self._hold_to_the_answers(is_over=not status)
        if status:
            raise TrainerFailed(f"{how_it_ended(status)}. {self._end_of_output()}")
        if not is_whole or not metrics_file.is_file():
            return {}
        is_earlier = self.reports.has_started_over and metrics_file.stat().st_mtime_ns == written
        return {} if is_earlier else read_metrics(metrics_file, context)

    def _follow(self, program: Program, served: ServedCode) -> bool:
        """Take the reports, and say whether it ran to its end, as under --debug it need not."""
        context, has_ended = self.context, False
        try:
            while not has_ended:
                if not (has_ended := program.has_ended) and context.stop_requested:
                    raise Interrupted
                lines = [] if has_ended else program.read()
                is_whole = has_ended and not program.process.returncode
                for report, source in self._reports_in(lines, is_whole=is_whole):
                    if self._take(report, source) and context.debug:
                        program.stop()
                        return False
                waited = self._pruned_at and time.monotonic() - self._pruned_at
                if waited and waited > _LAST_WORDS_SECONDS and not has_ended:
                    raise Pruned
                served.keep_used()
                context.show_progress(self.reports.step, lambda: None)
        except Interrupted:
            # It may save after its last reports, and never give them again.
            for report, source in self._reports_in(program.stop(), is_whole=False):
                self.reports.add(report, source)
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

    def _reports_in(self, lines: Sequence[str], *, is_whole: bool) -> Iterator[tuple[Report, str]]:
        """Those in some lines of output, and the new ones in the files, each with its source."""
        for line in lines:
            if text := redact(line.rstrip()):
                self._last_lines.append(text[:300])
            if self.context.debug:
                with contextlib.suppress(OSError):
                    print(text, file=output.terminal())
            report = {k: v for k, v in self._reader.report_in(line).items() if k not in self._filed}
            if report.keys() - POSITIONS or (report and not self._filed):
                self._printed |= report.keys()
                yield report, "output"
        for report in self._files.read(is_whole=is_whole) if self._files else ():
            names = report.keys() - POSITIONS - self._filed
            self._filed |= names
            if names & self._printed:
                self.reports.forget(names)
            yield report, "files"

    def _take(self, report: Report, source: str) -> bool:
        """Add a report, and say whether it has the monitor."""
        if is_scored := self.context.record.monitor in report:
            self._hold_to_the_answers(is_over=True)
        if is_scored and self._pruned_at:
            raise Pruned
        self.reports.add(report, source)
        if is_scored:
            try:
                self.consult_pruner()
            except Pruned:  # only a moment will show whether that report was its last
                self._pruned_at = time.monotonic()
                self.reports.note_cut(True)
        return is_scored

    def _hold_to_the_answers(self, *, is_over: bool) -> None:
        """Fail the run, unless the script has got each of its values."""
        question, self._question = self._question, None
        if question and (faults := [fault for _, fault in question.faults(is_over=is_over)]):
            self.reports.notes.refusals = [(f.path, redact(f.message), f.hint) for f in faults]
            self.reports.notes.write(self.context.folder)
            raise TrainerFailed(" ".join(f"{each.message} {each.hint}".strip() for each in faults))
        if question and question.respelt:
            self.context.log(f"its parser got {question.respelt}")

    def why_unreported(self) -> str:
        why = "It has no pattern in metrics, and is in no JSON line or metrics.json."
        if self._files:
            found = ", ".join(file.name for file in self._files.files()[:5]) or f"none of {FORMATS}"
            why = f"In metrics_from, {self._files.path}, there is {found}."
        elif self._reader.was_drawn:
            why = (
                "Only a progress bar showed it, and its frames are not validations. Print it on "
                "a line of its own, or name the file that holds it in metrics_from."
            )
        elif pattern := self._reader.patterns.get(self.context.record.monitor):
            why = f'No line gave a number for the pattern "{pattern.pattern}".'
        return f" {why} {self._end_of_output()}"

    def _end_of_output(self) -> str:
        shown = "".join(f"\n    {line}" for line in self._last_lines)
        return f"Its output ended:{shown}" if shown else "It printed nothing."


def _free_port() -> dict[str, str]:
    """A port for torchrun, which otherwise takes the same one in every run side by side."""
    if "PET_MASTER_PORT" not in os.environ:
        with contextlib.suppress(OSError), socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            return {"PET_MASTER_PORT": str(listener.getsockname()[1])}
    return {}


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


def _place_faults(script: Script, metrics_from: str | None) -> Iterator[Diagnostic]:
    """Mistakes in `cwd`, `env` and `metrics_from`."""
    cwd = script.cwd or ""
    if cwd and not cwd.startswith("{output}") and not os.path.isdir(os.path.expanduser(cwd)):
        yield fault_in("cwd", f"there is no folder {cwd}.", 'For the run\'s own, write "{output}".')
    for name in (name for name in script.env if not name or "=" in name):
        yield fault_in("env", f'"{name}" cannot name a variable.')
    path = metrics_from or ""
    path = path if path.startswith("{output}") else os.path.join(cwd, path)
    if metrics_from and Path(os.path.normpath(path)).parts[:1] != ("{output}",):
        hint = 'Have the script write into {output}, by a flag or by cwd: "{output}".'
        yield fault_in("metrics_from", "all the runs would share it, and read each other's.", hint)


def _placeholder_faults(parameter: str, words: Iterable[str]) -> Iterator[Diagnostic]:
    for word in (word for word in words if not re.search(r"\s", word)):  # which is code or prose
        for name in re.findall(r"(?<!\$)\{(\w+)\}", word):
            near = difflib.get_close_matches(name.lower(), ("output", "seed"), 1, 0.75)
            if near and near != [name]:
                message = f"dlk fills in {{output}} and {{seed}}, and not {{{name}}}."
                yield fault_in(parameter, message, f"Did you mean {{{near[0]}}}?")
