"""A run in progress, as its manager sees it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

from dlk.credentials import redact
from dlk.errors import ConfigError, describe, did_you_mean
from dlk.process import signals
from dlk.runs.folder import Row, RunFolder
from dlk.runs.record import Record

_ASK_SECONDS = 0.25
"""The time between two looks for a `dlk stop`."""
USUAL_SAVE_SECONDS = 0.002


class Diverged(ArithmeticError):
    """The loss or the monitor is no longer a finite number."""


class Pruned(BaseException):
    """The pruner has ended this run. Not an Exception, so that users' code lets it by."""


class Follower(Protocol):
    def add(self, row: Row) -> None: ...

    def end(self, state: str) -> None: ...


class TrainerHook:
    """What a sweep adds to a run of the lightning manager, such as sharing or fusion.

    The exact loop calls each of a run's `hooks`, and the stock loop calls none.
    """

    def before_resume(self, context: RunContext) -> None:
        """The manager is about to look for a checkpoint in the run's folder."""

    def after_resume(self, last: dict[str, Any] | None, context: RunContext) -> None:
        """The run goes on from the checkpoint `last`, or from its start."""

    def between_steps(self, trainer: Any) -> None:
        """Nothing is pending, so a checkpoint could be made now."""

    def to_save(self, trainer: Any) -> dict[str, Any]:
        """Entries for `last.ckpt`, which `after_resume` finds under its key "dlk"."""
        return {}

    def on_budget_read(self, *, by_schedule: bool) -> None:
        """The run's length has been read, for a scheduler's `total_steps` or by the user's code."""


class Tracker:
    """Keeps something that a run uses, such as its code, in its record."""

    def update(self) -> bool:
        """Take in what has happened since the last call, and say whether the record changed."""
        return False

    def prepare(self, *, is_over: bool) -> None:
        """The user's `prepare_data` is about to be called, or its `setup` has returned."""

    def end(self) -> None:
        """The attempt is over."""


