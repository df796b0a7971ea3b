"""What dlk asks of a manager: two methods, and any of a few class hooks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from dlk.errors import ConfigError
from dlk.registry.blueprint import Settings
from dlk.runs.context import RunContext


@runtime_checkable
class Manager(Protocol):
    """Trains one run. A constructor parameter annotated `RunContext` receives that run.

    These classmethods are optional, and are called before anything trains. `arguments` are the
    typed values that the config gives, without defaults. To refuse, raise ValueError or
    ConfigError; a fault that starts with a key, as in "image: ...", is shown at that key's line.

    `check_arguments(arguments)`
        Returns None, or values that join or correct the run's identity. A `Path` among them
        counts by the content of its file or folder.
    `gpus_wanted(arguments)`
        How many GPUs a launcher should pick for the run.
    `warm_up()`
        Does, in a process that runs will be forked from, what each would otherwise do once.
    `source_modules(arguments)`
        Names of modules whose source counts as a plugin's.
    `hash_start(checkpoint)`
        For a manager without an imodel: checks the file that `--ckpt` names, and returns a hash
        of it. The run finds that file in `context.record.started_from`.
    `inherit(arguments, folder, start)`
        Returns config values to use instead of the given ones, taken from the file `start` or,
        if that is None, from what the run's `folder` holds. `folder` is None on a restart.

    The class attribute `needs_imodel = True` makes a config without a LightningModule an error.
    """

    def fit(self, model: Any, datamodule: Any) -> Any:
        """Train, going on from what an earlier attempt left. Parts that a config lacks are None."""

    def test(self, model: Any, datamodule: Any) -> Any:
        """Return metrics for `metrics.json`: a mapping, a list of them, or None."""


@dataclass(frozen=True)
class OwnStart:
    """Stands in for `StartingWeights` where the manager reads `--ckpt` itself."""

    path: Path
    digest: str
    facts = None

    def load_into(self, module: Any, reinit: Any) -> None:
        raise ConfigError(f"--ckpt: {self.path} holds no weights for an imodel.")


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
