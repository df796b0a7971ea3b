"""A checked run with the folder that it will train in, and what came of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dlk.errors import Place
from dlk.facts import Facts
from dlk.runs.folder import RunFolder
from dlk.runs.record import Record

if TYPE_CHECKING:
    from dlk.runs.context import RunContext


@dataclass(eq=False)
class Job:
    """It can be pickled, and needs nothing of the plan that it came from."""

    folder: RunFolder
    """Not always `record.name`: the same run may already lie under an older name."""
    root: dict[str, Any]
    seed: int
    record: Record
    """What `run.json` will say, before any attempt."""
    defaults: frozenset[str]
    """The keys of `record.values` that the config leaves at their defaults."""
    dumped: dict[str, Any]
    """The content of `config.json`, as far as the plan knows it."""
    sources: list[str] = field(default_factory=list)
    """The user's source files that the run depends on."""
    gpus: int = 0
    """How many it uses where there are any."""
    place: Callable[[Sequence[str]], Place] | None = None
    """Where a path under `root` was written. Lost in pickling."""
    is_finished: bool = False
    seen_attempts: int = 0
    """How often the run had been started when this command looked at its folder."""
    debug: bool = False
    should_prune: Callable[[RunContext], bool] | None = None

    @property
    def name(self) -> str:
        return self.folder.name

    def config_json(self, root: dict[str, Any], record: Record) -> dict[str, Any]:
        saved = {"name": self.name, "threads": record.threads}
        if record.started_from:
            saved |= {"ckpt": record.started_from, "weights": record.hashes["weights"]}
        return self.dumped | {"root": root, "_run": self.dumped["_run"] | saved}

    def portable(self, facts: Facts | None) -> dict[str, Any]:
        """What a checkpoint carries so that it can be used without its folder."""
        variables = self.dumped["_run"]["variables"]
        return {"root": self.root, "variables": variables, "facts": facts and dict(vars(facts))}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"place": None}


@dataclass(frozen=True)
class RunResult:
    """What `Train.run` returns for each run."""

    name: str
    state: str
    """As in `run.json`; "running" if another command has it, "waiting" if it never started."""
    params: dict[str, Any]
    metrics: dict[str, float | None]
    path: Path
    error: str | None = None
    trained: bool = False
    """False if this command found it finished, or left it."""
