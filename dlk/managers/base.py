"""What managers share. One has `fit` and `test`, and any of the hooks in `registry/hooks.py`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError, Diagnostic
from dlk.registry.catalog import import_callable
from dlk.registry.resolved import Settings
from dlk.runs.context import RunContext

GRACE_SECONDS = 10
"""How long a trainer that is not dlk's has to save, once it has been asked to stop."""

_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class TrainerFailed(RuntimeError):
    """A trainer that is not dlk's, or what it left behind, has failed the run."""


def fault_in(parameter: str, message: str, hint: str = "") -> Diagnostic:
    """A fault in one of a manager's parameters, to be shown at that line."""
    return Diagnostic.at(f"task.manager.config.{parameter}", f"{parameter}: {message}", hint)


def check_monitor(context: RunContext, metrics: Mapping[str, float]) -> None:
    """A monitor that the config chose must be among the metrics; the default need not be."""
    if context.record.monitor in metrics:
        return
    if metrics and context.record.monitor != Settings.monitor:
        context.score(metrics)
    context.notice(
        f'No "{context.record.monitor}" was reported, so nothing is ranked by it. '
        f"Reported: {', '.join(metrics) or 'nothing'}. The key monitor of root.config chooses."
    )


def import_trainer(parameter: str, path: str) -> Callable[..., Any]:
    try:
        return import_callable(path)
    except ConfigError as error:
        fault = error.faults[0]
        hint = fault.hint or 'For train in my_trainer.py, write "my_trainer.train".'
        raise ConfigError(fault_in(parameter, fault.message, hint)) from None


def modules_of(path: str) -> list[str]:
    """The module that an import path names, and the one that defines its target."""
    named = path.partition(":")[0] if ":" in path else path.rpartition(".")[0]
    return [named, getattr(import_callable(path), "__module__", None) or named]


def missing_inputs(inputs: Iterable[tuple[str, Path]]) -> list[Diagnostic]:
    """Each comes with the parameter that names it."""
    return [
        fault_in(parameter, f"there is no file or folder {path}.")
        for parameter, path in inputs
        if not (path.is_file() or path.is_dir())
    ]


def words_of(command: str | Sequence[str]) -> list[str]:
    """A string is split at its unquoted spaces, and no shell ever sees it."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise ConfigError(fault_in("command", f"{error}.")) from None
    if not words or not words[0]:
        raise ConfigError(fault_in("command", "it names no program."))
    return words


def plain_text(line: str) -> str:
    """Without colours, and whatever else would steer a terminal."""
    return _CONTROL.sub("", line)


def filled_in(value: Any, seed: int, output: Path) -> Any:
    """With the run's own `{output}` and `{seed}`, in strings at any depth."""
    if isinstance(value, dict):
        return {key: filled_in(item, seed, output) for key, item in value.items()}
    if isinstance(value, list):
        return [filled_in(item, seed, output) for item in value]
    if value == "{seed}":
        return seed
    if isinstance(value, str):
        return value.replace("{seed}", str(seed)).replace("{output}", str(output))
    return value


def run_variables(context: RunContext) -> dict[str, str]:
    """What a script or a function finds in its environment."""
    pools = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
    ours = {"DLK_OUTPUT": str(context.folder.output_dir), "DLK_SEED": str(context.seed)}
    return dict.fromkeys(pools, str(context.record.threads)) | ours
