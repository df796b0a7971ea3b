"""The `function` manager: calls a function once, and keeps the metrics that it gives."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import os
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

import numpy.random  # noqa: F401 (only what is loaded gets seeded, and a function may import late)
import pydantic
from pydantic import NonNegativeInt

from dlk.errors import ConfigError, Diagnostic, did_you_mean
from dlk.managers import base
from dlk.managers.base import TrainerFailed, fault_in
from dlk.managers.reporting import SCORE_ASIDE, ReportingManager, Score
from dlk.managers.reports import numbers_in
from dlk.process import signals, trees
from dlk.process.seeds import seed_run
from dlk.registry.schema import REQUIRED, Parameter, schema_of
from dlk.runs.context import RunContext

_SUPPLIED = {"seed": "{seed}", "output": "{output}"}


class FunctionManager(ReportingManager):
    """Calls `function(**args)`, which returns a dict of metrics, or yields one as it goes.

    `function` is an import path. Its parameters `seed` and `output` get the run's, unless `args`
    sets them. `score` says which reports make the result. The content of the files and folders
    in `inputs` is part of the run.
    """

    def __init__(
        self,
        context: RunContext,
        function: str,
        args: dict[str, Any] | None = None,
        inputs: list[Path] | None = None,
        gpus: NonNegativeInt = 1,
        score: Score = "best",
    ) -> None:
        self.context, self.function, self.args, self.score = context, function, args or {}, score

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        path, args = arguments["function"], arguments.get("args") or {}
        inputs = [each.expanduser() for each in arguments.get("inputs") or ()]
        faults = base.missing_inputs(("inputs", each) for each in inputs)
        if faults := faults + _argument_faults(path, args):
            raise ConfigError(*faults)
        return {"args": args, "inputs": inputs} | SCORE_ASIDE

    @classmethod
    def source_modules(cls, arguments: Mapping[str, Any]) -> list[str]:
        return base.modules_of(arguments["function"])

    def train(self) -> dict[str, float]:
        context, mark = self.context, os.urandom(16).hex()
        variables = self.variables() | {trees.MARK: mark}
        with (
            trees.ending_started(mark),
            base.temporarily(os.environ, variables),
            base.without_arguments(),
        ):
            function = base.import_trainer("function", self.function)
            # A generator is let go on to its next report, as it may be in the midst of saving.
            grace = base.GRACE_SECONDS * inspect.isgeneratorfunction(inspect.unwrap(function))
            with (
                self.limited_threads(),
                signals.interrupting(lambda: context.stop_requested, grace),
            ):
                seed_run(context.seed)
                returned = function(**self._keywords(schema_of(function).parameters))
                if isinstance(returned, Generator):
                    returned = self._follow(returned)
        return {} if returned is None else self._metrics(returned, "returned")

    def _keywords(self, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
        supplied = {key: value for key, value in _SUPPLIED.items() if key in parameters}
        seed, output = self.context.seed, self.context.folder.output_dir
        filled = base.filled_in(supplied | copy.deepcopy(self.args), seed, output)
        return {
            k: parameters[k].convert(v, reads_literals=False) if k in parameters else v
            for k, v in filled.items()
        }

    def _follow(self, generator: Generator[Any, None, Any]) -> Any:
        """Take each yield as a report, and return what the generator returns."""
        context, reports = self.context, self.reports
        with contextlib.closing(generator):
            while True:
                try:
                    report = self._metrics(next(generator), "yielded")
                except StopIteration as end:
                    return end.value
                reports.add(report)
                if context.stop_requested:
                    raise signals.Interrupted
                context.show_progress(reports.step, lambda: None)
                if context.record.monitor in report:
                    if context.debug:
                        return None
                    self.consult_pruner()

    def _metrics(self, given: Any, how: str) -> dict[str, float]:
        if not isinstance(given, Mapping):
            raise TrainerFailed(
                f'"{self.function}" {how} a {type(given).__name__}. It must give a dict of '
                f'metrics, such as {{"{self.context.record.monitor}": 0.3}}.'
            )
        return numbers_in(given, self.context, f'what "{self.function}" {how}')


def _argument_faults(path: str, args: Mapping[str, Any]) -> list[Diagnostic]:
    schema = schema_of(base.import_trainer("function", path))
    parameters, faults = schema.parameters, []
    for key, value in args.items():
        if key not in parameters and not schema.takes_any:
            hint = f"{did_you_mean(key, parameters)}It takes: {', '.join(parameters) or 'nothing'}."
            faults.append(fault_in(f"args.{key}", f'"{path}" has no such parameter.', hint))
        elif key in parameters and value != "{seed}":
            try:
                parameters[key].convert(value)
            except pydantic.ValidationError as error:
                message = f'"{path}" cannot take {json.dumps(value)[:200]}.'
                faults.append(fault_in(f"args.{key}", message, f"{error.errors()[0]['msg']}."))
    for name, parameter in parameters.items():
        is_misspelt = did_you_mean(name, args.keys() - parameters) and not schema.takes_any
        if parameter.default is REQUIRED and name not in {*args, *_SUPPLIED} and not is_misspelt:
            hint = "Each entry of args is passed as a keyword."
            faults.append(fault_in("args", f'"{path}" needs "{name}".', hint))
    return faults
