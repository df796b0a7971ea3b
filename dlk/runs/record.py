"""The content of `run.json`."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NamedTuple

FORMAT = 2

State = Literal["running", "done", "failed", "interrupted", "pruned"]
FINISHED = ("done", "pruned")
REPEATS = "task.datamodule.config.repeats"
_MODES = {
    "min": "loss nll error err mse rmse mae mape perplexity ppl wer cer ece fid seconds",
    "max": "accuracy acc f1 precision recall auc auroc map mrr ndcg10 bleu rouge r2 iou reward",
}
_FILLER = re.compile(
    r"\d*|top\d+|val|valid|validation|eval|dev|train|test|epoch|step|dataloader|idx"
    "|mean|avg|macro|micro"
)


class Objective(NamedTuple):
    """The metric that chooses, and which way is better."""

    monitor: str = "val_loss"
    mode: str = "min"

    def loss(self, score: float | None) -> float:
        """Lower is better, whatever the mode, and no score is worst."""
        return math.inf if score is None else -score if self.mode == "max" else score


def usual_mode(metric: str) -> str | None:
    """Which way is better, if the last word of a metric's name that says anything tells."""
    words = [word for word in re.split("[^a-z0-9]+", metric.lower()) if not _FILLER.fullmatch(word)]
    if not words or {"neg", "negative", "minus"}.intersection(words):
        return None
    return next((mode for mode, names in _MODES.items() if words[-1] in names.split()), None)


@dataclass
class Record:
    """What a run is, and how far it got."""

    format: int = FORMAT
    name: str = ""
    state: State = "running"
    params: dict[str, Any] = field(default_factory=dict)
    """Each searched path, as written, with this run's value."""
    paths: dict[str, str] = field(default_factory=dict)
    """Each key of `params`, spelled in full as `values` spells it."""
    roles: dict[str, str] = field(default_factory=dict)
    """Each key of `params` that is "pooled" or "compared". The others are tuned."""
    pooled: list[str] = field(default_factory=list)
    """The paths besides the seed's in which replicates may differ, with all that links fill."""
    follows: list[dict[str, Any]] = field(default_factory=list)
    """The `stage`, `group` and hashed `setting` of each winner that led here, the last one last."""
    monitor: str = "val_loss"
    mode: str = "min"
    score: Any = "best"
    """Which of a script's or a function's reports make its metrics. It is no part of `values`."""
    values: dict[str, Any] = field(default_factory=dict)
    """Every value that can change the result, defaults included, by dotted path under `root`."""
    hashes: dict[str, str] = field(default_factory=dict)
    """The digests of the `data` and the starting `weights`, where the run has them."""
    study: str = ""
    """The study's file, as a path from the save_dir. Runs of different studies are ranked apart."""
    reads: dict[str, dict[str, str]] = field(default_factory=dict)
    """What it was seen to use: `files`, `listings`, `inputs`, `variables` and `packages`."""
    workdir: str = ""
    """The command's working directory, from which those names are paths."""
    code: dict[str, str] = field(default_factory=dict)
    """The hash of each file of the user's code, by its path below `plugins/`."""
    accepted_code: dict[str, str] | None = None
    """The same for the code that it counts as a result of, if that is not what it trained with."""
    accepted: list[dict[str, Any]] = field(default_factory=list)
    """For each `--accept-stale`: the `time`, and what had `changed`."""
    defined_in: dict[str, str] = field(default_factory=dict)
    """Which of those files each component came from, and which are plugins."""
    import_dirs: list[str] = field(default_factory=list)
    """Folders that the run itself made importable, relative to the working directory."""
    coded: float = 0.0
    """When that code was read."""
    started_from: str | None = None
    """The checkpoint file that gave the starting weights."""
    trial: int | None = None
    """The sampler's trial, shared by the runs of one proposal."""
    searched: float = 0.0
    """The seconds that a sampler with `hours` had spent when this run ended."""
    race: int = 0
    """The most replicates that a race may give the run's setting; 0 outside a race."""
    dropped_out: bool = False
    """The setting left its race, too far behind to get more replicates."""
    require: str = ""
    """The study's `_require`."""
    threads: int = 1
    fused: bool = False
    left_group: str = ""
    """Why the run's fused group ended this attempt, for it to go on in a process of its own."""
    shared_steps: int = 0
    """How many of its steps it took over from a run that began alike."""
    shared_seconds: float = 0.0
    """How long those steps had taken."""
    parameters: int | None = None
    """How many numbers its module's parameters hold, frozen ones included."""
    depends_on_budget: bool = False
    """A schedule read the run's total length, so a larger budget makes it another run."""
    changed: list[str] = field(default_factory=list)
    """What it read that was no longer the same when a command last looked."""
    changed_mid_run: list[str] = field(default_factory=list)
    """What it read that changed while it trained, so that no version of that gives its result."""
    cleaned: str = ""
    """When `dlk clean` dropped its checkpoints."""
    diverged: bool = False
    error: str | None = None
    notices: list[str] = field(default_factory=list)
    run_id: str = ""
    """By this, the files that it wrote are told from those of an earlier run of its name."""
    attempts: int = 0
    started: str = ""
    elapsed: float = 0.0
    """Seconds, over all the attempts that were not killed."""
    host: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    git_commit: str | None = None
    pending_migrations: list[str] = field(default_factory=list)
    """What `migrate.py` has yet to do, once a command gives it the run's study."""

    @property
    def stale(self) -> bool:
        return bool(self.changed or self.changed_mid_run)

    @property
    def seconds(self) -> float | None:
        """How long the run took, with the steps that it took over. None if that is not known."""
        is_known = self.elapsed and (self.shared_seconds or not self.shared_steps)
        return round(self.elapsed + self.shared_seconds, 3) if is_known else None

    @property
    def objective(self) -> Objective:
        return Objective(self.monitor, self.mode)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Record:
        return cls(**{key: stored[key] for key in _FIELDS & stored.keys()})


_FIELDS = {each.name for each in fields(Record)}
