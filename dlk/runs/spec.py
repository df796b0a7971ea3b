"""What a run is, what a command will do about it, and what came of that."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dlk.credentials import hide, with_references
from dlk.errors import Place
from dlk.facts import Facts
from dlk.runs.context import RunContext, TrainerHook
from dlk.runs.folder import RunFolder
from dlk.runs.record import Objective, Record
from dlk.usercode.compare import RunCode
from dlk.usercode.workspace import Workspace


@dataclass(frozen=True, eq=False)
class RunSpec:
    """A checked run. It can be pickled, and needs nothing of the plan that it came from.

    The fields that `Record` also has are explained there.
    """

    name: str
    save_dir: Path
    full_name: str = ""
    root: dict[str, Any] = field(default_factory=dict)
    params: dict[str, Any] = field(default_factory=dict)
    paths: dict[str, str] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    pooled: list[str] = field(default_factory=list)
    follows: list[dict[str, Any]] = field(default_factory=list)
    require: str = ""
    objective: Objective = field(default_factory=Objective)
    values: dict[str, Any] = field(default_factory=dict)
    defaults: frozenset[str] = frozenset()
    """The keys of `values` that the config leaves at their defaults."""
    hashes: dict[str, str] = field(default_factory=dict)
    started_from: str | None = None
    start_file: Path | None = None
    """Where those weights are now."""
    seed: int = 0
    threads: int = 1
    gpus: int = 0
    """How many it uses where there are any, or `ALL_GPUS`."""
    dumped: dict[str, Any] = field(default_factory=dict)
    """The content of `config.json`, as far as the plan knows it."""
    code: RunCode = field(default_factory=RunCode)
    inputs: Mapping[str, str] = field(default_factory=dict)
    """The digest of each file or folder that is declared as its data, by the path as written."""
    workspace: Workspace | None = None
    study: str = ""
    names_save_dir: bool = True
    """False if the study leaves `save_dir` at its default."""
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """The record's `versions` and `git_commit`."""
    locate: Callable[[Sequence[str]], Place] | None = None

    @property
    def is_fine_tune(self) -> bool:
        """Whether it has weights from `--ckpt`, and so may share a save_dir with their source."""
        return bool(self.started_from) and not self.follows

    @property
    def resumes_from_last(self) -> bool:
        """dlk's own trainers go on from `last.ckpt`. Any other may use whatever it has left."""
        return self.values.get("task.manager._name") in ("lightning", "steps")

    @property
    def score(self) -> Any:
        if self.values.get("task.manager._name") not in ("command", "function"):
            return Record.score
        return self.root["task"]["manager"].get("config", {}).get("score", Record.score)

    @property
    def leaves_no_trace(self) -> bool:
        """Whether its worker only starts a program: no plugin, logger or step of a user's."""
        blocks = [value for key, value in self.values.items() if key.endswith("._name")]
        return blocks == ["command"] and not self.code.defined_in

    def place(self, *path: str) -> Place | None:
        """Where a path under `root` was written. Only the command's process knows."""
        return self.locate(path) if self.locate else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"locate": None}


@dataclass(frozen=True)
class Job:
    """A spec with its folder, and what this command will do there. Equal if the spec is one."""

    spec: RunSpec
    folder: RunFolder = field(compare=False)
    """Not always of the spec's name: the same run may already lie under an older one."""
    action: Literal["train", "resume", "skip"] = field(default="train", compare=False)
    seen_attempts: int = field(default=0, compare=False)
    """How often the run had been started when this command looked at its folder."""
    trial: int | None = field(default=None, compare=False)
    fused: bool = field(default=False, compare=False)
    debug: bool = field(default=False, compare=False)
    should_prune: Callable[[RunContext], bool] | None = field(default=None, compare=False)
    hooks: tuple[TrainerHook, ...] = field(default=(), compare=False)

    @classmethod
    def new(cls, spec: RunSpec, name: str = "") -> Job:
        return cls(spec, RunFolder(spec.save_dir / (name or spec.name)))

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def is_finished(self) -> bool:
        return self.action == "skip"

    def new_record(self, **state: Any) -> Record:
        spec = self.spec
        shared: tuple[str, ...] = ("params", "paths", "values", "hashes", "started_from", "threads")
        shared += ("study", "score", "roles", "pooled", "follows", "require")
        described = {key: getattr(spec, key) for key in shared} | spec.objective._asdict()
        return Record(name=self.name, trial=self.trial, **described, **spec.provenance, **state)

    def write_config(self, root: dict[str, Any], record: Record) -> None:
        saved: dict[str, Any] = {
            "name": self.name,
            "threads": record.threads,
            "folder": str(self.folder.path),
        }
        if record.started_from:
            saved |= {"ckpt": record.started_from, "weights": record.hashes["weights"]}
        if record.follows:
            saved |= {"follows": record.follows}
        dumped, root = self.spec.dumped, with_references(root)
        self.folder.write_config(dumped | {"root": root, "_run": dumped["_run"] | saved})

    def portable(self, facts: Facts | None) -> dict[str, Any]:
        """What a checkpoint carries so that it can be used without its folder."""
        root, variables = self.spec.root, self.spec.dumped["_run"]["variables"]
        return {"root": hide(root), "variables": variables, "facts": facts and dict(vars(facts))}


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
