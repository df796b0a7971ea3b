"""The `steps` manager: builds a callable from hyperparameters, and calls it once a step."""

from __future__ import annotations

import contextlib
import copy
import inspect
import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy.random  # noqa: F401 (only what is loaded gets seeded, and a trainer may import late)
from pydantic import NonNegativeInt, PositiveInt

from dlk.attributes.tracker import AttributeTracker, refusal
from dlk.errors import ConfigError, Diagnostic, Place
from dlk.files import replacing, write_json
from dlk.managers.base import BaseManager, fault_in, import_trainer, modules_of, starts_over
from dlk.managers.steps import checkpoint
from dlk.managers.steps.checkpoint import Progress
from dlk.managers.steps.hyperparameters import agreed, has_null, inherited
from dlk.process.seeds import derive_seed, reseed, seed_run
from dlk.process.signals import Interrupted
from dlk.registry.catalog import import_callable
from dlk.runs.context import Pruned, RunContext, numbers
from dlk.runs.folder import RunFolder

DEBUG_STEPS = 3
_RESTART = "Restore it, or train the run anew with --restart."


class StepsManager(BaseManager):
    """Calls `trainer(hyperparameters)` once, and what that returns once a step.

    `trainer` is an import path. A step returns a dict of metrics or any JSON state. The callable's
    `state_dict()` and its changed attributes, but for those in `ignore_state`, are saved every
    `checkpoint_steps` steps, or else by the clock. `max_steps` is a total; without it, the run
    trains until it is stopped. Where there are GPUs, it gets `gpus` of them.
    """

    takes_ckpt = True

    def __init__(
        self,
        context: RunContext,
        trainer: str,
        hyperparameters: dict[str, Any] | None = None,
        max_steps: PositiveInt | None = None,
        checkpoint_steps: PositiveInt | None = None,
        ignore_state: Sequence[str] = (),
        gpus: NonNegativeInt = 1,
    ) -> None:
        self.context, self.trainer = context, trainer
        self.hyperparameters = hyperparameters or {}
        self.max_steps = min(max_steps or DEBUG_STEPS, DEBUG_STEPS) if context.debug else max_steps
        self.checkpoint_steps, self.ignore_state = checkpoint_steps, ignore_state

    @classmethod
    def check_arguments(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        path = arguments["trainer"]
        build = import_trainer("trainer", path)
        try:
            with contextlib.suppress(ValueError):  # written in C, so it has no signature
                inspect.signature(build).bind({})
        except TypeError as error:
            message = f'"{path}" must take one argument, the hyperparameters ({error}).'
            raise ConfigError(fault_in("trainer", message)) from None
        return {"hyperparameters": arguments.get("hyperparameters") or {}}

    @classmethod
    def source_modules(cls, arguments: Mapping[str, Any]) -> list[str]:
        return modules_of(arguments["trainer"])

    @classmethod
    def hash_start(cls, file: Path) -> str:
        return checkpoint.digest(file)

    @classmethod
    def inherit(
        cls, arguments: Mapping[str, Any], folder: RunFolder | None, start: Path | None
    ) -> dict[str, Any]:
        """In a run's own folder, contradictions are left to the rules for running again."""
        given = values = arguments.get("hyperparameters") or {}
        if folder and not start and arguments.get("max_steps"):
            _check_new_end(folder, arguments["max_steps"])
        if start:
            stored = checkpoint.read_progress(start, verify=False)
            values = agreed(given, stored.hyperparameters, start)
        elif folder and has_null(given):
            with contextlib.suppress(ConfigError):  # absent; or damaged, which `fit` will say
                stored = checkpoint.read_progress(folder.checkpoint("last"), verify=False)
                values = inherited(given, stored.hyperparameters)
        return {} if values == given else {"hyperparameters": values}

    def fit(self, model: None = None, datamodule: None = None) -> None:
        context = self.context
        # Building may load more libraries, so the limit is set again after it.
        with self.limited_threads():
            trainer, progress = self._begin()
            context.resume(progress.step, progress.history)
            with self.limited_threads():
                try:
                    self._train(trainer, progress)
                except (Pruned, Interrupted):
                    if progress.step:
                        self._conclude(trainer, progress)
                    raise
                self._conclude(trainer, progress)
        self.check_monitor(progress.metrics)

    def _starting_point(self) -> tuple[Progress, Path | None]:
        """Where this attempt begins, and the checkpoint that holds the trainer's state there."""
        last = self.context.folder.checkpoint("last")
        if last.exists():
            progress = checkpoint.read_progress(last, _RESTART)
            agreed(self.hyperparameters, progress.hyperparameters, last)
            if self.max_steps and progress.step > self.max_steps:
                message = f"is at step {progress.step}, past max_steps ({self.max_steps})."
                raise ConfigError(Diagnostic(message, Place(str(last)), "Raise max_steps."))
            return progress, last
        if self.context.record.started_from:
            start = self.context.folder.start_file
            if checkpoint.digest(start) != self.context.record.hashes["weights"]:
                start.unlink()
                source = self.context.record.started_from
                raise ConfigError(f"{source} is not the file that the command checked.")
            stored = checkpoint.read_progress(start).hyperparameters
            return Progress(agreed(self.hyperparameters, stored, start)), start
        return Progress(self.hyperparameters), None

    def _build(self, progress: Progress) -> Callable[[], Any]:
        context, build = self.context, import_callable(self.trainer)
        seed_run(context.seed)
        trainer: Callable[[], Any] = build(copy.deepcopy(progress.hyperparameters))
        if not callable(trainer):
            raise ConfigError(
                f'trainer "{self.trainer}" returned a {type(trainer).__name__}. '
                "It must return a callable, which takes one step at each call."
            )
        checkpoint.keeps_state(trainer)
        self._tracker = AttributeTracker(
            self.ignore_state, folder=context.folder.path, trusted=True
        )
        self._tracker.watch({"trainer": trainer})
        return trainer

    def _begin(self) -> tuple[Callable[[], Any], Progress]:
        """The trainer, in the state from which this attempt goes on."""
        progress, source = self._starting_point()
        trainer, is_own = self._build(progress), progress.step > 0
        if source:
            hint = _RESTART if is_own else ""
            unsaved = checkpoint.restore(source, trainer, self._tracker, is_own=is_own, hint=hint)
            if is_own and starts_over(self.context, unsaved):
                self._tracker.restore({"unsaved": []})  # the globals that it may have set
                return self._begin()
            if unsaved:
                raise refusal(unsaved)
        return trainer, progress

    def _train(self, trainer: Callable[[], Any], progress: Progress) -> None:
        context, total = self.context, self.max_steps

        def fraction() -> float | None:
            return progress.step / total if total else None

        while progress.step != total:
            if context.stop_requested:
                raise Interrupted
            if context.checkpoint_due(progress.step, self.checkpoint_steps):
                self._save(trainer, progress)
            reseed(derive_seed(context.seed, "step", progress.step))
            returned = progress.returned = trainer()
            progress.step += 1
            metrics = numbers(returned) if isinstance(returned, Mapping) else {}
            progress.metrics |= metrics
            progress.unwritten |= metrics
            if progress.unwritten and (has_row(progress.step) or context.divergent(metrics)):
                row, progress.unwritten = progress.unwritten, {}
                self._add_row(progress, row)
                if context.record.monitor in row and progress.step != total:
                    context.consult_pruner(fraction())
            context.show_progress(progress.step, fraction)

    def _add_row(self, progress: Progress, row: Mapping[str, float]) -> None:
        epoch = progress.metrics.get("epoch", 0.0)
        self.context.add_row(progress.step, int(epoch) if epoch.is_integer() else 0, row)

    def _save(self, trainer: Callable[[], Any], progress: Progress) -> None:
        context, folder = self.context, self.context.folder
        returned = progress.returned
        is_metrics = isinstance(returned, Mapping) and len(numbers(returned)) == len(returned)
        with context.saving(progress.step):
            progress.history, progress.returned = context.history, _as_json(returned)
            if returned is not None and not is_metrics:
                folder.output_dir.mkdir(exist_ok=True)
                write_json(folder.output_dir / "state.json", progress.returned)
            checkpoint.save(folder.checkpoint("last"), progress, trainer, self._tracker.save())

    def _conclude(self, trainer: Callable[[], Any], progress: Progress) -> None:
        context, folder = self.context, self.context.folder
        self._save(trainer, progress)
        with (
            open(folder.checkpoint("last"), "rb") as last,
            replacing(folder.checkpoint("best")) as best,
        ):
            shutil.copyfileobj(last, best)
        # After the checkpoint: a run that goes on must not keep a row that an unbroken one lacks.
        if progress.unwritten:
            self._add_row(progress, progress.unwritten)
        context.keep_metrics(progress.metrics)
        if self.max_steps is None:  # being stopped is the only end that it has
            folder.write_metrics(context.metrics)


def _check_new_end(folder: RunFolder, max_steps: int) -> None:
    """The rules for running again compare totals, and a run that had none may be past any."""
    step = 0
    with contextlib.suppress(ConfigError):  # absent; or damaged, which is said later
        record = folder.read_record()
        if record and record.values.get("task.manager.config.max_steps") is None:
            step = checkpoint.read_progress(folder.checkpoint("last"), verify=False).step
    if step > max_steps:
        message = f"it is {max_steps}, and {folder.name} has taken {step} steps already."
        raise ConfigError(
            fault_in("max_steps", message, f"Give at least {step}, or pass --restart.")
        )


def has_row(step: int) -> bool:
    """Every step up to 1,000, every tenth up to 10,000, and so on: 3,700 rows for a million."""
    return step < 1000 or step % 10 ** (len(str(step)) - 3) == 0


def _as_json(returned: Any) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return dict(value)
        return value.tolist() if hasattr(value, "tolist") else str(value)

    return json.loads(json.dumps(returned, default=plain))
