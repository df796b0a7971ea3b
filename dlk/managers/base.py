"""The base of the managers that run a program or a callable, and what they share."""

from __future__ import annotations

import contextlib
import shlex
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dlk.errors import ConfigError, Diagnostic, some
from dlk.process import devices
from dlk.registry import placeholders
from dlk.registry.catalog import import_callable
from dlk.registry.resolved import Settings
from dlk.runs.context import RunContext

GRACE_SECONDS = 10
"""How long a trainer that is not dlk's has to save, once it has been asked to stop."""


class TrainerFailed(RuntimeError):
    """A trainer that is not dlk's, or what it left behind, has failed the run."""


class BaseManager:
    """A manager of a trainer that is not dlk's. A subclass adds `fit` and its hooks."""

    takes_ckpt = False
    context: RunContext

    @classmethod
    def gpus_wanted(cls, arguments: Mapping[str, Any]) -> int:
        return int(arguments.get("gpus", 1))

    def test(self, model: None = None, datamodule: None = None) -> dict[str, float]:
        return self.context.metrics

    def check_monitor(self, metrics: Mapping[str, float]) -> None:
        """A monitor that the config chose must be among the metrics; the default need not be."""
        context = self.context
        if context.record.monitor in metrics:
            return
        if metrics and context.record.monitor != Settings.monitor:
            context.score(metrics)
        context.notice(
            f'No "{context.record.monitor}" was reported, so nothing is ranked by it. '
            f"Reported: {', '.join(metrics) or 'nothing'}. The key monitor of root.config chooses."
        )

    @contextlib.contextmanager
    def limited_threads(self) -> Iterator[None]:
        """Hold the libraries that are loaded by now to the run's threads."""
        from threadpoolctl import threadpool_limits

        threads = self.context.record.threads
        with threadpool_limits(threads), devices.threads(threads):
            yield


def fault_in(parameter: str, message: str, hint: str = "") -> Diagnostic:
    """A fault in one of a manager's parameters, to be shown at that line."""
    return Diagnostic.at(f"task.manager.config.{parameter}", f"{parameter}: {message}", hint)


@contextlib.contextmanager
def temporarily(mapping: Any, values: Mapping[str, Any]) -> Iterator[None]:
    """Set entries, as of `os.environ`, and put them back: this may be the caller's own process."""
    before = {key: mapping[key] for key in values if key in mapping}
    mapping.update(values)
    try:
        yield
    finally:
        for key in values:
            mapping.pop(key, None)
        mapping.update(before)


@contextlib.contextmanager
def without_arguments() -> Iterator[None]:
    """Hide dlk's command line from the user's code, whose parser then gives its defaults."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


def import_trainer(parameter: str, path: str) -> Callable[..., Any]:
    try:
        with without_arguments():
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
    """A fault for each input that does not exist. Each comes with the parameter that names it."""
    return [
        fault_in(parameter, f"there is no file or folder {path}.")
        for parameter, path in inputs
        if not (path.is_file() or path.is_dir())
    ]


def words_of(command: str | Sequence[str]) -> list[str]:
    """The words of a command. A string is split at its unquoted spaces, and never by a shell."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise ConfigError(fault_in("command", f"{error}.")) from None
    if not words or not words[0]:
        raise ConfigError(fault_in("command", "it names no program."))
    return words


def filled_in(value: Any, seed: int, output: Path) -> Any:
    """The value with the run's `{output}` and `{seed}` filled in, in strings at any depth."""
    value = placeholders.with_seed(value, seed)
    return placeholders.replaced(value, lambda text: text.replace("{output}", str(output)))


def starts_over(context: RunContext, unsaved: Sequence[str]) -> bool:
    """Drop the checkpoints of a finished run with a larger budget, if they lack some state."""
    if not (unsaved and context.folder.finished.path.exists()):
        return False
    context.notice(
        f"Runs with a larger budget train from the start, as dlk could not save {some(unsaved)}."
    )
    for name in ("last", "best", "best-before-end"):  # the earlier result has links of its own
        context.folder.checkpoint(name).unlink(missing_ok=True)
    context.update_record(shared_steps=0)
    return True