class RunContext:
    """Given to a manager's parameter of this type. It keeps the history and paces checkpoints."""

    def __init__(
        self,
        folder: RunFolder,
        record: Record,
        seed: int,
        *,
        debug: bool = False,
        should_prune: Callable[[RunContext], bool] | None = None,
        write: Callable[[RunFolder, Record], None] = lambda folder, record: None,
    ) -> None:
        self.folder = folder
        self.record = record
        self.seed = seed
        self.debug = debug
        self.should_prune = should_prune
        self.budget_spent: float | None = None
        """The share of its budget that the run had spent at its last score, if that is known."""
        self._write = write
        self.hooks: list[TrainerHook] = []
        self.trackers: list[Tracker] = []
        self.savers = 1
        """How many runs take turns in this process, and so share its time for writing."""
        self.history: list[Row] = []
        self.metrics: dict[str, float] = {}
        """What becomes `metrics.json` when the run ends."""
        self._validated: dict[str, float] | None = None
        self.portable: dict[str, Any] = {}
        """What each checkpoint carries so that it can be used alone: the config and the facts."""
        self.loggers: list[Follower] = []
        self._saved_step = self.resumed_step = 0
        self.began = self._saved_at = self._shown_at = self._asked_at = time.monotonic()
        self._is_stopped = False
        self._first_shown: tuple[float, float] | None = None
        self._save_every = save_interval(0)

    def __getstate__(self) -> dict[str, Any]:
        """For a rank in a new process, which leaves the writing and the pruner to rank 0."""
        return vars(self) | dict.fromkeys(
            ("should_prune", "_write", "loggers", "hooks", "trackers"), ()
        )

    @property
    def stop_requested(self) -> bool:
        """Whether the run has been asked to stop. If so, save and raise `dlk.Interrupted`."""
        if not self._is_stopped and time.monotonic() - self._asked_at > _ASK_SECONDS:
            self._asked_at, self._is_stopped = time.monotonic(), self.folder.is_stopped
        return self._is_stopped or bool(signals.received())

    def log(self, text: str) -> None:
        self.folder.log(text)

    def resume(self, step: int, history: list[Row]) -> None:
        """Go back to a checkpoint, or to the start: rows written after it will be written again."""
        self._saved_step = self.resumed_step = step
        self.history = list(history)
        self.folder.write_history(self.history)
        if step:
            self.log(f"resuming from step {step}")

    def add_row(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        """Add to the history. Raises `Diverged`."""
        row = {"step": step, "epoch": epoch} | {
            key: metrics[key] for key in sorted(metrics) if key not in ("step", "epoch")
        }
        self.track()
        self.history.append(row)
        self.folder.append_history(row)
        self.log("  ".join(f"{key}={value:.6g}" for key, value in row.items()))
        self._tell_loggers(lambda logger: logger.add(row))
        if key := self.divergent(metrics):
            raise Diverged(f"diverged: {key} is {metrics[key]} at step {step}")

    def end_loggers(self) -> None:
        self._tell_loggers(lambda logger: logger.end(self.record.state))
        self.loggers = []

    def _tell_loggers(self, tell: Callable[[Follower], None]) -> None:
        for logger in self.loggers:
            try:
                tell(logger)
            except Exception as error:  # a dashboard's trouble must not cost the run
                self.notice(f"A logger failed, so its entries are incomplete: {describe(error)}")

    def divergent(self, metrics: Mapping[str, float]) -> str | None:
        """The name of a loss, or of the monitor, that is not finite."""
        for key, value in metrics.items():
            if not math.isfinite(value) and (key == self.record.monitor or key.endswith("loss")):
                return key
        return None

    def consult_pruner(self, budget_spent: float | None = None) -> None:
        """Raise `Pruned` if the pruner ends the run. Call it after each score but the last."""
        self.budget_spent = budget_spent
        if self.should_prune and self.should_prune(self):
            raise Pruned

    def score(self, metrics: Mapping[str, float]) -> float:
        """The monitor's value, signed so that lower is better."""
        monitor = self.record.monitor
        if monitor not in metrics:
            raise ConfigError(
                f'monitor is "{monitor}", which this run does not report. '
                f"{did_you_mean(monitor, metrics)}It reports: {', '.join(metrics) or 'nothing'}."
            )
        return self.record.objective.loss(metrics[monitor])

    def keep_metrics(self, reported: Any) -> None:
        """Add to the final metrics: a mapping, or a list of them as Lightning's `test` returns."""
        for metrics in reported if isinstance(reported, list) else [reported]:
            if isinstance(metrics, Mapping):
                self.metrics |= {self._name(*each): each[1] for each in numbers(metrics).items()}

    def begin_testing(self, validated: Mapping[str, float] | None = None) -> Mapping[str, float]:
        """The metrics so far are final: the test split must have no say in choosing a winner."""
        if self._validated is None:
            self._validated = dict(validated or self.metrics)
        return self._validated

    def _name(self, key: str, value: float) -> str:
        is_changed = repr((self._validated or {}).get(key, value)) != repr(value)
        return self.set_apart(key) if is_changed else key

    def set_apart(self, key: str) -> str:
        """The name for a test metric that is named like one of validation."""
        self.notice(
            f'Testing reports "{key}", a name that belongs to validation, so it is kept as '
            f'"test_{key}".'
        )
        return f"test_{key}"

    def checkpoint_due(self, step: int, every: int | None) -> bool:
        """Whether to save now: `every` so many steps or else by the clock, and before stopping."""
        if step == self._saved_step:
            return False
        if every:
            return step // every > self._saved_step // every or self.stop_requested
        return time.monotonic() - self._saved_at >= self._save_every or self.stop_requested

    @contextlib.contextmanager
    def saving(self, step: int, began: float | None = None) -> Iterator[None]:
        """Time a checkpoint, from now or from when work on it `began`, to pace the next."""
        self.track()
        began = began or time.monotonic()
        self.folder.checkpoint("last").parent.mkdir(parents=True, exist_ok=True)
        yield
        self._saved_step, self._saved_at = step, time.monotonic()
        self._save_every = save_interval((self._saved_at - began) * self.savers)

    def show_progress(self, step: int, fraction: Callable[[], float | None]) -> None:
        """Tell the live view how far the run is. It is cheap enough to call at every step."""
        if time.monotonic() - self._shown_at < max(1, self.savers / 16):
            return
        self.track()
        self._shown_at = time.monotonic()
        monitor = self.record.monitor
        latest = next((row[monitor] for row in reversed(self.history) if monitor in row), None)
        done = fraction()
        progress = {"step": step, "fraction": done, "metric": latest}
        if done is not None:
            since, before = self._first_shown = self._first_shown or (self._shown_at, done)
            if done > before:
                pace = (self._shown_at - since) / (done - before)
                progress["seconds_left"] = round(pace * max(1 - done, 0), 1)
        self.folder.write_progress(progress | {"notices": self.record.notices})

    def notice(self, text: str) -> None:
        """Tell the user. The command prints each notice once, however many runs give it."""
        self.log(text := redact(text))
        if text not in self.record.notices:
            self.record.notices.append(text)

    def note_changed(self, names: list[str], notice: str) -> None:
        """Mark the run as stale for good, as these things changed while it trained."""
        self.record.changed_mid_run = sorted({*self.record.changed_mid_run, *names})
        self.notice(notice)

    def update_record(self, **changes: Any) -> None:
        """Change these fields of `run.json` at once, so that a kill does not lose them."""
        if any(getattr(self.record, key) != value for key, value in changes.items()):
            vars(self.record).update(changes)
            self._write(self.folder, self.record)

    def track(self) -> None:
        """Whatever progress a kill leaves, the record says what it rests on."""
        if sum(tracker.update() for tracker in self.trackers):
            self._write(self.folder, self.record)

    def pace_among(self, savers: int) -> None:
        """Space checkpoints out, as this many runs take turns in the process."""
        self.savers, self._save_every = savers, save_interval(USUAL_SAVE_SECONDS * savers)


def save_interval(cost: float) -> float:
    """Seconds between checkpoints that cost this many: saving takes 1% of the time."""
    return min(max(100 * cost, 2.0), 60.0)


def numbers(metrics: Mapping[Any, Any]) -> dict[str, float]:
    """The entries that are single numbers, whatever library made them, as floats."""
    found = {}
    for key, value in metrics.items():
        if not isinstance(value, str):
            with contextlib.suppress(TypeError, ValueError, RuntimeError):
                found[str(key)] = float(value)
    return found


def flattened(nested: Mapping[Any, Any], mark: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each value by its name. With the mark "/", {"eval": {"loss": 1}} has "eval/loss"."""
    for key, value in nested.items():
        if isinstance(value, Mapping):
            yield from flattened(value, mark, f"{prefix}{key}{mark}")
        else:
            yield f"{prefix}{key}", value
